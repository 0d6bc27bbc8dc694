"""Lowers elementwise equations to the expressions that kernels evaluate."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from convolt.codegen.expression import OPCODE_EMITTERS, Expression, Instruction, Operand
from convolt.engine.graph import GraphNode, GraphValue, JaxprGraph, get_inlinable_body

_OPCODE_ALIASES = {"add_any": "add", "and": "bitwise_and", "or": "bitwise_or"}
_IDENTITIES = ("copy", "stop_gradient", "convert_element_type")
ELEMENTWISE_PRIMITIVES = {
    *OPCODE_EMITTERS,
    *_OPCODE_ALIASES,
    *_IDENTITIES,
    "integer_pow",
    "square",
    "rsqrt",
}
_MAX_EXPONENT = 4


class UnsupportedExpressionError(Exception):
    """The equations cannot be lowered to an expression."""


def _attach_derivative(function: Callable[..., Any], derivative: Callable[[Any, Any], Any]) -> Any:
    wrapped: Any = jax.custom_jvp(function)
    wrapped.defjvps(lambda tangent, y, x: tangent * derivative(x, y))
    return wrapped


# JAX's JVP rules for these differ by release, and some use primitives that have no opcode.
_CUSTOM_DERIVATIVE_FUNCTIONS = {
    "tanh": _attach_derivative(lax.tanh, lambda x, y: 1 - y * y),
    "logistic": _attach_derivative(lax.logistic, lambda x, y: y * (1 - y)),
    "erf": _attach_derivative(lax.erf, lambda x, y: lax.exp(-x * x) * (2 / math.sqrt(math.pi))),
    "erfc": _attach_derivative(lax.erfc, lambda x, y: lax.exp(-x * x) * (-2 / math.sqrt(math.pi))),
}


def get_array_or_constant(value: GraphValue, arrays: dict[GraphValue, Any]) -> Any:
    if value in arrays:
        return arrays[value]
    assert value.constant is not None
    return jnp.full(value.shape, value.constant, value.aval.dtype)


def evaluate_node(node: GraphNode, arrays: dict[GraphValue, Any]) -> None:
    """Evaluates `node` on `arrays` and adds its outputs, with a derivative that can be lowered."""
    arguments = [get_array_or_constant(each, arrays) for each in node.inputs]
    results = (
        [_CUSTOM_DERIVATIVE_FUNCTIONS[node.name](*arguments)]
        if node.name in _CUSTOM_DERIVATIVE_FUNCTIONS
        else node.bind(arguments)
    )
    arrays.update(zip(node.outputs, results, strict=True))


def trace_graph(function: Callable[..., Any], *arguments: Any) -> tuple[JaxprGraph, Any]:
    """The graph of a function that will not be differentiated again, and its result's shapes."""
    closed_jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    return JaxprGraph(
        closed_jaxpr,
        lambda equation: equation.params.get("call_jaxpr") or get_inlinable_body(equation),
    ), shapes


class ExpressionBuilder:
    """Lowers graph values to instructions, given the operands of the expression's `inputs`.

    A value lowers to one operand for each block of its last axis. This class uses a single block.
    """

    def __init__(self, inputs: dict[GraphValue, list[Operand]]) -> None:
        self._instructions: list[Instruction] = []
        self._operands = dict(inputs)

    def build_expression(self, outputs: Iterable[Operand]) -> Expression:
        outputs = tuple(outputs)
        return Expression(tuple(self._instructions), outputs)

    def lower_value(self, value: GraphValue) -> list[Operand]:
        if value not in self._operands:
            if value.constant is not None:
                self._operands[value] = [value.constant] * self.count_blocks(value)
            elif value.producer is None:
                raise UnsupportedExpressionError
            else:
                self._operands[value] = self.lower_node(value.producer, value)
        return self._operands[value]

    def count_blocks(self, value: GraphValue) -> int:
        return 1

    def lower_node(self, node: GraphNode, value: GraphValue) -> list[Operand]:
        name = _OPCODE_ALIASES.get(node.name, node.name)
        if name == "broadcast_in_dim" and not node.inputs[0].shape:
            return self.lower_value(node.inputs[0]) * self.count_blocks(value)
        # Only comparisons produce booleans, and only `select_n` and logical opcodes consume them.
        expected_dtypes = ["bool" if name.startswith("bitwise") else "float32"] * len(node.inputs)
        expected_dtypes = ["bool", "float32", "float32"] if name == "select_n" else expected_dtypes
        if (
            node.name not in ELEMENTWISE_PRIMITIVES
            or [each.aval.dtype for each in node.inputs] != expected_dtypes
        ):
            raise UnsupportedExpressionError
        if name in _IDENTITIES and value.aval.dtype != "float32":
            raise UnsupportedExpressionError
        block_operands = zip(
            *(itertools.cycle(self.lower_value(each)) for each in node.inputs), strict=False
        )
        return [
            self._lower_elementwise(name, node, each)
            for each in itertools.islice(block_operands, self.count_blocks(value))
        ]

    def _lower_elementwise(
        self, name: str, node: GraphNode, arguments: Sequence[Operand]
    ) -> Operand:
        if name in _IDENTITIES:
            return arguments[0]
        if name == "rsqrt":
            return self.add_instruction("div", 1.0, self.add_instruction("sqrt", *arguments))
        if name in ("square", "integer_pow"):
            exponent = node.params.get("y", 2)
            if abs(exponent) > _MAX_EXPONENT:
                raise UnsupportedExpressionError
            power: Operand = 1.0
            for _ in range(abs(exponent)):
                power = self.add_instruction("mul", power, *arguments)
            return power if exponent >= 0 else self.add_instruction("div", 1.0, power)
        return self.add_instruction(name, *arguments)

    def add_instruction(self, opcode: str, *arguments: Operand) -> Operand:
        identity = {"mul": 1.0, "add": 0.0}.get(opcode)
        if identity in arguments:
            return arguments[1 - arguments.index(identity)]
        instruction = Instruction(opcode, arguments)
        if instruction not in self._instructions:
            self._instructions.append(instruction)
        return Expression.get_result_name(self._instructions.index(instruction))
