"""A recurrent cell applied over a sequence. The backward pass is another cell, run in reverse.

    for each time step t:   states, outputs[t] = expression(states, sequences[t])

Every array is [batch, blocks * units] per time step, and the expression refers to one block at a
time, as in "h.0". Besides elementwise instructions it has ("dot", matrix, blocks...), and ("block",
dot, index) for one block of that product. Batch rows are independent, so a task processes up to
ROWS_PER_TASK of them through all time steps without synchronization.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from convolt.codegen.ir.pointers import Pointer
from convolt.codegen.ir.values import Index, Value
from convolt.kernels.common.base import BufferSpec, Kernel, TaskBuilder
from convolt.kernels.common.prefetch import PrefetchStream
from convolt.kernels.common.schedule import Schedule
from convolt.kernels.common.sizes import ceil_div
from convolt.kernels.matmul.microkernel import GemmMicrokernel
from convolt.kernels.matmul.packing import dispatch_panel_width, pack_panel, pack_transposed_panel
from convolt.kernels.rnn.cell import ROWS_PER_TASK, CellEmitter, CellSpec, RecurrentMatrix, Widths

_STEPS_PER_PREFETCH = 32


@dataclass(frozen=True)
class RnnSequenceKernel(Kernel):
    cell: CellSpec
    length: int
    reverse: bool

    def describe_operands(self, batch: int) -> dict[str, BufferSpec]:
        shapes = {name: (batch, width) for name, width in self.cell.states}
        shapes |= {
            name: (columns, depth) if is_transposed else (depth, columns)
            for name, depth, columns, is_transposed in self.cell.matrices
        }
        time_invariant = {name: BufferSpec(shape) for name, shape in shapes.items()}
        return time_invariant | self._describe_sequences(self.cell.sequences, batch)

    def describe_results(self, batch: int) -> dict[str, BufferSpec]:
        last = {f"last {name}": BufferSpec((batch, width)) for name, width in self.cell.states}
        return last | self._describe_sequences(self.cell.outputs, batch)

    def _describe_sequences(self, widths: Widths, batch: int) -> dict[str, BufferSpec]:
        return {name: BufferSpec((self.length, batch, width)) for name, width in widths}

    def build_schedule(self, batch: int) -> Schedule:
        products = sum(
            matrix.select_tiling(self.isa).estimate_cycles(ROWS_PER_TASK, matrix.depth)
            for matrix in self.cell.matrices
        )
        elementwise = (
            3
            * ROWS_PER_TASK
            * len(self.cell.expression.instructions)
            * ceil_div(self.cell.units, self.isa.lanes)
        )
        tasks = ceil_div(batch, ROWS_PER_TASK)
        packing = max(matrix.select_tiling(self.isa).panel_count for matrix in self.cell.matrices)
        return Schedule(
            (packing, tasks), batch, ROWS_PER_TASK, tasks * self.length * (products + elementwise)
        )

    def emit_task(self, builder: TaskBuilder) -> None:
        packed = self._pack_matrices(builder)
        emitter = CellEmitter(builder, self.cell)
        for _, first, rows in builder.emit_task_range():
            for name, width in self.cell.states:
                for row in builder.range(rows):
                    initial = builder.buffers[name] + (first + row) * width
                    builder.copy_elements(emitter.states[name] + row * width, initial, width)
            for count in builder.range(self.length):
                time = self.length - 1 - count if self.reverse else count
                streams = self._create_prefetch_streams(builder, time * builder.unit_count + first)
                for stage in range(max(self.cell.stages.values()) + 1):
                    for matrix, left, product in emitter.iterate_products(stage):
                        self._multiply_matrix(
                            builder, matrix, left, packed[matrix.name], product, rows, streams
                        )
                    for row in builder.range(rows):
                        for unit, lanes in builder.iterate_vectors(self.cell.units):
                            emitter.emit_stage(
                                stage, row, time * builder.unit_count + first + row, unit, lanes
                            )
            for name, width in self.cell.states:
                for row in builder.range(rows):
                    last = builder.buffers[f"last {name}"] + (first + row) * width
                    builder.copy_elements(last, emitter.states[name] + row * width, width)

    def _pack_matrices(self, builder: TaskBuilder) -> dict[str, Pointer]:
        packed = {
            each.name: builder.allocate_shared(each.depth, each.select_tiling(self.isa).columns)
            for each in self.cell.matrices
        }
        for panel in builder.emit_phase():
            for matrix in self.cell.matrices:
                name, depth, columns, is_transposed = matrix
                tiling = matrix.select_tiling(self.isa)
                target = packed[name] + panel * (depth * tiling.panel_width)
                first = panel * tiling.panel_width
                with builder.when(panel < tiling.panel_count):
                    for width in dispatch_panel_width(builder, tiling, columns, panel):
                        if is_transposed:
                            source = builder.buffers[name] + first * depth
                            pack_transposed_panel(
                                builder, tiling, target, source, depth, depth, width
                            )
                        else:
                            pack_panel(
                                builder,
                                tiling,
                                target,
                                builder.buffers[name] + first,
                                columns,
                                depth,
                                width,
                            )
        return packed

    def _create_prefetch_streams(
        self, builder: TaskBuilder, first_row: Value
    ) -> list[PrefetchStream]:
        """Returns streams for this time step's outputs and the next one's inputs."""
        prefetch_count = sum(
            tiling.panel_count
            * (ROWS_PER_TASK // tiling.rows)
            * ceil_div(matrix.depth, _STEPS_PER_PREFETCH)
            for matrix in self.cell.matrices
            for tiling in [matrix.select_tiling(self.isa)]
        )
        next_row = (
            first_row - builder.unit_count if self.reverse else first_row + builder.unit_count
        )
        return [
            PrefetchStream(
                builder.buffers[name] + row * width, 4 * ROWS_PER_TASK * width / prefetch_count
            )
            for widths, row in ((self.cell.outputs, first_row), (self.cell.sequences, next_row))
            for name, width in widths
        ]

    def _multiply_matrix(
        self,
        builder: TaskBuilder,
        matrix: RecurrentMatrix,
        left: Pointer,
        right: Pointer,
        product: Pointer,
        rows: Value,
        streams: list[PrefetchStream],
    ) -> None:
        tiling = matrix.select_tiling(self.isa)

        def iterate_steps() -> Iterator[Index]:
            for first, count in builder.iterate_vectors(matrix.depth, _STEPS_PER_PREFETCH):
                for stream in streams:
                    stream.emit_prefetch()
                for step in builder.iterate_unrolled(count, 2):
                    yield first + step

        for panel in builder.range(tiling.panel_count):
            columns = right + panel * (matrix.depth * tiling.panel_width)
            for first in builder.range(0, rows, tiling.rows):
                row_indices = [first + row for row in range(tiling.rows)]
                microkernel = GemmMicrokernel(builder, tiling)
                microkernel.multiply(
                    [left + row_index * matrix.left_stride for row_index in row_indices],
                    ((step, columns + step * tiling.panel_width) for step in iterate_steps()),
                )
                start = product + panel * tiling.panel_width
                row_stride = matrix.get_product_stride(self.isa)
                microkernel.store([start + row_index * row_stride for row_index in row_indices])
