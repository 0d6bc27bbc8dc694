"""The examples run to their end on a little synthetic data, without warnings."""

import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import Image

from convolt import keras_integration

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.fixture
def arguments(tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    images = random.integers(0, 256, (10, 28, 28), dtype="uint8")
    labels = np.arange(10, dtype="uint8")
    monkeypatch.setattr(keras.datasets.fashion_mnist, "load_data", lambda: [(images, labels)] * 2)
    for number, image in enumerate(images):
        folder = tmp_path / "photos" / f"class {number % 2}"
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{number}.png")
    np.savetxt(tmp_path / "series.csv", np.sin(np.arange(100) / 5), header="level", comments="")
    monkeypatch.setattr(sys, "argv", sys.argv.copy())
    monkeypatch.setattr(sys, "path", sys.path.copy())
    return {"photos": [str(tmp_path / "photos")], "forecast": [str(tmp_path / "series.csv")]}


@pytest.mark.parametrize("name", ["photos", "functional", "forecast", "autoencoder"])
def test_example_synthetic_data_trains_without_warnings(name, arguments, capsys):
    keras_integration.run_script(EXAMPLES / f"{name}.py", arguments.get(name, []))
    output = capsys.readouterr()
    assert "loss: " in output.out
    assert "nan" not in output.out
    assert "convolt: " not in output.err
