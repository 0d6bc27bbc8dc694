"""The regression section: error metrics, a scatter plot and the largest residuals."""

import math
from typing import Any

import numpy as np

from convolt.report import charts
from convolt.report.formatting import format_number
from convolt.report.statistics import compute_mean_interval
from convolt.report.training.findings import Finding, SummaryMetric, diagnose_mse
from convolt.report.training.sample_previews import EvaluationResults
from convolt.runs.metadata import RunMetadata

_MAX_POINTS = 2000
_MAX_LISTED_ERRORS = 10
_MIN_SAMPLE_COUNT = 100


def build_regression_section(
    metadata: RunMetadata, model: Any, results: EvaluationResults
) -> dict[str, Any]:
    name = results.reported_split
    predictions = results.splits[name]
    true, predicted = (
        predictions.targets.astype(float).ravel(),
        predictions.outputs.astype(float).ravel(),
    )
    errors = predicted - true
    low, high = map(math.sqrt, compute_mean_interval(errors**2))
    baseline = math.sqrt(np.mean((true - results.splits["train"].targets.mean()) ** 2))
    summary_metrics = [
        SummaryMetric(
            f"{name.capitalize()} error (RMSE)",
            format_number(math.sqrt(np.mean(errors**2))),
            f"95% interval {format_number(low)} to {format_number(high)}, "
            f"from {len(true):,} samples",
        ),
        SummaryMetric("Baseline", format_number(baseline), "always predicting the training mean"),
        SummaryMetric("Mean absolute error", format_number(np.abs(errors).mean())),
    ]
    if "r2" in metadata.metrics[name]:
        summary_metrics.append(
            SummaryMetric("R²", f"{metadata.metrics[name]['r2']:.3f}", "1 is perfect")
        )
    findings = list(diagnose_mse(metadata, name))
    if high >= baseline:
        text = "The model is not clearly better than always predicting the mean."
        findings.insert(0, Finding("No better than the baseline", text))
    if len(true) < _MIN_SAMPLE_COUNT:
        text = f"There are only {len(true)} {name} samples, so these metrics are imprecise."
        findings.append(Finding("Too little evaluation data", text))

    subsample = slice(None, None, -(-len(true) // _MAX_POINTS))
    # Tick labels have too few digits to show variation beside a large offset.
    offset = metadata.preprocessing.get("target_offset", 0.0)
    suffix = f" minus {offset:.15g}" if offset else ""
    limits = [true.min() - offset, true.max() - offset]
    series = [
        charts.ChartSeries(
            name, true[subsample] - offset, predicted[subsample] - offset, line=False
        ),
        charts.ChartSeries("perfect", limits, limits, color=7, dashed=True),
    ]
    # Both disclose values of the data.
    scatter, largest = None, []
    if results.show_samples:
        scatter = charts.build_chart(f"Predicted value{suffix}", f"True value{suffix}", series)
        rows = np.argsort(-np.abs(errors), kind="stable")[:_MAX_LISTED_ERRORS]
        format_value = "{:,.12g}".format if offset else format_number
        largest = [
            (
                results.build_preview(name, row).name,
                format_value(true[row]),
                format_value(predicted[row]),
            )
            for row in rows
        ]
    return {
        "summary_metrics": summary_metrics,
        "findings": findings,
        "scatter": scatter,
        "largest": largest,
    }
