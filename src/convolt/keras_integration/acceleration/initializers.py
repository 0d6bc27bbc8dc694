"""The same initial weights, without a compilation for each shape.

XLA takes up to a second to compile the random draw for one shape of weights, which is most of the
time that building a model takes. JAX's generator counts the elements in row-major order, so a
prefix of a longer flat draw has identical values, and one such draw serves most layers.
"""

import functools
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import jax
import keras
import numpy as np

from convolt.keras_integration.state import integration

_COMMON_SIZE = 1 << 18  # Drawn in about a millisecond.
_DRAWS = ("uniform", "normal", "truncated_normal")


def wrap_random_module(random: Any) -> SimpleNamespace:
    """Keras's `random` module with flat draws, for its initializers."""
    return SimpleNamespace(
        **vars(random) | {name: _wrap_random_draw(getattr(random, name)) for name in _DRAWS}
    )


def wrap_constant_initializer(value: int, original: Callable[..., Any]) -> Callable[..., Any]:
    """For `Zeros` and `Ones`, which make every bias, scale and optimizer slot."""

    @functools.wraps(original)
    def fill(initializer: Any, shape: Any, dtype: Any = None) -> Any:
        is_plain = isinstance(shape, tuple) and all(type(size) is int for size in shape)
        # Inside a trace, a large array would become a constant of the program.
        is_small = is_plain and math.prod(shape) <= _COMMON_SIZE
        if (
            integration.is_enabled
            and is_small
            and keras.backend.standardize_dtype(dtype) == "float32"
        ):
            return jax.device_put(np.full(shape, value, np.float32))
        return original(initializer, shape, dtype)

    return fill


def _wrap_random_draw(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def draw(shape: Any, **options: Any) -> Any:
        bounds = [value for name, value in options.items() if name not in ("seed", "dtype")]
        is_plain = np.iterable(shape) and all(map(np.isscalar, bounds))
        if not (integration.is_enabled and is_plain and _has_row_major_counter()):
            return original(shape, **options)
        size = math.prod(shape)
        flat = original((max(size, _COMMON_SIZE),), **options)
        if isinstance(flat, jax.core.Tracer) or size >= _COMMON_SIZE:
            return flat[:size].reshape(shape)
        # In NumPy, since JAX would compile the slice.
        return jax.device_put(np.asarray(flat)[:size].reshape(shape).copy())

    return draw


def _has_row_major_counter() -> bool:
    settings = jax.config.values
    is_threefry = settings["jax_default_prng_impl"] == "threefry2x32"
    return is_threefry and bool(settings.get("jax_threefry_partitionable", True))
