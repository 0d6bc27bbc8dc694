import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from convolt import engine
from tests.helpers.parity import (
    convolve,
)

ACTIVATIONS = {
    name: getattr(jax.nn, name)
    for name in [
        "relu",
        "relu6",
        "leaky_relu",
        "elu",
        "selu",
        "celu",
        "sigmoid",
        "silu",
        "hard_swish",
        "hard_sigmoid",
        "gelu",
        "softplus",
        "mish",
    ]
} | {
    "tanh": jnp.tanh,
    "exact gelu": functools.partial(jax.nn.gelu, approximate=False),
    "maximum": lambda x: jnp.maximum(x, 0),
    "straight through": lambda x: x + jax.lax.stop_gradient(jnp.abs(x) - x),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation_value_and_derivative_match_xla_elementwise(name):
    breakpoints = [-6, -3, -1, 0, 1, 3, 6]
    tiny, huge = np.logspace(-20, 0, 40), np.logspace(1, 6, 40)
    x = np.concatenate([breakpoints, tiny, -tiny, huge, -huge, np.linspace(-12, 12, 832), [np.nan]])
    x, scale = x.astype(np.float32).reshape(1, 10, 10, 10), jnp.ones(10)

    def function(x):
        return ACTIVATIONS[name](x * scale)

    def compute_value_and_derivative(function):
        y, pullback = jax.vjp(function, x)
        return y, pullback(jnp.ones_like(y))[0]

    assert "activation" in engine.list_decisions(function, x)[-1].operation
    y, derivative = jax.jit(lambda: compute_value_and_derivative(engine.accelerate(function)))()
    expected_y, expected_derivative = compute_value_and_derivative(function)
    np.testing.assert_allclose(y, expected_y, rtol=1e-5, atol=1e-6 * (name == "gelu") + 1e-14)
    np.testing.assert_allclose(derivative, expected_derivative, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    "name", ["exp", "expm1", "log", "log1p", "logistic", "tanh", "erf", "erfc", "sqrt", "rsqrt"]
)
def test_fused_function_at_range_ends_matches_xla(name):
    magnitudes = [0, 1e-30, 1e-6, 0.49, 0.51, 1, 9, 20, 87, 88.3, 88.5, 88.72, 88.73, 3e38, np.inf]
    x = np.float32([*magnitudes, *np.negative(magnitudes[1:]), np.nan]).reshape(2, -1, 1)

    def function(x):
        return getattr(lax, name)(convolve(x, jnp.ones((1, 1, 1))))

    with engine.record_kernels() as kernels:
        actual = jax.jit(engine.accelerate(function))(x)
    assert kernels[0][0].epilogue.activation
    np.testing.assert_allclose(actual, getattr(lax, name)(x), rtol=2e-5, atol=2e-38)
