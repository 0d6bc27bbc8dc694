import keras
import numpy as np
import pytest
from keras import layers

from convolt.training.temperature_scaling import (
    apply_temperature,
    fit_temperature,
    fold_temperature,
)


def test_fit_temperature_recovers_known_temperature():
    random = np.random.default_rng(0)
    logits = random.normal(0, 2, (5000, 4))
    labels = (logits + random.gumbel(size=logits.shape)).argmax(axis=1)
    overconfident = np.asarray(keras.ops.softmax(3 * logits))
    assert fit_temperature(overconfident, labels) == pytest.approx(3, rel=0.05)


def test_fit_temperature_with_all_correct_applies_platt_smoothing():
    probabilities = np.tile(np.float32([0.9999, 0.0001]), (10, 1))
    temperature = fit_temperature(probabilities, np.zeros(10, int))
    assert apply_temperature(probabilities, temperature)[0, 0] == pytest.approx(11 / 12, abs=1e-3)


@pytest.mark.parametrize("fused", [True, False])
def test_fold_temperature_matches_apply_temperature(fused):
    output_layers = [layers.Dense(3, "softmax")] if fused else [layers.Dense(3), layers.Softmax()]
    model = keras.Sequential([keras.Input((4,)), *output_layers])
    inputs = np.random.default_rng(0).normal(size=(5, 4))
    expected = apply_temperature(np.asarray(model(inputs)), 2.5)
    np.testing.assert_allclose(fold_temperature(model, 2.5)(inputs), expected, atol=1e-6)
