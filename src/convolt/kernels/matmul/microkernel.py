"""The register-tiled GEMM microkernel of the direct, Winograd, dense and recurrent kernels."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from convolt.codegen.ir.builder import IrBuilder
from convolt.codegen.ir.pointers import Pointer, Variable
from convolt.codegen.ir.values import Index, Value, concatenate_vectors
from convolt.codegen.target import VectorIsa
from convolt.kernels.common.sizes import ceil_div

Loop = Callable[[int], Iterable[Index]]

# Each row needs an address register, and x86 has about ten available.
_MAX_ROWS = 8
# Two multiply-add units with a latency of four cycles need eight independent accumulators.
_MIN_ACCUMULATORS = 8


@dataclass(frozen=True)
class GemmTiling:
    """The division of a GEMM's columns into equal panels, and the row count of a tile."""

    rows: int
    vectors: int
    lanes: int
    panel_count: int
    group: int = 1
    """The depth elements per step; above 1 only if the columns cannot fill a register.

    Each column then has `group` adjacent lanes, which are summed at the end.
    """

    def group_depth(self, isa: VectorIsa, columns: int, depth: int) -> GemmTiling:
        """Returns this tiling with the largest group that fits a register and `depth`."""
        lanes = 1 << (columns - 1).bit_length()
        group = min(isa.lanes // lanes, 1 << depth.bit_length() - 1)
        return replace(self, lanes=lanes, group=group) if group > 1 else self

    @property
    def panel_width(self) -> int:
        return self.vectors * self.lanes

    @property
    def columns(self) -> int:
        """The column count, including padding."""
        return self.panel_count * self.panel_width

    @property
    def step_floats(self) -> int:
        """The floats per step of a packed panel."""
        return self.panel_width * self.group

    def count_steps(self, depth: int) -> int:
        return ceil_div(depth, self.group)

    def iterate_steps(self, depth: int, loop: Loop) -> Iterator[tuple[Index, Index]]:
        """Yields each step's index and offset. A partial last group overlaps the previous one."""
        for step in loop(depth // self.group):
            yield step, step * self.group
        if depth % self.group:
            yield depth // self.group, depth - self.group

    def get_step_offset(self, step: Value, depth: int) -> Value:
        """Returns the depth offset of a step's group."""
        first = step * self.group
        return first.clamp_max(depth - self.group) if depth % self.group else first

    def load_right_vector(
        self, matrix: Pointer, shape: tuple[int, int], step: Index, lanes: int
    ) -> Value:
        """Loads a step's vector of the right matrix, with zeros where groups overlap."""
        (depth, row_stride), step = shape, matrix.builder.to_index(step)
        rows = []
        for index in range(self.group):
            row = self.get_step_offset(step, depth) + index
            value = (matrix + row * row_stride).load(lanes).resize(self.lanes)
            rows.append(
                (row >= step * self.group).select(value, 0) if depth % self.group else value
            )
        order = itertools.product(range(self.lanes), range(self.group))
        return concatenate_vectors(rows).shuffle(
            [row * self.lanes + column for column, row in order]
        )

    def reduce_groups(self, vectors: list[Value]) -> list[Value]:
        """Sums each group to one lane per column. Batching the vectors saves shuffles."""
        if self.group == 1:
            return vectors
        combined = concatenate_vectors(vectors)
        for _ in range(self.group.bit_length() - 1):
            even, odd = (combined.shuffle(range(first, combined.lanes, 2)) for first in (0, 1))
            combined = even + odd
        return combined.split_vector(self.lanes)[: len(vectors)]

    @property
    def step_cycles(self) -> float:
        """The cost of one step, at two multiply-adds and two loads per cycle."""
        # Loads have a small cost even when overlapped with arithmetic: some miss the cache.
        loads = self.rows + self.vectors
        return max(self.rows * self.vectors, loads, _MIN_ACCUMULATORS) / 2 + loads / 8

    def estimate_cycles(self, rows: int, steps: int) -> float:
        return ceil_div(rows, self.rows) * self.panel_count * (steps + 2) * self.step_cycles

    def iterate_row_tiles(self, builder: IrBuilder, count: Value) -> Iterator[tuple[Index, int]]:
        """Yields (first, height) over `count` rows: full tiles, then a half tile if it suffices."""
        half = self.rows // 2
        covered = (count + (self.rows - half - 1)) // self.rows * self.rows
        for first in builder.range(0, covered, self.rows):
            yield first, self.rows
        if half:
            with builder.when(covered < count):
                yield covered, half


def select_tiling(
    isa: VectorIsa, columns: int, rows: int = 840, divides_rows: bool = False
) -> GemmTiling:
    """Returns the fastest tiling that fits the registers. All heights divide the default `rows`."""
    lanes = isa.select_lane_count(columns)
    candidates = [
        GemmTiling(height, vectors, lanes, ceil_div(columns, vectors * lanes))
        for vectors in range(1, 8)
        for height in range(1, _MAX_ROWS + 1)
        # The accumulators, one row of the right matrix and one broadcast element of the left.
        if height * vectors + vectors + 1 <= isa.register_count
        and not (divides_rows and rows % height)
    ]
    return min(candidates, key=lambda tiling: tiling.estimate_cycles(rows, steps=1))


class GemmMicrokernel:
    """sums[r, c] = Σ left[r][s] * right[s][c], accumulated in registers.

    Every row of the tile is computed. At the edge of a matrix, callers repeat the last row or use
    padding rows. The right matrix must be readable for the full panel width.
    """

    def __init__(self, builder: IrBuilder, tiling: GemmTiling, width: int | None = None) -> None:
        """Only the first `width` columns of the panel are computed and stored."""
        self._tiling = tiling
        self.lanes, width = tiling.lanes * tiling.group, width or tiling.step_floats
        self._vectors = [
            (column, min(self.lanes, width - column)) for column in range(0, width, self.lanes)
        ]
        self.sums = [
            [Variable(builder.make_zeros(self.lanes)) for _ in self._vectors]
            for _ in range(tiling.rows)
        ]

    def multiply(self, left: Sequence[Pointer], steps: Iterable[tuple[Index, Pointer]]) -> None:
        """Each step gives an offset into every row of `left`, and a row of the right matrix."""
        lanes, group = self.lanes, self._tiling.group
        for offset, right in steps:
            factors = [self._load_right(right + column) for column, _ in self._vectors]
            for row, sums in zip(left, self.sums, strict=True):
                element = (
                    (row + offset).load(group).shuffle([lane % group for lane in range(lanes)])
                )
                for total, factor in zip(sums, factors, strict=True):
                    total += element * factor

    def _load_right(self, right: Pointer) -> Value:
        return right.load(self.lanes)

    @property
    def values(self) -> list[list[Value]]:
        columns = zip(*self.sums, strict=True)
        folded = (self._tiling.reduce_groups([total.value for total in each]) for each in columns)
        return list(map(list, zip(*folded, strict=True)))

    def _iterate_accumulators(
        self, rows: Sequence[Pointer]
    ) -> Iterator[tuple[Pointer, int, Variable]]:
        for row, sums in zip(rows, self.sums, strict=True):
            for (column, lanes), total in zip(self._vectors, sums, strict=True):
                yield row + column, lanes, total

    def load(self, rows: Sequence[Pointer]) -> None:
        for address, lanes, total in self._iterate_accumulators(rows):
            total.set(address.load(lanes).resize(self.lanes))

    def store(self, rows: Sequence[Pointer]) -> None:
        for address, lanes, total in self._iterate_accumulators(rows):
            address.store(total.value, lanes)

    def add_to(self, rows: Sequence[Pointer]) -> None:
        for address, lanes, total in self._iterate_accumulators(rows):
            address.accumulate(total.value, lanes)


class RowGroupMicrokernel(GemmMicrokernel):
    """A microkernel whose groups are adjacent rows of the left matrix, and are not reduced."""

    def _load_right(self, right: Pointer) -> Value:
        tiling = self._tiling
        columns = [lane // tiling.group for lane in range(self.lanes)]
        return right.load(tiling.lanes).shuffle(columns)
