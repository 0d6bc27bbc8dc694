"""The input gradient of a convolution followed by max pooling.

    dx[patch(p)] += g * weights[f],  for each nonzero g at pixel p of filter f

weights is [filters, kernel height, kernel width, padded channels] and dx is [batch, height, width,
channels]. Gradients that fall in the padding are discarded.
"""

import math

from convolt.codegen.ir.pointers import Pointer, Variable
from convolt.codegen.ir.values import Index, Value
from convolt.kernels.common.base import BufferSpec, TaskBuilder
from convolt.kernels.common.prefetch import Prefetcher
from convolt.kernels.common.row_blocks import RowBlock
from convolt.kernels.common.schedule import Schedule, partition_work
from convolt.kernels.common.sizes import ceil_div
from convolt.kernels.convolution.sparse.base import MASK_BITS, SparseGradientKernel


class SparseInputGradientKernel(SparseGradientKernel):
    """Each task slides a buffer of the rows that one tile row updates down the images."""

    @property
    def tile_cycles(self) -> float:
        passes = self.dz.epilogue.window_size * len(self._groups)
        updates = self.dz.epilogue.window_size * self._patch_vectors
        return self._expected_nonzeros * (self._patch_vectors + 1) + updates + passes * 20

    def describe_operands(self, batch: int) -> dict[str, BufferSpec]:
        weights = BufferSpec((self.geometry.filters, *self.patch_shape))
        return {"weights": weights} | self.dz.describe_operands(batch)

    def describe_results(self, batch: int) -> dict[str, BufferSpec]:
        return {"dx": BufferSpec((batch, *self.geometry.input_shape))}

    @property
    def _tile_rows(self) -> int:
        """Tile rows per image. Those past the last window only flush the remaining rows."""
        return ceil_div(self.layout.height_axis.padded_size, self.layout.height_axis.input_step)

    @property
    def _overlap(self) -> int:
        """The number of earlier tile rows that also update a tile row's input rows."""
        return (self.layout.height_axis.input_span - 1) // self.layout.height_axis.input_step

    def build_schedule(self, batch: int) -> Schedule:
        layout = self.layout
        tile_row_cycles = (
            layout.height_axis.tile_count
            * layout.width_axis.tile_count
            * self.tile_cycles
            / self._tile_rows
        )
        return partition_work(
            batch * self._tile_rows, tile_row_cycles, min_units=max(1, 8 * self._overlap)
        )

    def emit_task(self, builder: TaskBuilder) -> None:
        layout = self.layout
        height_axis = self.layout.height_axis
        tile_count = self.layout.width_axis.tile_count
        rows = builder.allocate_private(height_axis.input_span, layout.row_stride)
        carried_floats = (height_axis.input_span - height_axis.input_step) * layout.row_stride
        for _, first, count in builder.emit_task_range():
            start = first - (first % self._tile_rows).clamp_max(self._overlap)
            for batch_row in map(builder.to_index, builder.range(start, first + count)):
                image, tile_row = batch_row // self._tile_rows, batch_row % self._tile_rows
                with builder.when(tile_row.equals(0) | batch_row.equals(start)):
                    builder.fill_zeros(rows, height_axis.input_span * layout.row_stride)
                with builder.when(tile_row < height_axis.tile_count):
                    prefetcher = Prefetcher(
                        builder,
                        RowBlock(image * height_axis.tile_count + tile_row, builder.to_index(1), 1),
                    )
                    prefetcher.add_write_streams(layout, self.describe_results(1))
                    for tile in builder.range(tile_count):
                        prefetcher.emit_prefetch(1)
                        window = (image * height_axis.tile_count + tile_row) * tile_count + tile
                        origin = rows + tile * layout.get_offset(0, layout.width_axis.input_step)
                        self._scatter_window(builder, window * self.geometry.filters, origin)
                with builder.when(batch_row >= first):
                    self._flush_rows(
                        builder,
                        rows,
                        image,
                        tile_row * height_axis.input_step - height_axis.padding_before,
                    )
                builder.copy_elements(
                    rows, rows + layout.get_offset(height_axis.input_step, 0), carried_floats
                )
                builder.fill_zeros(
                    rows + carried_floats, layout.get_offset(height_axis.input_step, 0)
                )

    def _scatter_window(self, builder: TaskBuilder, first_output: Value, origin: Pointer) -> None:
        """Accumulates the input gradient of one pooling window over all filters."""
        offsets, patch = self._list_window_offsets(), math.prod(self.patch_shape)
        table = builder.make_table(offsets)
        for first, lanes in builder.iterate_vectors(self.geometry.filters, MASK_BITS):
            argmax_indices = (builder.buffers["argmax"] + (first_output + first)).load(lanes)
            for index in builder.range(len(offsets)):
                is_argmax = argmax_indices.equals(
                    builder.to_index(index).cast_to(argmax_indices.element)
                )
                nonzero_mask = is_argmax.pack_mask() & (1 << lanes) - 1
                pixel = origin + table[index]
                for group in self._iterate_groups(builder):
                    sums = [Variable((pixel + offset).load(self.lanes)) for offset, _, _ in group]
                    for bit in builder.iterate_set_bits(nonzero_mask):
                        gradient = self._load_gradient(builder, first_output + first + bit)
                        weights = builder.buffers["weights"] + (bit + first) * patch
                        for total, (_, offset, _) in zip(sums, group, strict=True):
                            total += (weights + offset).load(self.lanes) * gradient
                    for total, (offset, _, _) in zip(sums, group, strict=True):
                        (pixel + offset).store(total.value)

    def _flush_rows(self, builder: TaskBuilder, rows: Pointer, image: Index, top: Value) -> None:
        """Copies the completed rows into dx, without their padding."""
        layout, (height, width, channels) = self.layout, self.geometry.input_shape
        for y in builder.range(
            top.clamp_min(0), (top + layout.height_axis.input_step).clamp_max(height)
        ):
            source = (
                rows
                + (y - top) * layout.row_stride
                + layout.get_offset(0, layout.width_axis.padding_before)
            )
            target = builder.buffers["dx"] + (image * height + y) * (width * channels)
            for x in builder.range(width):
                builder.copy_elements(
                    target + x * channels, source + x * layout.pixel_stride, channels
                )
