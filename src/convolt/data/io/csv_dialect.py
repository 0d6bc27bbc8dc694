"""Detects the dialect of a CSV file: the separator, the first data row and the header."""

import csv
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import PurePosixPath

from convolt.data.io.files import IMAGE_SUFFIXES
from convolt.data.io.number_parsing import is_missing, is_number

SPACES = " "
# Commas also occur in numbers and sentences, so the comma has the lowest priority.
_SEPARATORS = ("\t", ";", "|", ",")
_MAX_TITLE_ROWS = 30
_MAX_INSPECTED_COLUMNS = 64


@dataclass(frozen=True)
class Dialect:
    """`start` is the number of records before the first data row, including the header."""

    separator: str
    width: int
    start: int
    header: tuple[str, ...] | None


def detect_dialect(lines: Sequence[str]) -> Dialect:
    """`lines` are the first lines of a file, of which at least one is not blank."""
    separator = max(_SEPARATORS, key=lambda separator: _count_regular_rows(lines, separator))
    if not _count_regular_rows(lines, separator):
        last = next(line for line in reversed(lines) if line.strip()).split()
        separator = SPACES if len(last) > 1 and all(map(_is_number_or_missing, last)) else ","
    rows = [[cell.strip() for cell in row] for row in parse_records(lines, separator)]
    width = _get_modal_width(rows)
    first, is_header = _find_first_row(rows, width)
    if not is_header:
        return Dialect(separator, max(width, len(rows[first])), first, None)
    return Dialect(separator, max(width, len(rows[first])), first + 1, tuple(rows[first]))


def parse_records(lines: Iterable[str], separator: str) -> Iterator[list[str]]:
    if separator == SPACES:
        return (line.split() for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _get_modal_width(rows: Iterable[Sequence[str]]) -> int:
    widths = Counter(len(row) for row in rows if any(row))
    return max(widths, key=lambda width: (widths[width], width), default=1)


def _count_regular_rows(lines: Sequence[str], separator: str) -> int:
    """The number of rows with the modal cell count, or 0 if most rows have one cell."""
    try:
        rows = [row for row in parse_records(lines, separator) if any(row)]
    except csv.Error:
        return 0
    width = _get_modal_width(row for row in rows if len(row) > 1)
    regular_count = sum(len(row) == width for row in rows)
    return regular_count if width > 1 and 2 * sum(len(row) > 1 for row in rows) >= len(rows) else 0


def _find_first_row(rows: Sequence[list[str]], width: int) -> tuple[int, bool]:
    """The index of the first row after any title rows, and whether it is a header."""
    inspected_count = min(width, _MAX_INSPECTED_COLUMNS)
    table = {
        index: (row + [""] * inspected_count)[:inspected_count]
        for index, row in enumerate(rows)
        if any(row)
    }
    if not table:
        return 0, False
    distinct = list(dict.fromkeys(map(tuple, table.values())))
    body = distinct[len(distinct) // 2 :]
    used = [column for column in range(inspected_count) if any(row[column] for row in body)]
    numeric = [column for column in used if _is_mostly_numeric(row[column] for row in body)]

    def is_full(index: int) -> bool:
        # One name may be missing: that of the index, which pandas and R write first.
        filled = [column for column in used if table[index][column]]
        return filled == used or (len(used) > 1 and filled == used[1:])

    def count_words(index: int) -> int:
        return sum(not _is_number_or_missing(table[index][column]) for column in numeric)

    def is_data(index: int) -> bool:
        numbers = any(is_number(table[index][column]) for column in numeric)
        return len(rows[index]) >= width and numbers and not count_words(index)

    leading_rows = list(table)[:_MAX_TITLE_ROWS]
    text_rows = [index for index in leading_rows if 2 * count_words(index) > len(numeric)]
    first = next((index for index in leading_rows if is_full(index) or is_data(index)), None)
    header = next((index for index in text_rows if is_full(index)), None)
    # A title such as "Year,2024" looks like data, but several such rows are data.
    if header is not None and sum(is_data(index) for index in leading_rows if index < header) < 3:
        return header, True
    if first is None or not is_full(first) or is_data(first):
        named = [index for index in text_rows if first is None or index < first]
        if named := [
            index for index in named if 2 * sum(map(bool, table[index])) > max(len(used), 2)
        ]:
            return named[-1], True
    first = leading_rows[0] if first is None else first
    rows_below = [row for index, row in table.items() if index > first]
    has_words = 2 * count_words(first) >= max(1, len(numeric))
    return first, has_words or _is_header_row(table[first], rows_below, numeric)


def _is_header_row(row: list[str], rows_below: Sequence[list[str]], numeric: Sequence[int]) -> bool:
    """Whether `row` is a header although it has little text above the numeric columns."""
    if any(PurePosixPath(cell).suffix.lower() in IMAGE_SUFFIXES for cell in row):
        return False
    if numeric:  # Columns named 0, 1, 2 or 2021, 2022, 2023, unless other rows are consecutive too.
        return _is_consecutive_sequence(row, numeric) and not any(
            _is_consecutive_sequence(other, numeric) for other in rows_below
        )
    repeated = sum(
        any(cell == other[index] for other in rows_below) for index, cell in enumerate(row) if cell
    )
    return 2 * repeated < sum(map(bool, row))


def _is_consecutive_sequence(row: list[str], numeric: Sequence[int]) -> bool:
    cells = [row[column] for column in numeric if is_number(row[column])]
    if len(cells) < 3 or not all(cell.isdecimal() for cell in cells):
        return False
    starts_like_names = int(cells[0]) in (0, 1) or 1800 < int(cells[0]) < 2200
    return starts_like_names and all(
        int(current) - int(previous) == 1 for previous, current in pairwise(cells)
    )


def _is_number_or_missing(cell: str) -> bool:
    return is_missing(cell) or is_number(cell)


def _is_mostly_numeric(cells: Iterable[str]) -> bool:
    present = [cell for cell in cells if not is_missing(cell)]
    return sum(map(is_number, present)) > 0.8 * len(present)
