import json
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from convolt import data
from convolt.data.images import store
from convolt.data.images.intensity import scale
from convolt.errors import ConvoltError

EDGE_LENGTH = 16
# Even images are dark and odd ones are bright. Together they span 0 to 255.
PIXELS = np.random.default_rng(0).integers(0, 90, (20, EDGE_LENGTH, EDGE_LENGTH), np.uint8)
PIXELS[1::2] += 166
LABELS = np.arange(len(PIXELS)) % 2
FORMAT_1 = {"kind": "images", "height": EDGE_LENGTH, "width": EDGE_LENGTH, "channels": 1}


def rescale(pixels, black, white, dtype):
    values = black + pixels / 255 * (white - black)
    return (values if np.dtype(dtype).kind == "f" else np.rint(values)).astype(dtype)


def set_corner(values, size, value):
    values[..., :size, :size] = value
    return values


ENCODERS = {
    "8-bit": lambda pixels: pixels,
    "10-bit": lambda pixels: rescale(pixels, 0, 1023, "uint16"),
    "12-bit": lambda pixels: rescale(pixels, 0, 4095, "uint16"),
    "14-bit": lambda pixels: rescale(pixels, 0, 16383, "uint16"),
    "16-bit": lambda pixels: rescale(pixels, 0, 65535, "uint16"),
    "uint16 to 255": lambda pixels: pixels.astype("uint16"),
    "int32 to 255": lambda pixels: pixels.astype("int32"),
    "CT": lambda pixels: rescale(pixels, -1024, 3071, "int32"),
    "float to 1": lambda pixels: rescale(pixels, 0, 1, "float32"),
    "float to 1.01": lambda pixels: rescale(pixels, 0, 1.01, "float32"),
    "float to 1.5": lambda pixels: rescale(pixels, 0, 1.5, "float32"),
    "float to 0.002": lambda pixels: rescale(pixels, 0, 0.002, "float32"),
    "float to 255": lambda pixels: pixels.astype("float32"),
    "celsius": lambda pixels: rescale(pixels, 35, 41, "float32"),
    "kelvin": lambda pixels: rescale(pixels, 280, 310, "float32"),
}


def write_data_set(directory, images):
    for index, image in enumerate(images):
        (directory / f"class{index % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(directory / f"class{index % 2}/{index}.tif")
    return directory


def load_data_set(directory, images, as_files=True, validation=0):
    source = write_data_set(directory / "data", images) if as_files else (np.stack(images), LABELS)
    return data.open_data(source).load(validation)


def get_indices(samples):
    return [int(name.rpartition("/")[2].removesuffix(".tif")) for name in samples.names]


def get_pixels(dataset):
    return dataset.train.inputs[:][np.argsort(get_indices(dataset.train)), ..., 0].astype(int)


def restore_preprocessor(dataset):
    return data.deserialize_preprocessor(json.loads(json.dumps(dataset.preprocessor.to_json())))


def read_file(directory, values, preprocessor):
    Image.fromarray(values).save(directory / "input.tif")
    return preprocessor.read_file(data.DataFile.from_path(directory / "input.tif"))[..., 0].astype(
        int
    )


@pytest.fixture(autouse=True)
def logged_warnings(tmp_path, monkeypatch):
    monkeypatch.setenv("CONVOLT_CACHE", str(tmp_path / "cache"))
    messages = []
    monkeypatch.setattr(scale, "log_warning_once", messages.append)
    return messages


@pytest.mark.parametrize("as_files", [True, False], ids=["files", "array"])
@pytest.mark.parametrize("encoding", ENCODERS)
def test_load_deep_images_matches_8_bit_originals(tmp_path, encoding, as_files, logged_warnings):
    dataset = load_data_set(tmp_path, ENCODERS[encoding](PIXELS), as_files)
    assert np.abs(get_pixels(dataset) - PIXELS).max() <= 3
    assert restore_preprocessor(dataset) == dataset.preprocessor
    assert not logged_warnings


@pytest.mark.parametrize("as_files", [True, False], ids=["files", "array"])
@pytest.mark.parametrize(
    ("encoding", "size", "value", "expected"),
    [
        ("12-bit", 1, 60_000, 255),
        ("12-bit", 5, 65535, 255),
        ("CT", 5, -32768, 0),
        ("float to 1", 1, 1e6, 255),
        ("float to 1", 5, np.nan, 0),
        ("float to 1", 5, -np.inf, 0),
        ("float to 1", 5, -9999, 0),
        ("float to 1", 5, -3.4e38, 0),
    ],
)
def test_load_hot_or_no_data_pixels_keeps_scale(
    tmp_path, encoding, size, value, expected, as_files
):
    dataset = load_data_set(tmp_path, set_corner(ENCODERS[encoding](PIXELS), size, value), as_files)
    assert np.abs(get_pixels(dataset) - set_corner(PIXELS.copy(), size, expected)).max() <= 1
    assert any("no-data" in note for note in dataset.notes) == (expected == 0)


def test_load_small_bright_object_keeps_brightness(tmp_path):
    images = np.random.default_rng(0).integers(0, 200, (20, 100, 100), np.uint16)
    images[:, 50:53, 50:53] = np.where(LABELS, 4000, 1500)[:, None, None]
    assert np.abs(get_pixels(load_data_set(tmp_path, images)) - images / 4095 * 255).max() <= 1


def test_load_mixed_sample_types_matches_8_bit_originals(tmp_path):
    encodings = ["8-bit", "12-bit", "int32 to 255", "float to 1", "12-bit"]
    images = [ENCODERS[encodings[index % 5]](image) for index, image in enumerate(PIXELS)]
    assert np.abs(get_pixels(load_data_set(tmp_path, images)) - PIXELS).max() <= 1


def test_load_very_dark_16_bit_class_stays_dark_with_note(tmp_path):
    images = PIXELS.astype("uint16") * np.where(LABELS, 257, 30).astype("uint16")[:, None, None]
    dataset = load_data_set(tmp_path, images)
    assert np.abs(get_pixels(dataset) - images / 257).max() <= 1
    assert any("10 of the images are almost black" in note for note in dataset.notes)


@pytest.mark.parametrize("as_files", [True, False], ids=["files", "array"])
def test_load_bright_validation_image_does_not_set_scale(tmp_path, as_files):
    images = ENCODERS["CT"](PIXELS)
    expected = load_data_set(tmp_path, images, as_files, validation=0.3)
    images[get_indices(expected.validation)[0]] += 3000
    actual = load_data_set(tmp_path, images, as_files, validation=0.3)
    assert actual.preprocessor == expected.preprocessor
    np.testing.assert_array_equal(actual.train.inputs[:], expected.train.inputs[:])


def test_load_changed_scale_ignores_cached_pixels(tmp_path):
    images = list(ENCODERS["12-bit"](PIXELS))
    load_data_set(tmp_path, images)
    Image.fromarray(ENCODERS["16-bit"](PIXELS[1])).save(tmp_path / "data/class1/21.tif")
    pixels = get_pixels(data.open_data(tmp_path / "data").load(0))
    assert np.abs(pixels[:20] - np.stack(images) / 257).max() <= 1


@pytest.mark.parametrize("trained", ["8-bit", "12-bit", "16-bit", "float to 1", "float to 255"])
def test_preprocessor_other_depth_reads_as_displayed(tmp_path, trained):
    preprocessor = restore_preprocessor(load_data_set(tmp_path, ENCODERS[trained](PIXELS)))
    for given in ("8-bit", "12-bit", "16-bit", "int32 to 255", "float to 1.01", "float to 255"):
        for index in (0, 1):
            values = ENCODERS[given](PIXELS[index])
            from_file = read_file(tmp_path, values, preprocessor)
            assert np.abs(from_file - PIXELS[index]).max() <= 3, (given, index)
            from_array = preprocessor.convert_array(values[None, ..., None])[0, ..., 0]
            np.testing.assert_array_equal(from_array, from_file)


@pytest.mark.parametrize("convert", [np.asarray, Image.fromarray], ids=["array", "Pillow"])
@pytest.mark.parametrize("encoding", ["12-bit", "CT"])
def test_stream_inputs_in_memory_image_uses_training_scale(tmp_path, encoding, convert):
    preprocessor = restore_preprocessor(load_data_set(tmp_path, ENCODERS[encoding](PIXELS)))
    (batch,) = data.stream_inputs(convert(ENCODERS[encoding](PIXELS[0])), preprocessor)
    assert np.abs(batch.inputs[0, ..., 0].astype(int) - PIXELS[0]).max() <= 1


def test_load_enlarged_array_uses_training_scale(monkeypatch):
    monkeypatch.setattr(store, "MAX_MEMORY_BYTES", 0)
    images = set_corner(ENCODERS["float to 1.01"](PIXELS), 2, np.nan)
    actual, expected = (
        data.open_data((inputs, LABELS)).load(0, size=(32, 32)).train.inputs[:].astype(int)
        for inputs in (images, set_corner(PIXELS.copy(), 2, 0))
    )
    assert np.abs(actual - expected).max() <= 5


@pytest.mark.parametrize(("encoding", "white"), [("12-bit", 4095), ("16-bit", 65535)])
def test_preprocessor_underexposed_image_stays_dark(tmp_path, encoding, white, logged_warnings):
    preprocessor = restore_preprocessor(load_data_set(tmp_path, ENCODERS[encoding](PIXELS)))
    values = PIXELS[1].astype("uint16")
    assert np.abs(read_file(tmp_path, values, preprocessor) - values / white * 255).max() <= 1
    assert "far darker" in logged_warnings[0]


def test_preprocessor_ct_values_as_float_use_training_scale(tmp_path):
    preprocessor = restore_preprocessor(load_data_set(tmp_path, ENCODERS["CT"](PIXELS)))
    values = ENCODERS["CT"](PIXELS[0]).astype("float32")
    assert np.abs(read_file(tmp_path, values, preprocessor) - PIXELS[0]).max() <= 1


@pytest.mark.parametrize(("low", "high"), [(-1, 1), (-2.1, 2.6), (-124, 151)])
def test_preprocessor_normalised_array_raises(low, high):
    values = np.linspace(low, high, EDGE_LENGTH**2).reshape(1, EDGE_LENGTH, EDGE_LENGTH, 1)
    with pytest.raises(ConvoltError, match="unlike the training images"):
        data.ImagePreprocessor(EDGE_LENGTH, EDGE_LENGTH, 1).convert_array(values)


@pytest.mark.parametrize(
    ("encoding", "white"),
    [("12-bit", 65535), ("int32 to 255", 65535), ("CT", 65535), ("float to 1.5", 255)],
)
def test_preprocessor_format_1_keeps_original_decoding(tmp_path, encoding, white):
    values = ENCODERS[encoding](PIXELS[1])
    actual = read_file(tmp_path, values, data.deserialize_preprocessor(FORMAT_1))
    np.testing.assert_array_equal(actual, np.rint(values.clip(0) / white * 255))


def encode_png(values, colour_type=2):
    def encode_chunk(kind, body):
        return len(body).to_bytes(4) + kind + body + zlib.crc32(kind + body).to_bytes(4)

    header = struct.pack(">IIBBBBB", EDGE_LENGTH, EDGE_LENGTH, 16, colour_type, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    chunks = map(encode_chunk, [b"IHDR", b"IDAT", b"IEND"], [header, rows, b""], strict=True)
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)


def encode_tiff(values, order, is_compressed=False):
    strip = values.astype(order + "u2").tobytes()
    strip = zlib.compress(strip) if is_compressed else strip
    tags = {
        256: EDGE_LENGTH,
        257: EDGE_LENGTH,
        258: 16,
        259: 8 if is_compressed else 1,
        262: 2,
        273: 110,
    }
    tags |= {277: 3, 279: len(strip)}
    entries = b"".join(struct.pack(order + "HHIH2x", tag, 3, 1, tags[tag]) for tag in tags)
    header = (b"II" if order == "<" else b"MM") + struct.pack(order + "HIH", 42, 8, len(tags))
    return header + entries + bytes(4) + strip


def add_alpha(values):
    return np.dstack([values, np.full((EDGE_LENGTH, EDGE_LENGTH), 65535)])


COLOUR_ENCODERS = {
    "PNG": encode_png,
    "PNG with alpha": lambda values: encode_png(add_alpha(values), 6),
    "grey PNG with alpha": lambda values: encode_png(add_alpha(values[..., 0]), 4),
    "little-endian TIFF": lambda values: encode_tiff(values, "<"),
    "big-endian TIFF": lambda values: encode_tiff(values, ">"),
    "compressed TIFF": lambda values: encode_tiff(values, ">", is_compressed=True),
    "PPM": lambda values: b"P6 16 16 65535\n" + values.astype(">u2").tobytes(),
}


@pytest.mark.parametrize("white", [255, 4095, 65535])
@pytest.mark.parametrize("container", COLOUR_ENCODERS)
def test_load_16_bit_colour_keeps_low_bytes(write_files, container, white):
    images = np.stack([PIXELS[index : index + 12 : 2][:3] for index in range(4)]).transpose(
        0, 2, 3, 1
    )
    contents = map(COLOUR_ENCODERS[container], rescale(images, 0, white, "uint16"))
    root = write_files(
        **{f"{index // 2}/{index}.png": content for index, content in enumerate(contents)}
    )
    expected = images[..., :1] if "grey" in container else images
    np.testing.assert_array_equal(data.open_data(root).load(0).train.inputs[:], expected)
    legacy = data.deserialize_preprocessor(FORMAT_1 | {"channels": 3})
    high_bytes = rescale(expected[1], 0, white, "uint16") >> 8
    assert (
        np.abs(
            legacy.read_file(data.DataFile.from_path(root / "0/1.png")) - high_bytes.astype(int)
        ).max()
        <= 1
    )
