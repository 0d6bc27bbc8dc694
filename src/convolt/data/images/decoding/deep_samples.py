"""Reads deep (high-bit-depth) images exactly. Pillow keeps only the high byte of 16-bit RGB."""

import re
import sys
from typing import IO, Any

import numpy as np
from PIL import Image, ImageOps
from PIL.ExifTags import Base as Tag

from convolt.data.dataset import Array

_DEEP_COLOUR_RAW_MODE = re.compile(r"(RGB[AX]?|LA|[RGBA]);16[BLN]")
_OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def is_deep_grey(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def is_deep_colour(image: Image.Image) -> bool:
    """Whether a file that is not loaded yet has several 16-bit channels."""
    tiles = getattr(image, "tile", None)
    return bool(tiles and _DEEP_COLOUR_RAW_MODE.fullmatch(_get_raw_mode(_as_raw_tile(tiles[0]))))


def read_deep_grey(image: Image.Image) -> tuple[Array, Array | None]:
    """The EXIF-oriented samples as (height, width, 1), and any 8-bit alpha channel."""
    values = np.asarray(ImageOps.exif_transpose(image))
    tags = getattr(image, "tag_v2", None)
    # Pillow stores an unsigned 32-bit TIFF in its signed mode. SampleFormat 1 is unsigned.
    if image.mode == "I" and tags and tags.get(Tag.SampleFormat, (1,))[0] == 1:
        values = values.view(np.uint32)
    return _apply_transparent_colour(values[..., np.newaxis], image)


def read_deep_colour(image: Image.Image, stream: IO[bytes]) -> tuple[Array, Array | None]:
    """As `read_deep_grey`, for an image that is not loaded yet. `stream` is the same file."""
    tiles = [_as_raw_tile(tile) for tile in image.tile]  # type: ignore[attr-defined]
    if _get_raw_mode(tiles[0]) == "LA;16B":
        # As 8-bit RGBA, the channels are the two bytes of grey and the two bytes of alpha.
        channels = _load_tiles(image, [_with_raw_mode(tiles[0], "RGBA")])
        return channels.view(">u2")[..., :1].astype(np.uint16), channels[..., 2]
    high_bytes = _load_tiles(image, tiles)
    # Unpacking in the other byte order yields the low bytes.
    with Image.open(stream, formats=[str(image.format)]) as copy:
        low_bytes = _load_tiles(copy, list(map(_swap_byte_order, tiles)))
    values = high_bytes[..., :3].astype(np.uint16) << 8 | low_bytes[..., :3]
    if image.mode == "RGBA":
        return values, high_bytes[..., 3]
    return _apply_transparent_colour(values, image)


def _apply_transparent_colour(values: Array, image: Image.Image) -> tuple[Array, Array | None]:
    if "transparency" not in image.info:
        return values, None
    return values, np.any(values != image.info["transparency"], axis=-1) * np.uint8(255)


def _load_tiles(image: Any, tiles: list[Any]) -> Array:
    image.tile = tiles
    return np.asarray(ImageOps.exif_transpose(image))


def _as_raw_tile(tile: Any) -> Any:
    """Pillow's PPM decoder rounds to 8 bits, but the file holds plain big-endian samples."""
    if tile.codec_name == "ppm" and tile.args == ("RGB", 65535):
        return tile._replace(codec_name="raw", args="RGB;16B")
    return tile


def _get_raw_mode(tile: Any) -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args)


def _with_raw_mode(tile: Any, raw_mode: str) -> Any:
    is_tuple = isinstance(tile.args, tuple)
    return tile._replace(args=(raw_mode, *tile.args[1:]) if is_tuple else raw_mode)


def _swap_byte_order(tile: Any) -> Any:
    raw_mode = _get_raw_mode(tile)
    return _with_raw_mode(tile, raw_mode[:-1] + _OTHER_BYTE_ORDER[raw_mode[-1]])
