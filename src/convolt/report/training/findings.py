"""The report's summary: the main metrics, and heuristic findings that interpret them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from convolt.evaluation.metrics import (
    SplitPredictions,
    compute_average_precision,
    compute_class_recalls,
)
from convolt.report.formatting import format_number, format_percent
from convolt.report.statistics import compute_wilson_interval
from convolt.report.training.sample_previews import EvaluationResults
from convolt.runs.metadata import RunMetadata
from convolt.tasks.classification import compute_class_weights

# Thresholds for findings about accuracy.
_MAX_GENERALIZATION_GAP = 0.05
_MAX_INTERVAL_WIDTH = 0.06
_MIN_TRAINING_SCORE = 0.9
_MIN_CLASS_SIZE = 50
# The threshold for overfitting, as held-out MSE over training MSE.
_MAX_MSE_RATIO = 1.5


class SummaryMetric(NamedTuple):
    name: str
    value: str
    remark: str = ""


class Finding(NamedTuple):
    heading: str
    text: str
    is_good: bool = False


def summarize_classification(
    metadata: RunMetadata, results: EvaluationResults
) -> tuple[list[SummaryMetric], list[Finding]]:
    name, classes = results.reported_split, metadata.classes
    predictions, train = results.splits[name], results.splits.get("train", results.splits[name])
    counts = np.bincount(train.targets, minlength=len(classes))
    # Oversampling can balance the training data, but never the validation data.
    if len(classes) == 2 and "validation" in results.splits:
        source, real_labels = "validation", results.splits["validation"].targets
    else:
        source, real_labels = "training", train.targets
    fractions = np.bincount(real_labels, minlength=len(classes)) / len(real_labels)
    majority_class = fractions.argmax()
    accuracy, count = float(predictions.is_correct.mean()), len(predictions.targets)
    low, high = compute_wilson_interval(accuracy, count)
    baseline = float(np.mean(predictions.targets == majority_class))
    summary_metrics = [
        SummaryMetric(
            f"{name.capitalize()} accuracy",
            format_percent(accuracy),
            _format_interval(accuracy, count),
        ),
        SummaryMetric(
            "Majority baseline",
            format_percent(baseline),
            f"always predicting “{classes[majority_class]}”",
        ),
    ]
    findings = []
    is_imbalanced = compute_class_weights(real_labels, len(classes)) is not None
    if is_imbalanced:
        summary_metrics = (
            _summarize_minority_class(name, predictions, classes, int(fractions.argmin()))
            + summary_metrics
        )
        text = (
            f"“{classes[majority_class]}” is {format_percent(fractions.max())} of the {source} "
            f"data and “{classes[fractions.argmin()]}” is {format_percent(fractions.min())}, so "
            "recall is more informative than accuracy."
        )
        findings.append(Finding("Imbalanced classes", text))
    elif low <= baseline:
        text = "The model is not clearly better than always predicting the majority class."
        findings.append(Finding("No better than the baseline", text))

    findings += _diagnose_generalization(metadata, results, is_imbalanced)
    if name != "train" and high - low > _MAX_INTERVAL_WIDTH:
        text = (
            f"With {count:,} {name} samples, the true accuracy could be anywhere from "
            f"{format_percent(low)} to {format_percent(high)}. Four times as many would halve "
            "that range."
        )
        findings.append(Finding("Too little evaluation data", text))
    # A subsample of the training rows would make every class look smaller than it is.
    min_class_size = counts.min() * metadata.samples.get("train", counts.sum()) / counts.sum()
    if min_class_size < _MIN_CLASS_SIZE:
        text = f"“{classes[counts.argmin()]}” has only {min_class_size:.0f} training samples."
        findings.append(Finding("Too little training data", text))
    return summary_metrics, findings


def diagnose_mse(metadata: RunMetadata, split_name: str) -> Iterator[Finding]:
    """Findings for a model whose metric is the mean squared error."""
    if split_name == "train":
        yield _NO_HELD_OUT_DATA
        return
    training_mse, held_out_mse = (metadata.metrics[split]["mse"] for split in ("train", split_name))
    if held_out_mse > _MAX_MSE_RATIO * training_mse:
        text = (
            f"The mean squared error is {format_number(training_mse)} on training data and "
            f"{format_number(held_out_mse)} on {split_name} data. {_OVERFIT_ADVICE}"
        )
        yield Finding("Overfitting", text)
    else:
        text = f"The error on {split_name} data is not much above that on training data."
        yield Finding("No sign of overfitting", text, is_good=True)
    yield from _diagnose_learning_curve(metadata)


_NO_HELD_OUT_DATA = Finding(
    "No held-out data",
    "These metrics are measured on training data, so expect worse ones on new data. "
    "Give --test, or a --validation fraction above 0.",
)
_OVERFIT_ADVICE = (
    "More data, more augmentation or dropout, or a smaller model would narrow the gap."
)


def _diagnose_generalization(
    metadata: RunMetadata, results: EvaluationResults, balanced: bool
) -> Iterator[Finding]:
    if results.reported_split == "train":
        yield _NO_HELD_OUT_DATA
        return
    metric = "balanced accuracy" if balanced else "accuracy"
    scores = {split: _compute_score(rows, balanced) for split, rows in results.splits.items()}
    # Validation data has the training distribution; test data may not.
    held_out = "validation" if "validation" in scores else "test"
    training_score, held_out_score = scores.get("train", scores[held_out]), scores[held_out]
    summary = (
        f"{metric.capitalize()} is {format_percent(training_score)} on training data "
        f"and {format_percent(held_out_score)} on {held_out} data."
    )
    margin = _compute_error_margin(results.splits[held_out], balanced)
    if training_score - held_out_score > max(_MAX_GENERALIZATION_GAP, margin):
        text = f"{summary} The model generalizes poorly. {_OVERFIT_ADVICE}"
        yield Finding("Overfitting", text)
    elif training_score < _MIN_TRAINING_SCORE:
        text = (
            f"{summary} The model misclassifies even training samples. More epochs or a larger "
            "model should help, unless the classes truly overlap."
        )
        yield Finding("Underfitting", text)
    elif training_score - held_out_score > _MAX_GENERALIZATION_GAP:
        text = f"{summary} With so few {held_out} samples, a gap of that size may be chance."
        yield Finding("Possible overfitting", text)
    else:
        yield Finding(
            "A good fit", f"{summary} That is neither overfitting nor underfitting.", True
        )
    if held_out != results.reported_split:
        test_count = len(results.splits["test"].targets)
        _, upper_bound = compute_wilson_interval(scores["test"], test_count)
        if (
            held_out_score - scores["test"] > _MAX_GENERALIZATION_GAP
            and held_out_score > upper_bound
        ):
            text = (
                f"Its {metric} is {format_percent(scores['test'])}, against "
                f"{format_percent(held_out_score)} on validation data. "
                "The cause may be distribution shift, or data leakage: near "
                "duplicates of training samples in the validation data, which --group prevents."
            )
            yield Finding("Harder test data", text)
    yield from _diagnose_learning_curve(metadata)


def _diagnose_learning_curve(metadata: RunMetadata) -> Iterator[Finding]:
    losses = np.array(metadata.history.get("val_loss", []), float)
    if len(losses) < 2 or not np.isfinite(losses).all():
        return
    if losses[-1] > 1.1 * losses.min() and metadata.best_epoch < len(losses):
        text = (
            f"Validation loss was lowest after epoch {losses.argmin() + 1} of {len(losses)}, and "
            f"then rose. The weights of epoch {metadata.best_epoch} were kept."
        )
        yield Finding("The last epochs did not help", text)
    elif losses[-1] < 0.95 * losses[:-1].min():
        text = "Validation loss was still falling in the last epoch, so more epochs may help."
        yield Finding("Not converged", text, is_good=True)


def _summarize_minority_class(
    name: str, predictions: SplitPredictions, classes: list[str], minority_class: int
) -> list[SummaryMetric]:
    present = np.unique(predictions.targets)
    if len(classes) == 2 and minority_class in present:
        is_positive = predictions.targets == minority_class
        recall = float(predictions.is_correct[is_positive].mean())
        precision = compute_average_precision(predictions.outputs[:, minority_class], is_positive)
        heading = f"{name.capitalize()} recall of “{classes[minority_class]}”"
        chance = f"chance level is {format_percent(is_positive.mean())}"
        return [
            SummaryMetric(
                heading, format_percent(recall), _format_interval(recall, int(is_positive.sum()))
            ),
            SummaryMetric("Average precision", format_percent(precision), chance),
        ]
    precisions = [
        compute_average_precision(predictions.outputs[:, c], predictions.targets == c)
        for c in present
    ]
    precision = float(np.mean(precisions))
    chance = f"mean over classes; chance level is {format_percent(1 / len(present))}"
    return [
        SummaryMetric(
            f"{name.capitalize()} recall", format_percent(_compute_score(predictions, True)), chance
        ),
        SummaryMetric("Average precision", format_percent(precision), chance),
    ]


def _format_interval(proportion: float, count: int) -> str:
    low, high = compute_wilson_interval(proportion, count)
    return f"95% interval {format_percent(low)} to {format_percent(high)}, from {count:,} samples"


def _compute_score(split: SplitPredictions, balanced: bool) -> float:
    scores = (
        compute_class_recalls(split.is_correct, split.targets)[0] if balanced else split.is_correct
    )
    return float(scores.mean())


def _compute_error_margin(split: SplitPredictions, balanced: bool) -> float:
    """Two standard errors of `_compute_score`."""
    if not balanced:
        return 2 * float(split.is_correct.std() / np.sqrt(len(split.targets)))
    recalls, counts = compute_class_recalls(split.is_correct, split.targets)
    return 2 * float(np.sqrt(np.sum(recalls * (1 - recalls) / counts)) / len(counts))
