"""Fills cells in a CSV file or appends rows, and preserves all other text exactly."""

import re
from collections.abc import Iterator, Mapping, Sequence

from convolt.data.io.csv_dialect import SPACES, parse_records
from convolt.data.io.csv_reader import open_text
from convolt.data.io.csv_writer import escape_formula
from convolt.data.io.files import DataFile
from convolt.data.io.table import Table, build_column_names

CellsByColumn = Mapping[str, str]

_BOM = "\ufeff"


def edit_table_text(
    file: DataFile,
    table: Table,
    changes: Mapping[int, CellsByColumn],
    added: Sequence[CellsByColumn] = (),
    new_column: str | None = None,
) -> Iterator[str]:
    """The text of `file`, from which `table` was read, with `changes` by row and column.

    The rows `added` follow the last row. For a `new_column`, a table without a header gets one.
    """
    dialect = table.dialect
    assert dialect is not None
    separator = dialect.separator
    names = build_column_names(dialect.header or (), dialect.width) + [new_column] * bool(
        new_column
    )
    indices = {name: index for index, name in enumerate(names)}
    by_record = {int(table.records[row]): cells for row, cells in changes.items()}
    if new_column and dialect.header:
        by_record[dialect.start - 1] = {new_column: new_column}

    def replace_cells(body: str, cells: CellsByColumn) -> str:
        raw_cells = _split_raw_cells(body, separator)
        for name, cell in cells.items():
            raw_cells += ["NaN" if separator == SPACES else ""] * (
                indices[name] + 1 - len(raw_cells)
            )
            raw_cells[indices[name]] = _format_cell(cell, separator, raw_cells[indices[name]])
        return separator.join(raw_cells)

    newline = "\n"
    for record, text in enumerate(_read_raw_records(file, separator)):
        if record == 0 and text.startswith(_BOM):
            yield _BOM
            text = text[1:]
        body = text.rstrip("\r\n")
        end = text[len(body) :]
        newline = end or newline
        if new_column and not dialect.header and record == dialect.start:
            header = [f"column_{index}" for index in range(1, len(names))]
            yield separator.join([*header, new_column]) + newline
        yield replace_cells(body, by_record[record]) if record in by_record else body
        if record == table.records[-1]:
            yield from (newline + replace_cells("", cells) for cells in added)
        yield end


def _read_raw_records(file: DataFile, separator: str) -> Iterator[str]:
    """The raw text of each record, which spans several lines if a quoted cell does."""
    with open_text(file, "utf-8") as stream:
        record_lines: list[str] = []

        def read_lines() -> Iterator[str]:
            for line in stream:
                record_lines.append(line)
                yield line.removeprefix(_BOM)

        for _ in parse_records(read_lines(), separator):
            yield "".join(record_lines)
            record_lines.clear()


def _split_raw_cells(record: str, separator: str) -> list[str]:
    """The cells with their quotes and spaces, so that joining them restores the record."""
    if separator == SPACES:
        return re.findall(r"( *\S+) ?", record.replace("\t", " "))
    escaped = re.escape(separator)
    return re.findall(
        rf'( *"(?:[^"]|"")*"[^{escaped}]*|[^{escaped}]*){escaped}', record + separator
    )


def _format_cell(cell: str, separator: str, old_cell: str) -> str:
    text = escape_formula(cell)
    if re.search(rf'["\r\n;\t{re.escape(separator)}]', text):
        return '"' + text.replace('"', '""') + '"'
    return old_cell[: len(old_cell) - len(old_cell.lstrip(" "))] + text
