"""The pointers and variables of the vector DSL."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from convolt.codegen.ir.values import (
    ADDRESS,
    BIT,
    INDEX,
    WORD,
    Index,
    Value,
    ValueLike,
    format_type,
)

if TYPE_CHECKING:
    from convolt.codegen.ir.builder import IrBuilder


@dataclass(frozen=True, eq=False)
class Pointer:
    """A pointer to `element` values. No access assumes alignment."""

    builder: IrBuilder
    name: str
    element: str
    type: ClassVar[str] = ADDRESS

    def __str__(self) -> str:
        return f"ptr {self.name}"

    def __add__(self, offset: Index) -> Pointer:
        if isinstance(offset, int) and offset == 0:
            return self
        instruction = f"getelementptr {self.element}, {self}, {self.builder.to_index(offset)}"
        return Pointer(
            self.builder, self.builder.emit_value(instruction, ADDRESS).name, self.element
        )

    def cast_to(self, element: str) -> Pointer:
        return Pointer(self.builder, self.name, element)

    def __getitem__(self, offset: Index) -> Value:
        return self.builder.emit_value(
            f"load {self.element}, {self + offset}, align 1", self.element
        )

    def __setitem__(self, offset: Index, value: ValueLike | Pointer) -> None:
        if isinstance(value, int | float):
            value = self.builder.make_constant(value, self.element)
        elif isinstance(value, Value) and value.element == INDEX:
            value = value.cast_to(self.element)
        self.builder.emit_instruction(f"store {value}, {self + offset}, align 1")

    def load_pointer(self, element: str) -> Pointer:
        """Loads the pointer stored at this address."""
        return Pointer(self.builder, self.cast_to(ADDRESS)[0].name, element)

    def load(self, lanes: int) -> Value:
        """Loads exactly `lanes` elements and zero-pads the vector to a power of two."""
        padded_lanes = 1 << (lanes - 1).bit_length()
        if padded_lanes != lanes and self.builder.isa.has_lane_masks:
            zeros = self.builder.make_constant(0, self.element, padded_lanes)
            return self.builder.call_intrinsic(
                "masked.load", zeros, self, self._make_prefix_mask(lanes, padded_lanes), zeros
            )
        instruction = f"load {format_type(self.element, lanes)}, {self}, align 1"
        return self.builder.emit_value(instruction, self.element, lanes).resize(padded_lanes)

    def store(self, value: Value, lanes: int | None = None) -> None:
        """Stores the first `lanes` lanes of `value`, by default all."""
        lanes = lanes or value.lanes
        if lanes != value.lanes and self.builder.isa.has_lane_masks:
            self.builder.call_intrinsic(
                "masked.store", None, value, self, self._make_prefix_mask(lanes, value.lanes)
            )
        else:
            self.builder.emit_instruction(f"store {value.resize(lanes)}, {self}, align 1")

    def accumulate(self, value: Value, lanes: int | None = None) -> None:
        self.store(self.load(lanes or value.lanes) + value, lanes)

    def prefetch(self) -> None:
        # The hints mean: read access, L2 cache, data.
        hints = (self.builder.make_constant(each, WORD) for each in (0, 2, 1))
        self.builder.emit_instruction(
            self.builder.format_call("llvm.prefetch.p0", "void", self, *hints)
        )

    def fetch_add(self, amount: int) -> Value:
        """Atomically adds `amount` to a shared index and returns its previous value."""
        return self.builder.emit_value(f"atomicrmw add {self}, i64 {amount} acq_rel", INDEX)

    def load_acquire(self) -> Value:
        """Atomically loads a shared index with acquire ordering."""
        return self.builder.emit_value(f"load atomic i64, {self} acquire, align 8", INDEX)

    def _make_prefix_mask(self, lanes: int, padded_lanes: int) -> Value:
        return self.builder.make_vector([lane < lanes for lane in range(padded_lanes)], BIT)


class Variable:
    """A mutable value. LLVM promotes its stack slot to a register."""

    def __init__(self, initial: Value) -> None:
        self._initial = initial
        self._slot = initial.builder.allocate_stack(initial.type)
        self.set(initial)

    @property
    def value(self) -> Value:
        initial = self._initial
        instruction = f"load {initial.type}, {self._slot}"
        return initial.builder.emit_value(instruction, initial.element, initial.lanes)

    def set(self, value: ValueLike) -> None:
        self._initial.builder.emit_instruction(
            f"store {self._initial.coerce_operand(value)}, {self._slot}"
        )

    def __iadd__(self, term: ValueLike) -> Variable:
        self.set(self.value + term)
        return self
