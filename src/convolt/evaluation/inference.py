"""Batched inference with one compiled function and bounded memory."""

import math
from collections.abc import Iterator

import keras
import numpy as np
from numpy.typing import NDArray

from convolt.data import ArrayLike

# About eight photos, or the largest batch of small inputs whose feature maps fit in cache.
_MAX_BATCH_ELEMENTS = 8 * 224 * 224 * 3
_MAX_BATCH_SIZE = 128


def iterate_output_batches(model: keras.Model, inputs: ArrayLike) -> Iterator[NDArray[np.float32]]:
    batch_size = max(1, min(_MAX_BATCH_SIZE, _MAX_BATCH_ELEMENTS // math.prod(inputs.shape[1:])))
    if len(inputs) == 1:
        batch_size = 1
    for start in range(0, len(inputs), batch_size):
        rows = np.asarray(inputs[start : start + batch_size])
        # A partial batch is padded, because each new shape would be compiled.
        batch = np.zeros((batch_size, *rows.shape[1:]), np.float32)
        batch[: len(rows)] = rows
        yield model.predict_on_batch(batch)[: len(rows)]


def run_model(model: keras.Model, inputs: ArrayLike) -> NDArray[np.float32]:
    """The model's outputs for every row of `inputs`."""
    return np.concatenate(list(iterate_output_batches(model, inputs)))
