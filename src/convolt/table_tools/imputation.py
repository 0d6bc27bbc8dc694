"""Impute a table's missing values with an RBM, and measure the error on held-out values."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from convolt.data.dataset import Array
from convolt.data.io.table import SYNTHETIC_COLUMN, Table, normalize_column_name
from convolt.data.raw_dataset import find_label_column
from convolt.data.tabular.feature_selection import (
    find_synthetic_rows,
    get_exclusion_reason,
    select_feature_columns,
)
from convolt.data.tabular.numeric_transform import NumericTransform, find_sentinels
from convolt.data.tabular.targets import mask_sentinels
from convolt.models.rbm.estimator import RBM
from convolt.table_tools.column_encoding import EncodedColumn

_HOLDOUT_FRACTION = 0.1
_MIN_HOLDOUT_COUNT = 30
# Enough to estimate an RMSE within a few percent. Imputing a row costs far more than training.
_MAX_HOLDOUT_COUNT = 1000
_MAX_UPDATES = 6000
_BATCH_SIZE = 64
_MAX_CLASS_COUNT = 20
_TARGET_NAME = re.compile(
    r"y|outcome|diagnosis|response|result|survived|(is)?(churn|fraud|default)(ed)?"
    r"|.*(label|target)|(label|target).*"
)


@dataclass(frozen=True)
class HoldoutScore:
    """The error on one column's held-out values: RMSE, or the error rate if it is categorical."""

    column: str
    is_categorical: bool
    imputed_count: int
    holdout_count: int
    error: float
    baseline_error: float  # of mean or mode imputation


@dataclass(frozen=True)
class ImputationResult:
    changes: dict[int, dict[str, str]]
    scores: list[HoldoutScore]
    skipped_columns: dict[str, str]  # the reason, by column


def infer_targets(table: Table) -> list[str]:
    """The columns that a later training is likely to predict, by name or else by position.

    Position is weak evidence, so it selects only complete columns: a wrong guess then leaves no
    cell empty.
    """
    rows = np.arange(len(table))
    columns = [
        n
        for n in table.columns
        if n != SYNTHETIC_COLUMN and not get_exclusion_reason(table, n, rows)
    ]
    label = find_label_column(table, None)
    named = [n for n in columns if n != label and _TARGET_NAME.fullmatch(normalize_column_name(n))]
    if label or named:
        return [label, *named] if label else named
    # At least two columns remain, so that one can inform the other.
    candidates = columns[-1:] if len(columns) > 2 else []
    if len(columns) > 3 and len(table.get_distinct_values(columns[0])) <= _MAX_CLASS_COUNT:
        candidates.append(columns[0])
    return [n for n in columns if n in candidates and not table.get_missing_mask(n).any()]


def impute_missing_values(
    table: Table, ignore: Sequence[str] = (), seed: int = 0, targets: Sequence[str] = ()
) -> ImputationResult:
    """`targets` are neither imputed nor used as inputs, which would be target leakage."""
    ignored = {table.resolve_column(name, "--ignore") for name in ignore} | set(targets)
    # The marker column of `balance` leaks the target: it is set only in minority classes.
    if targets and (marker := find_synthetic_rows(table)[0]):
        ignored.add(marker)
    candidates = [name for name in table.columns if name not in ignored]
    names, reasons = select_feature_columns(table, candidates, np.arange(len(table)))
    # In a mostly empty text column, such as comments, an empty cell is not a missing value.
    sparse_text = [
        n for n in names if not table.is_numeric(n) and table.get_missing_mask(n).mean() > 0.5
    ]
    reasons |= dict.fromkeys(sparse_text, "it is text and mostly empty")
    names = [name for name in names if name not in sparse_text]
    reasons |= dict.fromkeys(targets, "it is the target")
    skipped_columns = {
        name: reason for name, reason in reasons.items() if table.get_missing_mask(name).any()
    }
    if not any(table.get_missing_mask(name).any() for name in names):
        return ImputationResult({}, [], skipped_columns)
    columns = [EncodedColumn.from_table(table, name) for name in names]
    missing = np.stack([table.get_missing_mask(name) for name in names], axis=1)
    columns = [_mask_sentinels(column) for column in columns]
    transforms = [_fit_transform(column) for column in columns]
    values = np.stack([column.values for column in columns], axis=1)
    holdout = _select_holdout(values, missing.any(axis=0), np.random.default_rng(seed))
    masked = np.where(holdout, np.nan, values)

    def fill_rows(data: Array, rows: Array) -> Array:
        encoded = np.stack([t.apply(v) for t, v in zip(transforms, data.T, strict=True)], axis=1)
        result = build_table_rbm(columns, len(table), seed).fit(encoded).impute(encoded[rows])
        return np.stack([t.invert(v) for t, v in zip(transforms, result.T, strict=True)], axis=1)

    filled = fill_rows(values, np.arange(len(table)))
    estimates = masked.copy()
    if (holdout_rows := holdout.any(axis=1)).any():
        estimates[holdout_rows] = fill_rows(masked, holdout_rows)

    changes: dict[int, dict[str, str]] = defaultdict(dict)
    scores = []
    for index in np.flatnonzero(missing.any(axis=0)).tolist():
        column, rows = columns[index], np.flatnonzero(missing[:, index])
        for row, cell in zip(rows.tolist(), column.format_cells(filled[rows, index]), strict=True):
            changes[row][column.name] = cell
        scores.append(
            _score_holdout(
                column, len(rows), holdout[:, index], masked[:, index], estimates[:, index]
            )
        )
    return ImputationResult(dict(changes), scores, skipped_columns)


def build_table_rbm(columns: Sequence[EncodedColumn], row_count: int, seed: int) -> RBM:
    """An RBM trained with CD-k, which fits the dependencies between columns better than PCD."""
    max_rows = _BATCH_SIZE * _MAX_UPDATES
    return RBM(
        max(32, min(256, 2 * len(columns))),
        visible=[column.unit_type for column in columns],
        learning_rate=0.01,
        batch_size=_BATCH_SIZE,
        n_iter=None if row_count * 10 < max_rows else max(1, max_rows // row_count),
        k=5,
        persistent=False,
        random_state=seed,
    )


def _mask_sentinels(column: EncodedColumn) -> EncodedColumn:
    """Exclude sentinel values from training. They stay in the file."""
    sentinels = find_sentinels(column.values[~np.isnan(column.values)])
    return replace(column, values=mask_sentinels(column.values, sentinels))


def _fit_transform(column: EncodedColumn) -> NumericTransform:
    return NumericTransform.fit(column.values[~np.isnan(column.values)]) or NumericTransform()


def _select_holdout(values: Array, has_missing: Array, random: np.random.Generator) -> Array:
    holdout = np.zeros(values.shape, bool)
    for index in np.flatnonzero(has_missing):
        observed = np.flatnonzero(~np.isnan(values[:, index]))
        count = max(
            round(_HOLDOUT_FRACTION * len(observed)), min(_MIN_HOLDOUT_COUNT, len(observed) // 4)
        )
        holdout[random.choice(observed, min(count, _MAX_HOLDOUT_COUNT), replace=False), index] = (
            True
        )
    return holdout


def _score_holdout(
    column: EncodedColumn, imputed_count: int, holdout: Array, masked: Array, estimates: Array
) -> HoldoutScore:
    truth, observed = column.values[holdout], masked[~np.isnan(masked)]
    is_categorical = column.categories is not None
    if not len(truth):
        errors = [np.nan, np.nan]
    elif is_categorical:
        mode = np.bincount(observed.astype(int)).argmax()
        errors = [float(np.mean(prediction != truth)) for prediction in (estimates[holdout], mode)]
    else:
        predictions = column.round_values(estimates[holdout]), observed.mean()
        errors = [float(np.sqrt(np.mean((prediction - truth) ** 2))) for prediction in predictions]
    return HoldoutScore(column.name, is_categorical, imputed_count, len(truth), *errors)
