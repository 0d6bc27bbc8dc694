"""Access to a row block's tiles directly in the batch buffer, without a packed copy."""

import functools
import operator
from dataclasses import dataclass

from convolt.codegen.ir.pointers import Pointer
from convolt.codegen.ir.values import Index, Value
from convolt.kernels.common.base import TaskBuilder
from convolt.kernels.common.geometry import AxisTiling
from convolt.kernels.common.row_blocks import (
    BufferRowProducer,
    PaddedLayout,
    PixelAccessor,
    RowBlock,
    TileOrigin,
)


class _Coordinate:
    """The coordinate of a tile origin along one image axis."""

    def __init__(self, tiling: AxisTiling, tile: Value, offset_in_tile: Index) -> None:
        self.index = tile * tiling.input_step + offset_in_tile - tiling.padding_before
        self._tiling = tiling
        max_offset = offset_in_tile if isinstance(offset_in_tile, int) else tiling.input_step - 1
        self._last = (
            (tiling.tile_count - 1) * tiling.input_step + max_offset - tiling.padding_before
        )
        self.get_bounds_checks = functools.cache(self._emit_bounds_checks)

    def _emit_bounds_checks(self, offset: int) -> list[Value]:
        """Emits the bounds check of `index + offset`, unless it holds for every tile."""
        size = self._tiling.axis.input_size
        if offset >= self._tiling.padding_before and self._last + offset < size:
            return []
        # An unsigned comparison also rejects negative indices.
        return [(self.index + offset).compare(size, "ult", "")]


class TilePosition:
    """The position of a tile origin in its image, and its flat pixel index in the batch."""

    def __init__(self, layout: PaddedLayout, row_block: RowBlock, origin: TileOrigin) -> None:
        height_axis, width_axis = layout.height_axis, layout.width_axis
        tile = row_block.first_tile_row * width_axis.tile_count + origin.tile
        tile_row = tile // width_axis.tile_count
        self.image = tile_row // height_axis.tile_count
        self._row = _Coordinate(height_axis, tile_row % height_axis.tile_count, origin.row)
        self._column = _Coordinate(width_axis, tile % width_axis.tile_count, origin.column)
        self.row, self.column = self._row.index, self._column.index
        self.first_pixel = (
            self.image * height_axis.axis.input_size + self.row
        ) * width_axis.axis.input_size + self.column

    def is_inside(self, y: int, x: int) -> Value | None:
        """Returns whether the relative pixel (y, x) is in bounds; None if it always is."""
        checks = self._row.get_bounds_checks(y) + self._column.get_bounds_checks(x)
        return functools.reduce(operator.and_, checks) if checks else None

    def mask_offset(self, y: int, x: int, offset: int) -> Index:
        """Returns `offset`, or 0 if the relative pixel (y, x) is out of bounds."""
        inside = self.is_inside(y, x)
        return offset if inside is None else inside.select(inside.builder.to_index(offset), 0)


@dataclass(frozen=True)
class InPlaceAccessor:
    """The interface of `IndirectionTable` over an unpadded buffer. Padding reads as zeros."""

    layout: PaddedLayout
    row_block: RowBlock
    start: Pointer
    channels: int
    zeros: Pointer

    @classmethod
    def from_buffer(
        cls,
        builder: TaskBuilder,
        layout: PaddedLayout,
        source: BufferRowProducer,
        row_block: RowBlock,
    ) -> InPlaceAccessor:
        channels = source.shape[-1]
        zeros = builder.allocate_private(channels)
        builder.fill_zeros(zeros, channels)
        return cls(layout, row_block, builder.buffers[source.name], channels, zeros)

    @property
    def tile_count(self) -> Value:
        return self.row_block.tile_rows * self.layout.width_axis.tile_count

    def make_pixel_accessor(self, origin: TileOrigin) -> PixelAccessor:
        position = TilePosition(self.layout, self.row_block, origin)
        start = self.start + position.first_pixel * self.channels
        width = self.layout.width_axis.axis.input_size

        def get_pixel(y: int, x: int) -> Pointer:
            address, inside = start + (y * width + x) * self.channels, position.is_inside(y, x)
            return (
                address
                if inside is None
                else start.builder.select_pointer(inside, address, self.zeros)
            )

        return get_pixel
