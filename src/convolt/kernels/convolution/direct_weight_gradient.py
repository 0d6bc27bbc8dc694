"""The direct and depthwise algorithms for one row block of a weight gradient.

    dweights[tap, c, f] += Σ x[p + tap, c] * dz[p, f]

p is a pixel. Zero padding comes from the packed copy of x. Input dilation is not supported.
"""

import abc
import itertools
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from convolt.codegen.ir.pointers import Pointer, Variable
from convolt.codegen.ir.values import Index, Value
from convolt.kernels.common.base import TaskBuilder
from convolt.kernels.common.prefetch import Prefetcher
from convolt.kernels.common.row_blocks import IndirectionTable, RowBlock, RowProducer
from convolt.kernels.common.sizes import compute_group_size, round_up
from convolt.kernels.convolution.algorithm import (
    ChannelVectorAlgorithm,
    ContiguousRunAlgorithm,
    ConvolutionAlgorithm,
)
from convolt.kernels.matmul.microkernel import GemmTiling, RowGroupMicrokernel, select_tiling

# Independent accumulators hide the four-cycle latency of an addition.
_ACCUMULATOR_COUNT = 4


class WeightGradientContext(NamedTuple):
    """The inputs of one row block, and the accumulators for the weights and the bias."""

    x: RowProducer
    dz: RowProducer
    row_block: RowBlock
    sums: Pointer
    bias: Pointer
    prefetcher: Prefetcher


class WeightGradientAlgorithm(ConvolutionAlgorithm):
    """Each task accumulates into `sum_rows` rows of `sum_stride` floats."""

    @property
    def sum_stride(self) -> int:
        return self.z_stride

    @property
    @abc.abstractmethod
    def sum_rows(self) -> int: ...

    @abc.abstractmethod
    def accumulate_row_block(
        self, builder: TaskBuilder, context: WeightGradientContext
    ) -> None: ...

    def _load_inputs(
        self, builder: TaskBuilder, context: WeightGradientContext
    ) -> tuple[IndirectionTable, IndirectionTable]:
        """Loads the row blocks of x and dz, and adds dz to the bias gradient."""
        dz = self.z_layout.load_row_block(builder, context.dz, context.row_block)
        self._add_to_bias(builder, context.bias, dz.start, dz.tile_count)
        return self.x_layout.load_row_block(builder, context.x, context.row_block), dz

    def _add_to_bias(
        self, builder: TaskBuilder, bias: Pointer, rows: Pointer, count: Value
    ) -> None:
        for column, lanes in builder.iterate_vectors(self.geometry.filters):
            totals = [Variable(builder.make_zeros(lanes)) for _ in range(_ACCUMULATOR_COUNT)]
            for row, total in zip(
                builder.iterate_unrolled(count, len(totals)), itertools.cycle(totals)
            ):
                total += (rows + (row * self.z_stride + column)).load(lanes)
            (bias + column).accumulate(
                sum((each.value for each in totals[1:]), totals[0].value), lanes
            )

    def write_gradient(self, builder: TaskBuilder, sums: Pointer, target: Pointer) -> None:
        """Writes `sums` to `target` in [tap, channel, filter] layout."""
        height, width, channels, filters = self.geometry.weights_shape
        for row in builder.range(height * width * channels):
            builder.copy_elements(target + row * filters, sums + row * self.z_stride, filters)

    def _accumulate_tile(
        self,
        builder: TaskBuilder,
        sums: Pointer,
        left: list[Pointer],
        steps: Iterator[tuple[Index, Pointer]],
    ) -> None:
        rows = [sums + row * self.sum_stride for row in range(self.tiling.rows)]
        # Starting from zero gives less rounding error on a long batch than one running sum.
        microkernel = RowGroupMicrokernel(builder, self.tiling)
        microkernel.multiply(left, steps)
        microkernel.add_to(rows)


class DirectWeightGradient(WeightGradientAlgorithm, ContiguousRunAlgorithm):
    """A GEMM of (tap, channel) pairs by filters, reduced over pixels."""

    @cached_property
    def tiling(self) -> GemmTiling:
        isa, filters = self.isa, self.geometry.filters
        rows = self._count_steps(
            select_tiling(isa, filters).group_depth(isa, filters, self._run_length)
        )
        return select_tiling(isa, filters, rows).group_depth(isa, filters, self._run_length)

    @property
    def sum_stride(self) -> int:
        return self.z_stride * self.tiling.group

    @property
    def sum_rows(self) -> int:
        return round_up(self._depth, self.tiling.rows)

    @property
    def tile_cycles(self) -> float:
        return (
            self.tiling.estimate_cycles(self._depth, self.target_tile_count)
            / self.target_tile_count
        )

    @property
    def target_tile_count(self) -> int:
        # A panel of dz is read once per microkernel tile, so it should fit in L1.
        return max(64, 4096 // self.tiling.panel_width)

    def accumulate_row_block(self, builder: TaskBuilder, context: WeightGradientContext) -> None:
        tiling, steps = self.tiling, self.tiling.count_steps(self._run_length)
        ((_, input_taps),) = self.iterate_output_taps()
        runs = builder.make_table([offset for _, offset in input_taps[:: self._taps_per_run]])
        x, dz = self._load_inputs(builder, context)
        for column in builder.range(0, tiling.columns, tiling.panel_width):
            for first in builder.range(0, self._depth, tiling.rows):
                rows = [
                    builder.to_index(first + row).clamp_max(self._depth - 1)
                    for row in range(tiling.rows)
                ]
                self._accumulate_tile(
                    builder,
                    context.sums + (first * self.sum_stride + column),
                    [
                        x.start
                        + runs[row // steps]
                        + tiling.get_step_offset(row % steps, self._run_length)
                        for row in rows
                    ],
                    (
                        (x.get_offset(tile), dz.start + (tile * self.z_stride + column))
                        for tile in context.prefetcher.iterate_tiles(
                            x.tile_count, tiling.rows / (self.sum_rows * tiling.panel_count)
                        )
                    ),
                )

    def write_gradient(self, builder: TaskBuilder, sums: Pointer, target: Pointer) -> None:
        tiling, run, filters = self.tiling, self._run_length, self.geometry.filters
        if tiling.group == 1:
            return super().write_gradient(builder, sums, target)
        for row in map(
            builder.to_index, builder.range(self.geometry.tap_count * self.geometry.channels)
        ):
            step = row % run // tiling.group
            group = sums + (row // run * tiling.count_steps(run) + step) * self.sum_stride
            lanes = (group + (row % run - tiling.get_step_offset(step, run))).load(self.sum_stride)
            row_sums = lanes.shuffle(range(0, self.sum_stride, tiling.group))
            (target + row * filters).store(row_sums, filters)


class DepthwiseWeightGradient(WeightGradientAlgorithm, ChannelVectorAlgorithm):
    """Processes each vector of channels independently, with one accumulator register per tap."""

    @property
    def z_stride(self) -> int:
        return self.x_stride

    @property
    def sum_rows(self) -> int:
        return self.geometry.tap_count

    @property
    def tile_cycles(self) -> float:
        return (self.geometry.tap_count * 0.6 + 2) * self.x_stride / self.lanes

    @property
    def target_tile_count(self) -> int:
        return 64 * self.geometry.height_axis.kernel_size

    def accumulate_row_block(self, builder: TaskBuilder, context: WeightGradientContext) -> None:
        ((_, input_taps),) = self.iterate_output_taps()
        x, dz = self._load_inputs(builder, context)
        group_size = compute_group_size(len(input_taps), self.isa.register_count - 2)
        for channel in builder.range(0, self.x_stride, self.lanes):
            for group in itertools.batched(input_taps, group_size, strict=False):
                totals = {read: Variable(builder.make_zeros(self.lanes)) for read in group}
                for tile in builder.range(x.tile_count):
                    context.prefetcher.emit_prefetch(
                        self.lanes / self.x_stride * group_size / len(input_taps)
                    )
                    origin, gradient = x[tile] + channel, (dz[tile] + channel).load(self.lanes)
                    for (_, offset), total in totals.items():
                        total += (origin + offset).load(self.lanes) * gradient
                for (tap, _), total in totals.items():
                    (context.sums + (tap * self.z_stride + channel)).accumulate(total.value)
