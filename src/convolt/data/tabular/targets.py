"""Reads the targets of tabular data, and encodes evaluation rows."""

from collections.abc import Sequence
from itertools import compress

import numpy as np

from convolt.data.dataset import Array, Samples, SkippedInput
from convolt.data.io.table import Table
from convolt.data.raw_dataset import (
    RawSplit,
    build_missing_labels_error,
    drop_unknown_classes,
    format_class_labels,
    get_class_indices,
)
from convolt.data.tabular.categories import match_categories
from convolt.data.tabular.feature_selection import find_synthetic_rows
from convolt.data.tabular.preprocessing import TabularPreprocessor
from convolt.errors import ConvoltError


def encode_evaluation_rows(
    split: RawSplit,
    preprocessor: TabularPreprocessor,
    classes: Sequence[str],
    labelled: bool,
    target: str | None = None,
) -> tuple[Samples, list[SkippedInput]]:
    """Held-out rows, preprocessed like the training rows. If `labelled`, they need targets."""
    values = get_tabular_inputs(split)
    table = values if isinstance(values, Table) else None
    is_real = np.ones(len(split), bool)
    if table is not None:
        is_real = ~find_synthetic_rows(table, preprocessor.target)[1]
    labels = None
    if labelled:
        if table is not None and split.labels is None:
            target = (
                table.resolve_column(target, "--target")
                if target
                else _find_target_column(table, preprocessor)
            )
        labels = read_targets(split, table, target, not classes)
        if classes:
            indices = match_categories(labels, classes)
            labels = np.where(indices < 0, labels, np.array(classes)[indices])
        else:
            labels = mask_sentinels(labels, preprocessor.target_sentinels)
    encoded = RawSplit(preprocessor.encode(values), labels, split.names)
    is_usable = np.ones(len(split), bool) if labels is None else has_target(labels)
    skipped = list_skipped_rows(split, ~is_usable, "no target") + list_skipped_rows(
        split, ~is_real, "synthetic"
    )
    if not (is_usable & is_real).any():
        raise ConvoltError("No real row of the evaluation data has a target.")
    encoded = encoded.select_rows(np.flatnonzero(is_usable & is_real))
    if labelled and classes:
        encoded, unknown = drop_unknown_classes(encoded, classes)
        skipped += [SkippedInput(f"row {entry.path}", entry.reason) for entry in unknown]
    return build_samples(encoded, classes), skipped


def _find_target_column(table: Table, preprocessor: TabularPreprocessor) -> str | None:
    try:
        return (
            preprocessor.match_columns(table, [preprocessor.target])[0]
            if preprocessor.target
            else None
        )
    except ConvoltError:
        return None


def read_targets(
    split: RawSplit, table: Table | None, target: str | None, is_continuous: bool
) -> Array:
    if table is not None and target is not None:
        return table.get_numbers(target) if is_continuous else table.get_labels(target)
    if split.labels is None:
        raise build_missing_labels_error()
    if not is_continuous:
        return format_class_labels(split.labels)
    return Table.from_frame({"target": split.labels}).get_numbers("target")


def get_tabular_inputs(split: RawSplit) -> Table | Array:
    if isinstance(split.inputs, Sequence):
        raise ConvoltError("Expected a table or an array, as in training, but got image files.")
    return split.inputs


def has_target(labels: Array) -> Array:
    return np.asarray(~np.isnan(labels) if labels.dtype.kind == "f" else labels != "")


def mask_sentinels(targets: Array, sentinels: Sequence[float]) -> Array:
    return np.where(np.isin(targets, sentinels), np.nan, targets)


def list_skipped_rows(split: RawSplit, mask: Array, reason: str) -> list[SkippedInput]:
    return [SkippedInput(f"row {name}", reason) for name in compress(split.names, mask)]


def build_samples(split: RawSplit, classes: Sequence[str]) -> Samples:
    assert isinstance(split.inputs, np.ndarray)
    labels = split.labels
    if labels is not None:
        labels = get_class_indices(labels, classes) if classes else labels.astype(np.float64)
    return Samples(split.inputs, labels, split.names)
