"""One row block of a weight gradient by Winograd's algorithm.

    dweights[c, f] = Gᵀ [Σ_tile (A dz[tile, f] Aᵀ) ⊙ (Bᵀ x[tile, c] B)] G

Elements of x and dz outside the image read zero.
"""

from functools import cached_property

from convolt.codegen.ir.pointers import Pointer
from convolt.codegen.ir.values import Index, Value
from convolt.kernels.common.base import TaskBuilder
from convolt.kernels.common.sizes import ceil_div, round_up
from convolt.kernels.convolution.direct_weight_gradient import (
    WeightGradientAlgorithm,
    WeightGradientContext,
)
from convolt.kernels.convolution.winograd import transforms as winograd
from convolt.kernels.convolution.winograd.base import TransformBlock, WinogradBase
from convolt.kernels.matmul.microkernel import GemmTiling, select_tiling


class WinogradWeightGradient(WeightGradientAlgorithm, WinogradBase):
    """One GEMM of [channel, tile] by [tile, filter] per transform point."""

    # The typical and the maximum number of subtiles in a block.
    _BLOCK_TILES, _MAX_BLOCK_TILES = 32, 48

    @cached_property
    def tiling(self) -> GemmTiling:
        return select_tiling(self.isa, self.geometry.filters, self.geometry.channels)

    @property
    def _point_rows(self) -> int:
        return round_up(self.geometry.channels, self.tiling.rows)

    @property
    def sum_rows(self) -> int:
        return self.point_count * self._point_rows

    @property
    def tile_cycles(self) -> float:
        products = self.point_count * self.tiling.estimate_cycles(
            self.geometry.channels, self._BLOCK_TILES
        )
        vectors = self.x_stride / self.lanes + self.z_stride / self.tiling.lanes
        # Both transforms scatter their points, and a store costs more than a load.
        transforms = 1.3 * vectors * self.transform_cycles
        return self.subtile_count * (products / self._BLOCK_TILES + transforms)

    @property
    def target_tile_count(self) -> int:
        return ceil_div(2 * self._BLOCK_TILES, self.subtile_count)

    def accumulate_row_block(self, builder: TaskBuilder, context: WeightGradientContext) -> None:
        max_tiles = self._MAX_BLOCK_TILES
        inputs = self.allocate_block(builder, max_tiles, self.x_stride)
        gradients = self.allocate_block(builder, max_tiles, self.z_stride)
        x = self.open_input(builder, self.x_layout, context.x, context.row_block)
        dz = self.open_input(builder, self.z_layout, context.dz, context.row_block)
        x_matrices = [each.inputs for each in self.transforms]
        dz_matrices = [winograd.transpose(each.outputs) for each in self.transforms]
        # At the point (1, 1), the transform of a tile of dz is its sum: the bias gradient.
        unit_row, unit_column = ([set(row) for row in each].index({1}) for each in dz_matrices)
        totals = gradients.get_address(unit_row * len(dz_matrices[1]) + unit_column, 0)
        for tiles in builder.iterate_blocks(x.tile_count * self.subtile_count, max_tiles):
            self.transform_subtiles(builder, x, tiles, inputs, x_matrices, self.geometry.channels)
            self.transform_subtiles(
                builder, dz, tiles, gradients, dz_matrices, self.geometry.filters
            )
            self._add_to_bias(builder, context.bias, totals, tiles[1])
            for point in builder.range(self.point_count):
                self._multiply_point(builder, context, inputs, gradients, point, tiles[1])

    def _multiply_point(
        self,
        builder: TaskBuilder,
        context: WeightGradientContext,
        inputs: TransformBlock,
        gradients: TransformBlock,
        point: Index,
        count: Value,
    ) -> None:
        tiling = self.tiling
        tiles_per_prefetch = (
            self._MAX_BLOCK_TILES
            * tiling.rows
            / (self.sum_rows * tiling.panel_count * self.subtile_count)
        )
        for column in builder.range(0, tiling.columns, tiling.panel_width):
            right = gradients.get_address(point, 0) + column
            for channel in builder.range(0, self._point_rows, tiling.rows):
                context.prefetcher.emit_prefetch(tiles_per_prefetch)
                sums = context.sums + (
                    (point * self._point_rows + channel) * self.z_stride + column
                )
                left = inputs.get_address(point, 0) + channel
                steps = (
                    (tile * inputs.tile_stride, right + tile * gradients.tile_stride)
                    for tile in builder.range(count)
                )
                self._accumulate_tile(
                    builder, sums, [left + row for row in range(tiling.rows)], steps
                )

    def write_gradient(self, builder: TaskBuilder, sums: Pointer, target: Pointer) -> None:
        channels, filters = self.geometry.channels, self.geometry.filters
        row_matrix, column_matrix = (winograd.transpose(each.weights) for each in self.transforms)
        stride = self._point_rows * self.z_stride
        for channel in builder.range(channels):
            for column, lanes in builder.iterate_vectors(filters, self.tiling.lanes):
                start = sums + (channel * self.z_stride + column)
                points = winograd.make_grid_loader(start, len(column_matrix[0]), stride, lanes)
                for tap, value in enumerate(
                    winograd.apply_transform(row_matrix, column_matrix, points)
                ):
                    (target + ((tap * channels + channel) * filters + column)).store(value, lanes)
