"""Converts pixel arrays to uint8."""

from collections.abc import Callable

import numpy as np

from convolt.data.dataset import Array
from convolt.errors import ConvoltError


def is_8_bit(images: Array) -> bool:
    return images.dtype in (np.uint8, np.bool_)


def convert_to_uint8(images: Array, value_range: tuple[float, float] | None) -> Array:
    """Pixels from 0 to 255, for 8-bit arrays and for every array given to a run of format 1."""
    # uint8 passes through, unless it fits a narrower `value_range` from training.
    if images.dtype == np.uint8 and not (value_range and images.max() <= value_range[1] <= 255):
        return images
    black, white = value_range or _infer_standard_range(images)
    return scale_to_bytes(images, black, white, _convert_finite)


def scale_to_bytes(
    images: Array, black: float, white: float, convert_to_float: Callable[[Array], Array]
) -> Array:
    """Map `black` to 0 and `white` to 255. NaN from `convert_to_float` becomes 0."""
    pixels = np.empty(images.shape, np.uint8)
    for start in range(0, len(images), 1024):
        scaled = (convert_to_float(images[start : start + 1024]) - black) * (255 / (white - black))
        pixels[start : start + 1024] = np.fmin(np.fmax(np.rint(scaled), 0), 255)
    return pixels


def _convert_finite(images: Array) -> Array:
    values = images.astype(np.float32)
    if not np.isfinite(values).all():
        raise ConvoltError("The images contain NaN or infinite values. Replace them first.")
    return values


def _infer_standard_range(images: Array) -> tuple[float, float]:
    low, high = float(images.min()), float(images.max())
    if images.dtype == np.uint16 and high > 255:
        return 0, 65535
    # Resampling overshoots slightly.
    white = 1 if high <= 1.25 else 255
    if low < -0.25 * white or high > 1.25 * white:
        raise ConvoltError(
            f"The pixels range from {low:g} to {high:g}, unlike the training images. "
            "Give them from 0 to 255, or from 0 to 1."
        )
    return 0, white
