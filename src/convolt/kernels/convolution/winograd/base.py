"""The output tiles and the input transform of both Winograd algorithms."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from convolt.codegen.ir.pointers import Pointer
from convolt.codegen.ir.values import Index, Value
from convolt.kernels.common.base import TaskBuilder
from convolt.kernels.common.geometry import ConvolutionGeometry, WindowAxis
from convolt.kernels.common.row_blocks import (
    BufferRowProducer,
    IndirectionTable,
    PaddedLayout,
    PixelAccessor,
    RowBlock,
    RowProducer,
    TileOrigin,
)
from convolt.kernels.common.sizes import compute_padded_stride
from convolt.kernels.convolution.algorithm import ChannelVectorAlgorithm
from convolt.kernels.convolution.in_place_access import InPlaceAccessor
from convolt.kernels.convolution.winograd import transforms as winograd


class WinogradBase(ChannelVectorAlgorithm):
    """Transforms a row block's subtiles, one block at a time, to [point, subtile, channel].

    An undilated output tile is one subtile. With dilation d, every d-th output reads every d-th
    input, so a tile consists of d interleaved subtiles per axis (a polyphase decomposition).
    """

    @property
    def _phase_counts(self) -> tuple[int, int]:
        return _count_phases(self.geometry.height_axis), _count_phases(self.geometry.width_axis)

    @property
    def subtile_count(self) -> int:
        return math.prod(self._phase_counts)

    @cached_property
    def transforms(self) -> tuple[winograd.WinogradTransforms, winograd.WinogradTransforms]:
        row_transforms, column_transforms = (
            winograd.build_transforms(size // _count_phases(axis), axis.kernel_size)
            for size, axis in zip(
                self.output_tile, (self.geometry.height_axis, self.geometry.width_axis), strict=True
            )
        )
        return row_transforms, column_transforms

    @property
    def point_count(self) -> int:
        return math.prod(len(each.inputs) for each in self.transforms)

    @property
    def transform_cycles(self) -> float:
        """The cost of the input or output transform for one vector of a subtile."""
        register_pressure = 32 / (self.isa.register_count / 2 + 16)
        return self.point_count * (1.5 if self.point_count <= 16 else 2.5) * register_pressure

    def open_input(
        self, builder: TaskBuilder, layout: PaddedLayout, source: RowProducer, row_block: RowBlock
    ) -> IndirectionTable | InPlaceAccessor:
        if isinstance(source, BufferRowProducer):
            return InPlaceAccessor.from_buffer(builder, layout, source, row_block)
        return layout.load_row_block(builder, source, row_block)

    def get_subtile_origin(self, tile: Index) -> TileOrigin:
        if self.subtile_count == 1:
            return TileOrigin(tile)
        phase, column_phases = tile % self.subtile_count, self._phase_counts[1]
        return TileOrigin(tile // self.subtile_count, phase // column_phases, phase % column_phases)

    def iterate_subtile_outputs(self) -> Iterator[tuple[int, int]]:
        """Yields each output's (row, column) relative to the origin of its subtile."""
        (height, width), (row_phases, column_phases) = self.output_tile, self._phase_counts
        return itertools.product(range(0, height, row_phases), range(0, width, column_phases))

    def allocate_block(self, builder: TaskBuilder, tiles: int, tile_stride: int) -> TransformBlock:
        stride = compute_padded_stride(tiles * tile_stride)
        return TransformBlock(
            builder.allocate_private(self.point_count, stride), stride, tile_stride
        )

    def transform_subtiles(
        self,
        builder: TaskBuilder,
        images: IndirectionTable | InPlaceAccessor,
        tiles: tuple[Index, Value],
        block: TransformBlock,
        matrices: Sequence[winograd.Matrix],
        channels: int,
    ) -> None:
        """Transforms the subtiles `tiles`, a (first, count) pair, of `images` into `block`."""
        (row_matrix, column_matrix), (rows, columns) = matrices, self._phase_counts
        layout, (first, count) = images.layout, tiles
        # With negative padding, the first pixels of an image are skipped.
        top = layout.height_axis.input_span - rows * len(row_matrix[0])
        left = layout.width_axis.input_span - columns * len(column_matrix[0])
        padded_lanes = self.isa.select_lane_count(channels)
        lanes = min(padded_lanes, channels)
        for tile in builder.range(count):
            for channel in builder.range(0, channels, lanes):
                if channels % lanes:
                    # The last vector overlaps the previous one, so that it ends at the last
                    # channel.
                    channel = builder.to_index(channel).clamp_max(channels - lanes)
                pixel = images.make_pixel_accessor(self.get_subtile_origin(first + tile))

                def load_pixel(
                    y: int, x: int, pixel: PixelAccessor = pixel, channel: Index = channel
                ) -> Value:
                    address = pixel(top + y * rows, left + x * columns) + channel
                    return address.load(lanes).resize(padded_lanes)

                target = block.get_address(0, tile) + channel
                for point, value in enumerate(
                    winograd.apply_transform(row_matrix, column_matrix, load_pixel)
                ):
                    (target + point * block.point_stride).store(value)


@dataclass(frozen=True)
class TransformBlock:
    start: Pointer
    point_stride: int
    tile_stride: int

    def get_address(self, point: Index, tile: Index) -> Pointer:
        return self.start + (point * self.point_stride + tile * self.tile_stride)


def _count_phases(axis: WindowAxis) -> int:
    return axis.dilation if axis.kernel_size > 1 else 1


def list_winograd_tiles(geometry: ConvolutionGeometry, max_points: int) -> list[tuple[int, int]]:
    """Returns the Winograd output tiles that need at most `max_points` points per axis."""
    height_axis, width_axis = geometry.height_axis, geometry.width_axis
    if (
        geometry.depthwise
        or height_axis.stride
        * width_axis.stride
        * height_axis.input_dilation
        * width_axis.input_dilation
        > 1
    ):
        return []

    def list_sizes(axis: WindowAxis) -> Sequence[int]:
        if not 1 < axis.kernel_size < max_points:
            return [1]
        # F(3, 2) has four points too, but reads outside the receptive field.
        is_exact = max_points <= winograd.MAX_EXACT_POINTS
        return [2] if is_exact else range(2, max_points + 2 - axis.kernel_size)

    return [
        (height * _count_phases(height_axis), width * _count_phases(width_axis))
        for height, width in itertools.product(list_sizes(height_axis), list_sizes(width_axis))
        if height * width > 1
        and (height + height_axis.kernel_size - 1) * (width + width_axis.kernel_size - 1)
        <= winograd.MAX_GRID_POINTS
    ]
