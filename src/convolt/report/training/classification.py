"""The classification section: per-class metrics, confusion matrix and likely label errors."""

from typing import Any, NamedTuple

import numpy as np

from convolt.evaluation.metrics import SplitPredictions
from convolt.report import charts, image_encoding
from convolt.report.gradcam import compute_grad_cam
from convolt.report.page import Array
from convolt.report.training.findings import summarize_classification
from convolt.report.training.sample_previews import PREVIEW_SIZE, EvaluationResults, SamplePreview
from convolt.runs.metadata import RunMetadata

_MAX_MATRIX_CLASSES = 20
# The total over all cells. A preview takes at most about 8 kB, which bounds the page size.
_MAX_MATRIX_PREVIEWS = 640
_MAX_PREVIEWS_PER_CELL = 15
_MAX_MISCLASSIFICATIONS = 12
_MAX_LABEL_ERRORS = 18
_CONFIDENCE_THRESHOLDS = 0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99


class PredictionPreview(NamedTuple):
    sample: SamplePreview
    label: str
    predicted: str
    confidence: float
    overlay: str | None = None


class ClassScore(NamedTuple):
    name: str
    samples: int
    precision: float | None
    recall: float | None


class ConfusionCell(NamedTuple):
    samples: int
    # The count relative to the row's total on the diagonal, else to the largest off-diagonal count.
    intensity: float
    previews: list[PredictionPreview]


def build_classification_section(
    metadata: RunMetadata, model: Any, results: EvaluationResults
) -> dict[str, Any]:
    predictions = results.splits[results.reported_split]
    predicted, classes = predictions.outputs.argmax(axis=1), metadata.classes
    summary_metrics, findings = summarize_classification(metadata, results)
    class_indices = _select_confused_classes(predictions.targets, predicted, len(classes))
    # The threshold is a hyperparameter, so it must not be selected on test data.
    threshold_split = "validation" if "validation" in results.splits else results.reported_split
    return {
        "summary_metrics": summary_metrics,
        "findings": findings,
        "class_scores": _compute_class_scores(predictions.targets, predicted, classes),
        "matrix_classes": [classes[index] for index in class_indices],
        "matrix": _build_confusion_matrix(results, classes, class_indices),
        "misclassifications": _find_misclassifications(model, results, classes),
        "label_errors": _find_label_errors(results, classes),
        "threshold_split": threshold_split,
        "thresholds": _evaluate_thresholds(results.splits[threshold_split]),
        "coverage": _build_coverage_chart(results.splits[threshold_split], threshold_split),
    }


def _build_prediction_preview(
    results: EvaluationResults, split: str, row: int, classes: list[str]
) -> PredictionPreview:
    predictions = results.splits[split]
    output = predictions.outputs[row]
    label, predicted = classes[predictions.targets[row]], classes[output.argmax()]
    return PredictionPreview(
        results.build_preview(split, row), label, predicted, float(output.max())
    )


def _compute_class_scores(labels: Array, predicted: Array, classes: list[str]) -> list[ClassScore]:
    true_positives, predicted_counts, supports = (
        np.bincount(values, minlength=len(classes)).tolist()
        for values in (labels[labels == predicted], predicted, labels)
    )
    return [
        ClassScore(
            name,
            total,
            correct / predicted_count if predicted_count else None,
            correct / total if total else None,
        )
        for name, correct, predicted_count, total in zip(
            classes, true_positives, predicted_counts, supports, strict=True
        )
    ]


def _select_confused_classes(labels: Array, predicted: Array, class_count: int) -> Array:
    wrong = labels != predicted
    error_counts = np.bincount(
        np.concatenate([labels[wrong], predicted[wrong]]), minlength=class_count
    )
    return np.sort(np.argsort(-error_counts, kind="stable")[:_MAX_MATRIX_CLASSES])


def _build_confusion_matrix(
    results: EvaluationResults, classes: list[str], class_indices: Array
) -> list[list[ConfusionCell]]:
    predictions = results.splits[results.reported_split]
    order = np.argsort(-predictions.outputs.max(axis=1), kind="stable")
    labels, predicted = predictions.targets[order], predictions.outputs.argmax(axis=1)[order]
    members = {
        (a, b): order[(labels == a) & (predicted == b)]
        for a in class_indices
        for b in class_indices
    }
    nonempty_count = sum(len(rows) > 0 for rows in members.values())
    max_previews = min(_MAX_PREVIEWS_PER_CELL, _MAX_MATRIX_PREVIEWS // max(1, nonempty_count))
    max_error_count = max(len(rows) for (a, b), rows in members.items() if a != b)

    def build_cell(label: int, prediction: int) -> ConfusionCell:
        rows = members[label, prediction]
        max_count = int((labels == label).sum()) if label == prediction else max_error_count
        previews = [
            _build_prediction_preview(results, results.reported_split, row, classes)
            for row in rows[:max_previews]
        ]
        return ConfusionCell(len(rows), len(rows) / max(1, max_count), previews)

    return [
        [build_cell(label, prediction) for prediction in class_indices] for label in class_indices
    ]


def _find_misclassifications(
    model: Any, results: EvaluationResults, classes: list[str]
) -> list[PredictionPreview]:
    predictions = results.splits[results.reported_split]
    wrong = np.flatnonzero(~predictions.is_correct)
    rows = wrong[
        np.argsort(-predictions.outputs[wrong].max(axis=1), kind="stable")[:_MAX_MISCLASSIFICATIONS]
    ]
    previews = [
        _build_prediction_preview(results, results.reported_split, row, classes) for row in rows
    ]
    if not (previews and previews[0].sample.image):
        return previews
    images = results.get_inputs(results.reported_split, rows)
    heatmaps = compute_grad_cam(model, images, predictions.outputs[rows].argmax(axis=1))
    if heatmaps is None:
        return previews
    return [
        preview._replace(
            overlay=image_encoding.encode_heatmap_overlay(image, heatmap, PREVIEW_SIZE)
        )
        for preview, image, heatmap in zip(previews, images, heatmaps, strict=True)
    ]


def _find_label_errors(results: EvaluationResults, classes: list[str]) -> list[PredictionPreview]:
    """Samples predicted as another class with more than that class's mean self-confidence."""
    candidates = []
    for name, split in results.splits.items():
        self_confidence = split.outputs[np.arange(len(split.targets)), split.targets]
        counts = np.bincount(split.targets, minlength=len(classes))
        mean_confidence = np.bincount(split.targets, self_confidence, len(classes)) / np.maximum(
            counts, 1
        )
        predicted, confidence = split.outputs.argmax(axis=1), split.outputs.max(axis=1)
        # A low-confidence prediction is no evidence of a label error.
        is_confident = confidence >= np.maximum(mean_confidence[predicted], 0.8)
        # Exclude classes that the model has not learned, or all of a rare class would be flagged.
        is_learned = mean_confidence[split.targets] >= 0.5
        rows = np.flatnonzero((predicted != split.targets) & is_confident & is_learned)
        # A disagreement on a sample that the model was trained on is stronger evidence.
        candidates += [
            (name != "train", float(self_confidence[row]), name, int(row)) for row in rows
        ]
    return [
        _build_prediction_preview(results, name, row, classes)
        for *_, name, row in sorted(candidates)[:_MAX_LABEL_ERRORS]
    ]


def _evaluate_thresholds(split: SplitPredictions) -> list[tuple[float, float, float | None]]:
    """For each confidence threshold, the coverage and the accuracy of the accepted predictions."""
    is_correct, confidence = split.is_correct, split.outputs.max(axis=1)
    accepted = [confidence >= threshold for threshold in _CONFIDENCE_THRESHOLDS]
    return [
        (threshold, float(rows.mean()), float(is_correct[rows].mean()) if rows.any() else None)
        for threshold, rows in zip(_CONFIDENCE_THRESHOLDS, accepted, strict=True)
    ]


def _build_coverage_chart(split: SplitPredictions, name: str) -> charts.Chart | None:
    order = np.argsort(-split.outputs.max(axis=1), kind="stable")
    correct_counts = np.cumsum(split.is_correct[order])
    accepted_counts = np.unique(np.ceil(np.linspace(0.05, 1, 96) * len(order)).astype(int))
    curve = charts.ChartSeries(
        name, accepted_counts / len(order), correct_counts[accepted_counts - 1] / accepted_counts
    )
    return charts.build_chart("Accuracy", "Coverage", [curve], percent_axes="xy")
