"""Applies the epilogue to a convolution's sums, from registers or from a buffer."""

import abc
import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence

from convolt.codegen.ir.pointers import Pointer
from convolt.codegen.ir.values import Index, Value
from convolt.kernels.common.base import TaskBuilder
from convolt.kernels.common.row_blocks import PaddedLayout, RowBlock, TileOrigin
from convolt.kernels.convolution.in_place_access import TilePosition
from convolt.kernels.epilogue.forward import EpilogueEmitter, PoolWindow, WindowElement
from convolt.kernels.epilogue.spec import Epilogue

TileSums = Mapping[tuple[int, int], Sequence[Value]]
"""Maps a (row, column) relative to a tile origin to the vectors of consecutive filters."""
_Window = tuple[list[tuple[Sequence[Value], Value]], Value]
"""The sums and flat index of each pixel in a pooling window, and the pooled pixel's index."""


class OutputWriter(abc.ABC):
    def __init__(
        self, builder: TaskBuilder, layout: PaddedLayout, row_block: RowBlock, epilogue: Epilogue
    ) -> None:
        self._builder = builder
        self._layout = layout
        self._row_block = row_block
        self._epilogue = epilogue
        self._emitter = EpilogueEmitter(builder, epilogue)

    @abc.abstractmethod
    def store_sums(
        self, tiles: Sequence[tuple[TileOrigin, TileSums]], first: Index, width: int
    ) -> None:
        """Stores the sums of `width` filters from `first`. An origin's sums must come last."""

    @abc.abstractmethod
    def flush(self) -> None:
        """Completes the output after the whole row block has been stored."""


class RegisterOutputWriter(OutputWriter):
    """Applies the epilogue in registers. The sums must arrive as whole pooling windows."""

    def store_sums(
        self, tiles: Sequence[tuple[TileOrigin, TileSums]], first: Index, width: int
    ) -> None:
        positions = [
            (TilePosition(self._layout, self._row_block, origin), sums) for origin, sums in tiles
        ]
        vectors, *_ = tiles[0][1].values()
        lanes = vectors[0].lanes
        # The later subtiles of a dilated tile arrive separately and may start out of bounds.
        inside = positions[0][0].is_inside(0, 0)
        with contextlib.nullcontext() if inside is None else self._builder.when(inside):
            windows = [each for pair in positions for each in self._iterate_windows(*pair)]
            # Stores are fastest in memory order, but an expensive activation needs interleaved
            # vectors.
            for group in (
                [windows] if self._epilogue.needs_derivative else [[each] for each in windows]
            ):
                for vector, column in enumerate(range(0, width, lanes)):
                    outputs = [
                        PoolWindow(
                            [WindowElement(z[vector], pixel) for z, pixel in elements], pooled
                        )
                        for elements, pooled in group
                    ]
                    count = min(lanes, width - column)
                    self._emitter.emit_pixels(outputs, first + column, count)

    def _iterate_windows(self, position: TilePosition, sums: TileSums) -> Iterator[_Window]:
        """Out-of-bounds windows are redirected to the origin, which is then written last."""
        height_axis, width_axis = self._epilogue.height_axis, self._epilogue.width_axis
        window = list(
            itertools.product(range(height_axis.kernel_size), range(width_axis.kernel_size))
        )
        pooled, overhangs = position.first_pixel, position.is_inside(*max(sums)) is not None
        if len(window) > 1:
            row = position.image * height_axis.output_size + position.row // height_axis.kernel_size
            pooled = row * width_axis.output_size + position.column // width_axis.kernel_size
        for y, x in sorted(sums, key=lambda offset: offset == (0, 0) and overhangs):
            if y % height_axis.kernel_size or x % width_axis.kernel_size:
                continue
            step = (
                y // height_axis.kernel_size * width_axis.output_size + x // width_axis.kernel_size
            )
            start = position.first_pixel + position.mask_offset(y, x, y * width_axis.input_size + x)
            elements = [
                (sums[y + i, x + j], start + (i * width_axis.input_size + j)) for i, j in window
            ]
            yield elements, pooled + position.mask_offset(y, x, step)

    def flush(self) -> None:
        pass


class BufferedOutputWriter(OutputWriter):
    """Buffers the row block of z and applies the epilogue while it is in the cache."""

    def __init__(
        self, builder: TaskBuilder, layout: PaddedLayout, row_block: RowBlock, epilogue: Epilogue
    ) -> None:
        super().__init__(builder, layout, row_block, epilogue)
        self._z = layout.allocate_row_block(builder, row_block)

    def store_sums(
        self, tiles: Sequence[tuple[TileOrigin, TileSums]], first: Index, width: int
    ) -> None:
        for origin, sums in tiles:
            pixel = self._z.make_pixel_accessor(origin)
            for (y, x), vectors in sums.items():
                for index, vector in enumerate(vectors):
                    (pixel(y, x) + (first + index * vector.lanes)).store(vector)

    def flush(self) -> None:
        builder, layout, pool = self._builder, self._layout, self._epilogue.height_axis
        first_row = layout.get_first_row(self._row_block.first_tile_row)
        padded_height = layout.height_axis.padded_size
        for row in builder.range(
            0, self._row_block.tile_rows * layout.height_axis.tile_size, pool.kernel_size
        ):
            image, top = (first_row + row) // padded_height, (first_row + row) % padded_height
            image_start = self._z.start + (row - top) * layout.row_stride

            def get_z_address(y: Index, x: Index, image_start: Pointer = image_start) -> Pointer:
                return image_start + layout.get_offset(y, x)

            with builder.when(top < pool.output_size * pool.kernel_size):
                self._emitter.emit_row(image, top // pool.kernel_size, get_z_address)
