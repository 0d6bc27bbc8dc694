// The panel that shows the computation of one cell.

// Children are nodes or plain text; nothing here is ever parsed as HTML.
function createElement(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

function applyStyle(node, properties) {
  for (const [name, value] of Object.entries(properties)) node.style.setProperty(name, value);
  return node;
}

const MAX_GRID_TAPS = 256;
const MAX_FORMULA_TAPS = 9;
const formatOperand = (value) => (value < 0 ? `(${formatNumber(value)})` : formatNumber(value));

function createNumberGrid(className, values, columns, getClassName = () => "") {
  const scale = getMaxAbs(values) || 1;
  const cells = Array.from(values, (value, index) => applyStyle(
    createElement("span", getClassName(index), formatNumber(value)),
    { "--tint": value < 0 ? "#3b82f6" : "#f97316", "--intensity": Math.abs(value) / scale || 0 },
  ));
  return applyStyle(createElement("div", `cells ${className}`, ...cells), { "--columns": columns });
}

function createPatchGrid(view, term, taps, argmax) {
  if (taps.length > MAX_GRID_TAPS) return `${taps.length} cells`;
  const getClassName = (index) => (taps[index] === argmax ? "argmax" : taps[index].isInput ? "" : "padding");
  return createNumberGrid("patch", term.values, view.window.axes[1].size, getClassName);
}

function renderPooling(view, cell, taps, [term]) {
  const values = term.values.filter((_, index) => taps[index].isInput);
  const argmax = view.window.kind === "max" && findArgmax(getInputMap(view, term.channel), taps);
  const isShort = values.length <= MAX_FORMULA_TAPS;
  let formula = `${isShort ? `(${values.map(formatOperand).join(" + ")})` : formatNumber(term.total)} / ${values.length}`;
  if (argmax) formula = `max(${isShort ? values.map(formatNumber).join(", ") : `${values.length} cells`})`;
  return [
    createElement("div", "terms", createPatchGrid(view, term, taps, argmax)),
    createElement("p", "result", `${formula} = `, createElement("b", "", formatNumber(getValue(view, cell)))),
  ];
}

function renderConvolution(view, cell, taps, terms, showAll) {
  const visible = showAll ? terms : terms.slice(0, taps.length === 1 ? 9 : 4);
  const rest = terms.slice(visible.length);
  const figures = visible.map((term) => createElement(
    "figure", "term",
    createElement("figcaption", "", `Input channel ${term.channel} × weights`),
    createElement(
      "div", "", createPatchGrid(view, term, taps), "×",
      createNumberGrid("weights", term.weights, view.window.axes[1].size), `= ${formatNumber(term.total)}`,
    ),
  ));
  const [only] = terms;
  const parts = terms.length === 1 && taps.length <= MAX_FORMULA_TAPS
    ? only.values.map((value, tap) => `${formatOperand(value)}×${formatOperand(only.weights[tap])}`)
    : visible.map((term) => formatOperand(term.total));
  if (rest.length) parts.push(`${formatOperand(sum(rest.map((term) => term.total)))} from ${rest.length} more channels`);
  const bias = view.arrays.bias?.[cell.channel];
  if (bias !== undefined) parts.push(`bias ${formatOperand(bias)}`);
  const total = formatNumber(sum(terms.map((term) => term.total)) + (bias ?? 0));
  const result = createElement("p", "result", `${parts.join(" + ")} = `, createElement("span", "total", total));
  const { activation } = view.window;
  if (activation === "linear") result.lastChild.replaceChildren(createElement("b", "", total));
  else result.append(`, and ${activation} gives `, createElement("b", "", formatNumber(getValue(view, cell))));
  const more = rest.length ? [createElement("button", "", `Show all ${terms.length} channels`)] : [];
  return [Object.assign(createElement("div", "terms", ...figures), { tabIndex: showAll ? 0 : -1 }), result, ...more];
}
