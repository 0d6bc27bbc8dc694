"""Finds which errors of Winograd's transforms the consumers of a convolution would amplify.

A large transform's error is relative to the largest input of a tile, not of a receptive field. It
is harmless if every path from the output is piecewise linear up to a sum over all positions: the
largest input then dominates the exact result too. Any equation not known to be so counts as
sensitive, and so does a function's result, whose consumers are unknown.
"""

import heapq
import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from convolt.codegen.expression import OPCODE_EMITTERS, ActivationSpec
from convolt.engine.graph import GraphNode, GraphValue
from convolt.engine.operations.convolution import ErrorSensitivity
from convolt.engine.rules.activation import match_activation
from convolt.engine.rules.convolution_liveness import find_live_shape
from convolt.engine.rules.epilogue import find_per_channel_source, match_dropout
from convolt.engine.rules.matmul import has_dense_dimensions

_IDENTITIES = ("copy", "stop_gradient", "convert_element_type", "reshape", "broadcast_in_dim")
_PASS_THROUGH = (
    *_IDENTITIES, "add", "sub", "neg", "square", "concatenate", "reduce_sum", "reduce_window_sum",
)  # fmt: skip
_NUMPY_NAMES = {
    "sub": "subtract", "mul": "multiply", "div": "divide", "neg": "negative", "max": "maximum",
    "min": "minimum", "lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal",
    "eq": "equal", "ne": "not_equal",
}  # fmt: skip
_NUMPY_OPERATIONS: dict[str, Callable[..., Any]] = {
    "select_n": lambda condition, if_false, if_true: np.where(condition, if_true, if_false),
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "erf": np.vectorize(math.erf),
    "erfc": np.vectorize(math.erfc),
}
_NUMPY_OPERATIONS |= {
    name: getattr(np, _NUMPY_NAMES.get(name, name))
    for name in OPCODE_EMITTERS.keys() - _NUMPY_OPERATIONS.keys()
}
_SENSITIVE = ErrorSensitivity(positions=True, zeros=True, ties=True)


class _Rectifier(NamedTuple):
    """An activation that is Lipschitz at 0 and asymptotically linear, such as ReLU or GELU."""

    node_indices: list[int]
    is_piecewise: bool


# Every earlier convolution visits the same activations, and each visit would trace them.
_rectifiers: weakref.WeakKeyDictionary[GraphValue, _Rectifier | None] = weakref.WeakKeyDictionary()


def find_sensitivity(output: GraphValue) -> ErrorSensitivity:
    """Follows `output` through all of its consumers, in program order."""
    affected: set[GraphValue] = set()
    statistics: set[GraphValue] = set()
    rectifier_outputs: dict[int, bool] = {}
    queued: dict[int, GraphNode] = {}
    pending: list[int] = []
    traced_nodes: list[GraphNode] = []
    zeros = ties = False

    def enqueue_consumers(value: GraphValue, group: set[GraphValue] | None) -> None:
        if group is not None:
            group.add(value)
        for consumer in value.consumers:
            if consumer.topological_index not in queued:
                queued[consumer.topological_index] = consumer
                heapq.heappush(pending, consumer.topological_index)

    def add_affected(value: GraphValue) -> None:
        nonlocal zeros
        enqueue_consumers(value, affected)
        if rectifier := _find_rectifier(value):
            zeros |= rectifier.is_piecewise
            indices = rectifier.node_indices
            rectifier_outputs.update({index: index == indices[-1] for index in indices})

    add_affected(output)
    while pending:
        node = queued[heapq.heappop(pending)]
        if node.topological_index in rectifier_outputs:
            traced_nodes.append(node)
            if rectifier_outputs[node.topological_index]:
                add_affected(node.output)
            else:
                enqueue_consumers(node.output, None)
        elif affected.isdisjoint(node.inputs) or _is_sum_over_positions(node, output.shape[0]):
            for value in node.outputs:
                enqueue_consumers(value, statistics)
        elif node.name in ("add", "sub") and not statistics.isdisjoint(node.inputs):
            # Centering, as in batch normalization, mixes all positions and leaves no exact zeros.
            continue
        elif _is_error_preserving(node, affected):
            traced_nodes.append(node)
            ties |= node.name == "reduce_window_max"
            add_affected(node.output)
        else:
            return _SENSITIVE
    if any(value.is_result for value in affected):
        return _SENSITIVE
    if (live_shape := find_live_shape(output, traced_nodes)) is None:
        return _SENSITIVE
    return ErrorSensitivity(positions=False, zeros=zeros, ties=ties, live_shape=live_shape)


def has_masked_taps(weights: GraphValue) -> bool:
    """Whether `weights` are multiplied by a mask, selected or padded, as in a PixelCNN."""
    while node := weights.get_producer(*_IDENTITIES, "transpose", "rev"):
        weights = node.inputs[0]
    if node := weights.get_producer("mul"):
        return not any(_is_per_channel(each, weights) for each in node.inputs)
    return weights.get_producer("select_n", "pad") is not None


def _is_per_channel(operand: GraphValue, result: GraphValue) -> bool:
    return (
        operand.constant is not None
        or find_per_channel_source(operand, result.shape[-1]) is not None
    )


def _is_sum_over_positions(node: GraphNode, batch_size: int) -> bool:
    shape = node.inputs[0].shape
    if shape[:1] != (batch_size,):
        return False
    if node.name == "reduce_sum":
        return set(node.params["axes"]) >= set(range(1, max(2, len(shape) - 1)))
    return node.name == "dot_general" and len(shape) == 2 and has_dense_dimensions(node)


def _is_error_preserving(node: GraphNode, affected: set[GraphValue]) -> bool:
    """Whether the error of the output of `node` stays small relative to its largest value."""
    if len(node.outputs) != 1 or not node.output.is_static_float32 or not node.output.shape:
        return False
    first, last = node.inputs[0], node.inputs[-1]
    match node.name:
        case "mul":
            factors = [each for each in node.inputs if each not in affected]
            return first is last or any(_is_per_channel(each, node.output) for each in factors)
        case "div":
            return last not in affected and _is_per_channel(last, node.output)
        case "select_n":
            return first not in affected and match_dropout(last.producer) is not None
        case "conv_general_dilated":
            return last not in affected and not has_masked_taps(last)
        case "dot_general":
            return last not in affected and has_dense_dimensions(node)
        case "pad":
            return all(min(config) >= 0 for config in node.params["padding_config"])
        case "integer_pow":
            return bool(node.params["y"] == 2)
        case "reduce_window_max":
            return True
    return node.name in _PASS_THROUGH


def _find_rectifier(value: GraphValue) -> _Rectifier | None:
    if value not in _rectifiers:
        match = match_activation(value, match_dropout)
        _rectifiers[value] = (
            _Rectifier(
                [node.topological_index for node in match.nodes], match.activation.is_piecewise
            )
            if match and _is_rectifier(match.activation)
            else None
        )
    return _rectifiers[value]


def _is_rectifier(activation: ActivationSpec) -> bool:
    step = 1e-7
    x = np.array([-step, 0, step, 1e6, 1e12])
    with np.errstate(all="ignore"):
        (y,) = activation.value.evaluate(
            {"x": x}, _NUMPY_OPERATIONS, lambda constant: np.full_like(x, constant)
        )
        slopes = np.abs(y[3:] / x[3:])
        is_lipschitz = np.abs(np.diff(y[:3])).max() <= 10 * step
        return bool(is_lipschitz and 0 < slopes[0] / 2 < slopes[1] < slopes[0] * 2)
