"""Keras trials, through `fit`, `predict` and `predict_on_batch` as a user calls them."""

import math
import time
from collections.abc import Iterator
from functools import partial

import keras
import numpy as np

from benchmarks.frameworks.keras_models import build_model
from benchmarks.harness.trial import BenchmarkTask, Trial, time_call
from benchmarks.workloads.layers import Workload


def build_convolt_trials(workload: Workload, task: BenchmarkTask) -> Iterator[Trial]:
    """An unchanged script, with default settings."""
    yield _build_trial(workload, task)


def build_tensorflow_trials(workload: Workload, task: BenchmarkTask) -> Iterator[Trial]:
    yield _build_trial(workload, task, steps=1 if task == "latency" else 8)
    if task != "latency" and not workload.is_convolutional:
        yield _build_trial(workload, task, steps=64)


def build_jax_trials(workload: Workload, task: BenchmarkTask) -> Iterator[Trial]:
    yield _build_trial(workload, task)
    # XLA's convolutions run several times slower inside a loop, so only other models use one.
    if task != "latency" and not workload.is_convolutional:
        yield from (_build_trial(workload, task, steps) for steps in (16, 128))


def _build_trial(workload: Workload, task: BenchmarkTask, steps: int = 1) -> Trial:
    keras.utils.set_random_seed(0)
    model = build_model(workload, steps_per_execution=steps)
    run = {
        "train": _time_training,
        "predict": _time_prediction,
        "latency": _time_single_predictions,
    }[task]
    return Trial(
        setting=f"steps_per_execution={steps}",
        run=partial(run, model, workload.batch),
        parameters=sum(math.prod(weight.shape) for weight in model.trainable_weights),
        steps_per_call=steps,
    )


class _EpochTimer(keras.callbacks.Callback):
    """Times the epoch, excluding the one-time setup of `fit`."""

    def on_epoch_begin(self, epoch: int, logs: object = None) -> None:
        self.start = time.perf_counter()

    def on_epoch_end(self, epoch: int, logs: object = None) -> None:
        self.seconds = time.perf_counter() - self.start


def _time_training(
    model: keras.Model, batch: int, inputs: np.ndarray, targets: np.ndarray
) -> float:
    timer = _EpochTimer()
    history = model.fit(inputs, targets, batch, verbose=0, callbacks=[timer]).history
    if not math.isfinite(history["loss"][0]):
        raise FloatingPointError("The loss is not finite, so the timing is invalid.")
    return timer.seconds


def _time_prediction(model: keras.Model, batch: int, inputs: np.ndarray, _: np.ndarray) -> float:
    return time_call(lambda: model.predict(inputs, batch, verbose=0))


def _time_single_predictions(
    model: keras.Model, batch: int, inputs: np.ndarray, _: np.ndarray
) -> float:
    return time_call(lambda: [model.predict_on_batch(row[None]) for row in inputs])
