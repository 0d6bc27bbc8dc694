"""Software prefetching, which overlaps memory latency with arithmetic.

Packing and epilogues are memory-bound, and the multiply loop is compute-bound, so the prefetches
are distributed over that loop. A prefetch never faults, so it may go past the end of a buffer.
"""

import itertools
import math
from collections.abc import Callable, Iterator

from convolt.codegen.ir.pointers import Pointer, Variable
from convolt.codegen.ir.values import BYTE, Index
from convolt.kernels.common.base import BufferSpec, TaskBuilder
from convolt.kernels.common.row_blocks import PaddedLayout, RowBlock
from convolt.kernels.common.sizes import CACHE_LINE_BYTES, CACHE_LINE_FLOATS

# More prefetches at once than a core's outstanding cache misses would stall it.
_MAX_CACHE_LINES = 16


def iterate_with_prefetch(
    builder: TaskBuilder, count: Index, interval: int, emit_prefetch: Callable[[Index], None]
) -> Iterator[Index]:
    """Loops over `range(count)`, calling `emit_prefetch(first)` every `interval` iterations."""
    for first in builder.range(0, count, interval):
        emit_prefetch(first)
        yield from builder.range(first, builder.to_index(first + interval).clamp_max(count))


class PrefetchStream:
    """Prefetches sequentially from `start`, `unit_bytes` per unit of work."""

    def __init__(self, start: Pointer, unit_bytes: float) -> None:
        self._start, self._unit_bytes = start.cast_to(BYTE), unit_bytes
        self._offset = Variable(start.builder.to_index(0))

    def emit_prefetch(self, units: float = 1) -> None:
        size, start = math.ceil(units * self._unit_bytes), self._start + self._offset.value
        for offset in range(0, min(size, _MAX_CACHE_LINES * CACHE_LINE_BYTES), CACHE_LINE_BYTES):
            (start + offset).prefetch()
        self._offset += size


def iterate_image_buffers(
    builder: TaskBuilder, buffers: dict[str, BufferSpec]
) -> Iterator[tuple[Pointer, int]]:
    """Yields the address and bytes per image of each 4D buffer, given specs for batch size 1."""
    for name, (shape, dtype) in buffers.items():
        if len(shape) == 4:
            yield (
                builder.buffers[name].cast_to(BYTE),
                math.prod(shape) * (4 if dtype == "float32" else 1),
            )


class RowPrefetcher:
    """Prefetches `count` rows of `width` floats, `row_stride` apart, two at a time."""

    def __init__(self, start: Pointer, count: Index, width: int, row_stride: int) -> None:
        self._start, self._count, self._width, self._row_stride = start, count, width, row_stride
        self._next_row = Variable(start.builder.to_index(0))

    def emit_prefetch(self) -> None:
        with self._start.builder.when(self._next_row.value < self._count):
            for row, column in itertools.product(
                range(2), range(0, self._width, CACHE_LINE_FLOATS)
            ):
                (
                    self._start + ((self._next_row.value + row) * self._row_stride + column)
                ).prefetch()
            self._next_row += 2


class Prefetcher:
    """The prefetch streams of a convolution's row block."""

    def __init__(self, builder: TaskBuilder, row_block: RowBlock) -> None:
        self._builder, self._row_block = builder, row_block
        self._streams: list[PrefetchStream] = []

    def add_write_streams(
        self,
        layout: PaddedLayout,
        buffers: dict[str, BufferSpec],
        is_written_immediately: bool = False,
    ) -> Prefetcher:
        """Prefetches this row block's region of `buffers`, given specs for batch size 1.

        If `is_written_immediately`, that would be too late, so it prefetches the next row block's
        region.
        """
        return self._add_streams(
            layout,
            buffers,
            self._row_block.tile_rows if is_written_immediately else 0,
            image_fraction_offset=0,
        )

    def add_read_streams(self, layout: PaddedLayout, buffers: dict[str, BufferSpec]) -> Prefetcher:
        """Prefetches the next row block's region, except the rows that overlap this block's."""
        height_axis = layout.height_axis
        overlap = (
            max(0, height_axis.input_span - height_axis.input_step - height_axis.padding_before)
            / height_axis.axis.input_size
        )
        return self._add_streams(layout, buffers, self._row_block.tile_rows, overlap)

    def _add_streams(
        self,
        layout: PaddedLayout,
        buffers: dict[str, BufferSpec],
        tile_row_offset: Index,
        image_fraction_offset: float,
    ) -> Prefetcher:
        for buffer, size in iterate_image_buffers(self._builder, buffers):
            start = (
                (self._row_block.first_tile_row + tile_row_offset)
                * size
                // layout.height_axis.tile_count
            )
            address = buffer + (start + int(image_fraction_offset * size))
            self._streams.append(
                PrefetchStream(
                    address, size / (layout.height_axis.tile_count * layout.width_axis.tile_count)
                )
            )
        return self

    def iterate_tiles(self, tile_count: Index, work_fraction: float) -> Iterator[Index]:
        """Emits a prefetching loop over tiles that does `work_fraction` of each tile's work."""
        size = max(8, min(64, int(4 / work_fraction)))
        return iterate_with_prefetch(
            self._builder, tile_count, size, lambda _: self.emit_prefetch(size * work_fraction)
        )

    def emit_prefetch(self, tile_count: float) -> None:
        """Advances every stream by the memory of `tile_count` tiles."""
        for stream in self._streams:
            stream.emit_prefetch(tile_count)
