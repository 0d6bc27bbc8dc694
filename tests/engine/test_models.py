"""Whole Keras models, trained with and without Convolt from one seed."""

import contextlib
import dataclasses

import keras
import numpy as np
import pytest

import convolt
from benchmarks.frameworks import keras_models
from benchmarks.workloads import generator
from benchmarks.workloads.model_sets import WORKLOADS
from convolt import engine
from tests.helpers.parity import assert_close
from tests.helpers.reference_process import ReferenceProcess

STEPS = 40
MODELS = [
    dataclasses.replace(WORKLOADS["cnn-16-8"], batch=4),
    dataclasses.replace(WORKLOADS["cnn-64-32"], batch=2),
    *(generator.generate_convolutional(seed, small=True) for seed in range(6)),
    *(generator.generate_recurrent(seed, small=True) for seed in range(2)),
]


def train(workload):
    keras.utils.set_random_seed(0)
    model = keras_models.build_model(workload)
    x, y = keras_models.make_data(workload, STEPS * workload.batch)
    losses = []
    record = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda _, logs: losses.append(logs["loss"])
    )
    model.fit(x, y, batch_size=workload.batch, verbose=0, callbacks=[record])
    # Keras reports the mean so far, which would blur a difference at one step.
    each_step = np.diff(np.arange(1, STEPS + 1) * np.array(losses, float), prepend=0)
    statistics = [np.asarray(each) for each in model.non_trainable_weights]
    return each_step, statistics, model.predict_on_batch(x[:5])


@pytest.fixture(scope="module")
def stock_keras():
    with contextlib.closing(ReferenceProcess("jax")) as process:
        yield process


@pytest.mark.parametrize("workload", MODELS, ids=lambda workload: workload.name)
def test_training_follows_stock_keras(workload, stock_keras):
    convolt.enable()
    try:
        with engine.record_kernels() as kernels:
            losses, statistics, predictions = train(workload)
    finally:
        convolt.disable()
    expected_losses, expected_statistics, expected_predictions = stock_keras.run_function(
        train, workload
    )
    assert {"ConvolutionKernel", "RnnSequenceKernel"} & {
        type(kernel).__name__ for kernel, _ in kernels
    }
    np.testing.assert_allclose(losses, expected_losses, atol=1e-3, rtol=0)
    assert_close(statistics, expected_statistics, 1e-2)
    assert_close(predictions, expected_predictions, 1e-2)
