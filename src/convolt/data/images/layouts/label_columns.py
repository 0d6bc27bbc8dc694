"""Finds the label and split columns of a table that lists image files."""

import numpy as np

from convolt.data.images.layouts.unsupported_tasks import describe_task, detect_column_task
from convolt.data.io.table import Table, normalize_column_name
from convolt.data.raw_dataset import find_label_column, parse_split_name
from convolt.errors import ConvoltError
from convolt.utils.text import format_name_list

_SPLIT_COLUMNS = ("split", "splits", "subset", "partition")
_SPLIT_ALIASES = {
    **dict.fromkeys(("dev", "eval", "evaluation", "publictest"), "validation"),
    **dict.fromkeys(("holdout", "privatetest"), "test"),
}
_FLAGS = {"false": 0, "no": 0, "0": 0, "true": 1, "yes": 1, "1": 1}
# The splits of a false and of a true cell.
_FLAG_COLUMNS = {
    **dict.fromkeys(("isvalid", "isval", "isvalidation"), ("train", "validation")),
    **dict.fromkeys(("istrain", "istraining", "istrainingimage"), ("test", "train")),
    "istest": ("train", "test"),
}
# CelebA's convention.
_NUMBERED_PARTITIONS = {"0": "train", "1": "validation", "2": "test"}
_MAX_SPLIT_VALUES = 8


def read_split_column(table: Table, target: str | None) -> tuple[str | None, list[str]]:
    """The split column and each row's split name, or `(None, [])` if there is no such column.

    A column of any name counts if all of its values are split names. One that is named as a split
    column may also have other values, whose rows get the empty name.
    """
    label_column = table.find_column(target) if target else find_label_column(table, None)
    for column in table.columns:
        if column == label_column or len(table.get_distinct_values(column)) > _MAX_SPLIT_VALUES:
            continue
        name, cells = normalize_column_name(column), table.get_ids(column)
        splits = {cell: _parse_split_cell(name, cell) for cell in set(cells)}
        if name == "partition" and splits.keys() == _NUMBERED_PARTITIONS.keys():
            splits = _NUMBERED_PARTITIONS
        is_named = name in _SPLIT_COLUMNS or name in _FLAG_COLUMNS
        names = set(splits.values())
        if (is_named and any(names)) or ("train" in names and len(names) > 1 and all(names)):
            return column, [splits[cell] for cell in cells]
    return None, []


def read_labels(
    table: Table, candidates: list[str], target: str | None
) -> tuple[list[str], str | None]:
    """Each row's label, and the error message if the labels are for an unsupported task."""
    column = find_label_column(table, target) or (candidates[0] if len(candidates) == 1 else None)
    if column:
        return table.get_labels(column).tolist(), detect_column_task(table, column)
    if not candidates:
        return [""] * len(table), None
    flags = {
        name: [_FLAGS.get(cell.lower()) for cell in table.get_ids(name)] for name in candidates
    }
    indicators = [name for name in candidates if _is_indicator(table, name, flags[name])]
    others = [name for name in candidates if name not in indicators]
    if len(indicators) < 2 or any(could_be_classes(table, name) for name in others):
        names = format_name_list(candidates)
        raise ConvoltError(f"Name the label column of {table.name} with --target: {names}.")
    matrix = np.array([[flag == 1 for flag in flags[name]] for name in indicators])
    is_blank = np.all([table.get_missing_mask(name) for name in indicators], axis=0)
    if (matrix.sum(axis=0) == ~is_blank).all():
        return np.where(is_blank, "", np.array(indicators)[matrix.argmax(axis=0)]).tolist(), None
    evidence = f"columns {format_name_list(indicators)} of {table.name} are not one-hot"
    message = describe_task("Multi-label classification", evidence)
    return [""] * len(table), f"{message} Select one column with --target."


def could_be_classes(table: Table, column: str) -> bool:
    """Whether the column has several values, with at least two rows per value on average."""
    return 1 < len(table.get_distinct_values(column)) <= len(table) / 2


def _is_indicator(table: Table, column: str, flags: list[int | None]) -> bool:
    is_missing = table.get_missing_mask(column)
    return all(flag is not None or missing for flag, missing in zip(flags, is_missing, strict=True))


def _parse_split_cell(column: str, cell: str) -> str:
    value = normalize_column_name(cell)
    if column in _FLAG_COLUMNS:
        return _FLAG_COLUMNS[column][_FLAGS[value]] if value in _FLAGS else ""
    # Outside a split column, `isic_train` is the name of a source and not of a split.
    name = parse_split_name(cell if column in _SPLIT_COLUMNS else value)
    return name or _SPLIT_ALIASES.get(value, "")
