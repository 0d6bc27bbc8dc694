"""Fixtures for tests that train: small data sets, a small model and a finished run."""

from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import convolt

# Compiles in a fraction of a second, and has all that a checkpoint must restore.
TINY_MODEL = """
import keras
from keras import layers

def build(input_shape, classes):
    return keras.Sequential([
        keras.Input(input_shape), layers.Flatten(), layers.Dense(16), layers.BatchNormalization(),
        layers.ReLU(), layers.Dropout(0.1), layers.Dense(classes, activation="softmax"),
    ])
"""


@pytest.fixture
def training_environment(tmp_path, monkeypatch):
    """An empty working directory, Convolt enabled, and a failed report raised as an error."""
    monkeypatch.chdir(tmp_path)
    convolt.enable()
    monkeypatch.setattr("convolt.api.run_artifacts.logger", SimpleNamespace(warning=pytest.fail))


@pytest.fixture(scope="session")
def make_band_images():
    """A factory of noisy 12x12 images whose class is the position of a bright band."""

    def make_images(count, classes=3, seed=0):
        labels = np.arange(count) % classes
        images = np.random.default_rng(seed).integers(40, 160, (count, 12, 12), np.uint8)
        for image, label in zip(images, labels, strict=True):
            image[4 * label : 4 * label + 4] += 90
        return images, labels

    return make_images


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "tiny.py"
    path.write_text(TINY_MODEL)
    return path


@pytest.fixture(scope="session")
def photos(tmp_path_factory, make_band_images):
    """Class directories under train/ and test/, with one truncated file."""
    root = tmp_path_factory.mktemp("data") / "photos"
    for split, count, seed in (("train", 120, 0), ("test", 12, 1)):
        for index, (image, label) in enumerate(
            zip(*make_band_images(count, seed=seed), strict=True)
        ):
            directory = root / split / ("=top", "NA", "底")[label]
            directory.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(directory / f"{index}.png")
    encoded = (root / "train/NA/1.png").read_bytes()
    (root / "train/NA/cut.png").write_bytes(encoded[:70])
    return root


@pytest.fixture(scope="session")
def run(tmp_path_factory, photos):
    """A run with the default model and hyperparameters."""
    out = tmp_path_factory.mktemp("runs") / "photos"
    return convolt.train(photos, effort="quick", epochs=6, out=out, quiet=True)
