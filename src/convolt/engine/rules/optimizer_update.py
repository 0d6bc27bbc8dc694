"""The rule for an optimizer update, for which XLA makes one pass over memory per output."""

import math
from collections.abc import Sequence

import jax

from convolt.engine.expression_lowering import (
    ELEMENTWISE_PRIMITIVES,
    ExpressionBuilder,
    UnsupportedExpressionError,
)
from convolt.engine.graph import GraphNode, GraphValue
from convolt.engine.operations.optimizer_update import OptimizerUpdateOperation
from convolt.engine.patterns import Equation, OneOf, PatternMatch
from convolt.engine.rules.base import Replacement, Rule, ValueReader

# Smaller arrays stay in the L1 cache between XLA's passes.
_MIN_ELEMENT_COUNT, _MAX_ELEMENT_COUNT = 2048, 1 << 31


def _is_fusible(node: GraphNode | None, shape: tuple[int, ...]) -> bool:
    if (
        node is None
        or node.is_matched
        or node.name not in ELEMENTWISE_PRIMITIVES
        or node.output.shape != shape
    ):
        return False
    return node.output.constant is None and all(each.shape in ((), shape) for each in node.inputs)


def _find_connected_region(start: GraphNode) -> list[GraphNode]:
    shape, region, frontier = start.output.shape, {start}, [start]
    while frontier:
        node = frontier.pop()
        for value in (node.output, *node.inputs):
            if value.shape == shape and value.constant is None:
                neighbors = {
                    each
                    for each in (value.producer, *value.consumers)
                    if each and _is_fusible(each, shape)
                }
                frontier += neighbors - region
                region |= neighbors
    return sorted(region, key=lambda node: node.topological_index)


def _find_overwritten_input(value: GraphValue, arrays: Sequence[GraphValue]) -> GraphValue | None:
    """The input that `value` overwrites: the leftmost array, as `m` in `m + (g - m) * rate`."""
    while value not in arrays:
        array_inputs = (
            [each for each in value.producer.inputs if each.shape and each.constant is None]
            if value.producer
            else []
        )
        if not array_inputs:
            return None
        value = array_inputs[0]
    return value


def _build_optimizer_update(match: PatternMatch) -> Replacement | None:
    """Fuses the connected elementwise equations of one shape, if they have several outputs."""
    node, shape = match.root, match.root.output.shape
    if (
        not node.output.is_static_float32
        or not _MIN_ELEMENT_COUNT <= math.prod(shape) < _MAX_ELEMENT_COUNT
    ):
        return None
    if not _is_fusible(node, shape):
        return None
    region = _find_connected_region(node)
    external_consumers = {each.output: set(each.output.consumers) - set(region) for each in region}
    outputs = [
        value for value, consumers in external_consumers.items() if consumers or value.is_result
    ]
    inputs = [
        value
        for each in region
        for value in each.inputs
        if value not in external_consumers and value.constant is None
    ]
    names = {value: f"x{index}" for index, value in enumerate(dict.fromkeys(inputs))}
    is_read_early = any(
        consumer.topological_index < region[-1].topological_index
        for consumers in external_consumers.values()
        for consumer in consumers
    )
    if (
        len(outputs) < 2
        or is_read_early
        or not all(each.is_static_float32 for each in (*names, *outputs))
    ):
        return None

    builder = ExpressionBuilder({value: [name] for value, name in names.items()})
    try:
        expression = builder.build_expression(
            operand for value in outputs for operand in builder.lower_value(value)
        )
    except UnsupportedExpressionError:
        return None
    arrays = [value for value in names if value.shape]
    output_names = {
        _find_overwritten_input(value, arrays): f"y{index}" for index, value in enumerate(outputs)
    }
    operation = OptimizerUpdateOperation(
        expression, tuple((names[old], new) for old, new in output_names.items() if old)
    )

    def compute_outputs(read: ValueReader) -> list[jax.Array]:
        return operation(**{name: read(value) for value, name in names.items()})

    return Replacement("update in one pass", region, outputs, compute_outputs)


OPTIMIZER_UPDATE_RULE = Rule(OneOf(Equation("add"), Equation("sub")), _build_optimizer_update)
