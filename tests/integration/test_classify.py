import json
import os
import subprocess
import sys
from unittest import mock

import keras
import numpy as np
import pytest
from keras import layers

import convolt
from convolt.training import batch_loader
from tests.helpers.cli_runner import run_cli
from tests.helpers.subclassed_model import Subclassed


def test_train_image_directory_writes_complete_run(run, photos):
    record = json.loads((run.folder / "run.json").read_text())
    assert (record["format"], record["task"], record["model"]) == (2, "classify", "cnn")
    assert sorted(record["classes"]) == ["=top", "NA", "底"]
    assert record["metrics"]["test"]["accuracy"] == 1
    assert record["samples"] == {"train": 108, "validation": 12, "test": 12}
    assert [item["path"].rpartition("/")[2] for item in record["skipped"]] == ["cut.png"]
    assert record["notes"][0].startswith("Chose cnn")
    assert "mirror" not in record["settings"]["augment"]
    assert str(photos.parent) not in json.dumps(record)
    files = {path.name for path in run.folder.iterdir()}
    assert files == {"model.keras", "run.json", "report.html", "samples.npz"}


def test_saved_model_in_stock_keras_gives_calibrated_outputs(run, make_band_images):
    images = make_band_images(6, seed=5)[0][..., None]
    np.save("images.npy", images)
    script = (
        "import sys, keras, numpy\n"
        "model = keras.saving.load_model(sys.argv[1])\n"
        "numpy.save('outputs.npy', model(numpy.load('images.npy')))\n"
        "assert 'convolt' not in sys.modules"
    )
    command = [sys.executable, "-c", script, run.folder / "model.keras"]
    subprocess.run(command, check=True, env=os.environ | {"KERAS_BACKEND": "numpy"})
    np.testing.assert_allclose(np.load("outputs.npy"), run.outputs(images), atol=1e-5)


def test_train_keeps_best_epoch_regardless_of_test_labels(make_band_images, tiny_model):
    images, labels = make_band_images(90)
    # With random labels, the validation loss is lowest in an early epoch.
    data = images, np.random.default_rng(0).permutation(labels)
    test_images, test_labels = make_band_images(30, seed=1)
    options = {"model": tiny_model, "epochs": 8, "learning_rate": 0.02, "validation": 0.3}
    first, second = (
        convolt.train(data, test=(test_images, split_labels), **options)
        for split_labels in (test_labels, test_labels[::-1])
    )
    np.testing.assert_equal(first.model.get_weights(), second.model.get_weights())
    history, best = first.record.history, first.record.best_epoch
    assert best == np.argmin(history["val_loss"]) + 1 < 8
    assert first.metrics["validation"]["accuracy"] == history["val_accuracy"][best - 1]
    assert first.metrics["validation"]["loss"] <= min(history["val_loss"]) + 1e-3
    assert (first.folder.name, second.folder.name) == ("data", "data-2")


@pytest.mark.parametrize(
    "build",
    [
        lambda: keras.Sequential([keras.Input((144,)), layers.Dense(2)]),
        lambda: keras.Sequential([layers.Flatten(), layers.Dense(1, activation="sigmoid")]),
        Subclassed,
    ],
    ids=["flat input, logits", "unbuilt, one sigmoid", "subclassed"],
)
def test_train_custom_model_adds_scaling_and_softmax(build, make_band_images):
    keras.utils.set_random_seed(0)
    run = convolt.train(make_band_images(80, 2), model=build(), epochs=6, learning_rate=0.03)
    images, labels = make_band_images(20, 2, seed=1)
    outputs = run.outputs(images)
    np.testing.assert_allclose(outputs.sum(axis=1), 1, atol=1e-5)
    np.testing.assert_array_equal(outputs.argmax(axis=1), labels)


def test_train_in_blocks_matches_prefetching_threads(make_band_images, tiny_model, monkeypatch):
    images, labels = make_band_images(400)
    # Imbalanced classes add sample weights, and 91 steps make blocks of unequal lengths.
    labels = np.where(np.arange(400) < 300, np.minimum(labels, 1), labels)
    options = {"model": tiny_model, "epochs": 2, "augment": "shift", "batch_size": 4}
    monkeypatch.setattr(batch_loader, "_BLOCK_BYTES", 100_000)
    with mock.patch.object(batch_loader, "_fit_block", wraps=batch_loader._fit_block) as fit_block:
        block_run = convolt.train((images, labels), **options)
    assert [len(call.args[2]) for call in fit_block.call_args_list] == [31, 30, 30] * 2
    monkeypatch.setattr(batch_loader, "_get_loader_thread_count", lambda: 4)
    prefetch_run = convolt.train((images, labels), **options)
    np.testing.assert_equal(block_run.model.get_weights(), prefetch_run.model.get_weights())
    for name in ("loss", "accuracy"):
        curves = block_run.record.history[name], prefetch_run.record.history[name]
        np.testing.assert_allclose(*curves, rtol=1e-5)


def test_train_saved_model_sets_image_size_and_checks_class_count(photos):
    for classes in (3, 5):
        stack = [keras.Input((6, 8, 3)), layers.Flatten(), layers.Dense(classes, "softmax")]
        keras.Sequential(stack).save(f"{classes}.keras")
    assert "3 classes" in run_cli("train", photos, "--model", "5.keras").err
    result = run_cli("train", photos, "--model", "3.keras", "--epochs", 1, "--validation", 0)
    assert result.status == 0
    assert "cut.png" in result.err
    run = convolt.load("runs/photos")
    assert run.model.input_shape == (None, 6, 8, 3)
    assert list(run.metrics) == ["train", "test"]


@pytest.mark.parametrize("rate", [1e4, 1e30])
def test_train_with_excessive_learning_rate_reports_divergence(make_band_images, rate, tmp_path):
    images, labels = make_band_images(90)
    data = images, np.random.default_rng(0).permutation(labels)
    with pytest.raises(convolt.ConvoltError, match=r"diverged.*--learning-rate"):
        convolt.train(data, model="mlp", learning_rate=rate, epochs=4, out="run")
    assert not (tmp_path / "run").exists()


def test_train_with_flips_at_best_effort_is_flip_invariant(make_band_images, tmp_path):
    images, labels = make_band_images(60)
    options = {"effort": "best", "epochs": 1, "augment": "mirror", "out": tmp_path / "run"}
    trained = convolt.train((images, labels), **options)
    run = convolt.load(trained.folder)
    np.testing.assert_allclose(run.outputs(images[:, :, ::-1]), trained.outputs(images), atol=1e-5)
    assert not np.allclose(run.outputs(images[:, ::-1]), trained.outputs(images), atol=1e-5)
    assert run.embed(images).shape == (60, 128)
