"""Row blocks: the padded rows that a task keeps in its scratch memory while it processes them.

The batch is treated as its padded images stacked vertically, so a row block may cover part of a
large image or many small ones. A tile row is one row of output tiles.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from convolt.codegen.ir.pointers import Pointer
from convolt.codegen.ir.values import WORD, Index, Value
from convolt.kernels.common.base import BufferSpec, TaskBuilder
from convolt.kernels.common.geometry import AxisTiling
from convolt.kernels.common.sizes import ceil_div, round_up


class RowProducer(Protocol):
    """A batch of images that is produced row by row."""

    @property
    def shape(self) -> tuple[int, int, int]: ...

    def describe_operands(self, batch: int) -> dict[str, BufferSpec]: ...

    def write_row(
        self, builder: TaskBuilder, image: Value, row: Value, target: Pointer, pixel_stride: int
    ) -> None:
        """Writes the pixels of one row to `target`, `pixel_stride` floats apart."""


@dataclass(frozen=True)
class BufferRowProducer:
    """Copies rows from the operand `name`."""

    name: str
    shape: tuple[int, int, int]

    def describe_operands(self, batch: int) -> dict[str, BufferSpec]:
        return {self.name: BufferSpec((batch, *self.shape))}

    def write_row(
        self, builder: TaskBuilder, image: Value, row: Value, target: Pointer, pixel_stride: int
    ) -> None:
        height, width, channels = self.shape
        source = builder.buffers[self.name] + (image * height + row) * (width * channels)
        if pixel_stride == channels:
            builder.copy_elements(target, source, width * channels)
            return
        for x in builder.range(width):
            for channel, lanes in builder.iterate_vectors(channels):
                value = (source + (x * channels + channel)).load(lanes)
                store_padded(
                    target + (x * pixel_stride + channel), value, lanes, pixel_stride - channels
                )


def store_padded(target: Pointer, value: Value, lanes: int, padding: int) -> None:
    """Stores `value` and zeros over its padding, since full vectors reload faster."""
    padded_lanes = min(lanes + padding, target.builder.isa.lanes)
    target.store(value.resize(max(padded_lanes, value.lanes)), padded_lanes)


@dataclass(frozen=True)
class PaddedLayout:
    """The layout of images in a row block: padded to whole tiles, `pixel_stride` floats a pixel."""

    height_axis: AxisTiling
    width_axis: AxisTiling
    pixel_stride: int

    @property
    def row_stride(self) -> int:
        return self.width_axis.padded_size * self.pixel_stride

    def get_offset[Number: (int, Index)](self, row: Number, column: Number) -> Number:
        return row * self.row_stride + column * self.pixel_stride

    def get_first_row(self, tile_row: Value) -> Value:
        height_axis = self.height_axis
        return (
            tile_row // height_axis.tile_count * height_axis.padded_size
            + tile_row % height_axis.tile_count * height_axis.input_step
        )

    def count_max_rows(self, tile_rows: int) -> int:
        """Returns the maximum number of input rows that `tile_rows` tile rows read."""
        height_axis = self.height_axis
        skipped_rows = max(
            0, height_axis.padded_size - height_axis.tile_count * height_axis.input_step
        )
        return (
            (tile_rows - 1) * height_axis.input_step
            + height_axis.input_span
            + ceil_div(tile_rows - 1, height_axis.tile_count) * skipped_rows
        )

    def matches_buffer(self, source: RowProducer) -> bool:
        padded = (self.height_axis.padded_size, self.width_axis.padded_size, self.pixel_stride)
        return isinstance(source, BufferRowProducer) and padded == source.shape

    def pack_input_rows(
        self,
        builder: TaskBuilder,
        source: RowProducer,
        row_block: RowBlock,
        force_copy: bool = False,
    ) -> Pointer:
        """Returns the rows that `row_block` reads, copied unless they need no padding."""
        first = self.get_first_row(row_block.first_tile_row)
        if self.matches_buffer(source) and not force_copy:
            assert isinstance(source, BufferRowProducer)
            return builder.buffers[source.name] + first * self.row_stride
        height, width, _ = source.shape
        packed = builder.allocate_private(
            self.count_max_rows(row_block.max_tile_rows), self.row_stride
        )
        left = self.width_axis.padding_before * self.pixel_stride
        right = left + width * self.pixel_stride
        rows = (
            self.get_first_row(row_block.first_tile_row + row_block.tile_rows - 1)
            + self.height_axis.input_span
            - first
        )
        for row in builder.range(rows):
            target = packed + row * self.row_stride
            image = (first + row) // self.height_axis.padded_size
            y = (first + row) % self.height_axis.padded_size
            y -= self.height_axis.padding_before
            inside = (y >= 0) & (y < height)
            with builder.when(inside):
                builder.fill_zeros(target, left)
                source.write_row(builder, image, y, target + left, self.pixel_stride)
                builder.fill_zeros(target + right, self.row_stride - right)
            with builder.when(~inside):
                builder.fill_zeros(target, self.row_stride)
        return packed

    def build_indirection_table(
        self, builder: TaskBuilder, row_block: RowBlock, start: Pointer
    ) -> IndirectionTable:
        """Builds the table of the start offset of each tile in `row_block`."""
        count, step = self.width_axis.tile_count, self.width_axis.input_step * self.pixel_stride
        table = builder.allocate_private(row_block.max_tile_rows, count, element=WORD)
        ramp = builder.make_vector([lane * step for lane in range(builder.isa.lanes)], WORD)
        first = self.get_first_row(row_block.first_tile_row)
        for tile_row in builder.range(row_block.tile_rows):
            row = (
                self.get_first_row(row_block.first_tile_row + tile_row) - first
            ) * self.row_stride
            # The next tile row overwrites the lanes stored past the end of this one.
            for tile in builder.range(0, count, ramp.lanes):
                (table + (tile_row * count + tile)).store(ramp + (row + tile * step).cast_to(WORD))
        return IndirectionTable(self, start, table, row_block.tile_rows * count)

    def load_row_block(
        self, builder: TaskBuilder, source: RowProducer, row_block: RowBlock
    ) -> IndirectionTable:
        return self.build_indirection_table(
            builder, row_block, self.pack_input_rows(builder, source, row_block)
        )

    def allocate_row_block(self, builder: TaskBuilder, row_block: RowBlock) -> IndirectionTable:
        """Allocates uninitialized memory for the rows of `row_block`."""
        return self.build_indirection_table(
            builder,
            row_block,
            builder.allocate_private(self.count_max_rows(row_block.max_tile_rows), self.row_stride),
        )


class TileOrigin(NamedTuple):
    """The origin of relative pixel coordinates: a tile index and a position in that tile."""

    tile: Index
    row: Index = 0
    column: Index = 0


PixelAccessor = Callable[[int, int], Pointer]
"""Maps a (row, column) relative to a `TileOrigin` to the pixel's address."""


@dataclass(frozen=True)
class IndirectionTable:
    """The offset from `start` of each tile of a row block."""

    layout: PaddedLayout
    start: Pointer
    table: Pointer
    tile_count: Value

    def get_offset(self, tile: Index) -> Value:
        return self.start.builder.to_index(self.table[tile])

    def __getitem__(self, tile: Index) -> Pointer:
        return self.start + self.get_offset(tile)

    def make_pixel_accessor(self, origin: TileOrigin) -> PixelAccessor:
        start = self[origin.tile] + self.layout.get_offset(origin.row, origin.column)
        return lambda y, x: start + self.layout.get_offset(y, x)


@dataclass(frozen=True)
class RowBlock:
    first_tile_row: Value
    tile_rows: Value
    max_tile_rows: int


def iterate_row_blocks(
    builder: TaskBuilder, first: Value, tile_rows: Value, max_tile_rows: int, multiple: int = 1
) -> Iterator[RowBlock]:
    """Divides a task's tile rows into row blocks of nearly equal size."""
    count = (tile_rows + (max_tile_rows - 1)) // max_tile_rows
    size = (tile_rows + count * multiple - 1) // (count * multiple) * multiple
    for index in builder.range((tile_rows + size - 1) // size):
        offset = size * index
        yield RowBlock(first + offset, (tile_rows - offset).clamp_max(size), max_tile_rows)


def compute_block_tile_rows(target_tile_count: int, budget: int, *layouts: PaddedLayout) -> int:
    """Returns the tile rows that hold `target_tile_count` tiles, limited to `budget` bytes."""
    tile_row_bytes = sum(
        4 * layout.height_axis.input_step * layout.row_stride for layout in layouts
    )
    tile_rows = min(
        ceil_div(target_tile_count, layouts[0].width_axis.tile_count), budget // tile_row_bytes
    )
    return round_up(max(1, tile_rows), layouts[0].height_axis.multiple)
