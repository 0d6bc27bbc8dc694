"""A convolution and its epilogue. With transposed geometry it computes the input gradient.

    z[n, y, x, f] = Σ source[n, row(y, i), column(x, j), c] * weights[i, j, c, f]
    result = epilogue(z)

source is [batch, height, width, channels]. `row` and `column` are the index mappings of the
geometry's axes; indices in the padding read zero. A task computes z one row block at a time with
the algorithm of lowest estimated cost, and applies the epilogue while z is in registers, or else in
the cache.
"""

from dataclasses import dataclass
from functools import cached_property

from convolt.kernels.common.base import BufferSpec, Kernel, TaskBuilder
from convolt.kernels.common.geometry import ConvolutionGeometry
from convolt.kernels.common.prefetch import Prefetcher
from convolt.kernels.common.row_blocks import (
    RowProducer,
    compute_block_tile_rows,
    iterate_row_blocks,
)
from convolt.kernels.common.schedule import Schedule, partition_work
from convolt.kernels.common.sizes import ceil_div
from convolt.kernels.convolution.algorithm import ConvolutionAlgorithm, select_algorithm
from convolt.kernels.convolution.direct_forward import (
    ContiguousTileForward,
    DepthwiseForward,
    DirectForward,
    ForwardAlgorithm,
    ForwardContext,
)
from convolt.kernels.convolution.output_writers import BufferedOutputWriter, RegisterOutputWriter
from convolt.kernels.convolution.winograd import transforms
from convolt.kernels.convolution.winograd.base import list_winograd_tiles
from convolt.kernels.convolution.winograd.forward import WinogradForward
from convolt.kernels.epilogue.spec import Epilogue


@dataclass(frozen=True)
class ConvolutionKernel(Kernel):
    """The pooling windows must tile the convolution's output exactly."""

    geometry: ConvolutionGeometry
    source: RowProducer
    epilogue: Epilogue
    max_winograd_points: int = transforms.MAX_POINTS
    """The maximum number of Winograd points per axis; 0 disables Winograd."""
    is_single_image: bool = False
    """Whether to optimize for batch size 1."""

    @cached_property
    def algorithm(self) -> ForwardAlgorithm:
        geometry = self.geometry
        phases = (geometry.height_axis.input_dilation, geometry.width_axis.input_dilation)
        pool = (self.epilogue.height_axis.kernel_size, self.epilogue.width_axis.kernel_size)

        def create_algorithm[M: ConvolutionAlgorithm](
            algorithm_class: type[M], output_tile: tuple[int, int]
        ) -> M:
            return algorithm_class(geometry, self.isa, output_tile, pool, self.is_single_image)

        if geometry.depthwise:
            # Four outputs share their input loads and provide four independent accumulators.
            quad_tile = (2, 2) if geometry.width_axis.output_size > 1 else (4, 1)
            return create_algorithm(DepthwiseForward, quad_tile if phases == (1, 1) else phases)
        direct = create_algorithm(DirectForward, phases)
        candidates: list[ForwardAlgorithm] = [
            direct,
            *(
                create_algorithm(ContiguousTileForward, output_tile)
                for output_tile in direct.list_contiguous_tiles()
            ),
            *(
                create_algorithm(WinogradForward, output_tile)
                for output_tile in list_winograd_tiles(geometry, self.max_winograd_points)
            ),
        ]
        return select_algorithm(candidates)

    def describe_operands(self, batch: int) -> dict[str, BufferSpec]:
        weights = {"weights": BufferSpec(self.geometry.weights_shape)}
        return (
            self.source.describe_operands(batch) | weights | self.epilogue.describe_operands(batch)
        )

    def describe_results(self, batch: int) -> dict[str, BufferSpec]:
        return self.epilogue.describe_results(batch)

    def build_schedule(self, batch: int) -> Schedule:
        algorithm, layout = self.algorithm, self.algorithm.z_layout
        epilogue_cycles = (
            self.epilogue.cycles
            * layout.height_axis.tile_size
            * layout.row_stride
            / algorithm.tiling.lanes
        )
        return partition_work(
            batch * algorithm.tile_rows,
            algorithm.tile_row_cycles + epilogue_cycles,
            min_units=ceil_div(
                max(1, algorithm.target_tile_count // 4), layout.width_axis.tile_count
            ),
            multiple=layout.height_axis.multiple,
        ).prepend_phase(algorithm.packing_task_count)

    def emit_task(self, builder: TaskBuilder) -> None:
        algorithm = self.algorithm
        x_layout, z_layout = algorithm.x_layout, algorithm.z_layout
        max_tile_rows = compute_block_tile_rows(
            algorithm.target_tile_count, self.isa.cache_budget_bytes, z_layout, x_layout
        )
        writer_class = (
            RegisterOutputWriter if algorithm.can_pool_in_registers else BufferedOutputWriter
        )
        weights = algorithm.pack_weights(builder)
        written = self.epilogue.describe_operands(1) | self.describe_results(1)
        for _, first, tile_rows in builder.emit_task_range():
            for row_block in iterate_row_blocks(
                builder, first, tile_rows, max_tile_rows, z_layout.height_axis.multiple
            ):
                writer = writer_class(builder, z_layout, row_block, self.epilogue)
                prefetcher = Prefetcher(builder, row_block).add_read_streams(
                    x_layout, self.source.describe_operands(1)
                )
                prefetcher.add_write_streams(
                    z_layout, written, is_written_immediately=algorithm.can_pool_in_registers
                )
                algorithm.compute_row_block(
                    builder, ForwardContext(self.source, row_block, weights, writer, prefetcher)
                )
                writer.flush()
