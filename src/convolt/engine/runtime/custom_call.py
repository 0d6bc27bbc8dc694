"""The JAX primitive that calls a kernel. The kernel is compiled when the program is lowered."""

import contextlib
import itertools
import math
import os
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from convolt.engine.runtime.kernel_loader import load_kernel
from convolt.kernels.common.base import Kernel
from convolt.kernels.common.schedule import Schedule

NamedArrays = dict[str, jax.Array]

# Waking a thread takes some tens of microseconds.
_MIN_CYCLES_PER_WORKER = 100_000

_kernel_records: list[list[tuple[Kernel, int]]] = []


@contextlib.contextmanager
def record_kernels() -> Iterator[list[tuple[Kernel, int]]]:
    """Records (kernel, batch size) for each kernel call that is lowered within the block."""
    record: list[tuple[Kernel, int]] = []
    _kernel_records.append(record)
    try:
        yield record
    finally:
        _kernel_records.pop()


def call_kernel(kernel: Kernel, batch_size: int, arrays: NamedArrays) -> NamedArrays:
    """Calls `kernel` on the entries of `arrays` that are its operands."""
    results = _kernel_p.bind(
        *(arrays[name] for name in kernel.describe_operands(batch_size)),
        kernel=kernel,
        batch_size=batch_size,
    )
    return dict(zip(kernel.describe_results(batch_size), results, strict=True))


def encode_schedule(schedule: Schedule, worker_count: int) -> np.ndarray:
    """Serializes `schedule` in the layout that the dispatcher and the tasks read."""
    header = [worker_count, schedule.unit_count, schedule.units_per_task, len(schedule.task_counts)]
    return np.array(
        [*header, *itertools.accumulate(schedule.task_counts), *schedule.parameters], np.uint32
    )


def _infer_result_types(
    *operands: Any, kernel: Kernel, batch_size: int
) -> list[jax.core.ShapedArray]:
    buffers = kernel.describe_results(batch_size)
    for operand, (name, buffer) in zip(
        operands, kernel.describe_operands(batch_size).items(), strict=True
    ):
        # Kernels do not check bounds, so a mismatch would be an out-of-bounds access.
        if (operand.size, operand.dtype) != (math.prod(buffer.shape), buffer.dtype):
            raise TypeError(f"Operand {name!r} of {kernel} must be {buffer}, but is {operand}.")
        if name in kernel.aliases:
            # XLA copies an aliased operand that is reshaped, so the result keeps its shape.
            buffers[kernel.aliases[name]] = buffer._replace(shape=operand.shape)
    return [jax.core.ShapedArray(each.shape, np.dtype(each.dtype)) for each in buffers.values()]


def _lower_kernel_call(*operands: jax.Array, kernel: Kernel, batch_size: int) -> list[jax.Array]:
    loaded, schedule = load_kernel(kernel), kernel.build_schedule(batch_size)
    for record in _kernel_records:
        record.append((kernel, batch_size))
    worker_count = min(
        os.process_cpu_count() or 1,
        max(schedule.task_counts),
        1 + int(schedule.cycles / _MIN_CYCLES_PER_WORKER),
    )
    results = [
        jax.ShapeDtypeStruct(each.shape, each.dtype)
        for each in _infer_result_types(*operands, kernel=kernel, batch_size=batch_size)
    ]
    scratch = jax.ShapeDtypeStruct((loaded.scratch.get_total_bytes(worker_count),), np.uint8)
    inputs, outputs = (
        ["schedule", *kernel.describe_operands(batch_size)],
        list(kernel.describe_results(batch_size)),
    )
    aliases = {
        inputs.index(operand_name): outputs.index(result_name)
        for operand_name, result_name in kernel.aliases.items()
    }
    handler = jax.ffi.ffi_call(loaded.name, [*results, scratch], input_output_aliases=aliases)
    return list(handler(encode_schedule(schedule, worker_count), *operands))[:-1]


_kernel_p = Primitive("convolt_kernel")
_kernel_p.multiple_results = True
_kernel_p.def_abstract_eval(_infer_result_types)
mlir.register_lowering(_kernel_p, mlir.lower_fun(_lower_kernel_call), platform="cpu")
