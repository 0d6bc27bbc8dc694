"""Rules for pooling that is not part of an epilogue. It reuses the kernels of other operations."""

import jax
import jax.numpy as jnp

from convolt.engine.patterns import Capture, Equation, PatternMatch
from convolt.engine.rules.base import (
    Replacement,
    Rule,
    UnsupportedPatternError,
    ValueReader,
    require_float32,
)
from convolt.engine.rules.convolution import build_fused_convolution
from convolt.engine.rules.epilogue import EpilogueMatcher, build_standalone_epilogue
from convolt.engine.rules.window_geometry import expand_to_nhwc, get_pooling_axes, is_image_batch
from convolt.kernels.common.geometry import ConvolutionGeometry
from convolt.kernels.epilogue.spec import MAX_WINDOW_SIZE

_UNSUPPORTED_POOL_MESSAGE = (
    f"only channels-last pools of up to {MAX_WINDOW_SIZE} values have a kernel"
)


def _build_max_pool(match: PatternMatch) -> Replacement:
    x, node = match["x"], match.root
    require_float32(x)
    if (
        not is_image_batch(x)
        or not (matcher := EpilogueMatcher(x, node, tiled_pools_only=False)).nodes
    ):
        raise UnsupportedPatternError(_UNSUPPORTED_POOL_MESSAGE)
    return build_standalone_epilogue(x, matcher)


def _build_sum_pool(match: PatternMatch) -> Replacement:
    """reduce_window_sum(x) is a depthwise convolution of x with weights of 1."""
    x, node = match["x"], match.root
    require_float32(x)
    axes = get_pooling_axes(node)
    if axes is None or axes[0].kernel_size * axes[1].kernel_size > MAX_WINDOW_SIZE:
        raise UnsupportedPatternError(_UNSUPPORTED_POOL_MESSAGE)
    geometry = ConvolutionGeometry(*axes, x.shape[-1], x.shape[-1], depthwise=True)

    def read_operands(read: ValueReader) -> tuple[jax.Array, jax.Array]:
        return expand_to_nhwc(read(x)), jnp.ones(geometry.weights_shape, jnp.float32)

    return build_fused_convolution("mean-pool", [node], geometry, read_operands)


MAX_POOL_RULE = Rule(Equation("reduce_window_max", Capture("x")), _build_max_pool)
# A constant input is the divisor of a padded average pool, which XLA folds at compile time.
SUM_POOL_RULE = Rule(
    Equation("reduce_window_sum", Capture("x", lambda x: x.constant is None)), _build_sum_pool
)
