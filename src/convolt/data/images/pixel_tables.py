"""Images stored one per row, as in Kaggle's digit tables and scikit-learn's arrays."""

import math
import re

import numpy as np

from convolt.data.dataset import Array
from convolt.data.io.table import Table, normalize_column_name
from convolt.data.raw_dataset import RawSplit, find_label_column
from convolt.utils.text import get_natural_sort_key

# A smaller column count is too often a square by chance, unless the columns are named pixels.
_MIN_UNNAMED_PIXEL_COUNT = 12 * 12


def infer_square_shape(count: int) -> tuple[int, int, int] | None:
    """The shape of the square grey or RGB image with `count` values, if there is one."""
    for channels in (1, 3):
        edge_length = math.isqrt(max(0, count) // channels)
        if edge_length >= 4 and edge_length * edge_length * channels == count:
            return edge_length, edge_length, channels
    return None


def reshape_flat_images(values: Array, is_required: bool) -> Array | None:
    """Rows of pixels as images. Unless `is_required`, the values must resemble pixels."""
    shape = infer_square_shape(values.shape[1])
    if shape is None:
        return None
    if not is_required:
        sample = values[:: 1 + len(values) // 256].astype(np.float32)
        levels = sample * 255 if sample.max() <= 1 else sample
        is_pixel_like = np.all(
            (np.abs(levels - np.rint(levels)) < 0.02) & (sample >= 0) & (sample <= 255)
        )
        if values.shape[1] < _MIN_UNNAMED_PIXEL_COUNT or not is_pixel_like:
            return None
    return values.reshape(len(values), *shape)


def read_pixel_table(table: Table, target: str | None, is_required: bool) -> RawSplit | None:
    """The table's rows as images, or None if it is another kind of table."""
    label = find_label_column(table, target)
    columns = [name for name in table.columns if name != label]
    if pixel_columns := [
        name for name in columns if normalize_column_name(name).startswith(("pixel", "px"))
    ]:
        if all(
            re.fullmatch(r"(pixel|px)[0-9]+", normalize_column_name(name)) for name in pixel_columns
        ):
            pixel_columns.sort(key=lambda name: get_natural_sort_key(normalize_column_name(name)))
        is_required = is_required or infer_square_shape(len(pixel_columns)) is not None
        others = [name for name in columns if name not in set(pixel_columns) and not _is_id(name)]
        label, columns = label or (others[0] if len(others) == 1 else None), pixel_columns
    elif table.has_header:
        columns = [name for name in columns if not _is_id(name)]
    if (
        label is None
        and not infer_square_shape(len(columns))
        and infer_square_shape(len(columns) - 1)
    ):
        label = _select_label_column(table, columns[0], columns[-1])
        columns.remove(label)
    if not infer_square_shape(len(columns)) or not (
        is_required or len(columns) >= _MIN_UNNAMED_PIXEL_COUNT
    ):
        return None
    if not all(table.is_numeric(name) for name in columns):
        return None
    values = np.empty((len(columns), len(table)), np.float32)
    for index, name in enumerate(columns):
        values[index] = table.get_numbers(name)
        table.check_complete(name, "A pixel table has no empty cells: is the file truncated?")
    images = reshape_flat_images(values.T, is_required)
    if images is None:
        return None
    if label is not None:
        table.check_complete(label, "Give the row a label, or remove it.")
    return RawSplit(images, table.get_labels(label) if label else None, table.row_names)


def _is_id(name: str) -> bool:
    return normalize_column_name(name) in ("id", "imageid", "index")


def _select_label_column(table: Table, first: str, last: str) -> str:
    """The first column, unless the last one resembles labels more than a corner pixel."""

    def get_rank(name: str) -> tuple[bool, bool]:
        counts = np.unique(table.get_text(name), return_counts=True)[1]
        return table.is_numeric(name), int(counts.max()) > 0.9 * len(table) or len(counts) > 100

    return min((first, last), key=get_rank)
