// The arithmetic of one output cell. explorer/activation_views.py defines the array layouts.

function decodeFloat32(text) {
  return new Float32Array(Uint8Array.from(atob(text), (c) => c.charCodeAt(0)).buffer);
}

// Values with at most two decimals are exact; others have two or three significant digits.
function formatNumber(value) {
  const rounded = Number(value.toFixed(2));
  if (Math.abs(value - rounded) <= 1e-6 * Math.abs(value)) return String(rounded);
  if (Math.abs(value) < 1e-3) return value.toExponential(1);
  if (Math.abs(value) < 0.1) return value.toFixed(Math.abs(value) < 0.01 ? 4 : 3);
  return Math.abs(value) >= 1000 ? value.toFixed(0) : String(Number(value.toPrecision(3)));
}

const sum = (values) => values.reduce((total, value) => total + value, 0);
const getMaxAbs = (values) => values.reduce((largest, value) => Math.max(largest, Math.abs(value) || 0), 0);
const range = (count) => Array.from({ length: count }, (_, index) => index);
const getSpan = (axis) => (axis.size - 1) * axis.dilation + 1;

function getValue(view, { channel, y, x }) {
  const [rows, columns] = view.cells;
  return view.arrays.values[(channel * rows + y - view.start[0]) * columns + x - view.start[1]];
}

// Each kernel tap's offset in the stored patch, and whether it reads input rather than padding.
function getTaps(view, { y, x }) {
  const { axes, input, patch } = view.window;
  const mapAxis = (index, cell) => range(axes[index].size).map((tap) => {
    const { stride, dilation, padding, input_dilation: inputDilation } = axes[index];
    const padded = cell * stride + tap * dilation;
    const source = (padded - padding) / inputDilation;
    const isInput = Number.isInteger(source) && source >= 0 && source < input[index + 1];
    return { offset: padded - view.start[index] * stride, isInput };
  });
  return mapAxis(0, y).flatMap((row) => mapAxis(1, x).map((column) => (
    { offset: row.offset * patch[2] + column.offset, isInput: row.isInput && column.isInput }
  )));
}

function getInputMap(view, channel) {
  const [, rows, columns] = view.window.patch;
  return view.arrays.patch.subarray(channel * rows * columns, (channel + 1) * rows * columns);
}

// The argmax tap of a max-pooling window, excluding padding.
function findArgmax(map, taps) {
  return taps.filter((tap) => tap.isInput).reduce((a, b) => (map[b.offset] > map[a.offset] ? b : a));
}

// One term for each input channel that the cell reads, the largest contribution first.
function computeTerms(view, cell, taps) {
  const { depth, filtersPerGroup } = view.window;
  const first = Math.floor(cell.channel / filtersPerGroup) * depth;
  return range(depth).map((offset) => {
    const map = getInputMap(view, first + offset);
    const values = taps.map((tap) => map[tap.offset]);
    const from = (cell.channel * depth + offset) * taps.length;
    const weights = view.arrays.weights?.subarray(from, from + taps.length);
    const total = sum(weights ? values.map((value, tap) => value * weights[tap]) : values);
    return { channel: first + offset, values, weights, total };
  }).sort((a, b) => Math.abs(b.total) - Math.abs(a.total));
}
