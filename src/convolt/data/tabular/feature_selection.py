"""Selects the feature columns of a table, and encodes each as numeric or categorical."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from convolt.data.dataset import Array
from convolt.data.io.number_parsing import is_missing
from convolt.data.io.table import SYNTHETIC_COLUMN, Table
from convolt.data.tabular.categories import (
    MAX_CATEGORIES,
    is_code_column,
    match_categories,
    parse_boolean,
)
from convolt.data.tabular.numeric_transform import NumericTransform, find_sentinels
from convolt.errors import ConvoltError
from convolt.utils.text import sort_unique_names

IDENTIFIER_REASONS = _ID, _COUNTER = "it is an id", "it counts the rows"

_FREE_TEXT = "it is an id or free text"
_MAX_CATEGORY_LENGTH = 200
_MAX_CODES = 1000
_MAX_INDICATOR_CELLS = 50_000_000
_ID_NAME = re.compile(r"(?i:(^|[\s_.-])(id|uuid|key|index|no\.?|nr|number))$|[a-z](Id|ID)$|^#$")
_DATE = re.compile(
    r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](\d\d){1,2}"
    r"|(\d\d?[ -][A-Za-z]{3,9}|[A-Za-z]{3,9} \d\d?),?[ -](\d\d){1,2})([ T].*)?"
)
_WITH_UNIT = re.compile(r"[+-]?[\d.,]*\d ?[^\d\s.,]{1,8}")
_MIN_UNIT_VALUE_COUNT = 10
_SYNTHETIC_FLAGS = {
    "1": True,
    "true": True,
    "yes": True,
    "0": False,
    "false": False,
    "no": False,
    "": False,
}


@dataclass(frozen=True)
class Feature:
    """The encoding of one column.

    A numeric column is imputed with `fill_value` where it is missing or one of `sentinels`, and
    passed through `transform`. Indicators follow: one if `has_missing_indicator`, and one for each
    sentinel. A categorical column is one-hot over `categories`, and all zero for other values.
    """

    name: str
    categories: tuple[str, ...] | None = None
    fill_value: float = 0.0
    has_missing_indicator: bool = False
    sentinels: tuple[float, ...] = ()
    transform: NumericTransform | None = None

    @property
    def width(self) -> int:
        return len(self.encoded_names)

    @property
    def encoded_names(self) -> list[str]:
        if self.categories is not None:
            return [f"{self.name} is {category}" for category in self.categories]
        indicators = ["missing"] * self.has_missing_indicator + [
            f"{value:.15g}" for value in self.sentinels
        ]
        return [self.name, *(f"{self.name} is {indicator}" for indicator in indicators)]

    @classmethod
    def fit_categorical(cls, table: Table, name: str, rows: Array, is_code: bool) -> Feature:
        """The most frequent values in `rows`. A code column may have more than `MAX_CATEGORIES`."""
        ranked = Counter(
            table.get_labels(name)[rows][~table.get_missing_mask(name)[rows]]
        ).most_common()
        limit = min(_MAX_CODES, _MAX_INDICATOR_CELLS // len(table)) if is_code else 0
        extra = [pair for pair in ranked[MAX_CATEGORIES:limit] if pair[1] > 1]
        return cls(name, sort_unique_names(value for value, _ in ranked[:MAX_CATEGORIES] + extra))

    @classmethod
    def fit_numeric(
        cls, table: Table, name: str, rows: Array, real_rows: Array, targets: Array | None = None
    ) -> Feature:
        """The median is fitted to `rows`.

        Outliers are detected in all `real_rows`, because one among the validation rows would
        dominate the validation loss.
        """
        values = table.get_numbers(name)
        present = real_rows[~np.isnan(values[real_rows])]
        _check_magnitude(values, table, name)
        sentinels = find_sentinels(values[present])
        is_ordinary = ~np.isnan(values) & ~np.isin(values, sentinels)
        present, training = present[is_ordinary[present]], values[rows[is_ordinary[rows]]]
        transform = NumericTransform.fit(
            values[present], None if targets is None else targets[present]
        )
        fill = float(np.median(training)) if len(training) else 0.0
        return cls(name, None, fill, bool(np.isnan(values[rows]).any()), sentinels, transform)

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "categories": None if self.categories is None else list(self.categories),
            "fill": self.fill_value,
            "flagged": self.has_missing_indicator,
            **omit_unset(
                sentinels=list(self.sentinels),
                transform=self.transform and self.transform.to_json(),
            ),
        }

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Feature:
        categories, transform = record["categories"], record.get("transform")
        return cls(
            record["name"],
            None if categories is None else tuple(categories),
            record["fill"],
            record["flagged"],
            tuple(record.get("sentinels", ())),
            transform and NumericTransform.from_json(transform),
        )

    def encode(self, table: Table, column: str, is_binary: bool = False) -> Array:
        if self.categories is not None:
            indices = match_categories(table.get_text(column), self.categories)
            return np.asarray(indices[:, np.newaxis] == np.arange(self.width))
        values = read_numeric_column(table, column, is_binary)
        _check_magnitude(values, table, column)
        missing = np.isnan(values)
        filled = np.where(missing | np.isin(values, self.sentinels), self.fill_value, values)
        indicators = [missing] * self.has_missing_indicator + [
            values == value for value in self.sentinels
        ]
        encoded = self.transform.apply(filled) if self.transform else filled
        return np.stack([encoded, *indicators], axis=1)

    def describe(self, missing: int) -> str:
        if self.categories is not None:
            kind, missing_handling = f"category with {self.width} values", "match no category"
        else:
            kind, missing_handling = "number", f"become the median, {self.fill_value:.6g}"
        clauses = [f"{self.name}: {kind}"]
        clauses += [f"{missing:,} missing cells {missing_handling}"] if missing else []
        clauses += [
            f"{value:.15g} is a sentinel with its own indicator" for value in self.sentinels
        ]
        clauses += [self.transform.describe()] if self.transform else []
        return "; ".join(clauses)


def omit_unset(**entries: object) -> dict[str, object]:
    """The keys of run format 2 are stored only if they have a value."""
    return {key: value for key, value in entries.items() if value}


def read_numeric_column(table: Table, column: str, is_binary: bool) -> Array:
    """The cells as float64. With `is_binary`, booleans such as True and no are 1 and 0."""
    if is_binary and table.is_text(column):
        booleans = {cell: parse_boolean(cell) for cell in table.get_distinct_values(column)}
        if all(value is not None or is_missing(cell) for cell, value in booleans.items()):
            return np.array([booleans[cell] for cell in table.get_text(column)], float)
    return table.get_numbers(column)


def _check_magnitude(values: Array, table: Table, column: str) -> None:
    if np.any(np.abs(values) > 1e30):
        raise ConvoltError(f"Column {column!r} of {table.name} has values beyond 1e30.")


def select_feature_columns(
    table: Table, names: Sequence[str], rows: Array, categorical: Collection[str] = ()
) -> tuple[list[str], dict[str, str]]:
    """The usable columns, and the exclusion reason of each other column.

    Those in `categorical` are always kept, unless they are empty.
    """
    inferred = [
        name for name in names if name not in categorical or table.get_missing_mask(name).all()
    ]
    reasons = {
        name: reason for name in inferred if (reason := get_exclusion_reason(table, name, rows))
    }
    if len(reasons) == len(names):
        # If no other column remains, a sequence such as x = 1, 2, 3 is the feature.
        reasons = {name: reason for name, reason in reasons.items() if reason != _COUNTER}
    if len(reasons) == len(names):
        details = "".join(f"\n  {name}: {reason}" for name, reason in reasons.items())
        raise ConvoltError(f"{table.name} has no column to learn from.{details}")
    return [name for name in names if name not in reasons], reasons


def get_exclusion_reason(table: Table, name: str, rows: Array) -> str | None:
    missing = table.get_missing_mask(name)[rows]
    is_code = is_code_column(table, name)
    is_numeric = table.is_numeric(name) and not is_code
    present = (table.get_numbers(name) if is_numeric else table.get_text(name))[rows][~missing]
    distinct = len(np.unique(present) if is_numeric else set(present))
    if distinct + missing.any() < 2:
        return "it is the same in every row" if distinct else "it is empty"
    if not is_numeric and max(map(len, present)) > _MAX_CATEGORY_LENGTH:
        return _FREE_TEXT
    if is_numeric and (present != np.rint(present)).any():
        return None
    if _ID_NAME.search(name) and distinct > min(20, len(present) - 1):
        return _ID
    if is_numeric:
        is_row_counter = distinct == len(present) == np.ptp(present) + 1 >= 10
        is_ascending = (np.diff(present) == 1).all()
        return _COUNTER if is_row_counter and (is_ascending or name == table.columns[0]) else None
    if all(_DATE.fullmatch(cell) for cell in present[:100]):
        return "it contains dates (give a year, month or age as a number to use them)"
    if distinct > min(max(20, len(present) / 2), len(present) - 1) and distinct > 2:
        return _ID if is_code else _FREE_TEXT
    return None


def describe_unit_columns(table: Table, names: Sequence[str]) -> Iterator[str]:
    """Units are not stripped, because a later table in other units would be silently misread."""
    for name in names:
        cells = () if table.is_numeric(name) else table.get_distinct_values(name)
        present = [cell for cell in cells if not is_missing(cell)]
        if len(present) >= _MIN_UNIT_VALUE_COUNT and all(map(_WITH_UNIT.fullmatch, present)):
            yield f"{name}: cells like {present[0]!r} are text. For numbers, remove the unit."


def find_synthetic_rows(table: Table, target: str | None = None) -> tuple[str | None, Array]:
    """The column in which `balance` marked its generated rows, and their mask."""
    name = table.find_column(SYNTHETIC_COLUMN)
    if (
        not name
        or name == target
        or any(cell.lower() not in _SYNTHETIC_FLAGS for cell in table.get_distinct_values(name))
    ):
        return None, np.zeros(len(table), bool)
    return name, np.array([_SYNTHETIC_FLAGS[cell.lower()] for cell in table.get_text(name)])
