from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import convolt
from convolt.models.architectures.autoencoders import build_denoiser
from tests.helpers.cli_runner import run_cli


def generate_blobs(count, seed=0):
    """Gaussian blobs on a grey background, with two degrees of freedom."""
    centres = np.random.default_rng(seed).uniform(2, 6, (count, 2, 1, 1))
    distances = ((np.indices((8, 8)) - centres) ** 2).sum(axis=1)
    return (60 + 190 * np.exp(-distances / 4)).astype(np.uint8)


def test_train_autoencoder_without_labels_reconstructs_images():
    images, new = generate_blobs(400), generate_blobs(4, seed=1)
    run = convolt.train(images, model="autoencoder", latent=3, epochs=12, out="run")
    assert run.metrics["validation"]["mse"] < (images / 255).var(axis=0).mean() / 3
    reconstructed = run.predict(new)[..., 0]
    assert run.evaluate(new)["mse"] == pytest.approx(
        np.mean(((reconstructed - new) / 255) ** 2), 1e-3
    )

    Path("new").mkdir()
    for index, image in enumerate(new):
        Image.fromarray(image).save(f"new/{index}.png")
    assert run_cli("embed", "run", "new").rows[0] == ["input", "code_1", "code_2", "code_3"]
    assert "--out" in run_cli("predict", "run", "new").err
    assert run_cli("predict", "run", "new", "--out", "new").status == 0
    with Image.open("new/1.png") as original, Image.open("new/1-2.png") as written:
        np.testing.assert_array_equal(original, new[1])
        np.testing.assert_allclose(np.asarray(written), reconstructed[1], atol=0.51)


def test_train_denoiser_reduces_noise():
    run = convolt.train(generate_blobs(400), model="denoiser", noise=0.2, latent=8, epochs=8)
    clean = generate_blobs(20, seed=1)
    noisy = (clean + np.random.default_rng(0).normal(0, 51, clean.shape)).clip(0, 255)
    reconstructed = run.predict(noisy.astype(np.uint8))[..., 0]
    assert np.mean((reconstructed - clean) ** 2) < np.mean((noisy - clean) ** 2) / 4
    assert run.embed(clean).shape == (20, 8)


def test_train_denoiser_with_negative_outputs_recovers():
    model = build_denoiser((*generate_blobs(1).shape[1:3], 1), 8)
    model.layers[-2].bias.assign([-0.5])
    run = convolt.train(generate_blobs(400), model=model, task="reconstruct", noise=0.2, epochs=8)
    clean = generate_blobs(20, seed=1)
    reconstructed = run.predict(clean)[..., 0]
    assert 0 <= reconstructed.min() < reconstructed.max() <= 255
    assert np.mean((reconstructed - clean) ** 2) < np.mean(clean**2.0) / 4


def test_train_autoencoder_on_table_reconstructs_original_units():
    size = np.random.default_rng(0).normal(size=200)
    frame = pd.DataFrame({"km": 5e-3 + 1e-3 * size, "mg": 7e7 - 1e7 * size})
    frame.to_csv("table.csv", index=False)
    assert run_cli("train", "table.csv", "--model", "autoencoder", "--epochs", 20).status == 0
    assert run_cli("predict", "runs/table", "table.csv", "--out", "reconstructed.csv").status == 0
    errors = (pd.read_csv("reconstructed.csv")[["km", "mg"]] - frame).abs().median() / frame.std()
    assert (errors < 0.1).all()
    assert convolt.load("runs/table").embed("table.csv").shape == (200, 1)
