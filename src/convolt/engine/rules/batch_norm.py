"""The rule for the statistics of batch normalization. The normalization itself is an epilogue."""

import functools
import math

import jax
import jax.numpy as jnp

from convolt.engine.graph import GraphNode
from convolt.engine.operations.batch_norm import BatchStatisticsOperation
from convolt.engine.patterns import Capture, Equation, OneOf, PatternMatch
from convolt.engine.rules.base import Replacement, Rule, ValueReader
from convolt.engine.rules.epilogue import find_per_channel_source
from convolt.engine.rules.window_geometry import is_image_batch


def _is_sum_over_pixels(node: GraphNode) -> bool:
    if node.name != "reduce_sum" or node.is_matched:
        return False
    return tuple(node.params["axes"]) == tuple(range(len(node.inputs[0].shape) - 1))


_DEVIATION = Equation("sub", Capture("x", is_image_batch), Capture("center"))
_SUM_SQUARED_DEVIATIONS = Equation(
    "reduce_sum",
    OneOf(Equation("square", _DEVIATION), Equation("integer_pow", _DEVIATION, y=2)),
    where=_is_sum_over_pixels,
)


def _build_batch_statistics(match: PatternMatch) -> list[Replacement] | None:
    """Computes Σ x and Σ (x - center)² from one pass over x.

    Σ x = n mean, and Σ (x - center)² = Σ (x - mean)² + n (mean - center)².
    """
    x = match["x"]
    pixel_count, channel_count = math.prod(x.shape[:-1]), x.shape[-1]
    center = find_per_channel_source(match["center"], channel_count)
    sum_nodes = [node for node in x.consumers if _is_sum_over_pixels(node)]
    if center is None or not sum_nodes:
        return None

    @functools.cache
    def compute_moments(read: ValueReader) -> list[jax.Array]:
        return BatchStatisticsOperation()(x=read(x).reshape(pixel_count, channel_count))

    def compute_sum(read: ValueReader) -> list[jax.Array]:
        return [compute_moments(read)[0] * pixel_count]

    def compute_squared_deviations(read: ValueReader) -> list[jax.Array]:
        mean, sum_squared_deviations = compute_moments(read)
        return [sum_squared_deviations + pixel_count * jnp.square(mean - read(center).reshape(-1))]

    description = "batch statistics"
    return [
        *(Replacement(description, [node], node.outputs, compute_sum) for node in sum_nodes),
        Replacement(description, match.nodes, match.root.outputs, compute_squared_deviations),
    ]


BATCH_STATISTICS_RULE = Rule(_SUM_SQUARED_DEVIATIONS, _build_batch_statistics, priority=1)
