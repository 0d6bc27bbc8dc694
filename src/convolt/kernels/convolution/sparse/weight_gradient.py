"""The weight gradient of a convolution followed by max pooling.

    dweights[f] += g * x[patch(p)],  for each nonzero g at pixel p of filter f

x is [batch, height, width, channels], and its padding reads as zero. Each task writes a partial
sum, and a second phase reduces them in order.
"""

import math

from convolt.codegen.ir.pointers import Pointer, Variable
from convolt.codegen.ir.values import INDEX, Index, Value
from convolt.kernels.common.base import BufferSpec, TaskBuilder
from convolt.kernels.common.partial_sums import (
    MAX_PARTIAL_SUMS,
    count_reduction_tasks,
    describe_reduction_results,
    get_partial_sum,
    reduce_partial_sums,
)
from convolt.kernels.common.prefetch import Prefetcher
from convolt.kernels.common.row_blocks import (
    BufferRowProducer,
    IndirectionTable,
    compute_block_tile_rows,
    iterate_row_blocks,
)
from convolt.kernels.common.schedule import Schedule, partition_work
from convolt.kernels.common.sizes import ceil_div
from convolt.kernels.convolution.sparse.base import MASK_BITS, SparseGradientKernel
from convolt.kernels.epilogue.spec import NO_GRADIENT_INDEX


class SparseWeightGradientKernel(SparseGradientKernel):
    """The result is the flattened [filter, *patch_shape], followed by the bias gradient."""

    @property
    def _has_few_channels(self) -> bool:
        """Whether the channels are left unpadded, so that one vector covers several taps."""
        return self.geometry.channels <= self.isa.lanes // 2

    @property
    def lanes(self) -> int:
        run = self.geometry.channels * self.geometry.width_axis.kernel_size
        return self.isa.select_lane_count(run) if self._has_few_channels else super().lanes

    @property
    def pixel_stride(self) -> int:
        return self.geometry.channels if self._has_few_channels else super().pixel_stride

    @property
    def tile_cycles(self) -> float:
        return self._expected_nonzeros * (self._patch_vectors + 1.2 * len(self._groups))

    @property
    def _x(self) -> BufferRowProducer:
        return BufferRowProducer("x", self.geometry.input_shape)

    @property
    def _size(self) -> int:
        return self.geometry.filters * (math.prod(self.patch_shape) + 1)

    def describe_operands(self, batch: int) -> dict[str, BufferSpec]:
        return self._x.describe_operands(batch) | self.dz.describe_operands(batch)

    def describe_results(self, batch: int) -> dict[str, BufferSpec]:
        return describe_reduction_results(self._size, self.build_schedule(batch))

    def build_schedule(self, batch: int) -> Schedule:
        tile_rows = self.layout.height_axis.tile_count
        tile_count = self.layout.width_axis.tile_count
        min_units = ceil_div(64, tile_count)
        schedule = partition_work(
            batch * tile_rows,
            tile_count * self.tile_cycles,
            min_units=min_units,
            max_tasks=MAX_PARTIAL_SUMS,
        )
        return schedule.append_phase(count_reduction_tasks(self._size))

    def emit_task(self, builder: TaskBuilder) -> None:
        filters, layout = self.geometry.filters, self.layout
        max_tile_rows = compute_block_tile_rows(MASK_BITS, self.isa.cache_budget_bytes, layout)
        nonzero_masks = builder.allocate_private(2 * filters, element=INDEX)
        for task, first, tile_rows in builder.emit_task_range():
            partial_sum = get_partial_sum(builder, task, self._size)
            builder.fill_zeros(partial_sum, self._size)
            for row_block in iterate_row_blocks(
                builder, first, tile_rows, max(1, max_tile_rows - 1)
            ):
                # The last vector may extend past its run, which is safe only in a packed copy.
                x = layout.build_indirection_table(
                    builder,
                    row_block,
                    layout.pack_input_rows(
                        builder, self._x, row_block, force_copy=self._has_few_channels
                    ),
                )
                prefetcher = Prefetcher(builder, row_block).add_read_streams(
                    layout, self.describe_operands(1)
                )
                for start, count in builder.iterate_blocks(x.tile_count, MASK_BITS):
                    outputs = (
                        row_block.first_tile_row * layout.width_axis.tile_count + start
                    ) * filters
                    self._build_nonzero_masks(builder, nonzero_masks, outputs, count)
                    for column in builder.range(filters):
                        prefetcher.emit_prefetch(MASK_BITS / filters)
                        self._accumulate_patches(
                            builder,
                            x,
                            start,
                            nonzero_masks[column],
                            outputs + column,
                            partial_sum,
                            column,
                        )
        reduce_partial_sums(builder, self._size, builder.count_phase_tasks(0))

    def _build_nonzero_masks(
        self, builder: TaskBuilder, nonzero_masks: Pointer, outputs: Value, tile_count: Value
    ) -> None:
        """Builds one mask per filter, with a set bit for each tile that has a gradient."""
        filters = self.geometry.filters
        for column, lanes in builder.iterate_vectors(filters):
            bits = Variable(builder.make_constant(0, INDEX, builder.make_zeros(lanes).lanes))
            for tile in builder.range(tile_count):
                argmax_indices = builder.buffers["argmax"] + (outputs + tile * filters + column)
                has_gradient = ~argmax_indices.load(lanes).equals(NO_GRADIENT_INDEX)
                bits.set(has_gradient.select(bits.value | builder.to_index(1) << tile, bits.value))
            (nonzero_masks + column).store(bits.value, lanes)

    def _accumulate_patches(
        self,
        builder: TaskBuilder,
        x: IndirectionTable,
        start: Value,
        nonzero_mask: Value,
        outputs: Value,
        partial_sum: Pointer,
        column: Index,
    ) -> None:
        """Accumulates one filter's patches for `nonzero_mask`, whose bit 0 is tile `start`."""
        filters, patch = self.geometry.filters, math.prod(self.patch_shape)
        window_offsets = builder.make_table(self._list_window_offsets())
        bias = Variable(builder.make_constant(0))
        for group_index, group in enumerate(self._iterate_groups(builder)):
            if group_index == 0:
                # The first group's code may run in a loop, and each iteration gives the same sum.
                bias.set(builder.make_constant(0))
            sums = [(vector, Variable(builder.make_zeros(self.lanes))) for vector in group]
            for tile in builder.iterate_set_bits(nonzero_mask):
                output = outputs + tile * filters
                origin = x[start + tile] + window_offsets[builder.buffers["argmax"][output]]
                gradient = self._load_gradient(builder, output)
                for vector, total in sums:
                    total += (origin + vector.layout_offset).load(self.lanes) * gradient
                if group_index == 0:
                    bias += gradient
            for vector, total in sums:
                target = partial_sum + (column * patch + vector.patch_offset)
                target.accumulate(
                    total.value.resize(builder.make_zeros(vector.lanes).lanes), vector.lanes
                )
        partial_sum[filters * patch + column] += bias.value
