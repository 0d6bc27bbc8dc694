"""Inputs that only skipped positions read must not leak through a Winograd transform."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from convolt import engine
from convolt.engine.graph import JaxprGraph
from convolt.engine.rules.convolution_sensitivity import find_sensitivity
from tests.helpers.parity import (
    apply_dropout,
    apply_max_pool,
    assert_close,
    assert_parity,
    convolve,
    sample_normal,
)

relu = jax.nn.relu


def mix_channels(z, kernel_size=1, stride=1, padding="VALID", **options):
    rank, channel_count = z.ndim - 2, z.shape[-1]
    weights = sample_normal(np.random.default_rng(1), *[kernel_size] * rank, *[channel_count] * 2)
    return convolve(z, weights / 16, padding, (stride,) * rank, **options)


def apply_sum_pool(z, size):
    window = (1, *[size] * (z.ndim - 2), 1)
    return lax.reduce_window(z, 0.0, lax.add, window, window, "VALID")


def sum_positions(z):
    return z.sum(tuple(range(1, z.ndim - 1)))


def pad_positions(z, config):
    return lax.pad(z, 0.0, [(0, 0, 0), config, config, (0, 0, 0)])


@pytest.mark.parametrize(
    ("consumer", "expected"),
    [
        (apply_max_pool, (10, 12)),
        (lambda z: apply_max_pool(z, padding="SAME"), (11, 12)),
        (lambda z: apply_max_pool(relu(z), (3, 3), (2, 2)), (11, 11)),
        (lambda z: apply_sum_pool(z, 5), (10, 10)),
        (lambda z: apply_max_pool(mix_channels(apply_max_pool(z), 3)), (8, 12)),
        (lambda z: mix_channels(z, 3, padding=[(0, -2)] * 2), (9, 10)),
        (
            lambda z: apply_sum_pool(
                mix_channels(z, 2, padding=[(1, 1)] * 2, lhs_dilation=(2, 2)), 9
            ),
            (9, 9),
        ),
        (lambda z: apply_sum_pool(pad_positions(z, (2, 0, 0)), 5), (8, 8)),
        (lambda z: mix_channels(z, 1, 2) + mix_channels(z, 3, 2, "SAME"), (11, 12)),
        (lambda z: mix_channels(z, 1, 2), None),
        (lambda z: mix_channels(z, 3, padding=[(-1, 0)] * 2), None),
        (lambda z: mix_channels(z, 2, rhs_dilation=(7, 7)), None),
        (lambda z: apply_sum_pool(z.reshape(2, -1, 4), 5), None),
    ],
)
def test_live_shape_for_each_consumer_is_the_rectangle_read(consumer, expected):
    closed_jaxpr = jax.make_jaxpr(lambda z: sum_positions(consumer(z)))(jnp.ones((2, 11, 12, 4)))
    sensitivity = find_sensitivity(JaxprGraph(closed_jaxpr).inputs[0])
    assert sensitivity.live_shape == expected
    assert sensitivity.positions == (expected is None)


# (spatial shape, a consumer that skips the last position of each axis)
SKIPPING_CONSUMERS = {
    "1x1 stride": ((64,), lambda z: mix_channels(z, 1, 2)),
    "stride": ((64,), lambda z: mix_channels(relu(z), 3, 2)),
    "overlapping max-pool": ((64,), lambda z: apply_max_pool(relu(z), (3,), (2,))),
    "average pool": ((64,), lambda z: apply_sum_pool(relu(z), 3)),
    "fused max-pool": ((15, 15), lambda z: apply_max_pool(relu(z))),
    "next layer's max-pool": (
        (26, 26),
        lambda z: apply_max_pool(mix_channels(apply_dropout(apply_max_pool(relu(z))), 3)),
    ),
}


@pytest.mark.parametrize("name", SKIPPING_CONSUMERS)
def test_convolution_fill_value_at_skipped_position_has_no_effect(name):
    shape, consumer = SKIPPING_CONSUMERS[name]
    random = np.random.default_rng(0)
    x = sample_normal(random, 4, *shape, 32)
    weights = sample_normal(random, *[3] * len(shape), 32, 32) / 8
    is_last = (np.indices(shape) == shape[0] - 1).any(0)[..., None]

    def function(x, weights):
        return sum_positions(consumer(convolve(x, weights, [(2, 0)] * len(shape))))

    predict, expected = jax.jit(engine.accelerate(function)), function(x, weights)
    for fill in (np.nan, 9.97e36, -9999):
        assert_close(predict(np.where(is_last, fill, x), weights), expected)
    assert_parity(
        function, np.where(is_last, 1e9, x), weights, expected_kernels="ConvolutionKernel"
    )


def test_convolution_stack_with_dead_rows_keeps_large_transforms_without_copies():
    def compute_loss(weights, x):
        for layer_weights in weights:
            x = apply_max_pool(relu(convolve(x, layer_weights)))
        return x.sum()

    random = np.random.default_rng(0)
    weights, x = list(sample_normal(random, 2, 3, 3, 32, 32)), sample_normal(random, 4, 28, 28, 32)
    with engine.record_kernels() as kernels:
        lowered = jax.jit(engine.accelerate(compute_loss)).lower(weights, x)
    assert [kernel.geometry.input_shape for kernel, _ in kernels] == [(26, 26, 32), (12, 12, 32)]
    assert all(max(kernel.algorithm.output_tile) > 2 for kernel, _ in kernels)
    assert "f32[4,13,13,32]" not in lowered.compile().as_text()
