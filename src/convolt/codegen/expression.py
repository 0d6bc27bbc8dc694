"""Elementwise expressions in SSA form, which a kernel evaluates inline."""

import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from convolt.codegen import vector_math
from convolt.codegen.ir.values import Value


def _propagate_nan(clamp: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    def apply(left: Value, right: Value) -> Value:
        if right.is_constant:
            return clamp(left, right)
        return left.is_unordered(right).select(left + right, clamp(left, right))

    return apply


OPCODE_EMITTERS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "max": _propagate_nan(Value.clamp_min),
    "min": _propagate_nan(Value.clamp_max),
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "eq": Value.equals,
    "ne": lambda left, right: ~left.equals(right),
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "select_n": lambda condition, if_false, if_true: condition.select(if_true, if_false),
    "abs": vector_math.absolute,
    "sqrt": vector_math.sqrt,
    "exp": vector_math.exp,
    "expm1": vector_math.expm1,
    "log": vector_math.log,
    "log1p": vector_math.log1p,
    "logistic": vector_math.logistic,
    "tanh": vector_math.tanh,
    "erf": vector_math.erf,
    "erfc": vector_math.erfc,
}
"""The opcodes are the names of the operations in `jax.lax`."""
BOOLEAN_OPCODES = ("lt", "le", "gt", "ge", "eq", "ne", "bitwise_and", "bitwise_or")


Operand = str | float
"""A constant, or the name of an input or of an earlier instruction's result."""


class Instruction(NamedTuple):
    opcode: str
    arguments: tuple[Operand, ...]


@dataclass(frozen=True)
class Expression:
    instructions: tuple[Instruction, ...]
    outputs: tuple[Operand, ...]

    @staticmethod
    def get_result_name(index: int) -> str:
        return f"r{index}"

    def iterate_instructions(self) -> Iterator[tuple[str, Instruction]]:
        return (
            (self.get_result_name(index), instruction)
            for index, instruction in enumerate(self.instructions)
        )

    def evaluate[T](
        self,
        inputs: Mapping[str, T],
        operations: Mapping[str, Callable[..., T]],
        make_constant: Callable[[float], T],
    ) -> list[T]:
        values = dict(inputs)

        def resolve_operand(operand: Operand) -> T:
            return values[operand] if isinstance(operand, str) else make_constant(operand)

        for name, (opcode, arguments) in self.iterate_instructions():
            values[name] = operations[opcode](*map(resolve_operand, arguments))
        return [resolve_operand(operand) for operand in self.outputs]

    def __call__(self, x: Value) -> Value:
        """Evaluates an expression with one input, "x", and one output."""
        return self.evaluate({"x": x}, OPCODE_EMITTERS, x.coerce_operand)[0]


@dataclass(frozen=True)
class ActivationSpec:
    value: Expression
    derivative: Expression

    @property
    def is_piecewise(self) -> bool:
        return any(
            instruction.opcode in BOOLEAN_OPCODES for instruction in self.derivative.instructions
        )

    @property
    def has_binary_derivative(self) -> bool:
        """Whether the derivative is always 0 or 1, so that it needs no float buffer."""
        last = dict(self.derivative.iterate_instructions()).get(str(self.derivative.outputs[0]))
        return last is not None and last.opcode == "select_n" and last.arguments[1:] == (0.0, 1.0)


RELU = ActivationSpec(
    Expression((Instruction("max", ("x", 0.0)),), ("r0",)),
    Expression((Instruction("gt", ("x", 0.0)), Instruction("select_n", ("r0", 0.0, 1.0))), ("r1",)),
)
