"""Predictions and metrics keep the precision of values that float32 cannot hold."""

import numpy as np
import pandas as pd
import pytest

import convolt
from tests.helpers.cli_runner import run_cli
from tests.helpers.stored_runs import STORED_RUNS

OFFSET = 1.7e9


@pytest.fixture(scope="module")
def frame():
    signal, noise = np.random.default_rng(0).normal(size=(2, 200))
    return pd.DataFrame({"time": OFFSET + 10 * signal, "noise": noise, "end": OFFSET + 5 * signal})


def test_regression_with_large_offsets_reports_its_true_error(frame):
    train, test = frame[:150], frame[150:]
    run = convolt.train(train, test=test, target="end", epochs=30, out="run", quiet=True)
    predicted = convolt.load("run").predict(test)["value"].to_numpy()
    expected_mse = np.mean((predicted - test["end"]) ** 2)
    assert 0 < expected_mse < 0.1 * test["end"].var()
    assert run.metrics["test"]["mse"] == pytest.approx(expected_mse, rel=1e-4)
    assert run.evaluate(test)["mse"] == pytest.approx(expected_mse, rel=1e-4)
    assert run.record.importance["time"] > 1 > 0.2 > run.record.importance["noise"]

    preprocessing = run.record.preprocessing
    offsets = [preprocessing["features"][0]["transform"]["offset"], 0]
    outputs = run.model.predict_on_batch(test[["time", "noise"]].to_numpy() - offsets)
    restored = outputs[:, 0].astype(float) + preprocessing["target_offset"]
    np.testing.assert_allclose(restored, predicted, rtol=0, atol=1e-4)

    test.to_csv("test.csv", index=False)
    printed = [float(row[1]) for row in run_cli("predict", "run", "test.csv").rows[1:]]
    np.testing.assert_allclose(printed, predicted, rtol=0, atol=1e-4)


def test_autoencoder_with_large_offsets_restores_the_units(frame):
    run = convolt.train(frame, model="autoencoder", latent=3, epochs=30, quiet=True)
    errors = (run.predict(frame) - frame.to_numpy()) / frame.std().to_numpy()
    assert np.mean(errors**2) == pytest.approx(run.evaluate(frame)["mse"], rel=0.3)


def test_stored_run_with_offsets_predicts_to_full_precision():
    directory = STORED_RUNS / "format-2-table"
    predicted = convolt.load(directory / "run").predict(directory / "input.csv")["value"]
    expected = pd.read_csv(directory / "expected.csv")["value"]
    np.testing.assert_allclose(predicted, expected, rtol=0, atol=1e-3)
