"""A recurrent cell, and its elementwise stages between matrix multiplications."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from convolt.codegen.expression import BOOLEAN_OPCODES, OPCODE_EMITTERS, Expression, Operand
from convolt.codegen.ir.pointers import Pointer
from convolt.codegen.ir.values import BIT, Index, Value
from convolt.codegen.target import VectorIsa
from convolt.kernels.common.base import TaskBuilder
from convolt.kernels.common.sizes import compute_padded_stride
from convolt.kernels.matmul.microkernel import GemmTiling, select_tiling

ROWS_PER_TASK = 8
"""The number of batch rows that one task processes."""


Widths = tuple[tuple[str, int], ...]


class RecurrentMatrix(NamedTuple):
    name: str
    depth: int
    columns: int
    is_transposed: bool
    """Whether the operand is [columns, depth]."""

    @property
    def left_stride(self) -> int:
        return compute_padded_stride(self.depth)

    def select_tiling(self, isa: VectorIsa) -> GemmTiling:
        return select_tiling(isa, self.columns, ROWS_PER_TASK, divides_rows=True)

    def get_product_stride(self, isa: VectorIsa) -> int:
        return compute_padded_stride(self.select_tiling(isa).columns)


@dataclass(frozen=True)
class CellSpec:
    """The outputs of `expression` are the blocks of the new states, then those of `outputs`."""

    expression: Expression
    units: int
    states: Widths
    sequences: Widths
    """A sequence of width 1 is broadcast to every unit."""
    outputs: Widths
    matrices: tuple[RecurrentMatrix, ...]

    @cached_property
    def stages(self) -> dict[Operand, int]:
        """Maps each instruction to the number of sequential matrix products it depends on."""
        stages: dict[Operand, int] = {}
        for name, (opcode, arguments) in self.expression.iterate_instructions():
            stages[name] = max(stages.get(each, 0) for each in arguments) + (opcode == "dot")
        return stages


class _BlockView(NamedTuple):
    """One block of `units` columns over a task's rows."""

    start: Pointer
    row_stride: int


class CellEmitter:
    """Allocates the values that live between the stages of a time step, and emits each stage."""

    def __init__(self, builder: TaskBuilder, spec: CellSpec) -> None:
        self._builder, self._spec = builder, spec
        self._instructions = dict(spec.expression.iterate_instructions())
        self.states = {
            name: builder.allocate_private(ROWS_PER_TASK, width) for name, width in spec.states
        }
        self._products: list[tuple[int, RecurrentMatrix, Pointer, Pointer]] = []
        self._locations: dict[Operand, _BlockView] = {}
        # The stores of all stages: (stage, value, destination, whether it is a kernel result).
        self._writes: list[tuple[int, Operand, _BlockView, bool]] = []

        results = iter(spec.expression.outputs)
        changed: set[Operand] = set()
        for name, width in spec.states:
            for block, view in enumerate(self._split_blocks(self.states[name], width, width)):
                self._locations[f"{name}.{block}"] = view
                if (new := next(results)) != f"{name}.{block}":
                    changed.add(f"{name}.{block}")
                    self._schedule_write(new, view)
        for name, width in spec.outputs:
            for view in self._split_blocks(builder.buffers[name], width, width):
                self._schedule_write(next(results), view, is_result=True)
        self._allocate_products()

        # Values that a later stage reads are spilled: a state may be overwritten by then.
        self._spilled: dict[Operand, _BlockView] = {}
        for name, (opcode, arguments) in self._instructions.items():
            for each in arguments if opcode in OPCODE_EMITTERS else ():
                is_computed = (
                    each in self._instructions and self._instructions[each].opcode != "block"
                )
                if (
                    (is_computed or each in changed)
                    and self._get_stage(each) < self._get_stage(name)
                    and each not in self._spilled
                ):
                    self._spilled[each] = _BlockView(
                        builder.allocate_private(ROWS_PER_TASK, spec.units), spec.units
                    )
                    self._schedule_write(each, self._spilled[each])

    def _get_stage(self, name: Operand) -> int:
        return self._spec.stages.get(name, 0)

    def _is_boolean(self, name: str) -> bool:
        return name in self._instructions and self._instructions[name].opcode in BOOLEAN_OPCODES

    def _split_blocks(self, start: Pointer, width: int, row_stride: int) -> list[_BlockView]:
        return [
            _BlockView(start + offset, row_stride) for offset in range(0, width, self._spec.units)
        ]

    def _schedule_write(self, name: Operand, view: _BlockView, is_result: bool = False) -> None:
        self._writes.append((self._get_stage(name), name, view, is_result))

    def _allocate_products(self) -> None:
        matrices = {matrix.name: matrix for matrix in self._spec.matrices}
        blocks = {}
        for name, (opcode, arguments) in self._instructions.items():
            if opcode == "dot":
                matrix = matrices[str(arguments[0])]
                row_stride = matrix.get_product_stride(self._builder.isa)
                left = self._builder.allocate_private(ROWS_PER_TASK, matrix.left_stride)
                product = self._builder.allocate_private(ROWS_PER_TASK, row_stride)
                views = self._split_blocks(left, matrix.depth, matrix.left_stride)
                for each, view in zip(arguments[1:], views, strict=True):
                    self._schedule_write(each, view)
                self._products.append((self._get_stage(name), matrix, left, product))
                blocks[name] = self._split_blocks(product, matrix.columns, row_stride)
            elif opcode == "block":
                self._locations[name] = blocks[str(arguments[0])][int(arguments[1])]

    def iterate_products(self, stage: int) -> Iterator[tuple[RecurrentMatrix, Pointer, Pointer]]:
        return (
            (matrix, left, product)
            for item_stage, matrix, left, product in self._products
            if item_stage == stage
        )

    def emit_stage(
        self, stage: int, row: Index, sequence_row: Index, unit: Index, lanes: int
    ) -> None:
        """Emits one vector of a stage. All loads precede all stores."""
        builder, sequences = self._builder, dict(self._spec.sequences)
        zeros, values = builder.make_zeros(lanes), dict[Operand, Value]()

        def compute_value(name: Operand) -> Value:
            if not isinstance(name, str):
                return zeros.coerce_operand(name)
            is_earlier = name in self._spilled and self._get_stage(name) < stage
            if view := self._spilled[name] if is_earlier else self._locations.get(name):
                value = (view.start + (row * view.row_stride + unit)).load(lanes)
                return value > 0 if is_earlier and self._is_boolean(name) else value
            if instruction := self._instructions.get(name):
                return OPCODE_EMITTERS[instruction.opcode](*map(get_value, instruction.arguments))
            array, _, block = name.rpartition(".")
            start = builder.buffers[array] + sequence_row * sequences[array]
            if sequences[array] == 1:
                return start[0].broadcast_scalar(zeros.lanes)
            return (start + (int(block) * self._spec.units + unit)).load(lanes)

        def get_value(name: Operand) -> Value:
            if name not in values:
                values[name] = compute_value(name)
            return values[name]

        writes = [
            (get_value(name), view, is_result)
            for item_stage, name, view, is_result in self._writes
            if item_stage == stage
        ]
        for value, view, is_result in writes:
            number = value.select(1, 0) if value.element == BIT else value
            offset = (sequence_row if is_result else row) * view.row_stride + unit
            (view.start + offset).store(number, lanes)
