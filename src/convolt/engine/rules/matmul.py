"""The rule for dense layers."""

import math

import jax

from convolt.engine.graph import GraphNode
from convolt.engine.operations.matmul import MatmulOperation
from convolt.engine.patterns import Capture, Equation, PatternMatch
from convolt.engine.rules.base import Replacement, Rule, ValueReader, require_float32

_MAX_ELEMENT_COUNT = 1 << 31


def has_dense_dimensions(dot: GraphNode) -> bool:
    """Whether the `dot_general` equation `dot` multiplies [..., input] by [input, output]."""
    (x, weights), (contracted, batched) = dot.inputs, dot.params["dimension_numbers"]
    axes = tuple(map(tuple, (*contracted, *batched)))
    return len(weights.shape) == 2 and axes == ((len(x.shape) - 1,), (0,), (), ())


def is_dense_matmul(node: GraphNode) -> bool:
    return (
        node.name == "dot_general"
        and all(value.is_static_float32 for value in (*node.inputs, node.output))
        and has_dense_dimensions(node)
        and math.prod(node.inputs[0].shape) < _MAX_ELEMENT_COUNT
    )


def _build_matmul(match: PatternMatch) -> Replacement | None:
    x, weights = match["x"], match["weights"]
    require_float32(x, weights, match.root.output)
    if not is_dense_matmul(match.root):
        return None

    def compute_product(read: ValueReader) -> list[jax.Array]:
        return MatmulOperation()(x=read(x), weights=read(weights))

    return Replacement("matrix product", match.nodes, match.root.outputs, compute_product)


MATMUL_RULE = Rule(Equation("dot_general", Capture("x"), Capture("weights")), _build_matmul)
