// Renders each layer's activations, and the cell that the pointer or the arrow keys select.

const { views, palette, classes } = JSON.parse(document.getElementById("data").textContent);
const MAX_OVERLAY_SIZE = 8;
const ARROW_KEY_OFFSETS = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const createTile = (index, className = "") => applyStyle(createElement("span", `tile ${className}`), { "--index": index });

// The image's rows and columns: a feature map, channels over time, or a wrapped vector.
function getGridShape({ layout, shape, count, columns }) {
  if (layout === "maps") return shape.slice(1);
  return layout === "series" ? [count, shape[2]] : [Math.ceil(count / columns), columns];
}

function applyImageStyle(node, view, image = view.image) {
  const [rows, columns] = getGridShape(view);
  return applyStyle(node, {
    "--image": image ? `url(${image})` : "none",
    "--count": view.layout === "maps" ? view.count : 1,
    "--aspect": view.layout === "series" ? clamp(columns / rows, 3, 12) : clamp(columns / rows, 0.25, 16),
  });
}

function positionBox(box, [top, left], [height, width], [rows, columns]) {
  const toPercent = (part, whole) => `${(100 * part) / whole}%`;
  return applyStyle(box, {
    top: toPercent(top, rows), left: toPercent(left, columns),
    height: toPercent(height, rows), width: toPercent(width, columns),
  });
}

function createNumberOverlay(values, [rows, columns]) {
  if (Math.max(rows, columns) > MAX_OVERLAY_SIZE || values.length !== rows * columns) return "";
  const darkTextThreshold = 0.7 * getMaxAbs(values);
  const cells = Array.from(values, (v) => createElement("span", Math.abs(v) > darkTextThreshold ? "dark" : "", formatNumber(v)));
  return applyStyle(createElement("div", "numbers", ...cells), { "--columns": columns });
}

function createGallery(view, name, selectCell) {
  const noun = view.image ? "feature maps" : "filters";
  let caption = view.count < view.shape[0] ? `The first ${view.count} of ${view.shape[0]} ${noun}` : `All ${noun}`;
  if (view.filters && view.image) caption += ", each under its filter";
  if (view.sliced) caption += " (drawn for the input channel where it is strongest)";
  if (view.image) caption += ". Select one";
  const labels = range(view.count).map((channel) => {
    const label = createElement("label", "", ...(view.filters ? [createTile(channel, "filter")] : []));
    if (!view.image) return label;
    const radio = Object.assign(createElement("input", ""), { type: "radio", name, ariaLabel: `Channel ${channel}` });
    radio.onchange = () => selectCell({ channel });
    label.append(createTile(channel), radio);
    return label;
  });
  const group = Object.assign(createElement("div", "gallery", ...labels), { role: "group", ariaLabel: noun });
  if (view.filters) applyStyle(group, { "--filters": `url(${view.filters})` });
  return createElement("div", "", createElement("small", "", `${caption}.`), group);
}

// The input channel of a cell, with its window. For max pooling, all but the argmax is dimmed.
function createInputFigure(view, cell, channel) {
  const { axes, patch: [, rows, columns], kind } = view.window;
  const map = getInputMap(view, channel);
  const argmax = kind === "max" && new Set(range(view.cells[0]).flatMap((y) => range(view.cells[1]).map(
    (x) => findArgmax(map, getTaps(view, { y: y + view.start[0], x: x + view.start[1] })).offset,
  )));
  const scale = getMaxAbs(map) || 1;
  const imageData = new ImageData(columns, rows);
  map.forEach((value, offset) => {
    const intensity = (argmax && !argmax.has(offset) ? 0.25 : 1) * (value / scale || 0);
    imageData.data.set([...palette[Math.round(127 + 127 * intensity)], 255], 4 * offset);
  });
  const canvas = Object.assign(createElement("canvas", ""), { width: columns, height: rows });
  canvas.getContext("2d").putImageData(imageData, 0, 0);
  const corner = [cell.y, cell.x].map((offset, index) => (offset - view.start[index]) * axes[index].stride);
  const box = positionBox(createElement("div", "box"), corner, axes.map(getSpan), [rows, columns]);
  const frame = createElement("div", "map", canvas, createNumberOverlay(map, [rows, columns]), box);
  if (argmax) frame.querySelectorAll(".dark").forEach((node) => {
    node.classList.toggle("dark", argmax.has([...node.parentNode.children].indexOf(node)));
  });
  applyStyle(frame, { "--aspect": clamp(columns / rows, 0.25, 16) });
  const part = view.cells[0] * view.cells[1] < view.shape[1] * view.shape[2] ? "Part of input" : "Input";
  return [frame, createElement("figcaption", "", `${part} channel ${channel}${argmax ? "; dim cells are dropped" : ""}`)];
}

function describeCell(view, { channel, y, x }) {
  const { layout, shape } = view;
  if (view === views.at(-1) && layout === "vector" && shape[0] === classes.length) return classes[channel];
  if (layout === "maps") return `Channel ${channel}, row ${y}, column ${x}`;
  return layout === "series" ? `Unit ${channel} at step ${x}` : `Value ${channel}`;
}

function findMaxCell(view) {
  const { values } = view.arrays;
  const offset = values.reduce((best, value, index) => (value > values[best] ? index : best), 0);
  const [rows, columns] = view.cells;
  const [y, x] = [view.start[0] + (Math.floor(offset / columns) % rows), view.start[1] + (offset % columns)];
  return { channel: Math.floor(offset / (rows * columns)), y, x };
}

function getOutputCaption(view) {
  const visible = view.count < view.shape[0] ? `first ${view.count} of ` : "";
  const description = {
    maps: "Output",
    series: `Steps run to the right, with a row for each of the ${visible}${view.shape[0]} units`,
    vector: `The ${visible}${view.shape[0].toLocaleString("en")} values, row by row`,
  }[view.layout];
  return `${description}. Hover, or use the arrow keys.`;
}

function renderView(root, view, name) {
  const isMaps = view.layout === "maps";
  applyImageStyle(root, view);
  if (view.filters || (isMaps && view.image && view.count > 1)) root.append(createGallery(view, name, selectCell));
  if (!view.image) return;
  for (const key in view.arrays) view.arrays[key] = decodeFloat32(view.arrays[key]);
  if (!view.arrays.values.length) return;

  const grid = getGridShape(view);
  const cell = findMaxCell(view);
  const [outputTile, cursor, numbers] = [createTile(0), createElement("div", "box"), createElement("div", "")];
  const output = Object.assign(createElement("div", "map output", outputTile, numbers, cursor), {
    tabIndex: 0, role: "application", ariaLabel: "Output. The arrow keys select a cell.",
  });
  let caption = getOutputCaption(view);
  if (view.cells[0] * view.cells[1] < view.shape[1] * view.shape[2]) {
    output.append(positionBox(createElement("div", "box block"), view.start, [isMaps ? view.cells[0] : grid[0], view.cells[1]], grid));
    caption += " Values are stored for the dashed block.";
  }
  const input = createElement("figure", view.window?.patch[1] === 1 ? "wide" : "");
  input.hidden = !view.window || view.window.patch[1] * view.window.patch[2] === 1;
  const computation = Object.assign(createElement("div", "computation"), { ariaLive: "polite" });
  const figure = createElement("figure", isMaps ? "" : "wide", output, createElement("figcaption", "", caption));
  root.append(createElement("div", "maps", input, figure), computation);

  if (view.dropped) {
    const box = Object.assign(createElement("input", ""), { type: "checkbox", checked: true });
    box.onchange = () => applyImageStyle(root, view, box.checked ? view.dropped : view.image);
    const percent = Math.round(100 * view.droppedFraction);
    root.prepend(createElement("label", "toggle", box, ` Mask the ${percent}% that one training step would drop`));
    box.onchange();
  }

  const getPosition = () => ({
    maps: [cell.y, cell.x],
    series: [cell.channel, cell.x],
    vector: [Math.floor(cell.channel / grid[1]), cell.channel % grid[1]],
  }[view.layout]);

  function moveSelection(row, column) {
    const clampToBlock = (offset, axis) => clamp(offset, view.start[axis], view.start[axis] + view.cells[axis] - 1);
    const channel = { maps: cell.channel, series: row, vector: row * grid[1] + column }[view.layout];
    const next = { channel: clamp(channel, 0, view.count - 1), y: clampToBlock(row, 0), x: clampToBlock(column, 1) };
    if (Object.keys(next).some((key) => next[key] !== cell[key])) selectCell(next);
  }

  function selectCell(change, showAll = false) {
    Object.assign(cell, change);
    positionBox(cursor, getPosition(), [1, 1], grid);
    if (isMaps) {
      const size = view.cells[0] * view.cells[1];
      applyStyle(outputTile, { "--index": cell.channel });
      numbers.replaceChildren(createNumberOverlay(view.arrays.values.subarray(cell.channel * size, (cell.channel + 1) * size), grid));
    }
    const value = createElement("b", "value", formatNumber(getValue(view, cell)));
    const heading = createElement("p", "address", `${describeCell(view, cell)}: `, value);
    computation.replaceChildren(heading);
    if (!view.window) return;
    const taps = getTaps(view, cell);
    const terms = computeTerms(view, cell, taps);
    const renderComputation = view.window.kind === "convolution" ? renderConvolution : renderPooling;
    computation.append(...renderComputation(view, cell, taps, terms, showAll));
    computation.querySelector("button")?.addEventListener("click", () => {
      selectCell({}, true);
      computation.querySelector(".terms").focus();
    });
    input.replaceChildren(...createInputFigure(view, cell, terms[0].channel));
  }

  output.onpointermove = output.onpointerdown = ({ clientX, clientY }) => {
    const { top, left, height, width } = output.getBoundingClientRect();
    const mapAxis = (fraction, count) => clamp(Math.floor(fraction * count), 0, count - 1);
    moveSelection(mapAxis((clientY - top) / height, grid[0]), mapAxis((clientX - left) / width, grid[1]));
  };
  output.onkeydown = (event) => {
    if (!(event.key in ARROW_KEY_OFFSETS)) return;
    event.preventDefault();
    moveSelection(...getPosition().map((offset, axis) => offset + ARROW_KEY_OFFSETS[event.key][axis]));
  };
  const radio = root.querySelectorAll(".gallery input")[cell.channel];
  if (radio) radio.checked = true;
  selectCell({});
}

const thumbnails = document.querySelectorAll(".layer-graph i");
document.querySelectorAll(".view").forEach((root, layerIndex) => {
  const view = views[layerIndex];
  if (!view.layout) return;
  renderView(root, view, `channel-${layerIndex}`);
  const count = view.layout === "maps" && view.count >= 4 ? 4 : 1;
  const image = view.dropped ?? view.image ?? view.filters;
  if (image) applyImageStyle(thumbnails[layerIndex], view, image).append(...range(count).map((index) => createTile(index)));
});
