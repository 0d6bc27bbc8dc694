"""Detects MNIST-style images (a centred light foreground on dark), and converts drawings to them.

MNIST's digits were scaled to fit a box of 20 pixels in 28 and moved so that their centre of mass
is at the centre. A network that has seen only those fails on any other framing or polarity.
"""

import numpy as np
from PIL import Image

from convolt.data.dataset import Array, ArrayLike
from convolt.data.images.decoding.decoder import remove_alpha

WORKING_SIZE = 256
_FOREGROUND_THRESHOLD = 64


def measure_bounding_box_fraction(images: ArrayLike) -> float | None:
    """The median bounding box relative to the edge length, or None unless MNIST-style."""
    if images.shape[-1] != 1 or not 12 <= min(images.shape[1:3]) <= max(images.shape[1:3]) <= 128:
        return None
    grey = images[:: 1 + len(images) // 512][..., 0]
    foreground_mask = grey > _FOREGROUND_THRESHOLD
    if (
        not np.mean(foreground_mask.any(axis=(1, 2))) > 0.9
        or _get_border_pixels(grey).mean() > 4
        or foreground_mask.mean() > 0.3
    ):
        return None
    box_fraction = round(
        float(np.median([_compute_box_fraction(mask) for mask in foreground_mask if mask.any()])), 4
    )
    # If position or size varies, it may discriminate the classes, and must be preserved.
    return (
        box_fraction
        if np.mean([is_normalized(image, box_fraction) for image in grey]) >= 0.99
        else None
    )


def is_normalized(grey: Array, box_fraction: float) -> bool:
    """Whether an image is already framed like the training images, and needs no conversion."""
    if grey.max() <= _FOREGROUND_THRESHOLD or _get_border_pixels(grey).mean() > 16:
        return False
    offset = np.abs(_compute_centre_of_mass(grey) / grey.shape - 0.5).max()
    return bool(
        offset <= 0.08
        and abs(_compute_box_fraction(grey > _FOREGROUND_THRESHOLD) / box_fraction - 1) < 0.25
    )


def normalize_drawing(image: Image.Image, size: tuple[int, int], box_fraction: float) -> Array:
    """A drawn or photographed symbol, light on dark and centred in `size` (height, width)."""
    from scipy import ndimage

    foreground = _extract_foreground(image)
    strokes, count = ndimage.label(foreground > 0.3, np.ones((3, 3)))
    if not count:
        return np.zeros(size, np.uint8)
    # Small components, from dust or sensor noise, would widen the bounding box.
    areas = np.bincount(strokes.ravel())[1:]
    kept = np.isin(strokes, 1 + np.flatnonzero(areas >= 0.08 * areas.max()))
    foreground = foreground * ndimage.binary_dilation(kept, iterations=2)
    box = ndimage.find_objects(kept.astype(np.uint8))[0]
    length = max(span.stop - span.start for span in box)

    # A pen is far thinner than MNIST's strokes, which are about an eighth of a digit's height.
    outline = np.count_nonzero(kept & ~ndimage.binary_erosion(kept))
    dilation_radius = max(0, round((length / 9 - 2 * kept.sum() / outline) / 2))
    foreground = np.pad(foreground[box], dilation_radius)
    if dilation_radius:
        disc = (
            np.hypot(
                *np.ogrid[
                    -dilation_radius : dilation_radius + 1, -dilation_radius : dilation_radius + 1
                ]
            )
            <= dilation_radius + 0.25
        )
        foreground = ndimage.grey_dilation(foreground, footprint=disc)

    scale = box_fraction * min(size[0] / foreground.shape[0], size[1] / foreground.shape[1])
    height, width = (max(1, round(edge * scale)) for edge in foreground.shape)
    resized = Image.fromarray(np.rint(foreground * 255).astype(np.uint8))
    resized = resized.resize((width, height), Image.Resampling.LANCZOS)
    corner = np.rint(
        np.divide(size, 2) + 0.5 - _compute_centre_of_mass(np.asarray(resized))
    ).astype(int)
    top, left = corner.clip(0, np.subtract(size, (height, width)))
    canvas = Image.new("L", size[::-1])
    canvas.paste(resized, (int(left), int(top)))
    return np.asarray(canvas)


def _extract_foreground(image: Image.Image) -> Array:
    """The contrast of each pixel with its local background, from 0 to 1."""
    from scipy import ndimage

    image = image.copy()
    image.thumbnail((WORKING_SIZE, WORKING_SIZE))
    # With transparency the strokes may have any colour: use the background with most contrast.
    composites = [
        np.asarray(remove_alpha(image, background).convert("L"))
        for background in ("white", "black")
    ]
    grey = max(composites, key=np.std).astype(np.float32)
    window = max(3, min(grey.shape) // 2)
    # The foreground is the minority of pixels, so the sign of the skewness gives its polarity.
    if np.mean((grey - ndimage.uniform_filter(grey, window)) ** 3) < 0:
        grey = 255 - grey
    # A top-hat filter: the opening estimates the background, including shadows.
    foreground = grey - ndimage.grey_opening(grey, size=window)
    if foreground.max() < 16:
        return np.zeros(foreground.shape)
    stroke_level = np.quantile(foreground[foreground > foreground.max() / 2], 0.5)
    noise_floor = min(2 * float(np.median(foreground)) + 0.1 * stroke_level, stroke_level / 2)
    return np.asarray(np.clip((foreground - noise_floor) / (stroke_level - noise_floor), 0, 1))


def _get_border_pixels(images: Array) -> Array:
    edges = [images[..., 0, :], images[..., -1, :], images[..., :, 0], images[..., :, -1]]
    return np.concatenate(edges, axis=-1)


def _compute_centre_of_mass(grey: Array) -> Array:
    """The centre of mass, where the first pixel covers 0 to 1."""
    masses = [grey.sum(axis=axis, dtype=np.float64) + 1e-9 for axis in (1, 0)]
    return np.array([mass @ (np.arange(len(mass)) + 0.5) / mass.sum() for mass in masses])


def _compute_box_fraction(foreground_mask: Array) -> float:
    lengths = [np.ptp(np.flatnonzero(foreground_mask.any(axis=axis))) + 1 for axis in (1, 0)]
    return float(np.divide(lengths, foreground_mask.shape).max())
