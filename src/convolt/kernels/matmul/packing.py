"""Packs a matrix block into the microkernel's layout: [depth, panel width], zero-padded."""

from collections.abc import Iterator

from convolt.codegen.ir.builder import IrBuilder
from convolt.codegen.ir.pointers import Pointer
from convolt.codegen.ir.values import Index, Value
from convolt.kernels.matmul.microkernel import GemmTiling


def dispatch_panel_width(
    builder: IrBuilder, tiling: GemmTiling, columns: int, panel: Index
) -> Iterator[int]:
    """Yields the panel's unpadded width, in a separate branch for a narrow last panel."""
    full_panels, remainder = divmod(columns, tiling.panel_width)
    if not (full_panels and remainder):
        yield remainder or tiling.panel_width
        return
    with builder.when(builder.to_index(panel) < full_panels):
        yield tiling.panel_width
    with builder.when(builder.to_index(panel) >= full_panels):
        yield remainder


def iterate_panel_vectors(
    builder: IrBuilder, tiling: GemmTiling, columns: int, panel: Index
) -> Iterator[tuple[Index, int]]:
    """Yields (offset in the panel, lanes) over the panel's unpadded columns."""
    remainder = columns % tiling.lanes
    remaining = columns - remainder - panel * tiling.panel_width
    end = (
        min(remaining, tiling.panel_width)
        if isinstance(remaining, int)
        else remaining.clamp_max(tiling.panel_width)
    )
    for column in builder.range(0, end, tiling.lanes):
        yield column, tiling.lanes
    if remainder:
        with builder.when(builder.to_index(panel).equals(columns // tiling.panel_width)):
            yield remaining, remainder


def pack_panel(
    builder: IrBuilder,
    tiling: GemmTiling,
    target: Pointer,
    source: Pointer,
    row_stride: int,
    depth: Index,
    width: int,
) -> None:
    """Packs `depth` rows of `width` floats, `row_stride` apart."""
    for row in builder.range(depth):
        for column in range(0, width, tiling.lanes):
            value = (source + (row * row_stride + column)).load(min(tiling.lanes, width - column))
            (target + (row * tiling.panel_width + column)).store(value.resize(tiling.lanes))


def pack_transposed_panel(
    builder: IrBuilder,
    tiling: GemmTiling,
    target: Pointer,
    source: Pointer,
    row_stride: int,
    depth: int,
    width: int,
) -> None:
    """Packs the transpose of `width` rows of `depth` floats, `row_stride` apart."""
    lanes = tiling.lanes
    for column, rows in builder.iterate_vectors(width, lanes):
        for step, count in builder.iterate_vectors(depth, lanes):
            start = source + (column * row_stride + step)
            square = [(start + row * row_stride).load(count).resize(lanes) for row in range(rows)]
            square += [builder.make_zeros(lanes)] * (lanes - rows)
            for row, value in enumerate(_transpose(square)[:count]):
                (target + ((step + row) * tiling.panel_width + column)).store(value)


def _transpose(rows: list[Value]) -> list[Value]:
    """Transposes a square by recursively swapping its off-diagonal quadrants."""
    lanes, rows = len(rows), list(rows)
    size = lanes // 2
    while size:
        upper = [lane + lanes - size if lane & size else lane for lane in range(lanes)]
        lower = [lane + lanes if lane & size else lane + size for lane in range(lanes)]
        for top in (row for row in range(lanes) if not row & size):
            first, second = rows[top], rows[top + size]
            rows[top], rows[top + size] = first.shuffle(upper, second), first.shuffle(lower, second)
        size //= 2
    return rows
