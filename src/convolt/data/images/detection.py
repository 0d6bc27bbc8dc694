"""Detects images in tables and arrays, and converts them to one channels-last array."""

from collections.abc import Sequence
from typing import NoReturn

import numpy as np

from convolt.data.dataset import Array
from convolt.data.images.pixel_tables import read_pixel_table, reshape_flat_images
from convolt.data.io.table import Table
from convolt.data.raw_dataset import RawSplit
from convolt.errors import ConvoltError


def detect_training_images(
    split: RawSplit, target: str | None, kind: str | None
) -> RawSplit | None:
    """The split as image files or an image array, or None if it is a table or series.

    `kind` is the caller's interpretation: "images", "table", "series" or None.
    """

    if kind == "images":
        return _convert_to_images(split, target, is_required=True) or _raise_not_images(split)
    return (
        _convert_to_images(split, target, is_required=False)
        if _may_be_images(split, kind)
        else None
    )


def require_images(split: RawSplit, target: str | None) -> RawSplit:
    """An evaluation or prediction split as images. Raises if it cannot be converted."""
    table = split.inputs
    # A table to predict on has no label column, whatever the training table called it.
    if target and isinstance(table, Table) and table.has_header and not table.find_column(target):
        target = None
    return _convert_to_images(split, target, is_required=True) or _raise_not_images(split)


def _may_be_images(split: RawSplit, kind: str | None) -> bool:
    inputs = split.inputs
    if isinstance(inputs, Sequence):
        return True
    if kind == "table":
        return False
    if isinstance(inputs, Table) or inputs.ndim != 3:
        return True
    # A rank-3 array is grey images if it is uint8 or nearly square, and otherwise series.
    if inputs.dtype == np.uint8:
        return True
    short_edge, long_edge = sorted(inputs.shape[1:])
    return kind != "series" and long_edge < 4 * short_edge


def _convert_to_images(split: RawSplit, target: str | None, is_required: bool) -> RawSplit | None:
    """Unless `is_required`, the values of a table or a rank-2 array must resemble pixels."""
    inputs = split.inputs
    if isinstance(inputs, Table):
        pixels = read_pixel_table(inputs, target, is_required)
        if pixels is None:
            return None
        labels = pixels.labels if split.labels is None else split.labels
        return RawSplit(pixels.inputs, labels, split.names)
    if isinstance(inputs, Sequence):
        return split
    images = (
        reshape_flat_images(inputs, is_required) if inputs.ndim == 2 else _to_channels_last(inputs)
    )
    if images is None and inputs.ndim > 2:
        raise ConvoltError(
            f"Expected images of shape (samples, height, width) or (samples, height, width, "
            f"channels) with 1, 3 or 4 channels, got {inputs.shape}."
        )
    return None if images is None else RawSplit(images, split.labels, split.names)


def _to_channels_last(array: Array) -> Array | None:
    """The array as (samples, height, width, channels), or None if it cannot be images."""
    if array.ndim == 3:
        return array[..., np.newaxis]
    if array.ndim == 4 and array.shape[-1] in (1, 3, 4):
        return array
    if array.ndim == 4 and array.shape[1] in (1, 3):
        return array.transpose(0, 2, 3, 1)
    return None


def _raise_not_images(split: RawSplit) -> NoReturn:
    rows = split.inputs
    assert not isinstance(rows, Sequence)
    width = len(rows.columns) if isinstance(rows, Table) else rows.shape[1]
    raise ConvoltError(f"Expected images, but rows of {width} values are not square images.")
