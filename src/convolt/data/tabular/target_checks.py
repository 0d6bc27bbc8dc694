"""Detects table targets that are not one label in one column."""

import re
from collections.abc import Sequence

import numpy as np

from convolt.data.dataset import Array
from convolt.data.io.table import Table
from convolt.data.multi_label import find_multi_label_example
from convolt.data.raw_dataset import find_label_column
from convolt.data.tabular.categories import parse_boolean
from convolt.utils.text import format_name_list


def describe_multi_label_target(classes: Sequence[str], target: str) -> str | None:
    """The error message if the class names are lists of tags."""
    if not (example := find_multi_label_example(classes, target)):
        return None
    return (
        f"The target {target!r} has several tags in a cell, such as {example!r}. "
        "Multi-label classification is not supported. Make a 0/1 column for each tag, "
        "and train on one at a time with the others under --ignore."
    )


def describe_one_hot_target(
    table: Table, target: str, features: Sequence[str], rows: Array
) -> str | None:
    """A message if the target and some features are the one-hot columns of one variable."""
    is_set = _read_indicator(table, target, rows)
    if is_set is None or target == find_label_column(table, None):
        return None
    indicators = {name: _read_indicator(table, name, rows) for name in features}
    exclusive = {
        name: mask
        for name, mask in indicators.items()
        if mask is not None and not (mask & is_set).any()
    }
    # `is_` and `has_` begin the names of unrelated flags.
    prefix = re.sub(r"^(is|has)[\W_][^\W_]*$|[^\W_]*$", "", target, flags=re.IGNORECASE)
    prefixed = [name for name in exclusive if prefix and name.startswith(prefix)]
    siblings, covered = [], is_set.copy()
    for name in sorted(exclusive, key=lambda name: (name not in prefixed, -exclusive[name].sum())):
        if not (exclusive[name] & covered).any():
            siblings.append(name)
            covered |= exclusive[name]
    if not covered.all():
        # `drop_first` leaves rows with no column set, so only names and counts give evidence.
        siblings = [name for name in prefixed if exclusive[name].sum() * is_set.mean() >= 5]
    if not siblings:
        return None
    return (
        f"The target {target!r} and the columns {format_name_list(siblings)} are one-hot columns "
        "of one variable, so as features they leak the target. A one-hot target is not supported. "
        "Merge them into one column of class names, or leave each of the others out with --ignore."
    )


def _read_indicator(table: Table, name: str, rows: Array) -> Array | None:
    """The column as booleans, if it has both values and no other. A missing cell is False."""
    if len(table.get_distinct_values(name)) > 8:
        return None
    values = {cell: parse_boolean(cell) for cell in table.get_distinct_values(name)}
    cells = table.get_text(name)[rows]
    if {values[cell] for cell in cells[~table.get_missing_mask(name)[rows]]} != {True, False}:
        return None
    return np.array([bool(values[cell]) for cell in cells])
