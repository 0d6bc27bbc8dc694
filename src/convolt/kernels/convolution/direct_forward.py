"""The direct and depthwise algorithms for one row block of a convolution.

    z[p, f] = Σ x[p + tap, c] * weights[tap, c, f]

p is a pixel. Zero padding comes from the packed copy of x. A partial last microkernel tile repeats
its last pixel.
"""

import abc
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from convolt.codegen.ir.pointers import Pointer, Variable
from convolt.codegen.ir.values import Index
from convolt.kernels.common.base import TaskBuilder
from convolt.kernels.common.prefetch import Prefetcher
from convolt.kernels.common.row_blocks import IndirectionTable, RowBlock, RowProducer, TileOrigin
from convolt.kernels.common.schedule import count_copy_tasks
from convolt.kernels.common.sizes import ceil_div
from convolt.kernels.convolution.algorithm import (
    ChannelVectorAlgorithm,
    ContiguousRunAlgorithm,
    ConvolutionAlgorithm,
)
from convolt.kernels.convolution.output_writers import OutputWriter, TileSums
from convolt.kernels.matmul.microkernel import GemmMicrokernel, GemmTiling, Loop
from convolt.kernels.matmul.packing import dispatch_panel_width

# Reductions up to this depth are fully unrolled.
_MAX_UNROLLED_DEPTH = 32
# The cost of computing one pixel's input and output addresses.
_LOOKUP_CYCLES = 6
# The cost of storing a vector of z and reloading it.
_BUFFERING_CYCLES = 2
# For fewer pixels, packing the weights costs more than reading them in place.
_MIN_PIXELS_TO_PACK = 256


class ForwardContext(NamedTuple):
    """The inputs and outputs of one row block."""

    source: RowProducer
    row_block: RowBlock
    weights: Pointer
    writer: OutputWriter
    prefetcher: Prefetcher


class ForwardAlgorithm(ConvolutionAlgorithm):
    @property
    def can_pool_in_registers(self) -> bool:
        """Whether all sums of a pooling window are in registers at the same time."""
        return self.pool == (1, 1)

    @property
    def _has_whole_pool_windows(self) -> bool:
        return all(
            size % window_size == 0
            for size, window_size in zip(self.output_tile, self.pool, strict=True)
        )

    @property
    def image_cycles(self) -> float:
        vectors = math.prod(self.geometry.output_shape) / self.tiling.lanes
        return super().image_cycles + (
            0 if self.can_pool_in_registers else _BUFFERING_CYCLES * vectors
        )

    @property
    def packing_task_count(self) -> int:
        return 0

    def pack_weights(self, builder: TaskBuilder) -> Pointer:
        """Emits the first phase, which packs the weights for `compute_row_block`."""
        for _ in builder.emit_phase():
            pass
        return builder.buffers["weights"]

    @abc.abstractmethod
    def compute_row_block(self, builder: TaskBuilder, context: ForwardContext) -> None: ...

    def _load_input(self, builder: TaskBuilder, context: ForwardContext) -> IndirectionTable:
        return self.x_layout.load_row_block(builder, context.source, context.row_block)

    def _get_packed_offset(self, step: Index, column: Index, panel_floats: int) -> Index:
        """Returns the offset of a matrix element in the [panel, step, column] layout."""
        panel = self.tiling.panel_width
        return column // panel * panel_floats + step * self.tiling.step_floats + column % panel


class DirectForward(ForwardAlgorithm, ContiguousRunAlgorithm):
    """An indirect GEMM of pixels by filters, reduced over taps and channels."""

    @cached_property
    def tiling(self) -> GemmTiling:
        return super().tiling.group_depth(self.isa, self.geometry.filters, self._run_length)

    @property
    def _packed_floats(self) -> int:
        return self._depth * self.tiling.step_floats * self.tiling.panel_count

    @property
    def tile_cycles(self) -> float:
        products = self.tiling.estimate_cycles(self.tiling.rows, self._depth) / self.tiling.rows
        return products + _LOOKUP_CYCLES * self.tiling.panel_count

    @property
    def target_tile_count(self) -> int:
        # Small blocks keep z in L1; with many weights, large blocks reload them less often.
        return 64 if self._packed_floats * 4 < self.isa.cache_budget_bytes else 192

    @property
    def _reads_in_place(self) -> bool:
        extra_filters = self.geometry.filters - self.tiling.panel_width
        is_small = self.is_single_image and self._tiles_per_image < _MIN_PIXELS_TO_PACK
        return self.tiling.group == 1 and (extra_filters == 0 or (extra_filters > 0 and is_small))

    @property
    def packing_task_count(self) -> int:
        return 0 if self._reads_in_place else count_copy_tasks(self._packed_floats)

    def pack_weights(self, builder: TaskBuilder) -> Pointer:
        if not self.packing_task_count:
            return super().pack_weights(builder)
        tiling = self.tiling
        filters = self.geometry.filters
        packed = builder.allocate_shared(self._packed_floats)
        steps = tiling.count_steps(self._run_length)
        for step in builder.emit_parallel_loop(self._depth):
            run = builder.buffers["weights"] + step // steps * (self._run_length * filters)
            for column, lanes in builder.iterate_vectors(filters, tiling.lanes):
                target = packed + self._get_packed_offset(
                    step, column, self._depth * tiling.step_floats
                )
                target.store(
                    tiling.load_right_vector(
                        run + column, (self._run_length, filters), step % steps, lanes
                    )
                )
        return packed

    def compute_row_block(self, builder: TaskBuilder, context: ForwardContext) -> None:
        tiling, x = self.tiling, self._load_input(builder, context)
        for column, columns in self._iterate_panels(builder, context.weights):
            for output, input_taps in reversed(list(self.iterate_output_taps())):
                for first in builder.range(0, x.tile_count, tiling.rows):
                    tiles = [
                        builder.to_index(first + row).clamp_max(x.tile_count - 1)
                        for row in range(tiling.rows)
                    ]
                    context.prefetcher.emit_prefetch(
                        tiling.rows / tiling.panel_count / math.prod(self.output_tile)
                    )
                    microkernel = GemmMicrokernel(builder, tiling)
                    microkernel.multiply(
                        [x[tile] for tile in tiles],
                        self._iterate_steps(builder, input_taps, columns),
                    )
                    sums = zip(
                        map(TileOrigin, tiles),
                        ({output: row} for row in microkernel.values),
                        strict=True,
                    )
                    self._store_sums(builder, context.writer, list(sums), column)

    def _store_sums(
        self,
        builder: TaskBuilder,
        writer: OutputWriter,
        sums: list[tuple[TileOrigin, TileSums]],
        column: Index,
    ) -> None:
        filters = self.tiling.columns if self._reads_in_place else self.geometry.filters
        for width in dispatch_panel_width(
            builder, self.tiling, filters, column // self.tiling.panel_width
        ):
            writer.store_sums(sums, column, width)

    def list_contiguous_tiles(self) -> list[tuple[int, int]]:
        """Returns the output tiles that `ContiguousTileForward` supports."""
        if self.output_tile != (1, 1):
            return []
        rows = self.tiling.rows
        if self._depth <= _MAX_UNROLLED_DEPTH:
            # Adjacent outputs share inputs, which LLVM also keeps in registers.
            rows = min(rows, 16 // self.tiling.vectors)
        sizes = range(1, rows + 1)
        return [tile for tile in itertools.product(sizes, sizes) if 1 < math.prod(tile) <= rows]

    def _iterate_panels(
        self, builder: TaskBuilder, weights: Pointer
    ) -> Iterator[tuple[Index, Pointer]]:
        """Emits a loop over panels; yields each one's first filter and its weights."""
        for column in builder.range(0, self.tiling.columns, self.tiling.panel_width):
            if self._reads_in_place:
                # The last panel overlaps the previous one, so that it ends at the last filter.
                column = builder.to_index(column).clamp_max(
                    self.geometry.filters - self.tiling.panel_width
                )
                yield column, weights + column
            else:
                yield column, weights + column * self._depth

    def _iterate_steps(
        self, builder: TaskBuilder, input_taps: list[tuple[int, int]], columns: Pointer
    ) -> Iterator[tuple[Index, Pointer]]:
        tiling, taps_per_run = self.tiling, self._taps_per_run
        steps = tiling.count_steps(self._run_length)
        weight_stride = self.geometry.filters if self._reads_in_place else tiling.step_floats
        runs = [
            (tap // taps_per_run * steps * weight_stride, offset)
            for tap, offset in input_taps[::taps_per_run]
        ]

        def iterate_run(first: Index, offset: Index, loop: Loop) -> Iterator[tuple[Index, Pointer]]:
            start = columns + first
            for step, step_offset in tiling.iterate_steps(self._run_length, loop):
                yield offset + step_offset, start + step * weight_stride

        if len(runs) * steps <= _MAX_UNROLLED_DEPTH:
            with builder.isolate_block():
                for run in runs:
                    yield from iterate_run(*run, range)
            return
        run_starts, offsets = (builder.make_table(each) for each in zip(*runs, strict=True))
        for run_index in builder.range(len(runs)):
            yield from iterate_run(run_starts[run_index], offsets[run_index], builder.range)


class ContiguousTileForward(DirectForward):
    """Computes one contiguous output tile per microkernel call, from a single base address.

    This matters for shallow reductions, as in a first layer. Input dilation is not supported.
    """

    @property
    def can_pool_in_registers(self) -> bool:
        return self._has_whole_pool_windows

    @cached_property
    def tiling(self) -> GemmTiling:
        return replace(super().tiling, rows=math.prod(self.output_tile))

    @property
    def tile_cycles(self) -> float:
        return self.tiling.estimate_cycles(self.tiling.rows, self._depth)

    @property
    def target_tile_count(self) -> int:
        return ceil_div(super().target_tile_count, self.tiling.rows)

    def compute_row_block(self, builder: TaskBuilder, context: ForwardContext) -> None:
        outputs, input_taps = zip(*self.iterate_output_taps(), strict=True)
        shifts = [each[0][1] - input_taps[0][0][1] for each in input_taps]
        x = self._load_input(builder, context)
        for column, columns in self._iterate_panels(builder, context.weights):
            for tile in builder.range(x.tile_count):
                context.prefetcher.emit_prefetch(1 / self.tiling.panel_count)
                origin, microkernel = x[tile], GemmMicrokernel(builder, self.tiling)
                microkernel.multiply(
                    [origin + each for each in shifts],
                    self._iterate_steps(builder, input_taps[0], columns),
                )
                sums = dict(zip(outputs, microkernel.values, strict=True))
                self._store_sums(builder, context.writer, [(TileOrigin(tile), sums)], column)


class DepthwiseForward(ForwardAlgorithm, ChannelVectorAlgorithm):
    """Processes each vector of channels independently, with its weights in registers."""

    @property
    def can_pool_in_registers(self) -> bool:
        return self._has_whole_pool_windows

    @property
    def z_stride(self) -> int:
        return self.x_stride

    @property
    def tile_cycles(self) -> float:
        cycles = sum(0.6 * len(input_taps) + 1 for _, input_taps in self.iterate_output_taps())
        return cycles * self.x_stride / self.lanes

    @property
    def target_tile_count(self) -> int:
        return max(4, 64 * self.geometry.height_axis.kernel_size // math.prod(self.output_tile))

    def compute_row_block(self, builder: TaskBuilder, context: ForwardContext) -> None:
        channels, tap_count = self.geometry.channels, self.geometry.tap_count
        x, weights = self._load_input(builder, context), context.weights
        # Sorted by input offset, so that each input is loaded once for all outputs that read it.
        terms = sorted(
            (offset, output, tap)
            for output, input_taps in self.iterate_output_taps()
            for tap, offset in input_taps
        )
        for channel, lanes in builder.iterate_vectors(channels, self.lanes):
            factors = [
                (weights + (tap * channels + channel)).load(lanes) for tap in range(tap_count)
            ]
            for tile in builder.range(x.tile_count):
                origin = x[tile] + channel
                context.prefetcher.emit_prefetch(self.lanes / self.x_stride)
                sums = {
                    output: Variable(builder.make_zeros(lanes))
                    for output, _ in self.iterate_output_taps()
                }
                with builder.isolate_block():
                    for offset, output, tap in terms:
                        sums[output] += (origin + offset).load(factors[tap].lanes) * factors[tap]
                pixels = {output: [total.value] for output, total in sums.items()}
                context.writer.store_sums([(TileOrigin(tile), pixels)], channel, lanes)
