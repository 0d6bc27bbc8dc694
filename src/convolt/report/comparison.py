"""The page that compares runs."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from convolt.errors import ConvoltError
from convolt.report import charts
from convolt.report.formatting import (
    format_duration,
    format_number,
    format_percent,
    format_setting,
    redact_paths,
)
from convolt.report.page import Page, render_template
from convolt.report.statistics import compute_wilson_interval
from convolt.runs.metadata import RunMetadata

_METRIC_LABELS = {"accuracy": "accuracy", "balanced_accuracy": "balanced accuracy", "mse": "MSE"}
# Accuracy that exceeds balanced accuracy by more than this is inflated by the majority classes.
_MAX_ACCURACY_GAP = 0.05


@dataclass(frozen=True)
class ComparisonPage(Page):
    """The page, its table with the header row first, and notes on the ranking."""

    table: list[list[str]] = field(repr=False)
    notes: list[str]


def compare_runs(runs: Mapping[str, RunMetadata]) -> ComparisonPage:
    if len({run.task for run in runs.values()}) > 1:
        tasks = ", ".join(f"{name} ({run.task})" for name, run in runs.items())
        raise ConvoltError(f"These runs have different tasks, so no metric compares them: {tasks}.")
    metric = _select_metric(runs)
    splits = [
        split
        for split in ("train", "validation", "test")
        if any(metric in run.metrics.get(split, {}) for run in runs.values())
    ]
    score_headers = [f"{split.capitalize()} {_METRIC_LABELS[metric]}" for split in splits]
    table = [["Run", "Model", "Data", "Parameters", "Epochs", "Time", *score_headers]]
    for name, run in runs.items():
        scores = [run.metrics.get(split, {}).get(metric) for split in splits]
        format_score = format_number if metric == "mse" else format_percent
        table.append(
            [
                name,
                redact_paths(run.model),
                run.data,
                f"{run.parameters:,}",
                str(len(run.history.get("loss", []))),
                format_duration(run.seconds),
                *("-" if score is None else format_score(score) for score in scores),
            ]
        )
    notes = _describe_ranking(runs, metric, splits)
    html = render_template(
        "comparison.html",
        title=" vs ".join(runs) if len(runs) <= 3 else f"{len(runs)} runs",
        table=table,
        notes=notes,
        charts=_build_charts(runs, metric),
        settings=_find_differing_settings(runs),
        has_data=False,
    )
    return ComparisonPage(html, table, notes)


def _select_metric(runs: Mapping[str, RunMetadata]) -> str:
    if any("mse" in metrics for run in runs.values() for metrics in run.metrics.values()):
        return "mse"
    is_imbalanced = any(
        scores["accuracy"] - scores["balanced_accuracy"] > _MAX_ACCURACY_GAP
        for run in runs.values()
        for scores in run.metrics.values()
        if "balanced_accuracy" in scores
    )
    return "balanced_accuracy" if is_imbalanced else "accuracy"


def _describe_ranking(runs: Mapping[str, RunMetadata], metric: str, splits: list[str]) -> list[str]:
    if len({(run.data, tuple(run.classes), *run.samples.items()) for run in runs.values()}) > 1:
        return [
            "These runs used different data or splits, so their metrics do not rank the models."
        ]
    shared = [s for s in splits if all(metric in run.metrics.get(s, {}) for run in runs.values())]
    if len(runs) < 2 or not shared or shared[-1] == "train":
        return []
    split = shared[-1]
    scores = {name: run.metrics[split][metric] for name, run in runs.items()}
    best, second, *_ = sorted(scores, key=scores.__getitem__, reverse=metric != "mse")
    if metric == "mse":
        return [f"{best} has the lowest {split} error."]
    if scores[best] == scores[second]:
        return [f"{best} and {second} tie on {split} {_METRIC_LABELS[metric]}."]
    note = (
        f"{best} has the best {split} {_METRIC_LABELS[metric]}: "
        f"{format_percent(scores[best])}, against {format_percent(scores[second])} for {second}."
    )
    count = runs[best].samples.get(split)
    if metric == "balanced_accuracy":
        note += " The classes are imbalanced, so accuracy would hide the minority classes."
    elif count:
        (lower_bound, _), (_, upper_bound) = (
            compute_wilson_interval(scores[run], count) for run in (best, second)
        )
        if lower_bound <= upper_bound:
            note += f" On {count:,} samples their 95% intervals overlap, so it may be chance."
    return [note]


def _build_charts(runs: Mapping[str, RunMetadata], metric: str) -> list[charts.Chart]:
    split = "val_" if all("val_loss" in run.history for run in runs.values()) else ""
    prefix = "Validation" if split else "Training"
    built_charts = []
    for quantity in ("accuracy", "loss"):
        curves = [
            charts.build_epoch_series(name, run.history.get(split + quantity, []), color)
            for color, (name, run) in enumerate(runs.items())
        ]
        percent_axes = "y" if quantity == "accuracy" else ""
        built_charts.append(
            charts.build_chart(
                f"{prefix} {quantity}", "Epoch", curves, percent_axes=percent_axes, integer_x=True
            )
        )
        if quantity == ("loss" if metric == "mse" else "accuracy"):
            time_series = [
                charts.ChartSeries(curve.name, np.cumsum(seconds), curve.y, curve.color)
                for curve, run in zip(curves, runs.values(), strict=True)
                if len(seconds := run.history.get("seconds", [])) == len(curve.y)
            ]
            title = f"{prefix} {quantity} by training time"
            built_charts.append(
                charts.build_chart(
                    title, "Seconds of training", time_series, percent_axes=percent_axes
                )
            )
    return [chart for chart in built_charts if chart]


def _find_differing_settings(runs: Mapping[str, RunMetadata]) -> dict[str, list[str]]:
    names = dict.fromkeys(name for run in runs.values() for name in run.settings)
    # The temperature is fitted, not chosen, so it always differs.
    names.pop("temperature", None)
    values = {n: [format_setting(n, run.settings.get(n)) for run in runs.values()] for n in names}
    return {name: row for name, row in values.items() if len(set(row)) > 1}
