"""Confirm pixel by pixel that two similar images are copies of one image.

A copy differs by gain and offset, by compression noise, and by resampling error at edges. Distinct
images of similar objects differ by a local feature, a displaced edge or independent sensor noise.
"""

from typing import NamedTuple

import numpy as np
from PIL import Image

from convolt.data.dataset import Array

COMPARISON_SIZE = 384
# The 8 flips and right-angle rotations, as (transpose, row step, column step). Index 0 is identity.
ORIENTATIONS = [
    (swap, row_step, column_step)
    for swap in (0, 1)
    for row_step in (1, -1)
    for column_step in (1, -1)
]

_MAX_GAIN = 2.5
_SATURATION_LEVEL = 250
_MAX_NOISE_ALLOWANCE = 6.0
_MIN_NOISE_LEVEL = 0.25
_MIN_NOISE_CORRELATION = 0.2
_MIN_NOISE_PIXEL_COUNT = 256
_CROP_SIZE = 96


class _Tolerance(NamedTuple):
    """The limit on a residual that is averaged over a `window` by `window` square."""

    window: int
    levels: float
    contrast_fraction: float


_LUMA_TOLERANCE = _Tolerance(3, 6.0, 0.05)
# Nearest-neighbour resizing displaces edges by up to half a pixel.
_RESIZED_LUMA_TOLERANCE = _Tolerance(5, 6.0, 0.2)
# JPEG subsamples chroma.
_COLOUR_TOLERANCE = _Tolerance(7, 12.0, 0.15)


def orient_image(pixels: Array, orientation: int) -> Array:
    swap, row_step, column_step = ORIENTATIONS[orientation]
    return (pixels.swapaxes(0, 1) if swap else pixels)[::row_step, ::column_step]


def is_copy(first: Image.Image, second: Image.Image, orientation: int) -> bool:
    """Whether `first`, transformed by `ORIENTATIONS[orientation]`, is a copy of `second`."""
    if orientation:
        first = Image.fromarray(orient_image(np.asarray(first), orientation))
    width, height = np.minimum(np.minimum(first.size, second.size), COMPARISON_SIZE).tolist()
    if min(width, height) >= 2 * _CROP_SIZE:
        # An early exit for photos from one camera. Its stricter threshold offsets the small sample.
        crops = [_crop_centre(image, width, height) for image in (first, second)]
        if _has_independent_noise(crops[0], crops[1], _MIN_NOISE_CORRELATION / 2):
            return False
    mode = "L" if "L" in (first.mode, second.mode) else "RGB"
    resized = (image.convert(mode).resize((width, height)) for image in (first, second))
    arrays = (np.atleast_3d(np.asarray(image, np.float32)) for image in resized)
    darker, brighter = sorted(arrays, key=np.mean)
    adjusted = _match_brightness(darker, brighter)
    lumas = _compute_luma(adjusted), _compute_luma(brighter)
    tolerance = _LUMA_TOLERANCE if first.size == second.size else _RESIZED_LUMA_TOLERANCE
    return (
        _is_within_tolerance(*lumas, tolerance)
        and (mode == "L" or _is_within_tolerance(adjusted, brighter, _COLOUR_TOLERANCE))
        and not _has_independent_noise(*lumas, _MIN_NOISE_CORRELATION)
        and not (orientation and _is_symmetric_shape(darker))
    )


def _crop_centre(image: Image.Image, width: int, height: int) -> Array:
    """The luma of the central `_CROP_SIZE` square of `image` resized to `width` by `height`."""
    size = np.array(image.size)
    margin = size * (1 - _CROP_SIZE / np.array([width, height])) / 2
    crop = image.resize((_CROP_SIZE, _CROP_SIZE), box=(*margin, *(size - margin)))
    return np.asarray(crop.convert("L"), np.float32)


def _is_symmetric_shape(pixels: Array) -> bool:
    """A flip only moves such a shape, so independently rendered images match by coincidence."""
    rows, columns = np.nonzero((pixels != pixels[0, 0]).any(axis=2))
    if not len(rows):
        return True
    shape = pixels[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]
    return np.array_equal(shape, shape[::-1]) or np.array_equal(shape, shape[:, ::-1])


def _match_brightness(darker: Array, brighter: Array) -> Array:
    """`darker` with the gain and offset of `brighter`, fitted where neither is saturated."""
    mask = (brighter < _SATURATION_LEVEL) & (darker > 255 - _SATURATION_LEVEL)
    # In a two-level image, the unsaturated pixels are only compression artifacts.
    source, target = (darker[mask], brighter[mask]) if mask.mean() > 0.25 else (darker, brighter)
    gain = np.clip((target.std() + 0.1) / (source.std() + 0.1), 1 / _MAX_GAIN, _MAX_GAIN)
    return np.asarray((gain * (darker - source.mean()) + target.mean()).clip(0, 255))


def _compute_luma(pixels: Array) -> Array:
    return pixels[..., 0] if pixels.shape[2] == 1 else pixels @ np.float32([0.299, 0.587, 0.114])


def _blur_image(pixels: Array, window: int) -> Array:
    from scipy.ndimage import uniform_filter

    return np.asarray(uniform_filter(pixels, window, axes=(0, 1)))


def _compute_contrast(pixels: Array, window: int) -> Array:
    from scipy.ndimage import morphological_gradient

    return np.asarray(morphological_gradient(pixels, (window, window), axes=(0, 1)))


def _is_within_tolerance(first: Array, second: Array, tolerance: _Tolerance) -> bool:
    window, absolute, relative = tolerance
    residual = np.abs(_blur_image(first - second, window))
    # Compression noise covers the whole image and raises the median, which a defect does not.
    absolute += min(_MAX_NOISE_ALLOWANCE, 4 * float(np.median(residual[::2, ::2])))
    if residual.max() <= absolute:
        return True
    # With the minimum, a defect in one image does not raise its own tolerance.
    contrast = np.minimum(*(_compute_contrast(pixels, window + 6) for pixels in (first, second)))
    return bool((residual <= absolute + relative * contrast).all())


def _has_independent_noise(first: Array, second: Array, min_correlation: float) -> bool:
    """Whether both images have texture in their flattest regions, and it is uncorrelated."""
    smoothed = [_blur_image(pixels, 3) for pixels in (first, second)]
    backgrounds = [_blur_image(pixels, 9) for pixels in smoothed]
    contrast = _compute_contrast(backgrounds[0] + backgrounds[1], 9)
    mask = contrast <= np.median(contrast)
    if mask.sum() < _MIN_NOISE_PIXEL_COUNT:
        return False
    details = [(fine - coarse)[mask] for fine, coarse in zip(smoothed, backgrounds, strict=True)]
    if min(np.median(np.abs(detail - detail.mean())) for detail in details) < _MIN_NOISE_LEVEL:
        return False
    return bool(np.corrcoef(details)[0, 1] < min_correlation)
