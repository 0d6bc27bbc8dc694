"""Permutation importance of a table's columns. An outlier among them indicates data leakage."""

from collections.abc import Callable, Mapping

import keras
import numpy as np

from convolt.data import ArrayLike
from convolt.data.dataset import Array
from convolt.evaluation.inference import run_model
from convolt.evaluation.sampling import sample_row_indices

_MIN_ROWS_PER_COLUMN, _MAX_ROWS_PER_COLUMN, _MAX_TOTAL_ROWS = 128, 2048, 200_000


def compute_permutation_importance(
    model: keras.Model,
    inputs: ArrayLike,
    targets: Array,
    column_slices: Mapping[str, slice],
    metric: Callable[[Array, Array], float],
) -> dict[str, float]:
    """The decrease in `metric(outputs, targets)` when each column is shuffled, largest first."""
    row_budget = _MAX_TOTAL_ROWS // len(column_slices)
    row_count = max(_MIN_ROWS_PER_COLUMN, min(_MAX_ROWS_PER_COLUMN, row_budget))
    # A small split is tiled, which averages over several permutations.
    rows = np.resize(sample_row_indices(len(inputs), row_count), row_count)
    sample, permutation = inputs[rows], np.random.default_rng(0).permutation(row_count)

    def score_permutation(columns: slice) -> float:
        shuffled = sample.copy()
        shuffled[:, columns] = sample[permutation, columns]
        return metric(run_model(model, shuffled), targets[rows])

    baseline = score_permutation(slice(0))
    importance = {
        name: round(baseline - score_permutation(columns), 4)
        for name, columns in column_slices.items()
    }
    return dict(sorted(importance.items(), key=lambda item: -item[1]))
