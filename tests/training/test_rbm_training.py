import keras
import numpy as np
import pandas as pd
import pytest

import convolt
from convolt.training import rbm_training
from tests.helpers.cli_runner import run_cli
from tests.helpers.tables import build_bird_table

pytestmark = pytest.mark.usefixtures("quick_compilation")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_train_rbm_supports_embed_and_resume(tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    images = (
        (random.random((3, 8, 8)) < 0.4)[np.arange(90) % 3] ^ (random.random((90, 8, 8)) < 0.05)
    ) * np.uint8(255)
    np.save("images.npy", images)
    options = {
        "model": "rbm",
        "latent": 5,
        "epochs": 20,
        "batch_size": 8,
        "learning_rate": 0.03,
        "quiet": True,
    }
    run = convolt.train("images.npy", out="complete", **options)
    assert run.record.metrics["validation"]["mse"] < 0.6 * images.var(axis=0).mean() / 255**2
    page = (tmp_path / "complete/report.html").read_text(encoding="utf-8")
    assert "Filters" in page and "Samples" in page
    assert run_cli("embed", "complete", "images.npy", "--out", "codes.csv")[0] == 0
    assert pd.read_csv("codes.csv").shape == (90, 6)

    train_on_batches, calls = rbm_training.train_on_batches, iter(range(7))

    def train_until_interrupt(*arguments):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return train_on_batches(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(rbm_training, "train_on_batches", train_until_interrupt)
        convolt.train("images.npy", out="resumed", **options)
    resumed = convolt.train("images.npy", out="resumed", resume=True, **options)
    np.testing.assert_equal(resumed.model.get_weights(), run.model.get_weights())


def test_train_rbm_on_table_saves_equivalent_keras_model(tmp_path):
    run = convolt.train(
        build_bird_table(), model="rbm", epochs=60, out=tmp_path / "run", quiet=True
    )
    history, metrics = run.record.history, run.record.metrics
    assert metrics["validation"]["mse"] == pytest.approx(history["val_loss"][-1], rel=1e-3)
    assert history["val_loss"][-1] < history["val_loss"][0] / 2
    assert keras.saving.load_model(tmp_path / "run/model.keras").get_layer("code").units == 32
