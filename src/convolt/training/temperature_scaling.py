"""Temperature scaling, which calibrates a classifier's probabilities."""

import keras
import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax

from convolt.data.dataset import Array

_MIN_PROBABILITY = float(np.finfo(np.float32).tiny)


def fit_temperature(probabilities: NDArray[np.float32], labels: Array) -> float:
    """The divisor of the logits that maximizes the likelihood of the held-out `labels`."""
    row_count, class_count = probabilities.shape
    logits = np.log(np.maximum(probabilities, _MIN_PROBABILITY), dtype=np.float64)
    # Platt's target smoothing: n correct predictions support (n + 1) / (n + 2), not 1.
    smoothing = 1 / (row_count + 2)
    targets = np.full((row_count, class_count), smoothing / (class_count - 1))
    targets[np.arange(row_count), labels] = 1 - smoothing

    def compute_loss(log_temperature: float) -> float:
        return float(-(targets * log_softmax(logits / np.exp(log_temperature), axis=1)).sum())

    result = minimize_scalar(
        compute_loss, bounds=(-2.5, 2.5), method="bounded", options={"xatol": 1e-3}
    )
    return float(np.exp(result.x))


def apply_temperature(
    probabilities: NDArray[np.float32], temperature: float
) -> NDArray[np.float32]:
    logits = np.log(np.maximum(probabilities, _MIN_PROBABILITY))
    return np.asarray(softmax(logits / temperature, axis=1), np.float32)


def fold_temperature(model: keras.Model, temperature: float) -> keras.Model:
    """Make the temperature part of the model, so that stock Keras gives the same outputs."""
    layer = model.layers[-1]
    if type(layer) is keras.layers.Dense and layer.activation is keras.activations.softmax:
        layer.set_weights([weights / temperature for weights in layer.get_weights()])
        return model
    inputs = keras.Input(model.input_shape[1:])
    logits = keras.ops.log(keras.ops.maximum(model(inputs), _MIN_PROBABILITY))
    return keras.Model(inputs, keras.layers.Softmax()(logits / temperature), name=model.name)
