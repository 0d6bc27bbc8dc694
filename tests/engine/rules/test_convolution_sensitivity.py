"""Inputs and consumers that amplify the errors of Winograd's larger transforms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from convolt import engine
from convolt.engine.graph import JaxprGraph
from convolt.engine.rules.convolution_sensitivity import find_sensitivity
from tests.helpers.parity import (
    apply_batch_norm,
    apply_dropout,
    apply_max_pool,
    assert_close,
    assert_parity,
    convolve,
    sample_normal,
)

relu = jax.nn.relu


def average_positions(z):
    return z.mean(tuple(range(1, z.ndim - 1)))


ZERO_SENSITIVE = {
    "masking": lambda z: jnp.where((z != 0).any(-1, keepdims=True), z + 1, 0),
    "sign": jnp.sign,
    "prelu": lambda z: relu(z) - np.linspace(0, 1, 32, dtype=np.float32) * relu(-z),
    "reshaped relu": lambda z: jax.jit(relu)(z.reshape(2, -1, 32)),
    "unit norm": lambda z: z * lax.rsqrt((z * z).sum(-1, keepdims=True) + 1e-12),
    "scan": lambda z: lax.map(lambda row: relu(row), z),
}


@pytest.mark.parametrize(("seed", "consumer"), list(enumerate(ZERO_SENSITIVE)))
def test_convolution_on_zero_background_matches_xla(seed, consumer):
    random = np.random.default_rng(seed)
    shape, kernel_size = [((40,), (3,)), ((16, 16), (3, 3)), ((40,), (2,))][seed % 3]
    x = sample_normal(random, 2, *shape, 32)
    for sample in x:
        sample[random.integers(5, 12) :] = 0

    def function(x, weights):
        return average_positions(ZERO_SENSITIVE[consumer](convolve(x, weights, "SAME")))

    assert_parity(
        function,
        x,
        sample_normal(random, *kernel_size, 32, 32) / 8,
        expected_kernels="ConvolutionKernel",
    )


@pytest.mark.parametrize("kernel_size", [2, 3, 5])
def test_causal_convolution_with_fill_values_keeps_earlier_steps(kernel_size):
    random = np.random.default_rng(kernel_size)
    x, weights = sample_normal(random, 8, 64, 32), sample_normal(random, kernel_size, 32, 32)
    is_valid = np.arange(64)[:, None] < np.arange(40, 48)[:, None, None]

    def function(x, weights):
        return jnp.where(is_valid, convolve(x, weights, ((kernel_size - 1, 0),)), 0)

    predict = jax.jit(engine.accelerate(function))
    for fill in (np.nan, np.inf, 9.97e36, -9999):
        assert_close(predict(np.where(is_valid, x, fill), weights), function(x, weights))
    assert_parity(
        function, np.where(is_valid, x, 1e9), weights, expected_kernels="ConvolutionKernel"
    )


def test_masked_convolution_with_fill_values_ignores_masked_taps():
    random = np.random.default_rng(0)
    x, mask = sample_normal(random, 2, 40, 32), np.float32([1, 1, 0])[:, None, None]
    x[0, 20:] = x[1, 21:] = 1e9

    def function(x, weights):
        return convolve(x, weights * mask, "SAME")[:, :20]

    assert_parity(
        function,
        x,
        sample_normal(random, 3, 32, 32),
        expected_kernels="ConvolutionKernel.DirectForward",
    )


@pytest.mark.parametrize(
    ("consumer", "positions", "zeros"),
    [
        (lambda z: relu(apply_batch_norm(z, 1.0, 0.0)), False, False),
        (lambda z: average_positions(jax.nn.gelu(z)), False, False),
        (
            lambda z: apply_dropout(apply_max_pool(relu(z))).reshape(2, -1) @ jnp.ones((64, 3)),
            False,
            True,
        ),
        (lambda z: average_positions(jnp.tanh(z)), True, True),
        (lambda z: average_positions(jnp.sqrt(relu(z))), True, True),
        (lambda z: (average_positions(z), z), True, True),
    ],
)
def test_find_sensitivity_for_each_consumer_reports_what_it_amplifies(consumer, positions, zeros):
    graph = JaxprGraph(jax.make_jaxpr(consumer)(jnp.ones((2, 8, 8, 4))))
    sensitivity = find_sensitivity(graph.inputs[0])
    assert (sensitivity.positions, sensitivity.zeros) == (positions, zeros)
