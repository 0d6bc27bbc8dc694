"""The gradients of a convolution followed by max pooling, over the nonzeros of dz only.

For each nonzero g at pixel p of filter f, where patch(p) is the receptive field of p:

    dweights[f] += g * x[patch(p)]        dx[patch(p)] += g * weights[f]

Each pooled output propagates its gradient to its argmax pixel, or to none if its index is
NO_GRADIENT_INDEX. So at most a quarter of dz is nonzero with 2x2 pooling, and about a tenth with
ReLU and dropout. A patch is one contiguous run of floats per kernel row, and is vectorized along
the runs. All strides and dilations must be 1, and the pooling windows must tile the output.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeGuard

from convolt.codegen.ir.values import Index, Value
from convolt.kernels.common.base import Kernel, TaskBuilder
from convolt.kernels.common.geometry import AxisTiling, ConvolutionGeometry
from convolt.kernels.common.row_blocks import PaddedLayout, RowProducer
from convolt.kernels.common.sizes import compute_group_size, round_up
from convolt.kernels.epilogue.backward import EpilogueGradientProducer

MASK_BITS = 64
"""Nonzeros are enumerated from a bit mask, so that skipping a zero needs no branch."""
# Beyond this a loop covers the patch, so that code size does not grow with the channel count.
_MAX_UNROLLED_VECTORS = 256


def is_sparse_gradient(
    dz: RowProducer, geometry: ConvolutionGeometry
) -> TypeGuard[EpilogueGradientProducer]:
    is_supported = (
        geometry.height_axis.has_unit_strides
        and geometry.width_axis.has_unit_strides
        and not geometry.depthwise
    )
    return is_supported and isinstance(dz, EpilogueGradientProducer) and dz.epilogue.window_size > 1


class _PatchVector(NamedTuple):
    layout_offset: Index
    patch_offset: Index
    lanes: int


@dataclass(frozen=True)
class SparseGradientKernel(Kernel):
    geometry: ConvolutionGeometry
    dz: EpilogueGradientProducer

    @property
    def lanes(self) -> int:
        return self.isa.select_lane_count(self.geometry.channels)

    @property
    def pixel_stride(self) -> int:
        return round_up(self.geometry.channels, self.lanes)

    @property
    def patch_shape(self) -> tuple[int, int, int]:
        """The layout of one filter's weights, with the channels zero-padded."""
        return (
            self.geometry.height_axis.kernel_size,
            self.geometry.width_axis.kernel_size,
            self.pixel_stride,
        )

    @cached_property
    def layout(self) -> PaddedLayout:
        """The layout of x or dx, with one tile per pooling window."""
        geometry, pool = self.geometry, self.dz.epilogue
        height_axis = AxisTiling(geometry.height_axis, pool.height_axis.kernel_size)
        width_axis = AxisTiling(geometry.width_axis, pool.width_axis.kernel_size)
        return PaddedLayout(height_axis, width_axis, self.pixel_stride)

    @property
    def _expected_nonzeros(self) -> float:
        """The estimated number of filters per window that have a nonzero gradient."""
        pool = self.dz.epilogue
        return (
            self.geometry.filters
            * (0.6 if pool.has_binary_derivative else 1)
            * (pool.keep_rate or 1)
        )

    @property
    def _patch_vectors(self) -> int:
        return sum(map(len, self._groups))

    @cached_property
    def _groups(self) -> list[list[_PatchVector]]:
        """The vectors of a patch, in groups that fit in the registers."""
        height, width, pixel_stride = self.patch_shape
        run = width * pixel_stride
        vectors = [
            _PatchVector(
                row * self.layout.row_stride + offset,
                row * run + offset,
                min(self.lanes, run - offset),
            )
            for row in range(height)
            for offset in range(0, run, self.lanes)
        ]
        size = compute_group_size(len(vectors), self.isa.register_count - 2)
        return [list(group) for group in itertools.batched(vectors, size, strict=False)]

    def _iterate_groups(self, builder: TaskBuilder) -> Iterator[list[_PatchVector]]:
        """Yields the vector groups of a patch: unrolled if it is small, otherwise in a loop."""
        if self._patch_vectors <= _MAX_UNROLLED_VECTORS:
            yield from self._groups
            return
        height, width, pixel_stride = self.patch_shape
        run = width * pixel_stride
        for row in builder.range(height):
            for start, count in builder.iterate_vectors(
                run, (self.isa.register_count - 2) * self.lanes
            ):
                yield [
                    _PatchVector(
                        row * self.layout.row_stride + start + offset,
                        row * run + start + offset,
                        min(self.lanes, count - offset),
                    )
                    for offset in range(0, count, self.lanes)
                ]

    def _load_gradient(self, builder: TaskBuilder, output: Value) -> Value:
        return self.dz.compute_argmax_gradient(lambda name: builder.buffers[name][output])

    def _list_window_offsets(self) -> list[int]:
        """Returns the patch offset of each element of the first pooling window."""
        layout = self.layout
        return [
            layout.get_offset(
                layout.height_axis.get_taps(y)[0][1], layout.width_axis.get_taps(x)[0][1]
            )
            for y in range(layout.height_axis.tile_size)
            for x in range(layout.width_axis.tile_size)
        ]
