"""Oversample a table's minority classes with synthetic rows, from one RBM per class."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtr, ndtri

from convolt.data import TableSource, TargetType
from convolt.data.dataset import Array
from convolt.data.io.table import SYNTHETIC_COLUMN, Table
from convolt.data.tabular.feature_selection import find_synthetic_rows, select_feature_columns
from convolt.data.tabular.source import OVERSAMPLING_HOLDOUT_FRACTION
from convolt.errors import ConvoltError
from convolt.table_tools.column_encoding import EncodedColumn
from convolt.table_tools.imputation import build_table_rbm
from convolt.utils.text import get_natural_sort_key


@dataclass(frozen=True)
class OversamplingResult:
    rows: list[dict[str, str]]
    original_counts: dict[str, int]  # rows by class
    added_counts: dict[str, int]
    skipped_columns: dict[str, str]  # the reason, by column


def oversample_classes(
    source: TableSource, ratio: float = 1.0, seed: int = 0
) -> OversamplingResult:
    """Generate rows until each class has `ratio` times the row count of the largest."""
    table, target = source.table, source.target
    assert table is not None and target is not None
    _validate_request(source, table, ratio)
    labels = table.get_labels(target)
    # Exclude the validation rows of `train`, which would leak into the synthetic rows.
    is_training_row = (
        ~source.select_validation_rows(OVERSAMPLING_HOLDOUT_FRACTION) & ~source.synthetic
    )
    names, skipped_columns = select_feature_columns(
        table, source.columns, np.flatnonzero(~source.synthetic)
    )
    columns = [EncodedColumn.from_table(table, name) for name in names]
    constant_cells = {find_synthetic_rows(table)[0] or SYNTHETIC_COLUMN: "1"}
    for name in [name for name in skipped_columns if len(table.get_distinct_values(name)) == 1]:
        constant_cells[name] = table.get_distinct_values(name)[0]
        del skipped_columns[name]

    original_counts = Counter(map(str, labels[labels != ""]))
    target_count = math.ceil(ratio * max(original_counts.values()))
    added_counts = {
        label: max(0, target_count - original_counts[label])
        for label in sorted(original_counts, key=get_natural_sort_key)
    }
    rows = []
    for label in filter(added_counts.get, added_counts):
        class_rows = np.flatnonzero(is_training_row & (labels == label))
        cells = _generate_cells(columns, class_rows, added_counts[label], seed)
        shared = constant_cells | {target: table.get_text(target)[class_rows[0]]}
        rows += [shared | dict(zip(names, row, strict=True)) for row in zip(*cells, strict=True)]
    return OversamplingResult(
        rows,
        {label: original_counts[label] for label in added_counts},
        added_counts,
        skipped_columns,
    )


def _validate_request(source: TableSource, table: Table, ratio: float) -> None:
    if not 0 < ratio <= 1:
        raise ConvoltError(f"--ratio must be greater than 0 and at most 1, not {ratio}.")
    if source.target_type is not TargetType.CATEGORICAL:
        raise ConvoltError(f"{source.target!r} is a regression target, with no classes to balance.")
    if table.find_column(SYNTHETIC_COLUMN) and not find_synthetic_rows(table, source.target)[0]:
        raise ConvoltError(
            f"The column name {SYNTHETIC_COLUMN!r} is reserved for marking new rows. Rename it."
        )


def _generate_cells(
    columns: Sequence[EncodedColumn], rows: Array, count: int, seed: int
) -> list[list[str]]:
    """Sample `count` cells per column from an RBM that is fitted to `rows`."""
    random = np.random.default_rng(seed)
    columns = [_add_missing_category(column) for column in columns]
    observed = [column for column in columns if not np.isnan(column.values[rows]).all()]
    if not observed:
        return [[""] * count for _ in columns]
    encoded = [
        column.values[rows]
        if column.categories
        else _compute_normal_scores(column.values[rows], random)
        for column in observed
    ]
    real = random.permutation(np.stack(encoded, axis=1))
    rbm = build_table_rbm(observed, len(rows), seed)
    rbm.set_params(n_components=2 * rbm.n_components, k=1).fit(real)
    # One Gibbs step from each real row covers the class. Long chains drift to its main mode.
    samples = rbm.sample(count, start=real, steps=1)
    cells = {}
    for column, values in zip(observed, samples.T, strict=True):
        if not column.categories:
            values = np.nanquantile(column.values[rows], ndtr(values))
        cells[column.name] = column.format_cells(values)
    return [cells.get(column.name, [""] * count) for column in columns]


def _add_missing_category(column: EncodedColumn) -> EncodedColumn:
    """Make the empty cell a category, so that synthetic rows reproduce its frequency."""
    if column.categories is None:
        return column
    values = np.nan_to_num(column.values, nan=len(column.categories))
    return replace(column, values=values, categories=(*column.categories, ""))


def _compute_normal_scores(values: Array, random: np.random.Generator) -> Array:
    """The rank-based inverse normal transform. Its inverse restores skew and ties."""
    observed = np.flatnonzero(~np.isnan(values))
    order = observed[np.lexsort((random.random(len(observed)), values[observed]))]
    scores = np.full(len(values), np.nan)
    scores[order] = ndtri((np.arange(len(observed)) + 0.5) / len(observed))
    return scores
