"""Compares an accelerated function with plain JAX, and checks the memory safety of its kernels."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from convolt import engine
from tests.helpers import guarded_memory


def sample_normal(random, *shape):
    return random.normal(size=shape).astype(np.float32)


def convolve(x, weights, padding="VALID", strides=None, **options):
    numbers = ("NHWC", "HWIO", "NHWC") if x.ndim == 4 else ("NHC", "HIO", "NHC")
    strides = strides or (1,) * (x.ndim - 2)
    return lax.conv_general_dilated(
        x, weights, strides, padding, dimension_numbers=numbers, **options
    )


def apply_max_pool(x, window=(2, 2), strides=None, padding="VALID"):
    return lax.reduce_window(
        x, -jnp.inf, lax.max, (1, *window, 1), (1, *(strides or window), 1), padding
    )


def apply_dropout(x, rate=0.25):
    keep = jax.random.bernoulli(jax.random.key(7), 1 - rate, x.shape)
    return jnp.where(keep, x / (1 - rate), 0)


def apply_batch_norm(x, gamma, beta):
    axes = tuple(range(x.ndim - 1))
    scale = lax.rsqrt(x.var(axes) + 1e-3) * gamma
    return x * scale + (beta - x.mean(axes) * scale)


def compute_relative_error(actual, expected):
    assert actual.shape == expected.shape
    assert actual.dtype == expected.dtype
    actual, expected = np.asarray(actual, float), np.asarray(expected, float)
    return np.linalg.norm(actual - expected) / (np.linalg.norm(expected) + 1e-30)


def assert_close(actual, expected, tolerance=1e-4):
    pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
    errors = [compute_relative_error(*pair) for pair in pairs]
    assert all(error <= tolerance for error in errors), errors


def compute_output_and_gradients(function, *arguments):
    def compute_vjp(*arguments):
        output, pullback = jax.vjp(function, *arguments)
        # Small integers, so that sums of them are exact.
        cotangent = np.random.default_rng(1).integers(-3, 4, output.shape).astype(np.float32)
        return output, pullback(cotangent)

    return jax.jit(compute_vjp)(*arguments)


def assert_parity(function, *arguments, expected_kernels, tolerance=1e-4):
    """Compares the output and all gradients with XLA's, and asserts that `expected_kernels` ran."""
    with engine.record_kernels() as kernels:
        actual = compute_output_and_gradients(engine.accelerate(function), *arguments)
    assert_close(actual, compute_output_and_gradients(function, *arguments), tolerance)
    assert set(expected_kernels.split()) <= {
        label for kernel, _ in kernels for label in get_kernel_labels(kernel)
    }
    for kernel, batch_size in set(kernels):
        guarded_memory.check_memory_safety(kernel, batch_size)
    return kernels


def get_kernel_labels(kernel):
    name = type(kernel).__name__
    algorithms = type(kernel.algorithm).mro()[::-1] if hasattr(kernel, "algorithm") else []
    return [name, *(f"{name}.{algorithm.__name__}" for algorithm in algorithms)]
