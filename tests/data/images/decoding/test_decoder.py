import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps
from scipy import ndimage

from convolt import data
from convolt.data.images.decoding import decoder
from convolt.data.images.mnist_normalization import measure_bounding_box_fraction

COLOUR = data.ImagePreprocessor(20, 24, 3)
DIGITS = data.ImagePreprocessor(28, 28, 1, bounding_box_fraction=20 / 28)


def read_pixels(path, preprocessor=COLOUR):
    return preprocessor.read_file(data.DataFile.from_path(path)).astype(int)


def encode_png(width, height, depth, colour_type, rows, transparent=b""):
    def encode_chunk(kind, body):
        return len(body).to_bytes(4) + kind + body + zlib.crc32(kind + body).to_bytes(4)

    header = encode_chunk(
        b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    )
    key = encode_chunk(b"tRNS", transparent) if transparent else b""
    pixels = encode_chunk(b"IDAT", zlib.compress(rows))
    return b"\x89PNG\r\n\x1a\n" + header + key + pixels + encode_chunk(b"IEND", b"")


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "HEIF"])
@pytest.mark.parametrize("name", ["wrong.JPG", "no-extension"])
def test_read_file_wrong_extension_detects_format_from_content(tmp_path, make_photo, kind, name):
    if kind == "HEIF":
        pytest.importorskip("pillow_heif").register_heif_opener()
    image = make_photo()
    image.save(tmp_path / name, kind, quality=95) if kind != "TIFF" else image.save(
        tmp_path / name, kind
    )
    assert decoder.is_image(data.DataFile.from_path(tmp_path / name))
    assert np.abs(read_pixels(tmp_path / name) - image).mean() < 10


def test_read_file_heic_without_plugin_names_the_extra(write_file, monkeypatch):
    monkeypatch.setattr(decoder, "_get_supported_formats", lambda: ("JPEG", "PNG"))
    with pytest.raises(decoder.UnreadableImageError, match=r'install "\.\[heic\]"'):
        read_pixels(write_file(b"\0\0\0\x18ftypheic" + bytes(40), "IMG_1.HEIC"))


@pytest.mark.parametrize(
    ("orientation", "stored"),
    [
        (1, lambda pixels: pixels),
        (2, np.fliplr),
        (3, lambda pixels: np.rot90(pixels, 2)),
        (4, np.flipud),
        (5, lambda pixels: pixels.swapaxes(0, 1)),
        (6, np.rot90),
        (7, lambda pixels: np.rot90(pixels, 2).swapaxes(0, 1)),
        (8, lambda pixels: np.rot90(pixels, -1)),
    ],
)
def test_read_file_exif_orientation_is_applied(tmp_path, make_photo, orientation, stored):
    upright = np.asarray(make_photo())
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(stored(upright)).save(tmp_path / "a.jpg", exif=exif, quality=98, subsampling=0)
    assert np.abs(read_pixels(tmp_path / "a.jpg") - upright).mean() < 3
    assert data.open_data(tmp_path, target_type=data.TargetType.NONE).size == (20, 24)


@pytest.mark.parametrize(("mode", "name"), [("CMYK", "a.jpg"), ("CMYK", "a.tif"), ("P", "a.png")])
def test_read_file_cmyk_or_palette_is_converted_to_rgb(tmp_path, mode, name):
    Image.new("RGB", (9, 9), (204, 51, 102)).convert(mode).save(tmp_path / name)
    assert np.abs(read_pixels(tmp_path / name) - (204, 51, 102)).max() <= 2


@pytest.mark.parametrize(
    ("values", "name"),
    [
        (np.array([[0, 257 * 100, 65535]], np.uint16), "a.png"),
        (np.array([[0, 257 * 100, 65535]], ">u2"), "a.tif"),
        (np.array([[0, 100 / 255, 1]], np.float32), "a.tif"),
    ],
)
def test_read_file_deep_image_is_scaled_without_clipping(tmp_path, values, name):
    Image.fromarray(values).save(tmp_path / name)
    assert read_pixels(tmp_path / name, data.ImagePreprocessor(1, 3, 1)).ravel().tolist() == [
        0,
        100,
        255,
    ]


@pytest.mark.parametrize(
    ("depth", "colour_type", "row", "transparent"),
    [
        (8, 6, bytes([9, 9, 9, 0, 0, 0, 0, 255]), b""),
        (8, 4, bytes([9, 0, 0, 255]), b""),
        (4, 0, b"\x50", b"\0\x05"),
        (8, 0, b"\x05\0", b"\0\x05"),
        (16, 0, b"\x12\x34\0\0", b"\x12\x34"),
        (16, 2, b"\x12\x34" * 3 + bytes(6), b"\x12\x34" * 3),
    ],
)
def test_read_file_transparent_pixels_are_white(write_file, depth, colour_type, row, transparent):
    path = write_file(encode_png(2, 1, depth, colour_type, b"\0" + row, transparent), "a.png")
    assert read_pixels(path, data.ImagePreprocessor(1, 2, 1)).ravel().tolist() == [255, 0]


@pytest.mark.parametrize("edge_length", [9_440, 60_000])
def test_read_file_past_pixel_limit_raises_from_header(write_file, edge_length):
    with pytest.raises(decoder.UnreadableImageError, match="89 megapixels"):
        read_pixels(write_file(encode_png(edge_length, edge_length, 8, 0, b"\0"), "a.png"))


def draw_seven(size, box, foreground, background, stroke_width, mode="RGB"):
    left, top, height = box
    image = Image.new(mode, size, background)
    corners = [(left, top), (left + 0.6 * height, top), (left + 0.2 * height, top + height)]
    ImageDraw.Draw(image).line(corners, foreground, stroke_width, joint="curve")
    return image


def draw_training_seven():
    large = np.asarray(draw_seven((280, 280), (70, 60, 186), 255, 0, 22, "L"))
    shift = np.rint(145 - np.array(ndimage.center_of_mass(large))).astype(int)
    return Image.fromarray(np.roll(large, shift, (0, 1))).resize((28, 28))


def draw_photographed_seven():
    paper = np.asarray(draw_seven((640, 480), (350, 60, 220), 50, 210, 7, "L"), float)
    shadow = np.linspace(1, 0.55, 640)
    noise = np.random.default_rng(0).normal(0, 6, paper.shape)
    paper[400:403, 30:33] = 40
    return Image.fromarray((paper * shadow + noise).clip(0, 255).astype(np.uint8))


@pytest.mark.parametrize(
    "drawing",
    [
        draw_seven((300, 200), (20, 30, 100), "black", "white", 3),
        draw_seven((300, 200), (200, 90, 90), "blue", (0, 0, 0, 0), 8, "RGBA"),
        draw_seven((300, 200), (200, 90, 90), "white", (0, 0, 0, 0), 8, "RGBA"),
        draw_seven((200, 200), (10, 10, 70), "white", "black", 8),
        draw_photographed_seven(),
    ],
    ids=["thin pen", "transparent", "white on transparent", "off centre", "photographed"],
)
def test_read_file_drawn_digit_is_normalized_to_mnist_style(tmp_path, drawing):
    drawing.save(tmp_path / "7.png")
    expected = draw_training_seven()
    normalized = read_pixels(tmp_path / "7.png", DIGITS)[..., 0]
    assert np.corrcoef(normalized.ravel(), np.ravel(expected))[0, 1] > 0.7
    assert normalized.max() > 200 and not normalized[:2].any()


def test_normalization_keeps_training_digit_and_inverts_its_negative(tmp_path):
    digit = draw_training_seven()
    digit.save(tmp_path / "7.png")
    assert (read_pixels(tmp_path / "7.png", DIGITS)[..., 0] == digit).all()
    (batch,) = data.stream_inputs(np.asarray(ImageOps.invert(digit)), DIGITS)
    assert np.corrcoef(batch.inputs.ravel(), np.ravel(digit))[0, 1] > 0.7
    (mixed,) = data.stream_inputs(np.stack([digit, digit, ImageOps.invert(digit)]), DIGITS)
    assert (mixed.inputs[2] == batch.inputs[0]).all() and (mixed.inputs[:2, ..., 0] == digit).all()


def test_measure_bounding_box_fraction_off_centre_images_returns_none():
    images = np.zeros((40, 28, 28, 1), np.uint8)
    images[:, 4:24, 12:16] = 255
    assert measure_bounding_box_fraction(images) == pytest.approx(20 / 28, abs=1e-3)
    images[:4] = np.roll(images[:4], 8, axis=2)
    assert measure_bounding_box_fraction(images) is None
    assert not data.open_data("sample").load().preprocessor.is_mnist_style
