"""The gradient of a convolution's weights and bias.

    dweights[i, j, c, f] = Σ x[n, row(y, i), column(x, j), c] * dz[n, y, x, f]
    dbias[f] = Σ dz[n, y, x, f]

`row` and `column` are the index mappings of the geometry's axes; indices in the padding read zero.
Each task writes a partial sum over its rows, and a second phase reduces them in order.
"""

import math
from dataclasses import dataclass
from functools import cached_property

from convolt.kernels.common.base import BufferSpec, Kernel, TaskBuilder
from convolt.kernels.common.geometry import ConvolutionGeometry
from convolt.kernels.common.partial_sums import (
    MAX_PARTIAL_SUMS,
    count_reduction_tasks,
    describe_reduction_results,
    get_partial_sum,
    reduce_partial_sums,
)
from convolt.kernels.common.prefetch import Prefetcher
from convolt.kernels.common.row_blocks import (
    RowProducer,
    compute_block_tile_rows,
    iterate_row_blocks,
)
from convolt.kernels.common.schedule import Schedule, partition_work
from convolt.kernels.common.sizes import ceil_div
from convolt.kernels.convolution.algorithm import select_algorithm
from convolt.kernels.convolution.direct_weight_gradient import (
    DepthwiseWeightGradient,
    DirectWeightGradient,
    WeightGradientAlgorithm,
    WeightGradientContext,
)
from convolt.kernels.convolution.sparse.base import is_sparse_gradient
from convolt.kernels.convolution.sparse.permute_weight_gradient import PermuteWeightGradient
from convolt.kernels.convolution.winograd import transforms
from convolt.kernels.convolution.winograd.base import list_winograd_tiles
from convolt.kernels.convolution.winograd.weight_gradient import WinogradWeightGradient


@dataclass(frozen=True)
class WeightGradientKernel(Kernel):
    """The result is the flattened weight gradient, followed by the bias gradient."""

    geometry: ConvolutionGeometry
    x: RowProducer
    dz: RowProducer
    max_winograd_points: int = transforms.MAX_POINTS
    """The maximum number of Winograd points per axis; 0 disables Winograd."""

    @cached_property
    def algorithm(self) -> WeightGradientAlgorithm:
        geometry = self.geometry
        direct = (DepthwiseWeightGradient if geometry.depthwise else DirectWeightGradient)(
            geometry, self.isa, (1, 1)
        )
        tiles = list_winograd_tiles(geometry, self.max_winograd_points)
        candidates: list[WeightGradientAlgorithm] = [
            direct,
            *(WinogradWeightGradient(geometry, self.isa, tile) for tile in tiles),
        ]
        if is_sparse_gradient(self.dz, geometry):
            pool = self.dz.epilogue
            permute = PermuteWeightGradient(
                geometry, self.isa, (pool.height_axis.kernel_size, pool.width_axis.kernel_size)
            )
            if permute.is_applicable:
                candidates.append(permute)
        return select_algorithm(candidates)

    @property
    def _size(self) -> int:
        return math.prod(self.geometry.weights_shape) + self.geometry.filters

    def describe_operands(self, batch: int) -> dict[str, BufferSpec]:
        return self.x.describe_operands(batch) | self.dz.describe_operands(batch)

    def describe_results(self, batch: int) -> dict[str, BufferSpec]:
        return describe_reduction_results(self._size, self.build_schedule(batch))

    def build_schedule(self, batch: int) -> Schedule:
        algorithm = self.algorithm
        # Zeroing, writing and reducing a partial sum costs about as much as 12 tiles.
        min_units = ceil_div(
            min(128, 2 * algorithm.target_tile_count), algorithm.z_layout.width_axis.tile_count
        )
        schedule = partition_work(
            batch * algorithm.tile_rows,
            algorithm.tile_row_cycles,
            min_units=min_units,
            max_tasks=MAX_PARTIAL_SUMS,
        )
        return schedule.append_phase(count_reduction_tasks(self._size))

    def emit_task(self, builder: TaskBuilder) -> None:
        algorithm, filters = self.algorithm, self.geometry.filters
        x_layout, z_layout = algorithm.x_layout, algorithm.z_layout
        max_tile_rows = compute_block_tile_rows(
            algorithm.target_tile_count, self.isa.cache_budget_bytes, z_layout, x_layout
        )
        sums = builder.allocate_private(algorithm.sum_rows, algorithm.sum_stride)
        for task, first, tile_rows in builder.emit_task_range():
            partial_sum = get_partial_sum(builder, task, self._size)
            bias = partial_sum + (self._size - filters)
            builder.fill_zeros(sums, algorithm.sum_rows * algorithm.sum_stride)
            builder.fill_zeros(bias, filters)
            for row_block in iterate_row_blocks(builder, first, tile_rows, max_tile_rows):
                prefetcher = Prefetcher(builder, row_block).add_read_streams(
                    x_layout, self.x.describe_operands(1)
                )
                prefetcher.add_read_streams(z_layout, self.dz.describe_operands(1))
                algorithm.accumulate_row_block(
                    builder,
                    WeightGradientContext(self.x, self.dz, row_block, sums, bias, prefetcher),
                )
            algorithm.write_gradient(builder, sums, partial_sum)
        reduce_partial_sums(builder, self._size, builder.count_phase_tasks(0))
