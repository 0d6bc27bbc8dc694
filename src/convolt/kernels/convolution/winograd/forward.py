"""One row block of a convolution by Winograd's algorithm.

    z[tile, f] = Aᵀ [Σ_c (G weights[c, f] Gᵀ) ⊙ (Bᵀ x[tile, c] B)] A

Inputs outside the image read zero, and outputs outside it are discarded.
"""

from dataclasses import replace
from functools import cached_property, partial

from convolt.codegen.ir.pointers import Pointer
from convolt.codegen.ir.values import Index, Value
from convolt.kernels.common.base import TaskBuilder
from convolt.kernels.common.row_blocks import TileOrigin
from convolt.kernels.common.schedule import NOMINAL_BATCH, count_copy_tasks
from convolt.kernels.common.sizes import ceil_div, compute_padded_stride, round_up
from convolt.kernels.convolution.direct_forward import ForwardAlgorithm, ForwardContext
from convolt.kernels.convolution.winograd import transforms
from convolt.kernels.convolution.winograd.base import TransformBlock, WinogradBase
from convolt.kernels.matmul.microkernel import GemmMicrokernel, GemmTiling
from convolt.kernels.matmul.packing import iterate_panel_vectors


class WinogradForward(ForwardAlgorithm, WinogradBase):
    """One GEMM of [tile, channel] by [channel, filter] per transform point."""

    @cached_property
    def tiling(self) -> GemmTiling:
        return super().tiling.group_depth(self.isa, self.geometry.filters, self.geometry.channels)

    @property
    def _depth(self) -> int:
        return self.tiling.count_steps(self.geometry.channels)

    @property
    def can_pool_in_registers(self) -> bool:
        return (
            self._has_whole_pool_windows
            if self.subtile_count == 1
            else super().can_pool_in_registers
        )

    @property
    def tile_cycles(self) -> float:
        tiling = self.tiling
        products = self.point_count * tiling.estimate_cycles(tiling.rows, self._depth) / tiling.rows
        vectors = self.x_stride / self.lanes + self.z_stride / tiling.lanes
        return self.subtile_count * (products + vectors * self.transform_cycles)

    @property
    def image_cycles(self) -> float:
        vectors = self._depth * self.z_stride / self.tiling.lanes
        packing = vectors * 2 * self.transform_cycles
        return super().image_cycles + packing / (1 if self.is_single_image else NOMINAL_BATCH)

    @property
    def _point_stride(self) -> int:
        """The weights are packed as [panel, point, step, column]."""
        return compute_padded_stride(self._depth * self.tiling.step_floats)

    @property
    def _block_tiles(self) -> int:
        """Enough subtiles to reuse the weights, which stream from an outer cache, several times."""
        weight_bytes = 4 * self.point_count * self.geometry.channels * self.z_stride
        return round_up(12 if weight_bytes < self.isa.cache_budget_bytes else 24, self.tiling.rows)

    @property
    def target_tile_count(self) -> int:
        return ceil_div(4 * self._block_tiles, self.subtile_count)

    @property
    def packing_task_count(self) -> int:
        return count_copy_tasks(2 * self.point_count * self.geometry.channels * self.z_stride)

    def pack_weights(self, builder: TaskBuilder) -> Pointer:
        stride, (row_transforms, column_transforms) = self._point_stride, self.transforms
        packed = builder.allocate_shared(self.tiling.panel_count, self.point_count, stride)
        for step in builder.emit_parallel_loop(self._depth):
            for column, lanes in builder.iterate_vectors(self.geometry.filters, self.tiling.lanes):
                load_tap = partial(self._load_tap, builder.buffers["weights"] + column, step, lanes)
                offset = self._get_packed_offset(step, column, self.point_count * stride)
                for point, value in enumerate(
                    transforms.apply_transform(
                        row_transforms.weights, column_transforms.weights, load_tap
                    )
                ):
                    (packed + offset + point * stride).store(value)
        return packed

    def _load_tap(self, weights: Pointer, step: Index, lanes: int, y: int, x: int) -> Value:
        _, width, channels, filters = self.geometry.weights_shape
        matrix = weights + (y * width + x) * channels * filters
        return self.tiling.load_right_vector(matrix, (channels, filters), step, lanes)

    def compute_row_block(self, builder: TaskBuilder, context: ForwardContext) -> None:
        tiling, size = self.tiling, self._block_tiles
        inputs = self.allocate_block(builder, size, self.x_stride)
        products = self.allocate_block(builder, size, tiling.step_floats)
        x = self.open_input(builder, self.x_layout, context.source, context.row_block)
        matrices = [each.inputs for each in self.transforms]
        tiles = x.tile_count * self.subtile_count
        for first in builder.range(0, tiles, size):
            count = (tiles - first).clamp_max(size)
            self.transform_subtiles(
                builder, x, (first, count), inputs, matrices, self.geometry.channels
            )
            for panel in builder.range(tiling.panel_count):
                self._multiply_points(builder, context, inputs, products, count, panel)
                for tile in builder.range(count):
                    self._transform_output(
                        builder,
                        context,
                        products,
                        tile,
                        self.get_subtile_origin(first + tile),
                        panel,
                    )

    def _multiply_points(
        self,
        builder: TaskBuilder,
        context: ForwardContext,
        inputs: TransformBlock,
        products: TransformBlock,
        count: Value,
        panel: Index,
    ) -> None:
        tiling = self.tiling
        for point in builder.range(self.point_count):
            columns = context.weights + (panel * self.point_count + point) * self._point_stride
            for first, rows in tiling.iterate_row_tiles(builder, count):
                left, result = inputs.get_address(point, first), products.get_address(point, first)
                context.prefetcher.emit_prefetch(
                    rows / (tiling.panel_count * self.point_count * self.subtile_count)
                )
                steps = tiling.iterate_steps(
                    self.geometry.channels, lambda count: builder.iterate_unrolled(count, 2)
                )
                microkernel = GemmMicrokernel(builder, replace(tiling, rows=rows))
                microkernel.multiply(
                    [left + row * inputs.tile_stride for row in range(rows)],
                    ((offset, columns + step * tiling.step_floats) for step, offset in steps),
                )
                microkernel.store([result + row * products.tile_stride for row in range(rows)])

    def _transform_output(
        self,
        builder: TaskBuilder,
        context: ForwardContext,
        products: TransformBlock,
        tile: Index,
        origin: TileOrigin,
        panel: Index,
    ) -> None:
        tiling, (row_transforms, column_transforms) = self.tiling, self.transforms
        for column, lanes in iterate_panel_vectors(builder, tiling, self.geometry.filters, panel):
            start = products.get_address(0, tile) + column
            padded_lanes = builder.make_zeros(lanes).lanes * tiling.group
            points = transforms.make_grid_loader(
                start, len(column_transforms.inputs), products.point_stride, padded_lanes
            )
            values = tiling.reduce_groups(
                list(
                    transforms.apply_transform(
                        row_transforms.outputs, column_transforms.outputs, points
                    )
                )
            )
            sums = dict(
                zip(self.iterate_subtile_outputs(), ([each] for each in values), strict=True)
            )
            context.writer.store_sums([(origin, sums)], panel * tiling.panel_width + column, lanes)
