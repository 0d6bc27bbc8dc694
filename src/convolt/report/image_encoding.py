"""Encoding of arrays as images in data URIs."""

import base64
import io

import numpy as np
from PIL import Image

from convolt.report.page import Array

# From the most negative value through zero to the most positive. Zero is dark in both themes.
_COLOR_STOPS = np.array(
    [(140, 210, 255), (40, 100, 200), (14, 15, 22), (205, 85, 35), (255, 235, 160)]
)
PALETTE = np.stack(
    [
        np.interp(np.arange(255), np.linspace(0, 254, len(_COLOR_STOPS)), band)
        for band in _COLOR_STOPS.T
    ],
    axis=1,
).astype(np.uint8)
# Up to this many pixels, PNG is as small as JPEG and keeps each pixel sharp.
_MAX_PNG_PIXELS = 48 * 48


def is_image_shape(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and shape[-1] in (1, 3)


def encode_image(pixels: Array, max_size: int) -> str:
    """Encode a (height, width, 1 or 3) image in [0, 255], downscaled to at most `max_size`."""
    image = _convert_to_image(pixels)
    image.thumbnail((max_size, max_size))
    return _encode_data_uri(
        image, "PNG" if image.width * image.height <= _MAX_PNG_PIXELS else "JPEG"
    )


def rescale_to_pixels(values: Array) -> Array:
    """Map `values` to [0, 255]. Values in [0, 1] or [0, 255] keep their brightness."""
    values = np.nan_to_num(np.asarray(values, np.float32), posinf=0, neginf=0)
    low, high = float(values.min()), float(values.max())
    if low >= 0 and high <= 255:
        return values * 255 if high <= 1 else values
    return np.asarray((values - low) * (255 / ((high - low) or 1)))


def encode_heatmaps(maps: Array, max_size: int) -> str:
    """Encode signed (count, height, width) maps as a vertical sprite sheet, each normalized."""
    maps = np.nan_to_num(np.asarray(maps, np.float32), posinf=0, neginf=0)
    size = min(maps.shape[2], max_size), min(maps.shape[1], max_size)
    if size != maps.shape[:0:-1]:
        maps = np.stack([Image.fromarray(item).resize(size, Image.Resampling.BOX) for item in maps])
    peaks = np.abs(maps).max(axis=(1, 2), keepdims=True)
    levels = np.rint(127 + 127 * (maps / np.where(peaks > 0, peaks, 1))).astype(np.uint8)
    image = Image.fromarray(levels.reshape(-1, levels.shape[2]))
    image.putpalette(PALETTE.tobytes())
    return _encode_data_uri(image, "PNG")


def encode_rgb_filters(tiles: Array) -> str:
    """Encode signed (count, height, width, 3) tiles as a vertical sprite sheet; zero is grey."""
    tiles = np.nan_to_num(tiles, posinf=0, neginf=0)
    peaks = np.abs(tiles).max(axis=(1, 2, 3), keepdims=True)
    pixels = 127.5 + 127.5 * (tiles / np.where(peaks > 0, peaks, 1))
    return _encode_data_uri(_convert_to_image(pixels.reshape(-1, *tiles.shape[2:])), "PNG")


def encode_heatmap_overlay(pixels: Array, heatmap: Array, max_size: int) -> str:
    """Overlay `heatmap` (in [0, 1], at any resolution) on a dimmed greyscale copy of `pixels`."""
    grey = _convert_to_image(pixels).convert("L")
    scale = max_size / max(grey.size)
    size = max(1, round(grey.width * scale)), max(1, round(grey.height * scale))
    grey = grey.resize(size, Image.Resampling.NEAREST if scale > 1 else Image.Resampling.BOX)
    interpolated = Image.fromarray(heatmap.astype(np.float32)).resize(
        size, Image.Resampling.BICUBIC
    )
    strength = np.asarray(interpolated).clip(0, 1)
    overlay = PALETTE[np.rint(165 + 89 * strength).astype(int)]
    opacity = 0.85 * strength[..., None]
    dimmed = 0.55 * np.asarray(grey)[..., None]
    return _encode_data_uri(_convert_to_image(dimmed * (1 - opacity) + overlay * opacity), "JPEG")


def _convert_to_image(pixels: Array) -> Image.Image:
    rounded = np.rint(np.clip(pixels, 0, 255)).astype(np.uint8)
    return Image.fromarray(rounded[..., 0] if rounded.shape[-1] == 1 else rounded)


def _encode_data_uri(image: Image.Image, image_format: str) -> str:
    encoded = io.BytesIO()
    image.save(encoded, image_format, quality=80)
    return (
        f"data:image/{image_format.lower()};base64,{base64.b64encode(encoded.getvalue()).decode()}"
    )
