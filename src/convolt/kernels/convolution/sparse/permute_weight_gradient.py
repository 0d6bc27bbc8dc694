"""The weight gradient of a convolution with few channels, followed by max pooling.

    dweights[tap, c, f] += g[f] * x[argmax[f] + tap, c]        for each pooling window

In a first layer, the sparse kernel would vectorize along runs of only three or five floats. This
algorithm vectorizes along the filters. One register holds a segment of each row of the window, and
a permute selects each lane's argmax input from it. So a window costs one multiply-add per weight,
regardless of its size.
"""

import functools
import itertools
import math
from typing import NamedTuple

from convolt.codegen.ir.pointers import Pointer, Variable
from convolt.codegen.ir.values import WORD, Value, concatenate_vectors
from convolt.kernels.common.base import TaskBuilder
from convolt.kernels.common.sizes import compute_group_size, round_up
from convolt.kernels.convolution.direct_weight_gradient import (
    WeightGradientAlgorithm,
    WeightGradientContext,
)
from convolt.kernels.epilogue.backward import EpilogueGradientProducer
from convolt.kernels.epilogue.spec import NO_GRADIENT_INDEX

# Permutes and multiply-adds issue in parallel.
_INSTRUCTIONS_PER_CYCLE = 3
# The code is unrolled over the weights of a filter.
_MAX_UNROLLED_WEIGHTS = 512


class _InputLocation(NamedTuple):
    """The segment and lane of a weight's input, for the first element of a window."""

    segment: int
    lane: int


class PermuteWeightGradient(WeightGradientAlgorithm):
    """The output tile is the pooling window. All strides and dilations must be 1."""

    @property
    def _segment_floats(self) -> int:
        return self.isa.lanes >> (self.output_tile[0] - 1).bit_length()

    @property
    def _segment_inputs(self) -> int:
        """The number of weights whose inputs one segment holds for every window element."""
        return self._segment_floats - (self.output_tile[1] - 1) * self.geometry.channels

    @property
    def is_applicable(self) -> bool:
        # NO_GRADIENT_INDEX selects the last lane of the lookup table, so that lane must be unused.
        window_fits = self._segment_inputs > 0 and math.prod(self.output_tile) < self.isa.lanes
        return self.isa.has_fast_permute and window_fits and self.sum_rows <= _MAX_UNROLLED_WEIGHTS

    @functools.cached_property
    def _groups(self) -> list[dict[int, _InputLocation]]:
        """Maps each weight's row of the sums to its input, in groups that fit in the registers."""
        height, width, channels, _ = self.geometry.weights_shape
        inputs = [
            _InputLocation(self.x_layout.get_offset(row, 0) + index - lane, lane)
            for row, index in itertools.product(range(height), range(width * channels))
            for lane in [index % self._segment_inputs]
        ]
        free_registers = self.isa.register_count - min(self._segment_inputs, width * channels) - 6
        size = compute_group_size(len(inputs), free_registers)
        return [dict(group) for group in itertools.batched(enumerate(inputs), size, strict=False)]

    @property
    def z_stride(self) -> int:
        return round_up(self.geometry.filters, self.isa.lanes)

    @property
    def sum_rows(self) -> int:
        return self.geometry.tap_count * self.geometry.channels

    @property
    def tile_cycles(self) -> float:
        instruction_count = 2 * self.sum_rows + 8 * len(self._groups)
        for group in self._groups:
            segments, lanes = (len(set(each)) for each in zip(*group.values(), strict=True))
            instruction_count += self.output_tile[0] * segments + lanes
        return instruction_count / _INSTRUCTIONS_PER_CYCLE * self.z_stride / self.isa.lanes

    @property
    def target_tile_count(self) -> int:
        return 128

    def accumulate_row_block(self, builder: TaskBuilder, context: WeightGradientContext) -> None:
        layout, filters, vector_lanes = self.x_layout, self.geometry.filters, self.isa.lanes
        # A segment may extend past its row, which is safe only in a packed copy.
        x = layout.build_indirection_table(
            builder,
            context.row_block,
            layout.pack_input_rows(builder, context.x, context.row_block, force_copy=True),
        )
        first = context.row_block.first_tile_row * (layout.width_axis.tile_count * filters)
        for column, lanes in builder.iterate_vectors(filters):
            for group in self._groups:
                sums = {row: Variable(builder.make_zeros(vector_lanes)) for row in group}
                bias = Variable(builder.make_zeros(vector_lanes))
                for tile in builder.range(x.tile_count):
                    context.prefetcher.emit_prefetch(
                        vector_lanes / self.z_stride / len(self._groups)
                    )
                    gradient, argmax_lane = self._load_gradient_and_lane(
                        builder, context, first + tile * filters + column, lanes
                    )
                    load_segments = functools.cache(functools.partial(self._load_segments, x[tile]))
                    for row, (offset, lane) in group.items():
                        sums[row] += (
                            load_segments(offset).permute_lanes(argmax_lane + lane) * gradient
                        )
                    bias += gradient
                for row, total in sums.items():
                    (context.sums + (row * self.z_stride + column)).accumulate(total.value)
                if group is self._groups[0]:
                    (context.bias + column).accumulate(
                        bias.value.resize(builder.make_zeros(lanes).lanes), lanes
                    )

    def _load_segments(self, origin: Pointer, offset: int) -> Value:
        layout = self.x_layout
        start = origin + (
            layout.get_offset(
                layout.height_axis.get_taps(0)[0][1], layout.width_axis.get_taps(0)[0][1]
            )
        )
        rows = (start + (layout.get_offset(row, 0) + offset) for row in range(self.output_tile[0]))
        return concatenate_vectors([row.load(self._segment_floats) for row in rows])

    def _load_gradient_and_lane(
        self, builder: TaskBuilder, context: WeightGradientContext, output: Value, lanes: int
    ) -> tuple[Value, Value]:
        """Returns the gradients of a vector of outputs, and the segment lane of each argmax."""
        assert isinstance(context.dz, EpilogueGradientProducer)
        vector_lanes, channels = self.isa.lanes, self.geometry.channels

        def load_operand(name: str) -> Value:
            return (builder.buffers[name] + output).load(lanes).resize(vector_lanes)

        window = itertools.product(*map(range, self.output_tile))
        window_lanes = builder.make_vector(
            [y * self._segment_floats + x * channels for y, x in window], WORD
        )
        argmax_index = load_operand("argmax").cast_to(WORD)
        gradient = argmax_index.equals(NO_GRADIENT_INDEX).select(
            0, context.dz.compute_argmax_gradient(load_operand)
        )
        return gradient, window_lanes.resize(vector_lanes).permute_lanes(
            argmax_index & vector_lanes - 1
        )
