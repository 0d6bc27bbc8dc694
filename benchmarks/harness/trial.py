"""One configuration of a framework for a benchmark task. Only the fastest is reported."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from benchmarks.workloads.layers import Workload

BenchmarkTask = Literal["train", "predict", "latency"]


@dataclass(frozen=True)
class Trial:
    """`run(inputs, targets)` makes one pass over the rows and returns the seconds that it took.

    A pass is a multiple of `steps_per_call` steps, so that no multi-step call is truncated.
    """

    setting: str
    run: Callable[[np.ndarray, np.ndarray], float]
    parameters: int
    steps_per_call: int = 1


def get_rows_per_step(workload: Workload, task: BenchmarkTask) -> int:
    return 1 if task == "latency" else workload.batch


def time_call(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start
