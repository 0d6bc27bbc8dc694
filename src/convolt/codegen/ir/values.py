"""The values of the vector DSL: arithmetic on them emits LLVM instructions."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from convolt.codegen.ir.builder import IrBuilder

FLOAT, BIT, BYTE, WORD, INDEX, ADDRESS = "float", "i1", "i8", "i32", "i64", "ptr"

# `contract` lets LLVM fuse a multiply and an add where the CPU can, and calls no library otherwise.
# Indices are never negative where they are divided.
_FLOAT_OPCODES = {"+": "fadd contract", "-": "fsub contract", "*": "fmul contract", "/": "fdiv"}
_INTEGER_OPCODES = {"+": "add", "-": "sub", "*": "mul", "//": "udiv", "%": "urem"}
_BIT_OPCODES = {"&": "and", "|": "or", "^": "xor", "<<": "shl", ">>": "lshr"}


def format_type(element: str, lanes: int) -> str:
    return f"<{lanes} x {element}>" if lanes else element


def format_literal(number: float, element: str) -> str:
    if element != FLOAT:
        return str(int(number))
    # LLVM encodes a float literal as the bits of the equal double.
    (rounded,) = struct.unpack("f", struct.pack("f", number))
    return "0x" + struct.pack(">d", rounded).hex()


@dataclass(frozen=True, eq=False)
class Value:
    """A scalar (`lanes` is 0) or a vector. Scalar operands are broadcast to vectors."""

    builder: IrBuilder
    name: str
    element: str
    lanes: int = 0

    @property
    def type(self) -> str:
        return format_type(self.element, self.lanes)

    @property
    def is_constant(self) -> bool:
        return not self.name.startswith("%")

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("A Value has no truth value at compile time: use builder.when or select.")

    def coerce_operand(self, other: ValueLike) -> Value:
        """Converts `other` to a value of this type."""
        if isinstance(other, Value):
            return other.broadcast_scalar(self.lanes)
        return self.builder.make_constant(other, self.element, self.lanes)

    def broadcast_scalar(self, lanes: int) -> Value:
        """Broadcasts a scalar to `lanes` lanes. A vector is returned unchanged."""
        if self.lanes or not lanes:
            return self
        instruction = f"insertelement <1 x {self.element}> poison, {self}, i32 0"
        return self.builder.emit_value(instruction, self.element, 1).shuffle([0] * lanes)

    def shuffle(self, sources: Sequence[int], other: ValueLike = 0) -> Value:
        """Selects the lanes `sources` from the concatenation of this vector and `other`."""
        mask = ", ".join(f"i32 {source}" for source in sources)
        instruction = (
            f"shufflevector {self}, {self.coerce_operand(other)}, <{len(sources)} x i32> <{mask}>"
        )
        return self.builder.emit_value(instruction, self.element, len(sources))

    def permute_lanes(self, sources: Value) -> Value:
        """Shuffles by run-time indices. LLVM emits one permute if the ISA has it."""
        result = self.coerce_operand(0)
        # Without `freeze`, LLVM merges this with a permute that produced `sources`, and recognizes
        # neither.
        sources = self.builder.emit_value(f"freeze {sources}", sources.element, sources.lanes)
        for lane in range(self.lanes):
            source = self.builder.emit_value(
                f"extractelement {sources}, i32 {lane}", sources.element
            )
            value = self.builder.emit_value(f"extractelement {self}, {source}", self.element)
            instruction = f"insertelement {result}, {value}, i32 {lane}"
            result = self.builder.emit_value(instruction, self.element, self.lanes)
        return result

    def resize(self, lanes: int) -> Value:
        """Truncates or zero-pads the vector to `lanes` lanes."""
        if lanes == self.lanes:
            return self
        return self.shuffle([min(lane, self.lanes) for lane in range(lanes)])

    def split_vector(self, lanes: int) -> list[Value]:
        if lanes == self.lanes:
            return [self]
        return [self.shuffle(range(first, first + lanes)) for first in range(0, self.lanes, lanes)]

    def cast_to(self, element: str) -> Value:
        """Converts an unsigned integer to another width or to float."""
        if element == self.element:
            return self
        if element == FLOAT:
            opcode = "uitofp"
        else:
            opcode = "zext" if int(element[1:]) > int(self.element[1:]) else "trunc"
        instruction = f"{opcode} {self} to {format_type(element, self.lanes)}"
        return self.builder.emit_value(instruction, element, self.lanes)

    def bitcast_to(self, element: str) -> Value:
        instruction = f"bitcast {self} to {format_type(element, self.lanes)}"
        return self.builder.emit_value(instruction, element, self.lanes)

    def pack_mask(self) -> Value:
        """Packs a boolean vector into an index with one bit per lane."""
        bits = f"i{self.lanes}"
        return self.builder.emit_value(f"bitcast {self} to {bits}", bits).cast_to(INDEX)

    def select(self, if_true: ValueLike, if_false: ValueLike) -> Value:
        prototype = if_true if isinstance(if_true, Value) else if_false
        prototype = (
            prototype if isinstance(prototype, Value) else self.builder.make_constant(prototype)
        )
        prototype = prototype.broadcast_scalar(self.lanes)
        if_true, if_false = prototype.coerce_operand(if_true), prototype.coerce_operand(if_false)
        instruction = f"select {self}, {if_true}, {if_false}"
        return self.builder.emit_value(instruction, prototype.element, prototype.lanes)

    def _broadcast_operands(self, other: ValueLike) -> tuple[Value, Value]:
        left = self.broadcast_scalar(other.lanes) if isinstance(other, Value) else self
        return left, left.coerce_operand(other)

    def _emit_binary(self, symbol: str, other: ValueLike) -> Value:
        left, right = self._broadcast_operands(other)
        opcodes = _FLOAT_OPCODES if self.element == FLOAT else _INTEGER_OPCODES | _BIT_OPCODES
        return self.builder.emit_value(
            f"{opcodes[symbol]} {left}, {right.name}", left.element, left.lanes
        )

    def compare(self, other: ValueLike, integer_predicate: str, float_predicate: str) -> Value:
        left, right = self._broadcast_operands(other)
        opcode = f"fcmp {float_predicate}" if self.element == FLOAT else f"icmp {integer_predicate}"
        return self.builder.emit_value(f"{opcode} {left}, {right.name}", BIT, left.lanes)

    def equals(self, other: ValueLike) -> Value:
        return self.compare(other, "eq", "oeq")

    def is_unordered(self, other: ValueLike) -> Value:
        return self.compare(other, "", "uno")

    # fmt: off
    def __add__(self, other: ValueLike) -> Value: return self._emit_binary("+", other)
    def __sub__(self, other: ValueLike) -> Value: return self._emit_binary("-", other)
    def __mul__(self, other: ValueLike) -> Value: return self._emit_binary("*", other)
    def __truediv__(self, other: ValueLike) -> Value: return self._emit_binary("/", other)
    def __floordiv__(self, other: Index) -> Value: return self._emit_binary("//", other)
    def __mod__(self, other: Index) -> Value: return self._emit_binary("%", other)
    def __and__(self, other: Index) -> Value: return self._emit_binary("&", other)
    def __or__(self, other: Index) -> Value: return self._emit_binary("|", other)
    def __xor__(self, other: Index) -> Value: return self._emit_binary("^", other)
    def __lshift__(self, other: Index) -> Value: return self._emit_binary("<<", other)
    def __rshift__(self, other: Index) -> Value: return self._emit_binary(">>", other)
    def __radd__(self, other: float) -> Value: return self + other
    def __rmul__(self, other: float) -> Value: return self * other
    def __rsub__(self, other: float) -> Value: return self.coerce_operand(other) - self
    def __rtruediv__(self, other: float) -> Value: return self.coerce_operand(other) / self
    def __neg__(self) -> Value: return self * -1
    def __invert__(self) -> Value: return self ^ -1
    def __lt__(self, other: ValueLike) -> Value: return self.compare(other, "slt", "olt")
    def __le__(self, other: ValueLike) -> Value: return self.compare(other, "sle", "ole")
    def __gt__(self, other: ValueLike) -> Value: return self.compare(other, "sgt", "ogt")
    def __ge__(self, other: ValueLike) -> Value: return self.compare(other, "sge", "oge")
    # fmt: on

    def clamp_max(self, limit: ValueLike) -> Value:
        """Returns min(self, limit), propagating a NaN in `self`."""
        return (self > limit).select(limit, self)

    def clamp_min(self, limit: ValueLike) -> Value:
        """Returns max(self, limit), propagating a NaN in `self`."""
        return (self < limit).select(limit, self)


def concatenate_vectors(vectors: Sequence[Value]) -> Value:
    """Concatenates vectors of equal width and zero-pads the result to a power of two."""
    if len(vectors) == 1:
        return vectors[0]
    half = 1 << (len(vectors) - 1).bit_length() - 1
    left, right = concatenate_vectors(vectors[:half]), concatenate_vectors(vectors[half:])
    return left.shuffle(range(2 * left.lanes), right.resize(left.lanes))


type Index = int | Value
type ValueLike = float | Value
