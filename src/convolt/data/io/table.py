"""An in-memory table whose columns can be read as text or as numbers."""

import functools
import re
import unicodedata
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from convolt.data.dataset import Array
from convolt.data.io.csv_dialect import Dialect
from convolt.data.io.csv_writer import unescape_formula
from convolt.data.io.number_parsing import (
    ParsedNumbers,
    is_formula_error,
    is_missing,
    parse_numbers,
)
from convolt.errors import ConvoltError
from convolt.utils.text import format_name_list

if TYPE_CHECKING:
    import pandas as pd

# The column in which `balance` marks the rows that it adds.
SYNTHETIC_COLUMN = "synthetic"


class TableColumn:
    """Dictionary-encoded cells: each of the distinct `values` is parsed once."""

    def __init__(self, values: Array, codes: Array) -> None:
        self.values, self.codes = values, codes

    @classmethod
    def from_series(cls, cells: pd.Series[Any]) -> TableColumn:
        if cells.dtype.kind in "iuf":
            numbers = cells.to_numpy(float, na_value=np.nan)
            finite = np.where(np.isinf(numbers), np.nan, numbers)
            return cls(*np.unique(finite, return_inverse=True))
        codes, values = cells.factorize()
        # An absent cell has the code -1, which becomes that of the empty text at the end.
        text = [unescape_formula(str(value).strip()) for value in values]
        return cls(np.array([*text, ""], object), (codes % (len(text) + 1)).astype(np.int32))

    @classmethod
    def concatenate(cls, chunks: Sequence[TableColumn]) -> TableColumn:
        """Concatenates the rows of text columns."""
        indices: dict[str, int] = {}
        codes = []
        for chunk in chunks:
            renumbered = [indices.setdefault(value, len(indices)) for value in chunk.values]
            codes.append(np.array(renumbered, np.int32)[chunk.codes])
        return cls(np.array(list(indices), object), np.concatenate(codes))

    def select_rows(self, rows: Array) -> TableColumn:
        used = np.zeros(len(self.values), bool)
        used[self.codes[rows]] = True
        return TableColumn(
            self.values[used], (np.cumsum(used, dtype=np.int32) - 1)[self.codes[rows]]
        )

    @functools.cached_property
    def text(self) -> Array:
        if self.values.dtype == object:
            return self.values
        text = ["" if np.isnan(value) else f"{value:.15g}" for value in self.values]
        return np.array(text, object)

    @functools.cached_property
    def parsed_numbers(self) -> ParsedNumbers:
        if self.values.dtype == object:
            return parse_numbers(self.values)
        return ParsedNumbers(self.values, self.values)

    @functools.cached_property
    def missing(self) -> Array:
        if self.values.dtype == object:
            return np.array([is_missing(value) for value in self.values], bool)
        return np.asarray(np.isnan(self.values))

    @functools.cached_property
    def is_numeric(self) -> bool:
        """Whether the cells are numbers, tolerating a few invalid cells among many values."""
        is_text = (
            np.isnan(self.parsed_numbers.point)
            & np.isnan(self.parsed_numbers.comma)
            & ~self.missing
        )
        numbers = np.count_nonzero(~is_text & ~self.missing)
        invalid_cell_count = np.count_nonzero(is_text[self.codes])
        has_few_invalid_cells = numbers > 10 and invalid_cell_count <= 1 + len(self.codes) / 20
        return bool(
            numbers and (has_few_invalid_cells or all(map(is_formula_error, self.values[is_text])))
        )


class Table:
    """Named columns of equal length. Without a header they are named 1, 2, 3 and so on.

    `records` has each row's 0-based record index in its file, and `row_names` its row number.
    """

    def __init__(
        self,
        name: str,
        columns: dict[str, TableColumn],
        records: Array,
        *,
        has_header: bool,
        dialect: Dialect | None = None,
    ) -> None:
        self.name, self.records, self.dialect, self.has_header = name, records, dialect, has_header
        self._columns = columns
        self.columns = tuple(columns)
        first = 1 if dialect else 0
        self.row_names = [str(row) for row in range(first, first + len(records))]
        self.notes: list[str] = []

    @classmethod
    def from_frame(cls, data: Any) -> Table:
        """A table of a DataFrame or a two-dimensional array."""
        import pandas as pd

        frame = pd.DataFrame(data)
        has_header = not isinstance(frame.columns, pd.RangeIndex)
        names = build_column_names(
            list(map(str, frame.columns)) if has_header else [], frame.shape[1]
        )
        columns = {
            name: TableColumn.from_series(frame.iloc[:, index]) for index, name in enumerate(names)
        }
        return cls("the table", columns, np.arange(len(frame)), has_header=has_header)

    def __len__(self) -> int:
        return len(self.records)

    def find_column(self, name: str) -> str | None:
        """The column of this name, ignoring case and spacing."""
        return (
            name
            if name in self._columns
            else self._columns_by_normalized_name.get(normalize_column_name(name))
        )

    def resolve_column(self, selector: str | int, option: str) -> str:
        """`selector` is a column name, a 1-based position, `first` or `last`."""
        selector = str(selector).strip()
        if name := self.find_column(selector):
            return name
        last = "-2" if self.columns[-1] == SYNTHETIC_COLUMN else "-1"
        index = {"first": "1", "last": last, "-1": last}.get(selector.lower(), selector)
        if re.fullmatch(r"-?[0-9]+", index) and 0 < abs(int(index)) <= len(self.columns):
            return self.columns[int(index) - (int(index) > 0)]
        raise ConvoltError(
            f"{option} {selector}: {self.name} has no such column. Give one of "
            f"{format_name_list(self.columns, 20)}, a position from 1, or last."
        )

    def get_text(self, name: str) -> Array:
        """The cells without the spaces around them."""
        column = self._columns[name]
        return np.asarray(column.text[column.codes])

    def get_ids(self, name: str) -> list[str]:
        """The cells as keys: `7.0` is `7`, as pandas writes a column with missing values."""
        return [re.sub(r"^([0-9]+)\.0$", r"\1", cell) for cell in self.get_text(name)]

    def get_distinct_values(self, name: str) -> Array:
        return self._columns[name].text

    def is_numeric(self, name: str) -> bool:
        return self._columns[name].is_numeric

    def is_text(self, name: str) -> bool:
        """Whether the cells are stored as strings, as all of a file's are."""
        return bool(self._columns[name].values.dtype == object)

    def get_missing_mask(self, name: str) -> Array:
        """Empty cells. Among text, `NA` may be a name, unless the number columns also use it."""
        column = self._columns[name]
        if column.is_numeric:
            return np.asarray(column.missing[column.codes])
        is_absent = np.array([value in self._missing_words for value in column.text], bool)
        return np.asarray(is_absent[column.codes])

    def get_numbers(self, name: str) -> Array:
        """The cells as float64, NaN where missing. Any other text is an error."""
        column = self._columns[name]
        point, comma = column.parsed_numbers.point, column.parsed_numbers.comma
        separator = column.parsed_numbers.decimal_separator or self.decimal_separator
        if separator is None:
            for code in np.flatnonzero((point != comma) & ~np.isnan(point + comma)).tolist():
                problem = f"could mean {point[code]:g} or {comma[code]:g}"
                if "," in column.values[code]:
                    raise self._build_cell_error(
                        name, code, problem, "Write it with a decimal point."
                    )
                if self._has_semicolons:
                    advice = "Remove the thousands separators, or write a decimal comma."
                    raise self._build_cell_error(name, code, problem, advice)
        values = comma if separator == "," else point
        for code in np.flatnonzero(np.isnan(values) & ~column.missing).tolist():
            advice = "Correct or empty the cell, or exclude the column with --ignore."
            raise self._build_cell_error(name, code, "is not a number like the others", advice)
        return np.asarray(values[column.codes])

    def check_complete(self, name: str, advice: str) -> None:
        for row in np.flatnonzero(self.get_missing_mask(name)):
            raise self._build_cell_error(
                name, self._columns[name].codes[row], "is a missing value", advice
            )

    def get_labels(self, name: str) -> Array:
        """The cells as names of classes or categories, empty where missing.

        `1` and `1.0` are one class. `Male` and `male` are too, with the more frequent spelling.
        """
        column = self._columns[name]
        text = [unicodedata.normalize("NFC", value) for value in column.text]
        if column.is_numeric and not any(re.match(r"0\d", value) for value in text):
            parsed = column.parsed_numbers
            numbers = parsed.comma if parsed.decimal_separator == "," else parsed.point
            pairs = zip(text, numbers, strict=True)
            text = [f"{number:.0f}" if number.is_integer() else value for value, number in pairs]
        by_count = np.argsort(-np.bincount(column.codes, minlength=len(text)), kind="stable")
        most_frequent = {normalize_spelling(text[code]): text[code] for code in by_count[::-1]}
        names = np.array([most_frequent[normalize_spelling(value)] for value in text], object)
        return np.where(self.get_missing_mask(name), "", names[column.codes]).astype(str)

    @functools.cached_property
    def decimal_separator(self) -> str | None:
        """The decimal separator of the whole table, or None if it is ambiguous."""
        separators = {
            column.parsed_numbers.decimal_separator
            for column in self._columns.values()
            if column.is_numeric
        }
        if len(separators - {None}) == 1:
            return (separators - {None}).pop()
        has_commas = any(
            "," in value for column in self._get_numeric_text_columns() for value in column.values
        )
        return "," if has_commas and self._has_semicolons else None

    @property
    def _has_semicolons(self) -> bool:
        """Spreadsheets separate cells with them in locales with a decimal comma."""
        return self.dialect is not None and self.dialect.separator == ";"

    @functools.cached_property
    def _missing_words(self) -> set[str]:
        return {""}.union(
            *(column.values[column.missing] for column in self._get_numeric_text_columns())
        )

    @functools.cached_property
    def _columns_by_normalized_name(self) -> dict[str, str]:
        return {normalize_column_name(name): name for name in reversed(self.columns)}

    def _get_numeric_text_columns(self) -> list[TableColumn]:
        columns = self._columns.values()
        return [column for column in columns if column.values.dtype == object and column.is_numeric]

    def _build_cell_error(self, name: str, code: int, problem: str, advice: str) -> ConvoltError:
        column = self._columns[name]
        record = self.records[np.argmax(column.codes == code)]
        location = f"line {record + 1}" if self.dialect else f"row {record}"
        return ConvoltError(
            f"{self.name}, {location}: {column.text[code]!r} in column {name!r} {problem}. {advice}"
        )


def normalize_column_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name)).casefold()


def normalize_spelling(value: str) -> str:
    """A key shared by the spellings of a word. Short codes keep their case: `a` is not `A`."""
    word = " ".join(unicodedata.normalize("NFKC", value).split())
    return word.casefold().removesuffix(".") if len(word) > 2 else word


def build_column_names(header: Sequence[str], width: int) -> list[str]:
    """A distinct name for each column; an unnamed one gets its 1-based position."""
    names: dict[str, None] = {}
    for index in range(width):
        name = " ".join(unescape_formula(header[index]).split()) if index < len(header) else ""
        name = name or str(index + 1)
        names[f"{name} ({index + 1})" if name in names else name] = None
    return list(names)
