import gzip
import struct

import numpy as np
import pytest

from convolt import data
from convolt.data.builtin_datasets import FASHION_CLASSES, SAMPLE_PATH
from convolt.data.images import store
from convolt.errors import ConvoltError

IMAGES = np.random.default_rng(0).integers(0, 256, (12, 14, 14), np.uint8)
OTHERS = 255 - IMAGES
LABELS = np.array([1, 5, 9] * 4, np.uint8)


def encode_idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def assert_loads_images(source):
    dataset = source.load(0)
    assert dataset.classes == ("1", "5", "9")
    assert (dataset.train.inputs == IMAGES[..., np.newaxis]).all()
    assert dataset.train.labels.tolist() == [0, 1, 2] * 4
    return dataset


def test_sample_dataset_is_small_balanced_and_licensed():
    dataset = data.open_data("sample").load()
    assert dataset.classes == FASHION_CLASSES
    assert np.bincount(dataset.test.labels).tolist() == [100] * 10
    assert np.abs(np.bincount(dataset.validation.labels) - 70).max() <= 2
    assert len(dataset.train) + len(dataset.validation) == 7000
    assert SAMPLE_PATH.stat().st_size < 4_000_000
    assert "Zalando" in (SAMPLE_PATH.parent / "LICENSE").read_text()


@pytest.mark.parametrize(
    ("suffix", "compress"), [("", bytes), (".gz", gzip.compress), (".gz", bytes)]
)
def test_open_data_idx_directory_is_loaded(write_files, suffix, compress):
    arrays = {"train-images-idx3": IMAGES, "train-labels-idx1": LABELS}
    arrays |= {"t10k-images.idx3": OTHERS, "t10k-labels.idx1": LABELS}
    root = write_files(
        **{f"{name}-ubyte{suffix}": compress(encode_idx(array)) for name, array in arrays.items()}
    )
    assert (assert_loads_images(data.open_data(root)).test.inputs[..., 0] == OTHERS).all()
    assert_loads_images(data.open_data(root / f"train-images-idx3-ubyte{suffix}"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (encode_idx(IMAGES)[:-1], "truncated"),
        (gzip.compress(encode_idx(IMAGES))[:-9], "truncated"),
        (encode_idx(IMAGES[:5]), "5 samples"),
        (struct.pack(">HBB3I", 0, 8, 3, 10**9, 28, 28), "limit"),
    ],
    ids=["truncated", "truncated gzip", "too few", "huge"],
)
def test_open_data_invalid_idx_raises(write_files, content, message):
    root = write_files(
        **{"train-images-idx3-ubyte": content, "train-labels-idx1-ubyte": encode_idx(LABELS)}
    )
    with pytest.raises(ConvoltError, match=message):
        data.open_data(root)


@pytest.mark.parametrize(
    "images",
    [
        IMAGES,
        IMAGES / 255,
        IMAGES.astype(int),
        IMAGES / 127.5 - 1,
        IMAGES[:, np.newaxis],
        IMAGES.reshape(12, -1),
        IMAGES.astype(np.uint16) * 257,
    ],
    ids=["bytes", "0 to 1", "integers", "-1 to 1", "channels first", "flat", "16 bits"],
)
def test_stream_inputs_array_on_any_scale_matches_training(images):
    dataset = assert_loads_images(data.open_data((images, LABELS)))
    preprocessor = data.deserialize_preprocessor(dataset.preprocessor.to_json())
    for given in (images[:3], IMAGES[:3]):
        (batch,) = data.stream_inputs(given, preprocessor)
        assert (batch.inputs == dataset.train.inputs[:3]).all()


@pytest.mark.parametrize(
    "labels", [LABELS.astype(float), LABELS[:, None], np.eye(10)[LABELS], list(map(str, LABELS))]
)
def test_open_data_any_label_format_gives_same_classes(labels):
    assert_loads_images(data.open_data((IMAGES, labels)))


@pytest.mark.parametrize(
    "names", [("x", "y"), ("arr_0", "arr_1"), ("train_images", "train_labels")]
)
def test_open_data_npz_pairs_inputs_with_labels(tmp_path, names):
    np.savez(tmp_path / "a.npz", **dict(zip(names, (IMAGES, LABELS), strict=True)))
    assert_loads_images(data.open_data(tmp_path / "a.npz"))


@pytest.mark.parametrize("is_format_1", [True, False])
def test_emnist_orientation_follows_run_format(write_files, is_format_1):
    arrays = {"emnist-test-images-idx3-ubyte": IMAGES, "emnist-test-labels-idx1-ubyte": LABELS}
    root = write_files(**{name: encode_idx(array) for name, array in arrays.items()})
    record = data.ImagePreprocessor(14, 14, 1).to_json()
    if is_format_1:
        del record["intensity_scale"]
    preprocessor = data.deserialize_preprocessor(record)
    samples, _ = data.load_evaluation_samples(root, preprocessor, ("1", "5", "9"))
    (batch,) = data.stream_inputs(root, preprocessor)
    for inputs in (samples.inputs, batch.inputs):
        np.testing.assert_array_equal(inputs[..., 0], IMAGES if is_format_1 else IMAGES.mT)


def test_open_data_pickled_array_raises(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.array([{}]))
    with pytest.raises(ConvoltError, match="could run code"):
        data.open_data(tmp_path / "a.npz")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ((IMAGES, LABELS[:5]), "12 samples"),
        ((IMAGES * np.nan, LABELS), "NaN"),
        ((IMAGES, LABELS * np.nan), "NaN"),
        ((IMAGES[:0], LABELS[:0]), "empty"),
        (([IMAGES[0], IMAGES[0, :5]], [0, 1]), "differ in shape"),
        (IMAGES, "no labels"),
    ],
)
def test_open_data_invalid_arrays_raises(given, message):
    with pytest.raises(ConvoltError, match=message):
        data.open_data(given).load()


def format_pixel_rows(*columns):
    return "\n".join(",".join(map(str, row)) for row in np.column_stack(columns))


PIXELS = IMAGES.reshape(12, -1)
HEADER = ",".join(f"pixel{n}" for n in range(196))


@pytest.mark.parametrize(
    "text",
    [
        f"label,{HEADER}\n" + format_pixel_rows(LABELS, PIXELS),
        f"{HEADER},Digit\n" + format_pixel_rows(PIXELS, LABELS),
        f"id,label,{HEADER}\n" + format_pixel_rows(range(12), LABELS, PIXELS),
        f"label,{HEADER.replace('pixel', '')}\n" + format_pixel_rows(LABELS, PIXELS),
        format_pixel_rows(LABELS, PIXELS),
        "Digits\r\n\r\n" + format_pixel_rows(LABELS, PIXELS).replace(",", ";"),
    ],
    ids=["kaggle", "label last", "ids", "numbered", "no header", "title"],
)
def test_open_data_pixel_table_is_read_as_images(write_file, text):
    dataset = assert_loads_images(data.open_data(write_file(text)))
    for unlabelled in (text, f"{HEADER}\n" + format_pixel_rows(PIXELS), format_pixel_rows(PIXELS)):
        (batch,) = data.stream_inputs(write_file(unlabelled), dataset.preprocessor)
        assert (batch.inputs == dataset.train.inputs).all() and batch.names[0] == "1"


def test_open_data_truncated_pixel_table_raises(write_file):
    with pytest.raises(ConvoltError, match=r"line 12.*truncated"):
        data.open_data(write_file(format_pixel_rows(LABELS, PIXELS)[:-100]))


def test_load_upscaled_arrays_past_memory_limit_are_lazy(monkeypatch):
    eager = data.open_data((IMAGES, LABELS)).load(size=(32, 32), channels=3)
    monkeypatch.setattr(store, "MAX_MEMORY_BYTES", 0)
    lazy = data.open_data((IMAGES, LABELS)).load(size=(32, 32), channels=3)
    assert not isinstance(lazy.train.inputs, np.ndarray)
    assert (lazy.train.inputs[:] == eager.train.inputs).all()


def test_stream_inputs_unordered_pixel_columns_are_sorted(write_file):
    order = sorted(range(16), key=str)
    text = ",".join(f"pixel{n}" for n in order) + "\n" + ",".join(map(str, order))
    (batch,) = data.stream_inputs(write_file(text), data.ImagePreprocessor(4, 4, 1))
    assert batch.inputs.ravel().tolist() == list(range(16))


def test_open_data_table_of_only_ids_raises(write_file):
    with pytest.raises(ConvoltError, match="--target"):
        data.open_data(write_file("id\n4\n9\n"))
