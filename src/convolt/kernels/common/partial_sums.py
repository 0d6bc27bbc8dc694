"""Parallel reduction: each task writes a partial sum, and a final phase adds them in order.

The partition depends only on the shapes, so the total is independent of the thread count.
"""

from convolt.codegen.ir.pointers import Pointer, Variable
from convolt.codegen.ir.values import Index, Value
from convolt.kernels.common.base import BufferSpec, TaskBuilder
from convolt.kernels.common.schedule import Schedule, count_copy_tasks
from convolt.kernels.common.sizes import compute_padded_stride

MAX_PARTIAL_SUMS = 16


def count_reduction_tasks(size: int) -> int:
    return count_copy_tasks(size * MAX_PARTIAL_SUMS // 2)


def describe_reduction_results(size: int, schedule: Schedule) -> dict[str, BufferSpec]:
    return {
        "total": BufferSpec((size,)),
        "partial_sums": BufferSpec((schedule.task_counts[0], compute_padded_stride(size))),
    }


def get_partial_sum[Size: (int, Value)](builder: TaskBuilder, index: Value, size: Size) -> Pointer:
    return builder.buffers["partial_sums"] + index * compute_padded_stride(size)


def reduce_partial_sums(builder: TaskBuilder, size: Index, partial_count: Value) -> None:
    """Emits the final phase, which sums the rows of "partial_sums" into "total"."""
    lanes, size = builder.isa.lanes, builder.to_index(size)
    for vector in builder.emit_parallel_loop((size + (lanes - 1)) // lanes):
        total = Variable(builder.make_zeros(lanes))
        for index in builder.range(partial_count):
            total += (
                builder.buffers["partial_sums"]
                + (index * compute_padded_stride(size) + vector * lanes)
            ).load(lanes)
        builder.store_partial(
            builder.buffers["total"] + vector * lanes, total.value, size - vector * lanes
        )
