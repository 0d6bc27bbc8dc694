import io
import struct

import numpy as np
import pytest
from PIL import Image

from convolt import data
from convolt.data.images.decoding.decoder import UnreadableImageError
from convolt.data.images.decoding.headers import find_ignored_frames

PREPROCESSOR = data.ImagePreprocessor(8, 8, 1)


def encode_frames(make_photo, file_format):
    make_photo().save(
        stream := io.BytesIO(), file_format, save_all=True, append_images=[make_photo()]
    )
    return stream.getvalue()


def encode_grey_jpeg(width, height):
    """Every block of a mid-grey image has the same code, so a large one needs no large bitmap."""
    Image.new("L", (8, 8), 128).save(stream := io.BytesIO(), "JPEG", optimize=True)
    content = stream.getvalue()
    size_offset, scan_offset = content.index(b"\xff\xc0") + 5, content.index(b"\xff\xda") + 10
    header = content[:size_offset] + struct.pack(">HH", height, width)
    # A block takes two zero bits: no change in the mean, and end of block.
    scan = bytes(min(width * height // 256, 2**20))
    return header + content[size_offset + 4 : scan_offset] + scan + b"\xff\xd9"


@pytest.mark.parametrize("file_format", ["TIFF", "GIF", "PNG", "WEBP"])
def test_load_multi_frame_file_adds_note_with_and_without_cache(
    write_classes, write_files, make_photo, file_format
):
    write_classes("a", "b")
    root = write_files(**{"a/stack.tif": encode_frames(make_photo, file_format)})
    for _ in range(2):
        (note,) = [note for note in data.open_data(root).load(0).notes if "pages" in note]
        assert "1 file has" in note and "a/stack.tif" in note


def test_prediction_multi_page_tiff_is_reported(write_classes, write_files, make_photo):
    write_classes("a", "b")
    root = write_files(**{"a/stack.tif": encode_frames(make_photo, "TIFF")})
    (batch,) = data.stream_inputs(root, PREPROCESSOR)
    notes = list(batch.notes)
    for _ in range(2):
        data.load_evaluation_samples(root, PREPROCESSOR, ["a", "b"], on_note=notes.append)
    assert sum("pages" in note and "a/stack.tif" in note for note in notes) == 3


def test_find_ignored_frames_mpo_preview_is_not_reported(write_file, make_photo):
    file = data.DataFile.from_path(write_file(encode_frames(make_photo, "MPO"), "phone.jpg"))
    assert find_ignored_frames([file]) == []
    assert PREPROCESSOR.read_file(file).any()


def test_find_ignored_frames_tiff_thumbnail_is_not_reported(tmp_path, make_photo):
    thumbnail = make_photo()
    thumbnail.encoderinfo = {"tiffinfo": {254: 1}}
    make_photo().save(tmp_path / "scan.tif", save_all=True, append_images=[thumbnail])
    with Image.open(tmp_path / "scan.tif") as image:
        assert image.n_frames == 2
    assert find_ignored_frames([data.DataFile.from_path(tmp_path / "scan.tif")]) == []


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("size", [(12_000, 9_000), (16_320, 12_240)])
def test_read_file_jpeg_of_108_or_200_megapixels_is_read(write_file, size):
    pillow_limit = Image.MAX_IMAGE_PIXELS
    pixels = PREPROCESSOR.read_file(
        data.DataFile.from_path(write_file(encode_grey_jpeg(*size), "phone.jpg"))
    )
    np.testing.assert_array_equal(pixels, np.full((8, 8, 1), 128))
    assert pillow_limit == Image.MAX_IMAGE_PIXELS


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("edge_length", [16_000, 65_000])
def test_read_file_jpeg_past_limit_raises(write_file, edge_length):
    with pytest.raises(UnreadableImageError, match="250 megapixels"):
        PREPROCESSOR.read_file(
            data.DataFile.from_path(
                write_file(encode_grey_jpeg(edge_length, edge_length), "large.jpg")
            )
        )
