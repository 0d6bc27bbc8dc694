"""The throughput of each kernel of a training step, relative to the limits of one core.

python -m benchmarks.kernels [--models NAME...] [--each]

A kernel runs alone on one thread, repeatedly on the same buffers. Its arithmetic is compared with
a loop of multiply-adds, and its memory traffic with a copy of equal size. Only the multiply-adds
that its algorithm needs count: not Winograd's transforms, nor padding lanes and tiles.
"""

import argparse
import ctypes
import math
import timeit
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from benchmarks.__main__ import select_workloads
from benchmarks.harness import worker
from benchmarks.harness.commands import print_header, print_row
from benchmarks.workloads.layers import Workload
from convolt import engine
from convolt.codegen.ir.pointers import Variable
from convolt.engine.runtime import custom_call, kernel_loader
from convolt.kernels.common.base import BufferSpec, Kernel, TaskBuilder
from convolt.kernels.common.schedule import Schedule
from convolt.kernels.common.sizes import CACHE_LINE_BYTES
from convolt.kernels.convolution.forward import ConvolutionKernel
from convolt.kernels.convolution.sparse.base import SparseGradientKernel
from convolt.kernels.convolution.sparse.permute_weight_gradient import PermuteWeightGradient
from convolt.kernels.convolution.weight_gradient import WeightGradientKernel
from convolt.kernels.convolution.winograd.base import WinogradBase
from convolt.kernels.epilogue.spec import NO_GRADIENT_INDEX
from convolt.kernels.matmul.kernel import MatmulKernel
from convolt.kernels.rnn.sequence import RnnSequenceKernel

_TaskFunction = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
# The approximate fraction of pooled outputs whose ReLU passes a gradient.
_ACTIVE_OUTPUT_FRACTION = 0.6


@dataclass(frozen=True)
class PeakThroughputKernel(Kernel):
    """Independent multiply-adds on registers. Its batch is the number of rounds."""

    sums: int = 12

    def describe_operands(self, batch: int) -> dict[str, BufferSpec]:
        return {"x": BufferSpec((self.sums, self.isa.lanes))}

    def describe_results(self, batch: int) -> dict[str, BufferSpec]:
        return {"y": BufferSpec((self.sums, self.isa.lanes))}

    def build_schedule(self, batch: int) -> Schedule:
        return Schedule((1,), batch, batch, 0)

    def emit_task(self, builder: TaskBuilder) -> None:
        lanes = self.isa.lanes
        offsets = range(0, self.sums * lanes, lanes)
        sums = [Variable((builder.buffers["x"] + offset).load(lanes)) for offset in offsets]
        factor = builder.buffers["x"].load(lanes)
        for _ in builder.range(builder.unit_count):
            for total in sums:
                total.set(total.value * factor + factor)
        for offset, total in zip(offsets, sums, strict=True):
            (builder.buffers["y"] + offset).store(total.value)


def count_multiply_adds(kernel: Kernel, batch: int) -> float:
    match kernel:
        case ConvolutionKernel() | WeightGradientKernel():
            geometry, algorithm = kernel.geometry, kernel.algorithm
            taps = geometry.tap_count / (
                geometry.height_axis.input_dilation * geometry.width_axis.input_dilation
            )
            if isinstance(algorithm, WinogradBase):
                taps = algorithm.point_count / math.prod(
                    len(each.outputs) for each in algorithm.transforms
                )
            if isinstance(algorithm, PermuteWeightGradient):
                taps /= math.prod(algorithm.output_tile)
            return batch * math.prod(geometry.output_shape) * taps * geometry.weights_shape[2]
        case SparseGradientKernel():
            active_output_count = (
                batch * math.prod(kernel.dz.epilogue.output_shape) * _ACTIVE_OUTPUT_FRACTION
            )
            return active_output_count * kernel.geometry.tap_count * kernel.geometry.channels
        case MatmulKernel():
            return batch * kernel.inputs * kernel.outputs
        case RnnSequenceKernel():
            return batch * kernel.length * sum(m.depth * m.columns for m in kernel.cell.matrices)
    return 0


def _copy_aligned(array: np.ndarray) -> np.ndarray:
    memory = np.empty(array.nbytes + CACHE_LINE_BYTES, np.uint8)
    memory = memory[-memory.ctypes.data % CACHE_LINE_BYTES :][: array.nbytes]
    memory[:] = array.reshape(-1).view(np.uint8)
    return memory


def _make_operand(name: str, buffer: BufferSpec, random: np.random.Generator) -> np.ndarray:
    values = random.random(buffer.shape, np.float32)
    if name == "argmax":
        return np.where(
            values < _ACTIVE_OUTPUT_FRACTION,
            values < _ACTIVE_OUTPUT_FRACTION / 2,
            NO_GRADIENT_INDEX,
        ).astype(np.uint8)
    return np.asarray(values / 10, buffer.dtype)


def _time_best_call(work: Callable[[], object]) -> float:
    repeats = math.ceil(0.05 / timeit.timeit(work, number=1))
    return min(timeit.repeat(work, number=1, repeat=max(5, repeats)))


def time_kernel(kernel: Kernel, batch: int) -> float:
    loaded, schedule = kernel_loader.load_kernel(kernel), kernel.build_schedule(batch)
    random = np.random.default_rng(0)
    arrays = [
        custom_call.encode_schedule(schedule, worker_count=1),
        *(_make_operand(*each, random) for each in kernel.describe_operands(batch).items()),
        *(np.zeros(*each) for each in kernel.describe_results(batch).values()),
        np.zeros(loaded.scratch.get_total_bytes(workers=1), np.uint8),
    ]
    buffers = list(map(_copy_aligned, arrays))
    addresses = (ctypes.c_void_p * len(buffers))(*(each.ctypes.data for each in buffers))
    task, numbers = _TaskFunction(loaded.task_address), range(sum(schedule.task_counts))
    return _time_best_call(lambda: [task(addresses, number, 0) for number in numbers])


class KernelTiming(NamedTuple):
    """A kernel's seconds, and those that its arithmetic or its bytes would take alone."""

    seconds: float
    arithmetic: float
    memory: float


def measure_kernel(kernel: Kernel, batch: int, peak: float) -> KernelTiming:
    buffers = kernel.describe_operands(batch) | kernel.describe_results(batch)
    size = sum(
        np.empty(*buffer).nbytes for name, buffer in buffers.items() if name != "partial_sums"
    )
    source, target = np.ones((2, size // 2), np.uint8)
    copying = _time_best_call(lambda: np.copyto(target, source))
    return KernelTiming(
        time_kernel(kernel, batch), count_multiply_adds(kernel, batch) / peak, copying
    )


def measure_peak_rate(rounds: int = 1_000_000) -> float:
    """Multiply-adds per second."""
    kernel = PeakThroughputKernel()
    return rounds * kernel.sums * kernel.isa.lanes / time_kernel(kernel, rounds)


def collect_kernels(workload: Workload) -> list[tuple[Kernel, int]]:
    with engine.record_kernels() as used:
        worker.prepare_trials("convolt", workload, "train")
    return list(dict.fromkeys(used))


def _describe_kind(kernel: Kernel) -> str:
    algorithm = getattr(kernel, "algorithm", None)
    return f"`{type(kernel).__name__}`" + (f", {type(algorithm).__name__}" if algorithm else "")


def _describe_shapes(kernel: Kernel, batch: int) -> str:
    first, *_ = kernel.describe_operands(batch).values()
    result, *_ = kernel.describe_results(batch).values()
    return f"{first.shape} to {result.shape}"


def _print_timings(name: str, timings: Sequence[KernelTiming], total_seconds: float) -> None:
    seconds, arithmetic, memory = map(sum, zip(*timings, strict=True))
    fractions = (seconds / total_seconds, arithmetic / seconds, memory / seconds)
    print_row(name, f"{1000 * seconds:.2f}", *(f"{each:.0%}" if each else "" for each in fractions))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["dense", "reference", "wide", "recurrent"])
    parser.add_argument("--each", action="store_true", help="a row for every kernel, not each kind")
    options = parser.parse_args()
    peak, rows = measure_peak_rate(), defaultdict(list)
    for workload in select_workloads(options.models, range(8)):
        for kernel, batch in collect_kernels(workload):
            name = (
                f"{_describe_kind(kernel)} {_describe_shapes(kernel, batch)}"
                if options.each
                else _describe_kind(kernel)
            )
            rows[name].append(measure_kernel(kernel, batch, peak))
    seconds_by_name = {
        name: sum(each.seconds for each in timings) for name, timings in rows.items()
    }
    print(f"One core's peak: {peak / 1e9:.0f} billion multiply-adds per second.\n")
    print_header("Kernel", "Milliseconds", "Of all kernels' time", "Of peak", "Of a copy's speed")
    for name in sorted(rows, key=seconds_by_name.__getitem__, reverse=True):
        _print_timings(name, rows[name], sum(seconds_by_name.values()))


if __name__ == "__main__":
    main()
