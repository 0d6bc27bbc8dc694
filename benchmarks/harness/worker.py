"""The functions that the runner calls, one at a time, in a framework's worker process."""

import gc
import importlib
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, PathFinder
from multiprocessing import get_context
from typing import Any

import numpy as np

from benchmarks.harness.trial import BenchmarkTask, Trial, get_rows_per_step
from benchmarks.workloads.data import make_data
from benchmarks.workloads.layers import Workload


@dataclass(frozen=True)
class Framework:
    title: str
    trial_factory: str
    keras_backend: str = "jax"


FRAMEWORKS = {
    "convolt": Framework("Convolt", "keras_trials.build_convolt_trials"),
    "pytorch": Framework("PyTorch", "torch_trials.build_pytorch_trials"),
    "keras-tf": Framework("Keras/TF", "keras_trials.build_tensorflow_trials", "tensorflow"),
    "keras-jax": Framework("Keras/JAX", "keras_trials.build_jax_trials"),
    "onnxruntime": Framework("ONNX Runtime", "torch_trials.build_onnxruntime_trials"),
}

# An epoch of MNIST: a longer pass would only measure a larger array than people train on.
MAX_ROW_COUNT = 60_000


def start_worker() -> ProcessPoolExecutor:
    """A fresh process. Between calls it blocks on a pipe, and takes no time from the others."""
    return ProcessPoolExecutor(1, get_context("spawn"))


@dataclass
class _TrialTimer:
    """A trial, the data of one pass, and the best seconds per step seen so far."""

    trial: Trial
    workload: Workload
    task: BenchmarkTask
    step_count: int = 0
    best_seconds: float = math.inf
    data: tuple[np.ndarray, ...] = field(default=(), repr=False)

    def time_pass(self, steps: int) -> float:
        if steps != self.step_count:
            self.step_count = steps
            self.data = make_data(
                self.workload, steps * get_rows_per_step(self.workload, self.task)
            )
        seconds = self.trial.run(*self.data) / steps
        self.best_seconds = min(self.best_seconds, seconds)
        return seconds

    def calibrate_step_count(self, seconds: float) -> None:
        """Lengthen the pass until it lasts about `seconds`, and leave it warm at that length."""
        steps_per_call = self.trial.steps_per_call
        max_step_count = MAX_ROW_COUNT // get_rows_per_step(self.workload, self.task)
        self.time_pass(self.step_count)
        while True:
            target_step_count = (
                int(min(seconds / self.best_seconds, max_step_count))
                // steps_per_call
                * steps_per_call
            )
            if target_step_count < 1.4 * self.step_count:
                return
            self.time_pass(target_step_count)


_timers: list[_TrialTimer] = []


class _WithoutTensorFlow(PathFinder):
    @classmethod
    def find_spec(cls, name: str, *arguments: Any) -> ModuleSpec | None:
        return None if name == "tensorflow" else super().find_spec(name, *arguments)


def hide_tensorflow() -> None:
    """Keras imports TensorFlow wherever it finds it, which a user of JAX would not pay for."""
    sys.meta_path[:] = [_WithoutTensorFlow if old is PathFinder else old for old in sys.meta_path]


def _load_trial_factory(name: str) -> Callable[[Workload, BenchmarkTask], Iterator[Trial]]:
    framework = FRAMEWORKS[name]
    os.environ |= {"KERAS_BACKEND": framework.keras_backend, "TF_CPP_MIN_LOG_LEVEL": "3"}
    if framework.keras_backend == "jax":
        hide_tensorflow()
    if name == "convolt":
        from convolt.keras_integration.lifecycle import enable
        from convolt.keras_integration.state import integration

        enable()
        assert integration.is_enabled, "Convolt is disabled, so this would time stock Keras."
    module, function = framework.trial_factory.split(".")
    return getattr(importlib.import_module(f"benchmarks.frameworks.{module}"), function)


def prepare_trials(name: str, workload: Workload, task: BenchmarkTask) -> int:
    """Build and compile every setting of the framework. Returns the model's parameter count."""
    _timers.clear()
    gc.collect()
    for trial in _load_trial_factory(name)(workload, task):
        _timers.append(_TrialTimer(trial, workload, task))
        _timers[-1].time_pass(trial.steps_per_call)
    return _timers[0].trial.parameters


def select_fastest_trial(seconds: float) -> str:
    """Keep the fastest setting, with a pass that lasts about `seconds`. Returns that setting."""
    if len(_timers) > 1:
        for timer in _timers:
            timer.calibrate_step_count(seconds / 4)
        # Once more, so that no setting is compared only on warm-up passes.
        for timer in _timers:
            timer.time_pass(timer.step_count)
        _timers[:] = [min(_timers, key=lambda timer: timer.best_seconds)]
    _timers[0].calibrate_step_count(seconds)
    return _timers[0].trial.setting


def time_round() -> float:
    """Milliseconds per step, over one pass."""
    return 1000 * _timers[0].time_pass(_timers[0].step_count)


def time_startup(name: str, workload: Workload, steps: int = 16) -> tuple[float, float]:
    """Seconds from the first import to the end of the first training step, then peak megabytes."""
    import resource

    first_batch = make_data(workload, workload.batch)
    started = time.perf_counter()
    trial = next(_load_trial_factory(name)(workload, "train"))
    trial.run(*first_batch)
    seconds = time.perf_counter() - started
    trial.run(*make_data(workload, steps * workload.batch))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return seconds, peak / (2**20 if sys.platform == "darwin" else 2**10)
