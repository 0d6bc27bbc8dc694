"""Classification and regression metrics."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convolt.data.dataset import Array

Metrics = dict[str, float]


@dataclass(frozen=True)
class SplitPredictions:
    """Rows of one split with the trained model's outputs for them."""

    inputs: Any
    names: Sequence[str]
    targets: Array
    outputs: NDArray[np.float32]
    labels: Array | None = None  # of a reconstruction: class labels that training did not use

    @property
    def is_correct(self) -> NDArray[np.bool_]:
        """For a classifier, whether each row's argmax is its label."""
        return np.asarray(self.outputs.argmax(axis=1) == self.targets)


def get_held_out_split(splits: dict[str, SplitPredictions]) -> SplitPredictions:
    """The validation split, or the training split if there is none. Never the test split."""
    return splits.get("validation") or splits["train"]


def compute_classification_metrics(
    probabilities: NDArray[np.float32], labels: Array, positive_class: int | None = None
) -> Metrics:
    """With two classes, also the metrics of `positive_class`: by default the minority class."""
    is_correct = probabilities.argmax(axis=1) == labels
    recalls, _ = compute_class_recalls(is_correct, labels)
    metrics = {
        "accuracy": is_correct.mean(),
        "balanced_accuracy": recalls.mean(),
        "loss": compute_log_losses(probabilities, labels).mean(),
    }
    if probabilities.shape[1] == 2 == len(recalls):
        if positive_class is None:
            positive_class = find_minority_class(labels)
        metrics["recall"] = recalls[positive_class]
        metrics["average_precision"] = compute_average_precision(
            probabilities[:, positive_class], labels == positive_class
        )
    return {name: float(value) for name, value in metrics.items()}


def compute_class_recalls(
    is_correct: NDArray[np.bool_], labels: Array
) -> tuple[NDArray[np.float64], NDArray[np.intp]]:
    """The recall and the row count of each class that occurs in `labels`."""
    counts = np.bincount(labels)
    is_present = counts > 0
    return np.bincount(labels, is_correct)[is_present] / counts[is_present], counts[is_present]


def find_minority_class(labels: Array) -> int:
    """The less frequent of the classes 0 and 1; class 1 in a tie."""
    return int(2 * np.count_nonzero(labels) <= len(labels))


def compute_log_losses(probabilities: NDArray[np.float32], labels: Array) -> NDArray[np.float32]:
    return -np.log(np.maximum(probabilities[np.arange(len(labels)), labels], np.float32(1e-7)))


def compute_average_precision(scores: Array, is_positive: NDArray[np.bool_]) -> float:
    """The mean precision over thresholds, with the score of each positive row as a threshold."""
    thresholds = np.sort(scores[is_positive])
    true_positives = len(thresholds) - np.searchsorted(thresholds, thresholds)
    predicted_positives = len(scores) - np.searchsorted(np.sort(scores), thresholds)
    return float(np.mean(true_positives / predicted_positives))


def compute_regression_metrics(predictions: Array, targets: Array) -> Metrics:
    errors = predictions.ravel().astype(np.float64) - targets
    metrics = {"mse": float(np.mean(errors**2)), "mae": float(np.mean(np.abs(errors)))}
    if np.ptp(targets) > 0:
        metrics["r2"] = 1 - metrics["mse"] / float(np.var(targets))
    return metrics


def format_metrics(metrics: Metrics) -> str:
    """One line, such as 'accuracy 93.52%, loss 0.1871'."""
    return ", ".join(
        f"{name.replace('_', ' ')} {value:.2%}"
        if name.endswith(("accuracy", "recall"))
        else f"{name.replace('_', ' ')} {value:.4g}"
        for name, value in metrics.items()
    )
