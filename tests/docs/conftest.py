"""Small substitutes for the data sets that the manual names, and one-epoch trainings."""

import shutil
import sys
from dataclasses import replace

import keras
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import convolt


def write_images(root):
    rng = np.random.default_rng(0)
    for index in range(20):
        pixels = rng.integers(0, 150, (12, 12), np.uint8) + np.uint8(100 * (index % 2))
        directory = root / "photos" / ("cats", "dogs")[index % 2]
        directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(directory / f"{index}.jpg")
    # A directory takes precedence over the built-in data set with its name.
    for name in ("more-photos", "mnist", "fashion-mnist"):
        shutil.copytree(root / "photos", root / name)
    for name in ("new", "holiday", "scans", "noisy"):
        shutil.copytree(root / "photos/cats", root / name)
    Image.fromarray(pixels).save(root / "shoe.png")


def write_tables(root):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(40, 3)).round(2), columns=list("abc"))
    table.to_csv(root / "new.csv", index=False)
    table.assign(finding=["clear"] * 28 + ["rare"] * 12).to_csv(root / "scans.csv", index=False)
    table.loc[0, "a"] = None
    table.assign(species=["Adelie", "Gentoo"] * 20).to_csv(root / "penguins.csv", index=False)
    for split in ("TRAIN", "TEST"):
        rows = np.column_stack([1 + np.arange(20) % 2, rng.normal(size=(20, 6))])
        np.savetxt(root / f"GunPoint_{split}.txt", rows)


@pytest.fixture(scope="session")
def example_data(tmp_path_factory):
    root = tmp_path_factory.mktemp("example-data")
    write_images(root)
    write_tables(root)
    (root / "train.py").write_text("import keras\n")
    run = convolt.train(root / "photos", model="mlp", epochs=1, out=root / "runs/photos")
    run.model.save(root / "model.keras")
    return root


@pytest.fixture
def working_directory(example_data, quick_compilation, tmp_path, monkeypatch):
    convolt.enable()
    from convolt.api import training

    run_pipeline = training.run_pipeline

    def run_short_pipeline(options):
        return run_pipeline(replace(options, epochs=1, effort="quick"))

    monkeypatch.setattr(training, "run_pipeline", run_short_pipeline)
    monkeypatch.setattr(
        "convolt.models.rbm.estimator.get_default_epochs", lambda row_count, batch_size: 1
    )
    monkeypatch.chdir(shutil.copytree(example_data, tmp_path / "work"))
    for name in ("argv", "path"):
        monkeypatch.setattr(sys, name, getattr(sys, name).copy())
    yield
    keras.distribution.set_distribution(None)


@pytest.fixture(scope="session")
def snippet_globals(example_data):
    """The variables that the snippets assume to be defined."""
    model = convolt.load(example_data / "runs/photos").model
    pixels = np.zeros((2, *model.input_shape[1:]), "float32")
    return {"convolt": convolt, "model": model, "pixels": pixels}
