"""Times frameworks in interleaved rounds, one model at a time, each in its own process."""

import contextlib
import os
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from unittest import mock

from benchmarks.harness import worker
from benchmarks.harness.results import ModelResult, is_peer
from benchmarks.harness.trial import BenchmarkTask
from benchmarks.workloads.layers import Workload

# Thread pools spin for a moment after their last task.
COOLDOWN_SECONDS = 0.03

# A peer this many times slower than another in each of its first rounds cannot be the fastest.
ELIMINATION_RATIO = 1.5
MIN_ROUND_COUNT = 2


def measure_step_times(
    workloads: Iterable[Workload],
    task: BenchmarkTask,
    names: Sequence[str],
    repeats: int,
    seconds: float,
) -> Iterator[ModelResult]:
    """Warm milliseconds per step, from `repeats` interleaved rounds of about `seconds` each."""
    with contextlib.ExitStack() as stack:
        workers = {name: stack.enter_context(worker.start_worker()) for name in names}
        for workload in workloads:
            _prepare_workers(workers, workload, task)
            settings = {
                name: workers[name].submit(worker.select_fastest_trial, seconds).result()
                for name in names
            }
            yield ModelResult(workload.name, _run_rounds(workers, repeats), settings)


def _prepare_workers(
    workers: Mapping[str, Executor], workload: Workload, task: BenchmarkTask
) -> None:
    # Nothing is timed here, so all may compile at once.
    jobs = {
        name: workers[name].submit(worker.prepare_trials, name, workload, task) for name in workers
    }
    parameters = {name: job.result() for name, job in jobs.items()}
    if len(set(parameters.values())) > 1:
        raise AssertionError(f"{workload.name} differs between frameworks: {parameters}")


def _run_rounds(workers: Mapping[str, Executor], repeats: int) -> dict[str, list[float]]:
    samples: dict[str, list[float]] = {name: [] for name in workers}
    remaining = list(workers)
    for round_number in range(1, repeats + 1):
        for name in remaining:
            time.sleep(COOLDOWN_SECONDS)
            samples[name].append(workers[name].submit(worker.time_round).result())
        if round_number == MIN_ROUND_COUNT:
            best = {name: min(samples[name]) for name in remaining if is_peer(name)}
            eliminated = {
                name for name in best if best[name] > ELIMINATION_RATIO * min(best.values())
            }
            remaining = [name for name in remaining if name not in eliminated]
        # Rotate the order, so that no framework always runs first.
        remaining.append(remaining.pop(0))
    return samples


def measure_startup(
    workloads: Iterable[Workload], names: Sequence[str], repeats: int
) -> Iterator[tuple[ModelResult, ModelResult]]:
    """Seconds to the first training step and peak megabytes, each from a fresh process.

    Convolt starts twice: with an empty kernel cache, then with a warm one.
    """
    for workload in workloads:
        seconds, megabytes = ModelResult(workload.name), ModelResult(workload.name)
        for _ in range(repeats):
            with (
                tempfile.TemporaryDirectory() as cache,
                mock.patch.dict(os.environ, CONVOLT_CACHE=cache),
            ):
                for name in names:
                    for column in ("convolt-cold", name) if name == "convolt" else (name,):
                        with worker.start_worker() as process:
                            elapsed, peak = process.submit(
                                worker.time_startup, name, workload
                            ).result()
                        seconds.samples.setdefault(column, []).append(elapsed)
                        megabytes.samples.setdefault(column, []).append(peak)
        yield seconds, megabytes
