import io
import shutil

import numpy as np
from PIL import Image

from convolt import data

PREPROCESSOR = data.ImagePreprocessor(8, 8, 3)


def list_streamed_names(inputs):
    batches = list(data.stream_inputs(inputs, PREPROCESSOR, batch_size=3))
    assert all(len(batch.names) == len(batch.inputs) == len(batch.files) <= 3 for batch in batches)
    skipped = [entry.path for batch in batches for entry in batch.skipped]
    return [name for batch in batches for name in batch.names], skipped


def test_stream_inputs_files_directories_globs_and_zips_keep_order(
    write_classes, write_files, monkeypatch
):
    write_classes("a", "b", count=2)
    monkeypatch.chdir(
        write_files("odd[1].png", "a/.hidden.png", **{"a/README": "x", "a/empty.png": b""})
    )
    shutil.make_archive("b", "zip", "b")
    names, skipped = list_streamed_names(
        ["odd[1].png", "gone.png", "a", "b/*.png", "a/README", "b.zip", "*.gif"]
    )
    assert names == [
        "odd[1].png",
        "a/0.png",
        "a/1.png",
        "b/0.png",
        "b/1.png",
        "b.zip/0.png",
        "b.zip/1.png",
    ]
    assert sorted(skipped) == ["*.gif", "a/README", "a/empty.png", "gone.png"]


def test_stream_inputs_directory_is_listed_lazily(write_classes):
    root = write_classes("a", "b")
    batches = data.stream_inputs(root, PREPROCESSOR, batch_size=2)
    next(batches)
    write_classes("b", start=4)
    assert sum(len(batch.names) for batch in batches) == 10


def test_stream_inputs_any_input_type_matches_training(write_classes):
    root = write_classes("a", "b")
    dataset = data.open_data(root).load(0, size=(8, 8))
    paths = [root / name for name in dataset.train.names]
    images = [Image.open(io.BytesIO(path.read_bytes())) for path in paths]
    for inputs in (paths, images, np.stack(images), list(map(np.asarray, images))):
        batches = data.stream_inputs(inputs, dataset.preprocessor)
        assert (np.concatenate([batch.inputs for batch in batches]) == dataset.train.inputs).all()
