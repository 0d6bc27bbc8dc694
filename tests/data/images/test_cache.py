import tracemalloc

import numpy as np
import pytest

from convolt import data
from convolt.data.discovery import discover_dataset
from convolt.data.images import store
from convolt.data.images.cache import CachedImages, ImageCache
from convolt.data.images.signatures import ImageSignatures
from convolt.errors import ConvoltError


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CONVOLT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(store, "MAX_MEMORY_BYTES", 0)
    return tmp_path / "cache"


@pytest.fixture
def decoded_names(monkeypatch):
    names, decode = [], data.ImagePreprocessor.read_file

    def record_read(self, file):
        names.append(file.name)
        return decode(self, file)

    monkeypatch.setattr(data.ImagePreprocessor, "read_file", record_read)
    return names


def load_pixels(root, **options):
    inputs = data.open_data(root).load(0, **options).train.inputs
    assert not isinstance(inputs, np.ndarray)
    return inputs[np.arange(len(inputs))]


def list_entries(cache):
    return list(cache.glob("images/*/*"))


def measure_peak_bytes(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_cached_images_batch_memory_is_independent_of_dataset_size(write_files):
    files = [data.DataFile.from_path(write_files("1.png") / "1.png")]
    images = CachedImages(files * 50_000, ImageCache(files, data.ImagePreprocessor(8, 8, 3)))
    assert images[np.array([[0], [-1]])].shape == (2, 1, 8, 8, 3)
    assert measure_peak_bytes(lambda: images[np.array([7, 49_999])]) < 50_000


def test_image_store_long_class_name_is_stored_once(write_classes):
    raw = discover_dataset(write_classes("a", "b" * 100))

    image_store = store.ImageStore(raw.splits, data.ImagePreprocessor(8, 8, 3), None)
    assert image_store.labels.tolist() == ["a"] * 4 + ["b" * 100] * 4
    assert image_store.labels.itemsize <= 8 and len(set(map(id, image_store.labels))) == 2


def test_keep_rows_compacts_thumbnails_in_place():
    signatures, rows = ImageSignatures(20_000, (8, 8, 3)), np.arange(1, 20_000)
    signatures.thumbnails[:, 0] = np.arange(20_000) % 256
    assert measure_peak_bytes(lambda: signatures.keep_rows(rows)) < signatures.thumbnails.nbytes / 4
    assert (signatures.thumbnails[:, 0] == rows % 256).all()
    assert len(signatures.digests) == len(rows)


def test_cache_unchanged_file_is_decoded_once(write_classes, write_files, decoded_names):
    root = write_classes("a", "b")
    first = load_pixels(root)
    assert (load_pixels(root) == first).all() and len(decoded_names) == 8
    write_files("a/1.png", "b/9.png")
    changed = (load_pixels(root)[:8] != first).any(axis=(1, 2, 3))
    assert np.flatnonzero(changed).tolist() == [1]
    assert sorted(decoded_names[8:]) == ["a/1.png", "b/9.png"]


def test_cache_corrupt_entries_are_decoded_again(write_classes, cache):
    root = write_classes("a", "b")
    first = load_pixels(root)
    for number, entry in enumerate(list_entries(cache)):
        content = entry.read_bytes()
        entry.write_bytes([b"", content[:100], content[:-9] + b"different"][number % 3])
    assert (load_pixels(root) == first).all()


def test_cache_unwritable_directory_is_bypassed(write_classes, cache):
    cache.write_text("a file in place of the directory")
    assert load_pixels(write_classes("a", "b")).shape == (8, 20, 24, 3)


def test_cache_past_size_limit_evicts_entries(write_classes, cache, monkeypatch):
    monkeypatch.setenv("CONVOLT_IMAGE_CACHE_GB", str(10 * 4096 / 2**30))
    root = write_classes("a", "b")
    for size in (8, 9, 10):
        load_pixels(root, size=(size, size))
        assert len(list_entries(cache)) == 8
    assert len(load_pixels(write_classes("c", "d"))) == 16
    assert len(list_entries(cache)) == 10


def test_cached_images_deleted_file_raises_with_name(write_classes):
    root = write_classes("a", "b")
    inputs = data.open_data(root).load(0).train.inputs
    (root / "a/0.png").unlink()
    with pytest.raises(ConvoltError, match=r"a/0\.png changed"):
        inputs[:4]
