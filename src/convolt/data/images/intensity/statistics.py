"""Intensity statistics of deep images, and the black and white levels that follow from them.

A deep image is one whose samples are not 8-bit integers. Its container says little about its
scale: a 12-bit sensor writes 16-bit files, and floats may run to 1, to 255 or from -1,024.
"""

import math

import numpy as np

from convolt.data.dataset import Array

# One record per image. `low` and `high` exclude hot and dead pixels; `step` is the greatest common
# divisor of integer samples. The levels are NaN for an image that has no valid pixel.
STATISTICS = np.dtype(
    [(name, "<f8") for name in ("minimum", "low", "high", "maximum", "step", "missing_count")]
    + [("sample_type", "S8")]
)
_INTEGER_WHITES = tuple(2**bits - 1 for bits in (8, 10, 12, 14, 16))
_NO_DATA_VALUES = (-9999, -32767, -32768, -99999, -999999, -(2**31), 2**31, 2**32)
_OUTLIER_FRACTION = 0.001
_OVERSHOOT = 0.05  # Resampling and denoising exceed the nominal range by a few percent.
_CHUNK_SAMPLES = 2**22


def get_sample_type(images: Array) -> str:
    """The group of dtypes that share one intensity range."""
    if images.dtype.kind == "f":
        return "float"
    return "uint16" if (images.dtype.kind, images.dtype.itemsize) == ("u", 2) else "integer"


def convert_to_float(images: Array) -> Array:
    """A float32 copy in which no-data values are NaN."""
    with np.errstate(over="ignore"):
        values = images.astype(np.float32)
    if not (values.min() > -9999 and values.max() < 2**31):
        values[np.isin(values, _NO_DATA_VALUES) | (np.abs(values) > 1e30)] = np.nan
    return values


def measure_images(images: Array) -> Array:
    """`STATISTICS` for each of `images`, which is (samples, height, width, channels)."""
    colours = images[..., :3]
    chunk_size = max(1, _CHUNK_SAMPLES // colours[0].size)
    starts = range(0, len(images), chunk_size)
    return np.concatenate([_measure_chunk(colours[start : start + chunk_size]) for start in starts])


def _measure_chunk(images: Array) -> Array:
    count, height, width, channels = images.shape
    values = convert_to_float(images).reshape(count, -1)
    values.sort(axis=1)  # NaN sorts last.
    rows = np.arange(count)
    valid_counts = values.shape[1] - np.isnan(values).sum(axis=1)
    statistics = np.zeros(count, STATISTICS)
    statistics["sample_type"] = get_sample_type(images)
    statistics["missing_count"] = values.shape[1] - valid_counts
    statistics["minimum"], statistics["maximum"] = values[:, 0], values[rows, valid_counts - 1]
    if images.dtype.kind != "f":
        flat = images.reshape(count, -1)
        statistics["step"] = np.gcd.reduce(flat[:, :: 1 + flat.shape[1] // 64], axis=1)
    # Data of 14 bits or fewer in a 16-bit container marks whole regions as no-data with 65535.
    for row in np.flatnonzero(statistics["maximum"] == 65535):
        unsaturated_count = int(values[row].searchsorted(65535))
        if values[row, 0] < values[row, max(0, unsaturated_count - 1)] < 2**14:
            valid_counts[row] = unsaturated_count
    outlier_count = channels * max(3, math.ceil(_OUTLIER_FRACTION * height * width))
    trimmed_counts = np.minimum(outlier_count, valid_counts // 16)
    low, high = values[rows, trimmed_counts], values[rows, valid_counts - 1 - trimmed_counts]
    # Hot pixels are isolated, whereas a small bright object covers neighbouring pixels.
    valid_peaks = values[rows, valid_counts - 1]
    if (has_outliers := valid_peaks - high > (high - low) / 4).any():
        object_peaks = _find_object_peaks(images[has_outliers], valid_peaks[has_outliers])
        high[has_outliers] = np.maximum(high[has_outliers], object_peaks)
    # On a constant background, the few other pixels are the signal.
    statistics["low"] = np.where(low == high, statistics["minimum"], low)
    statistics["high"] = np.where(low == high, statistics["maximum"], high)
    return statistics


def _find_object_peaks(images: Array, limits: Array) -> Array:
    """For each image, the highest level up to its limit that a block of 2 by 2 pixels reaches."""
    values = convert_to_float(images)
    values = np.minimum(values[:, 1:], values[:, :-1])
    values = np.minimum(values[:, :, 1:], values[:, :, :-1]).reshape(len(images), -1)
    return np.asarray(values.max(axis=1, initial=-np.inf, where=values <= limits[:, np.newaxis]))


def select_valid(statistics: Array) -> Array:
    return np.asarray(statistics[~np.isnan(statistics["high"])])


def fit_levels(statistics: Array) -> tuple[float, float]:
    """Black and white for a data set: a standard range that it fills, or else its own extremes."""
    low, high = float(statistics["low"].min()), float(statistics["high"].max())
    is_float = statistics["sample_type"][0] == b"float"
    tolerance = 1 + _OVERSHOOT * is_float
    white = next((white for white in (1, *_INTEGER_WHITES) if high <= white * tolerance), None)
    if white and low >= -_OVERSHOOT * high:
        # Narrow data at a large offset, such as temperatures in kelvin, would keep few levels.
        if (white > 255 or is_float) and 0 < high - low < min(low, white / 16):
            return low, high
        if high > white / 8 or high == low:
            return 0, white
    span = high - low
    minimum, maximum = float(statistics["minimum"].min()), float(statistics["maximum"].max())
    black = min(minimum if minimum >= low - span else low, 0.0)
    return black, max(maximum if maximum <= high + span else high, black + 1e-12)


def infer_levels(statistics: Array) -> tuple[float, float]:
    """Black and white for an input that the training data says nothing about.

    Unlike a data set, one input may be dark, so it is not stretched beyond a standard range.
    """
    low, high = float(statistics["low"].min()), float(statistics["high"].max())
    if low < -0.25 * abs(high):
        return fit_levels(statistics)
    is_float = statistics["sample_type"][0] == b"float"
    if high <= (2 if is_float else 1):
        return 0, 1
    # 8-bit data that was widened keeps its step, however dark it is.
    step = int(np.gcd.reduce(statistics["step"].astype(np.int64)))
    if step in (16, 256, 257) and low < high:
        high = max(high, 255 * step)
    tolerance = 1.25 if is_float else 1
    return 0, next((white for white in _INTEGER_WHITES if high <= white * tolerance), high)
