"""Two processes on loopback, a core each, against one process on one core (Linux only).

python -m benchmarks.scaling [--model cnn-32-64] [--repeats 5]
"""

import argparse
import os
import socket
import statistics
from collections.abc import Callable
from contextlib import ExitStack

from benchmarks.harness import worker
from benchmarks.harness.trial import time_call
from benchmarks.workloads.data import make_data
from benchmarks.workloads.layers import Workload
from benchmarks.workloads.model_sets import WORKLOADS

STEPS = 30

_epochs: dict[int, Callable[[], object]] = {}


def prepare_process(
    workload: Workload, batches: list[int], address: str, processes: int, rank: int
) -> int:
    """Join the cluster as `convolt train` does, and compile. Returns the gradient's bytes."""
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[rank]])
    worker.hide_tensorflow()
    import convolt
    from convolt.training.distributed.cluster_config import ClusterConfig

    if processes > 1:
        ClusterConfig(address, processes, rank).join_cluster()
    convolt.enable()
    import keras

    from benchmarks.frameworks.keras_models import build_model
    from convolt.training.distributed import collectives

    class Batches(keras.utils.PyDataset):
        def __init__(self, size: int) -> None:
            super().__init__()
            self.size, self.arrays = size, make_data(workload, STEPS * size)

        def __len__(self) -> int:
            return STEPS

        def __getitem__(self, index: int) -> tuple[object, ...]:
            return tuple(array[index * self.size :][: self.size] for array in self.arrays)

    keras.utils.set_random_seed(0)
    model = build_model(workload)
    with collectives.enter_distribution_scope():
        model.compile(workload.optimizer, model.loss, metrics=["accuracy"])
        model.optimizer.build(model.trainable_variables)
    for batch in batches:
        _epochs[batch] = lambda data=Batches(batch): collectives.fit_epoch(model, data)  # noqa: B008
        _epochs[batch]()
    return sum(weight.value.nbytes for weight in model.trainable_weights)


def time_epoch(batch: int) -> float:
    """Milliseconds per step, including the per-epoch overhead."""
    return 1000 * time_call(_epochs[batch]) / STEPS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="cnn-32-64", choices=WORKLOADS)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    workload = WORKLOADS[options.model]
    batches = [workload.batch, 2 * workload.batch, 4 * workload.batch]
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"

    with ExitStack() as stack:
        clusters = [
            [stack.enter_context(worker.start_worker()) for _ in range(size)] for size in (1, 2)
        ]
        jobs = [
            process.submit(prepare_process, workload, batches, address, len(workers), rank)
            for workers in clusters
            for rank, process in enumerate(workers)
        ]
        gradient = max(job.result() for job in jobs)
        print(f"`{workload.name}`: a gradient of {gradient / 1e6:.1f} MB. Medians, ms per step.\n")
        print("| Global batch | One process | Two processes | Speed-up | Its range |")
        print("| ---: | ---: | ---: | ---: | ---: |")
        for batch in batches:
            rounds = [
                [
                    max(job.result() for job in [m.submit(time_epoch, batch) for m in workers])
                    for workers in clusters
                ]
                for _ in range(options.repeats)
            ]
            one, two = map(statistics.median, zip(*rounds, strict=True))
            ratios = [alone / together for alone, together in rounds]
            ratio_range = f"{min(ratios):.2f} to {max(ratios):.2f}"
            print(f"| {batch} | {one:.1f} | {two:.1f} | {one / two:.2f} | {ratio_range} |")
        # JAX's orderly exit waits for every process, so all must shut down together.
        for job in [process.submit(shut_down_cluster) for process in clusters[1]]:
            job.result()


def shut_down_cluster() -> None:
    import jax

    jax.distributed.shutdown()


if __name__ == "__main__":
    main()
