"""Matches the elementwise function that is applied to an array, and lowers it to an expression.

The derivative comes from JAX's differentiation of those equations, so it has JAX's subgradient at
a nondifferentiable point and follows any custom JVP rule.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from convolt.codegen.expression import ActivationSpec, Expression
from convolt.engine.expression_lowering import (
    ELEMENTWISE_PRIMITIVES,
    ExpressionBuilder,
    UnsupportedExpressionError,
    evaluate_node,
    trace_graph,
)
from convolt.engine.graph import GraphNode, GraphValue

_MAX_EQUATION_COUNT = 24


class ActivationMatch(NamedTuple):
    activation: ActivationSpec
    nodes: list[GraphNode]


def match_activation(
    x: GraphValue, is_boundary: Callable[[GraphNode], object]
) -> ActivationMatch | None:
    """The largest elementwise region that holds all consumers of `x` and has one output."""
    region: list[GraphNode] = []
    region_values, largest_region = {x}, None
    while len(region) < _MAX_EQUATION_COUNT:
        consumers = [
            consumer
            for value in region_values
            for consumer in value.consumers
            if consumer not in region
        ]
        node = min(consumers, key=lambda consumer: consumer.topological_index, default=None)
        if node is None or is_boundary(node) or not _is_elementwise(node, region_values, x):
            break
        region.append(node)
        region_values.add(node.output)
        escaping_values = [
            value
            for value in region_values
            if value.is_result or not set(value.consumers) <= set(region)
        ]
        if escaping_values == [node.output] and node.output.is_static_float32:
            largest_region = list(region)
    try:
        return (
            ActivationMatch(_lower_activation(largest_region, x), largest_region)
            if largest_region
            else None
        )
    except UnsupportedExpressionError:
        return None


def _is_elementwise(node: GraphNode, region_values: set[GraphValue], x: GraphValue) -> bool:
    return (
        (node.name in ELEMENTWISE_PRIMITIVES or node.name == "custom_jvp_call")
        and not node.is_matched
        and not node.equation.effects
        and len(node.outputs) == 1
        and node.output.shape == x.shape
        and all(each in region_values or each.constant is not None for each in node.inputs)
    )


def _lower_activation(region: list[GraphNode], x: GraphValue) -> ActivationSpec:
    def apply_region(array: jax.Array) -> Any:
        arrays = {x: array}
        for node in region:
            evaluate_node(node, arrays)
        return arrays[region[-1].output]

    def compute_jvp(array: jax.Array) -> Any:
        return jax.jvp(apply_region, (array,), (jnp.ones_like(array),))

    graph, _ = trace_graph(compute_jvp, jax.ShapeDtypeStruct(x.shape, jnp.float32))

    def lower_result(result: GraphValue) -> Expression:
        builder = ExpressionBuilder({graph.inputs[0]: ["x"]})
        return builder.build_expression(builder.lower_value(result))

    return ActivationSpec(*map(lower_result, graph.results))
