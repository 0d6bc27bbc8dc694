"""The base classes of the algorithms for a convolution and its weight gradient."""

import abc
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from convolt.codegen.target import VectorIsa
from convolt.kernels.common.geometry import AxisTiling, ConvolutionGeometry, WindowAxis
from convolt.kernels.common.row_blocks import PaddedLayout
from convolt.kernels.common.sizes import ceil_div, round_up
from convolt.kernels.matmul.microkernel import GemmTiling, select_tiling


@dataclass(frozen=True)
class ConvolutionAlgorithm(abc.ABC):
    """Relates a row block of the input x to one of the output z, one output tile at a time."""

    geometry: ConvolutionGeometry
    isa: VectorIsa
    output_tile: tuple[int, int]
    pool: tuple[int, int] = (1, 1)
    """The pooling window. A row block contains only whole windows."""
    is_single_image: bool = False
    """Whether the batch size is 1, so that the cost of weight packing is not amortized."""

    @property
    def _tiles_per_image(self) -> int:
        height, width, _ = self.geometry.output_shape
        return ceil_div(height, self.output_tile[0]) * ceil_div(width, self.output_tile[1])

    @cached_property
    def tiling(self) -> GemmTiling:
        if self.is_single_image:
            return select_tiling(self.isa, self.geometry.filters, self._tiles_per_image)
        return select_tiling(self.isa, self.geometry.filters)

    @property
    def x_stride(self) -> int:
        return self.geometry.channels

    @property
    def z_stride(self) -> int:
        return self.tiling.columns

    @property
    @abc.abstractmethod
    def tile_cycles(self) -> float: ...

    @property
    @abc.abstractmethod
    def target_tile_count(self) -> int:
        """The tile count that amortizes the fixed costs of a row block."""

    def _build_layout(
        self, height_axis: WindowAxis, width_axis: WindowAxis, pixel_stride: int
    ) -> PaddedLayout:
        height, width = self.output_tile
        multiple = math.lcm(height, self.pool[0]) // height
        return PaddedLayout(
            AxisTiling(height_axis, height, multiple), AxisTiling(width_axis, width), pixel_stride
        )

    @cached_property
    def x_layout(self) -> PaddedLayout:
        return self._build_layout(
            self.geometry.height_axis, self.geometry.width_axis, self.x_stride
        )

    @cached_property
    def z_layout(self) -> PaddedLayout:
        height, width, _ = self.geometry.output_shape
        return self._build_layout(
            WindowAxis(height, height), WindowAxis(width, width), self.z_stride
        )

    @property
    def tile_rows(self) -> int:
        """The number of tile rows per image."""
        return self.z_layout.height_axis.tile_count

    @property
    def tile_row_cycles(self) -> float:
        return self.tile_cycles * self.z_layout.width_axis.tile_count

    @property
    def image_cycles(self) -> float:
        return self.tile_rows * self.tile_row_cycles

    def iterate_output_taps(self) -> Iterator[tuple[tuple[int, int], list[tuple[int, int]]]]:
        """Yields each tile output's (row, column) and its (tap, offset in x) pairs."""
        layout, kernel_width = self.x_layout, self.geometry.width_axis.kernel_size
        for y, x in itertools.product(*map(range, self.output_tile)):
            pairs = [
                (i * kernel_width + j, layout.get_offset(row, column))
                for i, row in layout.height_axis.get_taps(y)
                for j, column in layout.width_axis.get_taps(x)
            ]
            yield (y, x), pairs


class ContiguousRunAlgorithm(ConvolutionAlgorithm):
    """Iterates over runs of contiguous inputs: a kernel row if undilated, otherwise one tap."""

    @property
    def _taps_per_run(self) -> int:
        width_axis = self.geometry.width_axis
        return (
            width_axis.kernel_size if width_axis.dilation == width_axis.input_dilation == 1 else 1
        )

    @property
    def _run_length(self) -> int:
        return self._taps_per_run * self.geometry.channels

    def _count_steps(self, tiling: GemmTiling) -> int:
        """Returns the microkernel's step count over all runs."""
        return self.geometry.tap_count // self._taps_per_run * tiling.count_steps(self._run_length)

    @property
    def _depth(self) -> int:
        return self._count_steps(self.tiling)


class ChannelVectorAlgorithm(ConvolutionAlgorithm):
    """Vectorizes along the channels of x."""

    @property
    def lanes(self) -> int:
        return self.isa.select_lane_count(self.geometry.channels)

    @property
    def x_stride(self) -> int:
        return round_up(self.geometry.channels, self.lanes)


def select_algorithm[M: ConvolutionAlgorithm](candidates: Sequence[M]) -> M:
    return min(candidates, key=lambda algorithm: algorithm.image_cycles)
