"""Results as Markdown."""

import itertools
import statistics
from collections.abc import Iterable, Sequence

from benchmarks.harness.results import MEASURES, TITLES, BenchmarkResults, ModelResult

_BASELINES = {"Fastest peer": None, "Keras/JAX": "keras-jax", "ONNX Runtime": "onnxruntime"}


def format_markdown(results: BenchmarkResults) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    parts = [f"{results.machine}; {versions}. Medians, ± half the range."]
    for measure, rows in results.measures.items():
        parts += f"**{MEASURES[measure]}**", _format_table(rows, with_ratios=measure != "startup")
    return "\n\n".join(parts)


def _format_table(rows: Sequence[ModelResult], with_ratios: bool) -> str:
    names = list(rows[0].samples)
    baselines = {
        title: baseline
        for title, baseline in _BASELINES.items()
        if with_ratios and rows[0].get_speedup(baseline)
    }
    titles = [TITLES[name] for name in names] + [f"{title} ÷ Convolt" for title in baselines]
    lines = [format_row(["Model", *titles]), format_row(["---", *["---:"] * len(titles)])]
    for group, grouped in itertools.groupby(rows, lambda row: row.group):
        members = list(grouped)
        ratios = [
            [row.get_speedup(baseline) or 0.0 for baseline in baselines.values()] for row in members
        ]
        for row, row_ratios in zip(members, ratios, strict=True):
            cells = [format_measurement(row, name) for name in names] + [
                f"{ratio:.2f}" for ratio in row_ratios
            ]
            lines.append(format_row([f"`{row.model}`", *cells]))
        if baselines and len(members) > 1:
            for label, summary in (("geometric mean", statistics.geometric_mean), ("worst", min)):
                cells = [f"**{summary(column):.2f}**" for column in zip(*ratios, strict=True)]
                lines.append(format_row([f"**{group}: {label}**", *[""] * len(names), *cells]))
    return "\n".join(lines)


def format_measurement(row: ModelResult, name: str) -> str:
    median = row.get_median(name)
    digits = f"{median:.0f}" if median >= 100 else f"{median:#.3g}"
    return (
        f"{digits} ±{row.get_relative_half_range(name):.0%}"
        if len(row.samples[name]) > 1
        else digits
    )


def format_row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"
