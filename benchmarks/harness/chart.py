"""Results as an SVG bar chart: Convolt's speed over the fastest peer's, a bar for each model."""

import math
from html import escape

from benchmarks.harness.results import MEASURES, TITLES, BenchmarkResults

WIDTH, LEFT, RIGHT, TOP, ROW = 760, 130, 230, 62, 24

_STYLE = """
text { font: 13px system-ui, sans-serif; fill: #1f2328 }
.note { fill: #59636e; font-size: 12px }
.paper { fill: #fff } .bar { fill: #1f6feb } line { stroke: #d1d9e0 } .par { stroke: #59636e }
@media (prefers-color-scheme: dark) {
  text { fill: #f0f6fc } .note { fill: #9198a1 } .paper { fill: #0d1117 } line { stroke: #3d444d }
}
"""


def render_svg(results: BenchmarkResults, measure: str) -> str:
    bars = [
        (row, peer, ratio)
        for row in results.measures[measure]
        if (peer := row.get_fastest_peer()) and (ratio := row.get_speedup())
    ]
    if not bars:
        raise ValueError("A chart needs Convolt and at least one peer.")
    longest = math.ceil(max(ratio for *_, ratio in bars))
    scale = (WIDTH - LEFT - RIGHT) / longest
    bottom = TOP + ROW * len(bars)
    title = f"{MEASURES[measure].split(':')[0]}: Convolt's speed over the fastest peer's"
    shapes = [
        f"<title>{escape(title)}</title><style>{_STYLE}</style>",
        '<rect class="paper" width="100%" height="100%"/>',
        _render_text(12, 24, title, 'style="font-size:16px;font-weight:600"'),
        _render_text(12, 44, results.machine, 'class="note"'),
    ]
    for tick in range(1, longest + 1, math.ceil(longest / 10)):
        x = LEFT + tick * scale
        kind = 'class="par" ' if tick == 1 else ""
        shapes.append(f'<line {kind}x1="{x:.1f}" x2="{x:.1f}" y1="{TOP}" y2="{bottom}"/>')
        shapes.append(_render_text(x, bottom + 16, f"{tick}x", 'class="note" text-anchor="middle"'))
    for index, (row, peer, ratio) in enumerate(bars):
        y = TOP + ROW * index
        times = f"{row.get_median('convolt'):.3g} ms; {TITLES[peer]} {row.get_median(peer):.3g}"
        shapes += [
            _render_text(LEFT - 8, y + 16, row.model, 'text-anchor="end"'),
            f'<rect class="bar" x="{LEFT}" y="{y + 4}" width="{ratio * scale:.1f}" height="16"/>',
            _render_text(LEFT + ratio * scale + 6, y + 16, f"{ratio:.1f}x", 'font-weight="600"'),
            _render_text(WIDTH - 12, y + 16, times, 'class="note" text-anchor="end"'),
        ]
    size = f'width="{WIDTH}" viewBox="0 0 {WIDTH} {bottom + 28}"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *shapes, "</svg>\n"])


def _render_text(x: float, y: float, text: str, attributes: str) -> str:
    return f'<text x="{x:.1f}" y="{y}" {attributes}>{escape(text)}</text>'
