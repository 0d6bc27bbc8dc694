"""Decodes an image file as a viewer displays it: EXIF-oriented, 8-bit, grey or RGB, with alpha."""

import functools
import importlib.util
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from convolt.data.dataset import Array
from convolt.data.images.decoding.deep_samples import (
    is_deep_colour,
    is_deep_grey,
    read_deep_colour,
    read_deep_grey,
)
from convolt.data.images.intensity.scale import IntensityScale
from convolt.data.io.files import IMAGE_SUFFIXES, DataFile, is_web_page

MAX_IMAGE_PIXELS = 89_000_000  # Just under where Pillow starts to warn.
MAX_JPEG_PIXELS = 250_000_000  # A JPEG is downscaled while it is decoded.
MAX_IMAGE_BYTES = 512 * 2**20
JPEG_SIGNATURE = b"\xff\xd8\xff"

# Pillow supports more formats, but some of its readers start other programs (EPS runs Ghostscript).
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM", "HEIF")
_HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypmif1", b"ftypmsf1")
_TOO_MANY_PIXELS = "larger than the limit of {} megapixels"
_UNFITTED_SCALE = IntensityScale()
# A JPEG spends at least one bit on each block of 64 pixels, so a smaller file needs no lock.
_MIN_LARGE_JPEG_BYTES = MAX_IMAGE_PIXELS // 64 // 8
_pixel_limit_lock = threading.Lock()


class UnreadableImageError(Exception):
    """The message is the reason, phrased to follow a file name."""


def is_image(file: DataFile) -> bool:
    """Whether a file is meant as an image, by its name or else by its content."""
    if file.suffix in IMAGE_SUFFIXES:
        return True
    try:
        with file.open() as stream:
            if stream.read(12)[4:] in _HEIC_BRANDS:
                return True
        with open_image(file):
            return True
    except OSError, UnreadableImageError:
        return False


@contextmanager
def open_image(file: DataFile) -> Iterator[Image.Image]:
    """The image with only its header read. Any failure becomes `UnreadableImageError`."""
    header, pixel_limit = b"", MAX_IMAGE_PIXELS
    try:
        if (byte_count := file.get_signature()[0]) > MAX_IMAGE_BYTES:
            raise UnreadableImageError(f"larger than the limit of {MAX_IMAGE_BYTES // 2**20} MB")
        with file.open() as stream:
            header = stream.read(64)
            if is_jpeg := header.startswith(JPEG_SIGNATURE):
                pixel_limit = MAX_JPEG_PIXELS
            if is_jpeg and byte_count >= _MIN_LARGE_JPEG_BYTES:
                image = _open_large_jpeg(stream)
            else:
                image = Image.open(stream, formats=_get_supported_formats())
            with image:
                _check_pixel_count(image, pixel_limit)
                yield image
    except UnreadableImageError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise UnreadableImageError(_TOO_MANY_PIXELS.format(pixel_limit // 10**6)) from error
    except UnidentifiedImageError as error:
        raise UnreadableImageError(_describe_unknown_format(header)) from error
    except Exception as error:  # Decoders raise all kinds of errors on damaged files.
        reason = getattr(error, "strerror", None) or f"truncated or damaged ({error})"
        raise UnreadableImageError(reason) from error


def _open_large_jpeg(stream: IO[bytes]) -> Image.Image:
    """Pillow checks its process-wide limit in the header, before a JPEG can be downscaled."""
    with _pixel_limit_lock:
        previous_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_JPEG_PIXELS
        try:
            return Image.open(stream, formats=["JPEG"])
        finally:
            Image.MAX_IMAGE_PIXELS = previous_limit


def _check_pixel_count(image: Image.Image, limit: int) -> None:
    if image.width * image.height > limit:
        raise UnreadableImageError(_TOO_MANY_PIXELS.format(limit // 10**6))


def decode_image(
    file: DataFile, min_size: int, scale: IntensityScale | None = _UNFITTED_SCALE
) -> Image.Image:
    """A JPEG is downscaled during decoding, to an edge length of at least `min_size`."""
    with open_image(file) as image:
        image.draft(None, (min_size, min_size))
        _check_pixel_count(image, MAX_IMAGE_PIXELS)
        if scale is not None and is_deep_colour(image):
            return _apply_scale(*read_deep_samples(image, file), scale)
        _rescale_transparent_colour(image)
        image.load()
        return normalize_image(image, scale)


def read_deep_samples(image: Image.Image, file: DataFile) -> tuple[Array, Array | None]:
    """The samples and the alpha channel of the deep `image` that was opened from `file`."""
    if is_deep_grey(image):
        return read_deep_grey(image)
    with file.open() as stream:
        return read_deep_colour(image, stream)


def normalize_image(
    image: Image.Image, scale: IntensityScale | None = _UNFITTED_SCALE
) -> Image.Image:
    """A copy in mode L, LA, RGB or RGBA. A `scale` of None converts as run format 1 does."""
    if scale is not None and is_deep_grey(image):
        return _apply_scale(*read_deep_grey(image), scale)
    image = ImageOps.exif_transpose(image)
    if is_deep_grey(image):
        return _convert_format_1(image)
    mode = "L" if is_grey_mode(image.mode) else "RGB"
    mode += "A" * image.has_transparency_data
    return image if image.mode == mode else image.convert(mode)


def is_grey_mode(mode: str) -> bool:
    return mode in ("1", "L", "LA", "La", "F") or mode.startswith("I")


def remove_alpha(image: Image.Image, background: str = "white") -> Image.Image:
    """The image composited on a solid `background`, in mode L or RGB."""
    if not image.mode.endswith("A"):
        return image
    composite = Image.new(image.mode[:-1], image.size, background)
    composite.paste(image, mask=image.getchannel("A"))
    return composite


def _apply_scale(values: Array, alpha: Array | None, scale: IntensityScale) -> Image.Image:
    pixels = scale.convert_image(values)
    image = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
    if alpha is not None:
        image.putalpha(Image.fromarray(alpha))
    return image


def _convert_format_1(image: Image.Image) -> Image.Image:
    """The conversion of run format 1, whose stored runs depend on its exact result."""
    values = np.nan_to_num(np.asarray(image, np.float32))
    whites = (1, 255, 65535) if image.mode == "F" else (65535,)
    white = next((white for white in whites if values.max() <= white), values.max())
    grey = Image.fromarray(np.rint(values.clip(0) * (255 / white)).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]))
    return grey


def _rescale_transparent_colour(image: Image.Image) -> None:
    """Pillow rescales a PNG's pixels to 8 bits, but not its transparent colour key."""
    colour = image.info.get("transparency")
    if image.format != "PNG" or colour is None:
        return
    raw_mode = image.tile[0].args  # type: ignore[attr-defined]
    if raw_mode == "RGB;16B":
        image.info["transparency"] = tuple(value >> 8 for value in colour)
    # Later releases of Pillow do rescale a grey level, which then lies above the stored range.
    elif raw_mode in ("L;2", "L;4") and colour <= (white := 2 ** int(raw_mode[-1]) - 1):
        image.info["transparency"] = colour * 255 // white


@functools.cache
def _get_supported_formats() -> tuple[str, ...]:
    Image.init()
    if importlib.util.find_spec("pillow_heif"):
        import pillow_heif

        pillow_heif.register_heif_opener()
    return tuple(name for name in _FORMATS if name in Image.OPEN)


def _describe_unknown_format(header: bytes) -> str:
    if not header:
        return "empty file"
    if header[4:12] in _HEIC_BRANDS and "HEIF" not in _get_supported_formats():
        return 'a HEIC image; to read it, run pip install ".[heic]" in the Convolt checkout'
    return "an HTML page, not an image" if is_web_page(header) else "not an image, or damaged"
