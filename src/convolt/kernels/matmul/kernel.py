"""The three matrix multiplications of a dense layer with weights [inputs, outputs].

    FORWARD          total[b, o] = Σ left[b, i] * right[i, o]
    INPUT_GRADIENT   total[b, i] = Σ left[b, o] * right[i, o]
    WEIGHT_GRADIENT  total[i, o] = Σ left[b, i] * right[b, o]

A task computes one panel of columns for a chunk of either the rows or the depth, whichever is
longer. Splitting the depth (split-K) gives partial sums, which a second phase reduces in order. A
partial last tile repeats its last row, and a narrow last panel is stored partially.
"""

import enum
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from convolt.codegen.ir.pointers import Pointer
from convolt.codegen.ir.values import Index, Value
from convolt.kernels.common.base import BufferSpec, Kernel, TaskBuilder
from convolt.kernels.common.partial_sums import (
    MAX_PARTIAL_SUMS,
    count_reduction_tasks,
    get_partial_sum,
    reduce_partial_sums,
)
from convolt.kernels.common.prefetch import RowPrefetcher, iterate_with_prefetch
from convolt.kernels.common.schedule import TARGET_TASK_COUNT, Schedule, partition_work
from convolt.kernels.common.sizes import CACHE_LINE_FLOATS, ceil_div, compute_padded_stride
from convolt.kernels.matmul.microkernel import GemmMicrokernel, GemmTiling, select_tiling
from convolt.kernels.matmul.packing import dispatch_panel_width, pack_panel, pack_transposed_panel

# A packed block stays in L1 while it is multiplied by every row.
_BLOCK_FLOATS = 8192
# Smaller chunks would spend too much time on packing or on reducing partial sums.
_MIN_ROWS, _MIN_DEPTH = 96, 384


class MatmulPass(enum.Enum):
    FORWARD = enum.auto()
    INPUT_GRADIENT = enum.auto()
    WEIGHT_GRADIENT = enum.auto()


@dataclass(frozen=True)
class MatmulKernel(Kernel):
    matmul_pass: MatmulPass
    inputs: int
    outputs: int

    def _get_rows_and_depth[Size: (int, Value)](self, batch: Size) -> tuple[Size | int, Size | int]:
        """Returns the result's row count and the reduction depth."""
        if self.matmul_pass is MatmulPass.WEIGHT_GRADIENT:
            return self.inputs, batch
        return batch, self.inputs if self.matmul_pass is MatmulPass.FORWARD else self.outputs

    @property
    def _columns(self) -> int:
        return self.inputs if self.matmul_pass is MatmulPass.INPUT_GRADIENT else self.outputs

    @cached_property
    def tiling(self) -> GemmTiling:
        return select_tiling(self.isa, self._columns, self._get_rows_and_depth(96)[0])

    def describe_operands(self, batch: int) -> dict[str, BufferSpec]:
        x, dy, weights = (batch, self.inputs), (batch, self.outputs), (self.inputs, self.outputs)
        left = dy if self.matmul_pass is MatmulPass.INPUT_GRADIENT else x
        return {
            "left": BufferSpec(left),
            "right": BufferSpec(dy if self.matmul_pass is MatmulPass.WEIGHT_GRADIENT else weights),
        }

    def describe_results(self, batch: int) -> dict[str, BufferSpec]:
        rows = self._get_rows_and_depth(batch)[0]
        partial_count = self.build_schedule(batch).parameters[1]
        size = compute_padded_stride(rows * self._columns)
        return {
            "total": BufferSpec((rows, self._columns)),
            "partial_sums": BufferSpec((partial_count, size) if partial_count > 1 else (1,)),
        }

    def build_schedule(self, batch: int) -> Schedule:
        """The schedule's parameters are the batch size and the number of partial sums."""
        (rows, depth), tiling = self._get_rows_and_depth(batch), self.tiling
        max_tasks = ceil_div(TARGET_TASK_COUNT // 2, tiling.panel_count)
        cycles = tiling.estimate_cycles(rows, depth) + depth * tiling.columns / 2
        splits_depth = (
            self.matmul_pass is not MatmulPass.INPUT_GRADIENT
            and depth // _MIN_DEPTH > max(1, rows // _MIN_ROWS)
        )
        if splits_depth:
            partition = partition_work(
                depth,
                cycles / depth,
                min_units=_MIN_DEPTH,
                max_tasks=min(max_tasks, MAX_PARTIAL_SUMS),
            )
        else:
            partition = partition_work(
                rows, cycles / rows, min_units=_MIN_ROWS, multiple=tiling.rows, max_tasks=max_tasks
            )
        partial_count = partition.task_counts[0] if splits_depth else 1
        tasks = (
            partition.task_counts[0] * tiling.panel_count,
            count_reduction_tasks(rows * self._columns) * (partial_count > 1),
        )
        return Schedule(
            tasks,
            rows,
            rows if splits_depth else partition.units_per_task,
            cycles,
            (batch, partial_count),
        )

    def emit_task(self, builder: TaskBuilder) -> None:
        tiling, columns = self.tiling, self._columns
        rows, depth = self._get_rows_and_depth(builder.load_parameter(0))
        partial_count = builder.load_parameter(1)
        block = _BLOCK_FLOATS // tiling.panel_width // tiling.lanes * tiling.lanes
        packed = builder.allocate_private(block, tiling.panel_width)
        for task in builder.emit_phase():
            chunk, panel = task // tiling.panel_count, task % tiling.panel_count
            partial_index = chunk % partial_count
            first_row = chunk // partial_count * builder.units_per_task
            row_range = (first_row, (first_row + builder.units_per_task).clamp_max(rows))
            start = depth * partial_index // partial_count
            end = depth * (partial_index + 1) // partial_count
            partial_sum = get_partial_sum(builder, partial_index, builder.to_index(rows) * columns)
            target = (
                builder.select_pointer(partial_count > 1, partial_sum, builder.buffers["total"])
                + panel * tiling.panel_width
            )
            for width in dispatch_panel_width(builder, tiling, columns, panel):
                for step in builder.range(start, end, block):
                    count = (end - step).clamp_max(block)
                    self._pack_block(
                        builder,
                        packed,
                        builder.to_index(step),
                        count,
                        block,
                        panel * tiling.panel_width,
                        width,
                    )
                    steps = (builder.to_index(step), count)
                    prefetcher = self._create_block_prefetcher(
                        builder, steps, panel * tiling.panel_width
                    )
                    self._multiply_block(
                        builder, packed, steps, row_range, target, width, start < step, prefetcher
                    )
        reduce_partial_sums(builder, builder.to_index(rows) * columns, partial_count)

    def _pack_block(
        self,
        builder: TaskBuilder,
        packed: Pointer,
        step: Value,
        count: Value,
        block: int,
        column: Value,
        width: int,
    ) -> None:
        right, stride = builder.buffers["right"], self.outputs
        if self.matmul_pass is not MatmulPass.INPUT_GRADIENT:
            pack_panel(
                builder, self.tiling, packed, right + (step * stride + column), stride, count, width
            )
            return
        for depth in {min(block, stride), stride % block} - {0}:
            with builder.when(count.equals(depth)):
                pack_transposed_panel(
                    builder,
                    self.tiling,
                    packed,
                    right + (column * stride + step),
                    stride,
                    depth,
                    width,
                )

    def _create_block_prefetcher(
        self, builder: TaskBuilder, steps: tuple[Value, Value], column: Value
    ) -> RowPrefetcher:
        step, count = steps
        start = builder.buffers["right"] + ((step + count) * self.outputs + column)
        # A transposed block is read sequentially, which the hardware prefetcher handles.
        is_sequential = self.matmul_pass is MatmulPass.INPUT_GRADIENT
        return RowPrefetcher(
            start, 0 if is_sequential else count, self.tiling.panel_width, self.outputs
        )

    def _multiply_block(
        self,
        builder: TaskBuilder,
        packed: Pointer,
        steps: tuple[Value, Value],
        rows: tuple[Value, Value],
        target: Pointer,
        width: int,
        should_accumulate: Value,
        prefetcher: RowPrefetcher,
    ) -> None:
        tiling, (step, count) = self.tiling, steps
        stride = self.outputs if self.matmul_pass is MatmulPass.INPUT_GRADIENT else self.inputs
        row_stride, step_stride = (
            (1, stride) if self.matmul_pass is MatmulPass.WEIGHT_GRADIENT else (stride, 1)
        )
        left = builder.buffers["left"] + step * step_stride
        for first in builder.range(*rows, tiling.rows):
            row_indices: list[Index] = [
                builder.to_index(first + row).clamp_max(rows[1] - 1) for row in range(tiling.rows)
            ]
            results = [target + row_index * self._columns for row_index in row_indices]
            microkernel = GemmMicrokernel(builder, tiling, width)
            with builder.when(should_accumulate):
                microkernel.load(results)
            for result, column in itertools.product(results, range(0, width, CACHE_LINE_FLOATS)):
                (result + (tiling.rows * self._columns + column)).prefetch()
            left_rows = [left + row_index * row_stride for row_index in row_indices]
            step_indices = self._iterate_steps(builder, count, left_rows, stride, prefetcher)
            microkernel.multiply(
                left_rows,
                ((each * step_stride, packed + each * tiling.panel_width) for each in step_indices),
            )
            microkernel.store(results)

    def _iterate_steps(
        self,
        builder: TaskBuilder,
        count: Value,
        left_rows: list[Pointer],
        stride: int,
        prefetcher: RowPrefetcher,
    ) -> Iterator[Index]:
        """Yields a tile's steps, prefetching the next block and the inputs of later tiles.

        These are short segments with a large stride, which the hardware prefetcher misses.
        """
        is_transposed = self.matmul_pass is MatmulPass.WEIGHT_GRADIENT

        def emit_prefetch(first: Index) -> None:
            prefetcher.emit_prefetch()
            for row in () if is_transposed else left_rows:
                (row + (first + len(left_rows) * stride)).prefetch()

        for step in iterate_with_prefetch(builder, count, CACHE_LINE_FLOATS, emit_prefetch):
            if is_transposed:
                (left_rows[0] + (step * stride + 2 * CACHE_LINE_FLOATS)).prefetch()
            yield step
