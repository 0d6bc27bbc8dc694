"""CSV output that is safe from formula injection in spreadsheets."""

import csv
import re
from collections.abc import Iterable
from typing import IO

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")


def escape_formula(cell: object) -> str:
    """The cell as text, prefixed with an apostrophe if a spreadsheet would evaluate it."""
    text = "" if cell is None else str(cell)
    return "'" + text if _is_formula(text) else text


def unescape_formula(text: str) -> str:
    """The inverse of `escape_formula`, so that Convolt's output can be read back."""
    is_escaped = text.startswith("'") and not text.endswith("'") and _is_formula(text[1:])
    return text[1:] if is_escaped else text


def _is_formula(text: str) -> bool:
    return bool(_FORMULA.match(text)) and not _NUMBER.fullmatch(text)


def _encode_cell(cell: object) -> str:
    # A file name that is not UTF-8 contains surrogate escapes, which no stream can encode.
    return escape_formula(cell).encode(errors="backslashreplace").decode()


class CsvWriter:
    """Writes rows to a text stream; a file should be opened with `newline=""`."""

    def __init__(self, stream: IO[str]) -> None:
        self._minimal = csv.writer(stream, lineterminator="\n")
        self._quoted = csv.writer(stream, lineterminator="\n", quoting=csv.QUOTE_ALL)

    def write(self, row: Iterable[object]) -> None:
        cells = [repr(cell) if type(cell) is float else _encode_cell(cell) for cell in row]
        # Spreadsheets also split at semicolons and tabs, which could start a formula mid-cell.
        needs_quotes = re.search(r"[;\t\r]", "".join(cells))
        (self._quoted if needs_quotes else self._minimal).writerow(cells)
