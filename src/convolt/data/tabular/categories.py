"""Categorical columns: detecting numeric codes, and matching other spellings of a category."""

import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from convolt.data.dataset import Array
from convolt.data.io.number_parsing import is_missing
from convolt.data.io.table import Table
from convolt.data.raw_dataset import get_class_indices

MAX_CATEGORIES = 100

_BOOLEANS = {
    **dict.fromkeys(("1", "true", "t", "yes", "y", "on", "wahr", "vrai"), True),
    **dict.fromkeys(("0", "false", "f", "no", "n", "off", "falsch", "faux"), False),
}
_CODE_NAME = re.compile(
    r"(^| )((zip|post|postal|pin|area|bar)code|(?<!of )code|zip|postal|plz|postleitzahl|cep"
    r"|fips|naics|sku|id)( ?\d+)?$"
)
_DECIMAL = re.compile(r"([+-]?)0*(\d+?)(?:[.,](\d*?)0*)?")


def is_code_column(table: Table, name: str) -> bool:
    """Whether a numeric column contains codes, judged by its name or by zero padding."""
    if not table.is_numeric(name):
        return False
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", " ", name).strip().lower()
    has_code_name = _CODE_NAME.search(words) is not None
    distinct = table.get_distinct_values(name) if has_code_name or table.is_text(name) else ()
    if not has_code_name and len(distinct) > min(MAX_CATEGORIES, len(table) / 2):
        return False
    cells = [cell for cell in distinct if not is_missing(cell)]
    # A column with two values carries the same information in either encoding.
    if len(cells) <= 2:
        return False
    if has_code_name:
        return all(re.fullmatch(r"-?\d+([.,]0+)?|\d+[ -]\d+", cell) for cell in cells)
    is_padded = len(set(map(len, cells))) == 1 and any(re.match(r"0\d\d", cell) for cell in cells)
    return is_padded and all(map(str.isdecimal, cells))


def parse_boolean(cell: str) -> bool | None:
    return _BOOLEANS.get(_normalize_cell(cell))


def match_categories(cells: Array, categories: Sequence[str]) -> Array:
    """Each cell's index in `categories`, or -1.

    A cell without a direct match gets the one category that equals it as a number, as a boolean
    or in another letter case.
    """
    values, inverse = np.unique(cells, return_inverse=True)
    indices = get_class_indices(values, categories)
    by_key = defaultdict(list)
    for index, category in enumerate(categories):
        by_key[_normalize_cell(category)].append(index)
    by_boolean = {parse_boolean(category): index for index, category in enumerate(categories)}
    # The F of F/M and the 0 of 0/1/2/3 are not booleans, but yes/no/unknown has two.
    other_count = sum(parse_boolean(category) is None for category in categories)
    is_boolean = other_count <= ({True, False} <= by_boolean.keys())
    for position in np.flatnonzero(indices < 0):
        if is_missing(value := values[position]):
            continue
        if len(matches := by_key[_normalize_cell(value)]) == 1:
            indices[position] = matches[0]
        elif is_boolean and (boolean := parse_boolean(value)) is not None:
            indices[position] = by_boolean.get(boolean, -1)
    return np.asarray(indices[inverse])


def _normalize_cell(cell: str) -> str:
    """Lower case, and a number without leading or trailing zeros. Long codes keep every digit."""
    if number := _DECIMAL.fullmatch(cell):
        sign, integer_part, fraction = number.groups()
        return sign.strip("+") + integer_part + (f".{fraction}" if fraction else "")
    return cell.casefold()
