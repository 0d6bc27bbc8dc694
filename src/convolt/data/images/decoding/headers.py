"""Scans image headers for deep (high-bit-depth) and multi-frame files."""

from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

from PIL import Image, ImageSequence
from PIL.ExifTags import Base as Tag

from convolt.data.images.decoding.decoder import JPEG_SIGNATURE, UnreadableImageError, open_image
from convolt.data.images.decoding.deep_samples import is_deep_colour, is_deep_grey
from convolt.data.io.files import DataFile
from convolt.utils.text import format_name_list

_PNG_BIT_DEPTH_OFFSET = 24
_TIFF_THUMBNAIL_OR_MASK = 0b101  # bits of NewSubfileType


@dataclass
class HeaderScan:
    deep_files: list[DataFile] = field(default_factory=list)
    multi_frame_names: list[str] = field(default_factory=list)


def scan_headers(inputs: object) -> HeaderScan:
    """Scan `inputs` if it is a list of files. Arrays and tables have no headers."""
    scan = HeaderScan()
    for file in inputs if isinstance(inputs, list | tuple) else ():
        # The decoder reports unreadable files.
        with suppress(UnreadableImageError):
            if _is_single_8_bit_frame(file):
                continue
            with open_image(file) as image:
                if is_deep_grey(image) or is_deep_colour(image):
                    scan.deep_files.append(file)
                if _has_further_frames(image):
                    scan.multi_frame_names.append(file.name)
    return scan


def describe_ignored_frames(*scans: HeaderScan) -> list[str]:
    """A note that names the multi-frame files, if there are any."""
    names = [name for scan in scans for name in scan.multi_frame_names]
    if not names:
        return []
    subject = "1 file has" if len(names) == 1 else f"{len(names):,} files have"
    return [
        f"{subject} several pages or frames, and all but the first are ignored: "
        f"{format_name_list(names, 3)}. To use the others, save each as a file of its own."
    ]


def find_ignored_frames(inputs: object) -> list[str]:
    return describe_ignored_frames(scan_headers(inputs))


def _is_single_8_bit_frame(file: DataFile) -> bool:
    """Classifies ordinary JPEG and PNG files several times faster than Pillow parses a header."""
    try:
        with file.open() as stream:
            header = stream.read(1024)
    except Exception as error:  # A damaged archive member raises all kinds of errors.
        raise UnreadableImageError(str(error)) from error
    if header.startswith(b"\x89PNG") and b"IDAT" in header[_PNG_BIT_DEPTH_OFFSET:]:
        return header[_PNG_BIT_DEPTH_OFFSET] <= 8 and b"acTL" not in header
    # The further images in a phone's JPEG (MPO) are previews, depth maps and gain maps.
    return header.startswith(JPEG_SIGNATURE)


def _has_further_frames(image: Image.Image) -> bool:
    if not getattr(image, "is_animated", False):
        return False
    if image.format != "TIFF":
        return True
    pages = islice(ImageSequence.Iterator(image), 1, None)
    subfile_types = (page.getexif().get(Tag.NewSubfileType, 0) for page in pages)
    return any(not subfile_type & _TIFF_THUMBNAIL_OR_MASK for subfile_type in subfile_types)
