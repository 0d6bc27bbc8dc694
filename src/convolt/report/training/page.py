"""Assemble `report.html` from the task's section and the common sections."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from convolt.data import DuplicatePair
from convolt.evaluation.metrics import SplitPredictions
from convolt.report import charts, image_encoding
from convolt.report.formatting import format_setting, redact_paths
from convolt.report.page import Array, render_template
from convolt.report.training.classification import build_classification_section
from convolt.report.training.findings import Finding
from convolt.report.training.reconstruction import build_reconstruction_section
from convolt.report.training.regression import build_regression_section
from convolt.report.training.sample_previews import (
    PREVIEW_SIZE,
    EvaluationResults,
    SamplePreview,
    build_sample_preview,
)
from convolt.runs.metadata import RunMetadata

_SECTION_BUILDERS = {
    "classify": build_classification_section,
    "regress": build_regression_section,
    "reconstruct": build_reconstruction_section,
}
_FINGERPRINT_DIGITS = 12
_MAX_GALLERY_TILES = 128
# A column with more than this fraction of the total importance suggests target leakage.
_LEAKAGE_IMPORTANCE_FRACTION = 0.8


def render_training_report(
    run: RunMetadata,
    model: Any,
    splits: Mapping[str, SplitPredictions],
    images: bool = True,
    duplicates: Sequence[DuplicatePair] = (),
    galleries: Mapping[str, Array] | None = None,
) -> str:
    """Render the report of `run` as HTML.

    If `images` is false, the page has no pixels or values of any sample. `galleries` maps a title
    to arrays in the shape of the inputs, such as an RBM's filters.
    """
    results = EvaluationResults(splits, images)
    sections = _SECTION_BUILDERS[run.task](run, model, results)
    conflicts = sum(pair.conflicting for pair in duplicates)
    sections["findings"] += _find_data_problems(run, conflicts)
    return render_template(
        f"{run.task}.html",
        title=f"{run.model} on {run.data}",
        run=run,
        settings=_format_settings(run),
        reported_split=results.reported_split,
        has_data=images,
        curves=_build_learning_curves(run),
        duplicate_count=len(duplicates),
        conflicts=conflicts,
        duplicates=[_build_duplicate_previews(pair, images) for pair in duplicates if pair.images],
        galleries={
            title: _build_gallery_tiles(array)
            for title, array in (galleries or {}).items()
            if images
        },
        **sections,
    )


def _format_settings(run: RunMetadata) -> dict[str, str]:
    formatted = {
        name: format_setting(name, value) for name, value in (run.request | run.settings).items()
    }
    if "fingerprint" in formatted:
        formatted["fingerprint"] = formatted.pop("fingerprint")[:_FINGERPRINT_DIGITS]
    return {name: text for name, text in formatted.items() if text != "none"}


def _build_learning_curves(run: RunMetadata) -> list[charts.Chart]:
    curves = [
        charts.build_chart(
            quantity.capitalize(),
            "Epoch",
            [
                charts.build_epoch_series("training", run.history.get(quantity, []), color=1),
                charts.build_epoch_series(
                    "validation", run.history.get(f"val_{quantity}", []), color=0
                ),
            ],
            percent_axes="y" if quantity == "accuracy" else "",
            integer_x=True,
            annotation=(run.best_epoch, "best epoch") if run.best_epoch else None,
        )
        for quantity in ("accuracy", "loss")
    ]
    return [chart for chart in curves if chart]


def _find_data_problems(run: RunMetadata, conflicts: int) -> list[Finding]:
    findings = []
    importances = {column: max(0.0, drop) for column, drop in run.importance.items()}
    if len(importances) > 2 and max(importances.values()) > _LEAKAGE_IMPORTANCE_FRACTION * sum(
        importances.values()
    ):
        text = (
            f"The model depends almost only on “{max(importances, key=importances.__getitem__)}”. "
            "If that column leaks the target, or is unknown at inference, exclude it with --ignore."
        )
        findings.append(Finding("Possible target leakage", text))
    if conflicts:
        pairs = "One pair" if conflicts == 1 else f"{conflicts:,} pairs"
        text = f"{pairs} of matching images, listed under Duplicates, must include a label error."
        findings.append(Finding("Conflicting labels", text))
    return findings


def _build_duplicate_previews(
    pair: DuplicatePair, images: bool
) -> tuple[DuplicatePair, SamplePreview, SamplePreview]:
    first, second = (
        build_sample_preview(redact_paths(name), image)
        if images
        else SamplePreview(redact_paths(name))
        for name, image in zip((pair.first, pair.second), pair.images, strict=True)
    )
    return pair, first, second


def _build_gallery_tiles(array: Array) -> list[SamplePreview]:
    array = np.asarray(array[:_MAX_GALLERY_TILES])
    if not image_encoding.is_image_shape(array.shape[1:]):
        return [
            SamplePreview(
                "",
                image_encoding.encode_heatmaps(array.reshape(1, len(array), -1), 4 * PREVIEW_SIZE),
            )
        ]
    if array.min() >= 0:
        return [build_sample_preview("", tile) for tile in image_encoding.rescale_to_pixels(array)]
    return [
        SamplePreview("", image_encoding.encode_heatmaps(tile.mean(axis=-1)[None], PREVIEW_SIZE))
        for tile in array
    ]
