"""Reads CSV and similar text tables."""

import csv
import gzip
import io
import itertools
import os
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np

from convolt.data.dataset import Array
from convolt.data.io.csv_dialect import SPACES, Dialect, detect_dialect, parse_records
from convolt.data.io.files import DataFile, build_format_error, is_web_page, resolve_existing_path
from convolt.data.io.number_parsing import is_missing, is_number
from convolt.data.io.table import Table, TableColumn, build_column_names
from convolt.errors import ConvoltError

MAX_TABLE_BYTES = 2 * 2**30
TABLE_SUFFIXES = frozenset({".csv", ".tsv", ".tab", ".txt", ".data", ".dat"})

_SNIFFED_LINES = 100
_CHUNK_CELL_COUNT = 2**23
_CODE_FENCE = "```"
_TOTAL = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)


def read_table(source: DataFile | str | os.PathLike[str]) -> Table:
    """Read a UTF-8 table with any common separator, with or without a header or a title."""
    file = (
        source
        if isinstance(source, DataFile)
        else DataFile.from_path(resolve_existing_path(source))
    )
    with open_text(file) as stream:
        head = list(itertools.islice(stream, _SNIFFED_LINES))
        if not "".join(head).strip():
            raise ConvoltError(f"{file.name} is empty.")
        if "\0" in head[0]:
            raise _build_encoding_error(file)
        dialect = detect_dialect(head)
        stream.seek(0)
        columns = _read_columns(stream, dialect, file.name)

    names = build_column_names(dialect.header or (), dialect.width)
    is_filled = np.array([(column.text != "")[column.codes] for column in columns])
    rows, notes = _select_data_rows(columns, is_filled, dialect, file.name)
    named = [bool(name) for name in dialect.header or ()] + [False] * dialect.width
    # A separator at the start or end of every line makes a column with no name and no cells.
    kept = [index for index in range(dialect.width) if named[index] or is_filled[index, rows].any()]
    table = Table(
        file.name,
        {names[index]: columns[index].select_rows(rows) for index in kept},
        rows + dialect.start,
        has_header=dialect.header is not None,
        dialect=dialect,
    )
    table.notes += notes
    return table


@contextmanager
def open_text(file: DataFile, encoding: str = "utf-8-sig") -> Iterator[IO[str]]:
    """A table file's text, without newline translation. Failures become `ConvoltError`."""
    start = b""
    try:
        with file.open() as raw:
            start = raw.read(512)
            if is_web_page(start):
                raise build_format_error(file.name, "a table", start)
            is_gzip = start.startswith(b"\x1f\x8b")
            raw.seek(0)
            _check_size(
                file.name, _measure_decompressed_size(raw) if is_gzip else file.get_signature()[0]
            )
            raw.seek(0)
            content = gzip.GzipFile(fileobj=raw) if is_gzip else raw
            yield io.TextIOWrapper(content, encoding, newline="")
    except UnicodeError as error:
        raise _build_encoding_error(file) from error
    except (gzip.BadGzipFile, EOFError, csv.Error, zlib.error, zipfile.BadZipFile) as error:
        raise build_format_error(file.name, "a table", start) from error
    except OSError as error:
        raise ConvoltError(f"Cannot read {file.name}: {error.strerror}.") from error


def _read_columns(stream: IO[str], dialect: Dialect, name: str) -> list[TableColumn]:
    import pandas as pd

    for _ in itertools.islice(parse_records(stream, dialect.separator), dialect.start):
        pass
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", pd.errors.ParserWarning)
            # Cells stay text, to preserve `NA` and `007`. Distinct values are stored once.
            chunks = pd.read_csv(
                stream,
                sep=r"\s+" if dialect.separator == SPACES else dialect.separator,
                names=range(dialect.width),
                index_col=False,
                dtype=object,
                chunksize=1 + _CHUNK_CELL_COUNT // dialect.width,
                na_filter=False,
                skip_blank_lines=False,
                skipinitialspace=True,
            )
            column_chunks = [
                [TableColumn.from_series(chunk[index]) for index in chunk] for chunk in chunks
            ]
    except (pd.errors.ParserError, pd.errors.ParserWarning) as error:
        stream.seek(0)
        rows = enumerate(parse_records(stream, dialect.separator), 1)
        for line, row in itertools.islice(rows, dialect.start, None):
            if len(row) > dialect.width:
                raise ConvoltError(
                    f"{name}, line {line}: {len(row)} cells, where the table has {dialect.width}. "
                    f"Put quotes around a cell that contains {dialect.separator!r}."
                ) from error
        raise ConvoltError(f"{name} has a quotation mark that is never closed.") from error
    return [TableColumn.concatenate(column) for column in zip(*column_chunks, strict=True)]


def _select_data_rows(
    columns: list[TableColumn], is_filled: Array, dialect: Dialect, name: str
) -> tuple[Array, list[str]]:
    """The row indices without empty rows, repeated headers, units, totals and footnotes."""
    keep = is_filled.any(axis=0)
    if dialect.header and any(cell[:1].isalpha() for cell in dialect.header):
        pairs = zip(columns, dialect.header, strict=False)
        keep &= ~np.all([(column.text == cell)[column.codes] for column, cell in pairs], axis=0)
    rows, notes = np.flatnonzero(keep), []
    if dialect.header and len(rows) > 1 and _has_unit_row(columns, rows):
        notes.append(f"{name}, line {rows[0] + dialect.start + 1} is read as units, not as data.")
        rows = rows[1:]
    while len(rows) > 1:
        last, first_column = rows[-1], columns[int(is_filled[:, rows[-1]].argmax())]
        cell = first_column.text[first_column.codes[last]]
        is_unique = np.count_nonzero(first_column.codes == first_column.codes[last]) == 1
        is_footnote = is_filled[:, last].sum() == 1 and _is_footnote(
            cell, first_column, columns, rows[:-1]
        )
        if not (is_unique and (is_footnote or _TOTAL.fullmatch(cell))):
            break
        notes.append(f"{name}, line {last + dialect.start + 1} ({cell!r}) is not read as data.")
        rows = rows[:-1]
    if not len(rows):
        raise ConvoltError(f"{name} has no rows under its header.")
    return rows, notes


def _is_footnote(
    cell: str, column: TableColumn, columns: list[TableColumn], rows_above: Array
) -> bool:
    """Whether the only non-empty cell of the last row is not data."""
    if len(columns) == 2:
        # With two columns, it may be a row with a missing value and an id like `15b` or a typo.
        is_phrase = len(cell.split()) > 1 and not (is_number(cell) or is_missing(cell))
        is_type_mismatch = (
            is_phrase and column is columns[0] and column.select_rows(rows_above).is_numeric
        )
        return is_type_mismatch or cell == _CODE_FENCE
    return len(columns) > 2 and not is_number(cell)


def _has_unit_row(columns: list[TableColumn], rows: Array) -> bool:
    """Whether the first row has no number, and non-recurring text above the numeric columns."""
    cells = [column.text[column.codes[rows[0]]] for column in columns]
    if any(map(is_number, cells)):
        return False
    numeric = [
        index for index, column in enumerate(columns) if column.select_rows(rows[1:]).is_numeric
    ]
    text_columns = [index for index, cell in enumerate(cells) if not is_missing(cell)]
    units = [
        index
        for index in numeric
        if index in text_columns and cells[index] not in columns[index].select_rows(rows[1:]).text
    ]
    # One word among other text is more likely a typo in a data row.
    return (
        bool(numeric)
        and (len(units) > 1 or units == text_columns)
        and not set(cells) & {"NA", "NaN"}
    )


def _measure_decompressed_size(raw: IO[bytes]) -> int:
    """The size field of gzip wraps at 4 GB, so this decompresses up to the limit."""
    return gzip.GzipFile(fileobj=raw).seek(MAX_TABLE_BYTES + 1)


def _check_size(name: str, size: int) -> None:
    if size > MAX_TABLE_BYTES:
        raise ConvoltError(f"{name} is larger than the limit of {MAX_TABLE_BYTES >> 30} GB.")


def _build_encoding_error(file: DataFile) -> ConvoltError:
    return ConvoltError(
        f"{file.name} is not UTF-8 text. In a spreadsheet, save it as 'CSV UTF-8' and try again."
    )
