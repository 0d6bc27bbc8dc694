"""Parses localized numbers: `1.5`, `1,5`, `1 234,50`, `$1,234.50`, `12%`."""

import re
import unicodedata
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from convolt.data.dataset import Array

MISSING_WORDS = frozenset(
    {"", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null", "none", "?", "-", "--", "."}
    | {"\N{EN DASH}", "\N{EM DASH}"}
)

_DECORATION = re.compile(r"[$€£¥%]|(?<=\d)[\s'\u2019](?=\d{3}(?!\d))|^'(?=[^']*$)")
_FORMULA_ERROR = re.compile(r"#[a-z/0]+[!?]|[+-]?inf(inity)?", re.IGNORECASE)
_PLAIN = re.compile(r"[0-9eE+.\n-]*")
_UNAMBIGUOUS_DECIMAL = re.compile(r"\.(?!\d{3}$)|^-?0\.", re.MULTILINE)


def _compile_number_pattern(point: str, thousands: str) -> re.Pattern[str]:
    integer_part = rf"([1-9]\d{{0,2}}([{thousands}]\d{{3}})+|\d+)"
    return re.compile(
        rf"[+-]?({integer_part}([{point}]\d*)?|[{point}]\d+)([eE][+-]?\d+)?", re.ASCII
    )


_NUMBER_PATTERNS = {".": _compile_number_pattern(".", ","), ",": _compile_number_pattern(",", ".")}


@dataclass(frozen=True)
class ParsedNumbers:
    """Cells parsed with a decimal point and with a decimal comma; NaN where parsing fails."""

    point: Array
    comma: Array

    @property
    def decimal_separator(self) -> str | None:
        """The separator with which more cells parse, or None for a tie."""
        point, comma = (np.count_nonzero(~np.isnan(values)) for values in (self.point, self.comma))
        return None if point == comma else "." if point > comma else ","


def parse_numbers(cells: Array) -> ParsedNumbers:
    # Fast path: most numeric columns are machine-written, and NumPy parses those directly.
    text = "\n".join(cells)
    if _PLAIN.fullmatch(text) and _UNAMBIGUOUS_DECIMAL.search(text):
        with suppress(ValueError):
            point = np.where(cells == "", "nan", cells).astype(float)
            return ParsedNumbers(
                np.where(np.isinf(point), np.nan, point), np.full(len(cells), np.nan)
            )
    values = np.array([_parse_with_both_separators(cell) for cell in cells], float).reshape(-1, 2)
    values[np.isinf(values)] = np.nan
    return ParsedNumbers(*values.T)


def is_number(cell: str) -> bool:
    return not np.isnan(_parse_with_both_separators(cell)).all()


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in MISSING_WORDS


def is_formula_error(cell: str) -> bool:
    """`#DIV/0!` and `inf` are failed computations, and never a category."""
    return _FORMULA_ERROR.fullmatch(cell) is not None


def _parse_with_both_separators(cell: str) -> tuple[float, float]:
    normalized = unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-")
    stripped = _DECORATION.sub("", normalized.strip()).strip()
    if stripped.endswith("-") or (stripped[:1], stripped[-1:]) == (
        "(",
        ")",
    ):  # Accounting notation.
        stripped = "-" + stripped[:-1].removeprefix("(")
    point = (
        float(stripped.replace(",", "")) if _NUMBER_PATTERNS["."].fullmatch(stripped) else np.nan
    )
    if not _NUMBER_PATTERNS[","].fullmatch(stripped):
        return point, np.nan
    return point, float(stripped.replace(".", "").replace(",", "."))
