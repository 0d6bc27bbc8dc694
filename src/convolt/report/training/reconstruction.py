"""The reconstruction section: a comparison with PCA, and a plot of the latent space."""

from typing import Any

import numpy as np

from convolt.errors import ConvoltError
from convolt.evaluation.inference import run_model
from convolt.models.adapters import extract_encoder
from convolt.report import charts
from convolt.report.formatting import format_number
from convolt.report.page import Array
from convolt.report.statistics import compute_principal_axes
from convolt.report.training.findings import Finding, SummaryMetric, diagnose_mse
from convolt.report.training.sample_previews import EvaluationResults, build_sample_preview
from convolt.runs.metadata import RunMetadata

_MAX_PREVIEWS = 10
_MAX_POINTS = 1000
_MAX_COLORS = 10


def build_reconstruction_section(
    metadata: RunMetadata, model: Any, results: EvaluationResults
) -> dict[str, Any]:
    name = results.reported_split
    predictions, train = results.splits[name], results.splits["train"]
    inputs = results.get_inputs(name, range(len(predictions.targets))).astype(np.float32)
    latent_size = int(metadata.settings.get("latent") or 32)
    is_image = metadata.preprocessing["kind"] == "images"
    # Errors are of pixels from 0 to 1, or of standardised columns.
    scale = 255 if is_image else train.targets.reshape(-1, inputs.shape[-1]).std(axis=0)
    scale = np.where(scale > 0, scale, 1).astype(np.float32)
    mean, axes = compute_principal_axes(_flatten_samples(train.targets / scale), latent_size)
    pca_outputs = (mean + (_flatten_samples(inputs / scale) - mean) @ axes.T @ axes).reshape(
        inputs.shape
    ) * scale
    model_mse, pca_mse = (
        np.mean(((x - predictions.targets) / scale) ** 2)
        for x in (predictions.outputs, pca_outputs)
    )

    unit = "pixels from 0 to 1" if is_image else "standardised values"
    summary_metrics = [
        SummaryMetric(
            f"{name.capitalize()} error (MSE)", format_number(metadata.metrics[name]["mse"]), unit
        ),
        SummaryMetric(
            f"PCA with {len(axes)} components",
            format_number(pca_mse),
            f"fitted to {len(train.targets):,} samples, evaluated on {len(inputs):,}",
        ),
    ]
    if "psnr" in metadata.metrics[name]:
        summary_metrics.append(
            SummaryMetric("PSNR", f"{metadata.metrics[name]['psnr']:.1f} dB", "higher is better")
        )
    text = (
        f"On the same samples, the model's MSE is {format_number(model_mse)} "
        f"and PCA's is {format_number(pca_mse)}."
    )
    is_better = model_mse < pca_mse
    comparison = Finding("Better than PCA" if is_better else "No better than PCA", text, is_better)

    rows = {
        "Original": predictions.targets,
        "Noisy": inputs,
        "Model": predictions.outputs,
        "PCA": pca_outputs,
    }
    if not metadata.settings.get("noise"):
        del rows["Noisy"]
    preview_rows = {
        title: [build_sample_preview(title, sample) for sample in samples[:_MAX_PREVIEWS]]
        for title, samples in rows.items()
    }
    values = {title: samples[:3] for title, samples in rows.items()}
    return {
        "summary_metrics": summary_metrics,
        "findings": [comparison, *diagnose_mse(metadata, name)],
        "preview_rows": preview_rows if results.show_samples and inputs.ndim > 2 else {},
        "values": values if results.show_samples and inputs.ndim == 2 else {},
        "latent_chart": _build_latent_chart(
            model, inputs[:_MAX_POINTS], predictions.labels, metadata.classes
        ),
    }


def _flatten_samples(samples: Array) -> Array:
    return samples.reshape(len(samples), -1)


def _build_latent_chart(
    model: Any, inputs: Array, labels: Array | None, classes: list[str]
) -> charts.Chart | None:
    try:
        codes = run_model(extract_encoder(model), inputs)
    except ConvoltError:
        # The latent layer of a subclassed model cannot be located.
        return None
    if not np.isfinite(codes).all():
        return None
    mean, axes = compute_principal_axes(codes, 2)
    points = np.pad((codes - mean) @ axes.T, ((0, 0), (0, 2 - len(axes))))
    groups = {"samples": points}
    if labels is not None and 0 < len(classes) <= _MAX_COLORS:
        groups = {
            name: points[labels[: len(points)] == label] for label, name in enumerate(classes)
        }
    series = [
        charts.ChartSeries(name, group[:, 0], group[:, 1], color, line=False)
        for color, (name, group) in enumerate(groups.items())
    ]
    return charts.build_chart("Second principal component", "First principal component", series)
