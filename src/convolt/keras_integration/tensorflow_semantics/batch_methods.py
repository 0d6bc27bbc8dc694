"""Inputs of the `*_on_batch` methods and of `assign` that TensorFlow accepts and JAX rejects."""

import functools
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import jax
import keras
import numpy as np
from keras.src.trainers.data_adapters.data_adapter_utils import PartialBatchList

from convolt.keras_integration.call_context import KerasStep
from convolt.keras_integration.patch_registry import Method
from convolt.keras_integration.state import integration

_is_single_batch: ContextVar[bool] = ContextVar("is_lone_batch", default=False)


def wrap_batch_method(original: Method) -> Method:
    """The `*_on_batch` calls pass their data to JAX, which rejects tensors and data frames."""

    @functools.wraps(original)
    def wrapper(model: Any, *arguments: Any, **options: Any) -> Any:
        if integration.is_enabled_for_model(model):
            arguments, options = jax.tree.map(_convert_for_jax, (arguments, options))
        with _is_single_batch.set(True):
            return original(model, *arguments, **options)

    return wrapper


def wrap_single_batch_function(make_function: Method) -> Method:
    """With `steps_per_execution`, Keras reads each row of an `*_on_batch` call as a batch."""

    @functools.wraps(make_function)
    def wrapper(model: Any, step: KerasStep, **options: Any) -> Any:
        run = make_function(model, step, **options)
        if model.steps_per_execution == 1 or not integration.is_enabled_for_model(model):
            return run

        def function(state: Any, batches: Iterator[Any]) -> Any:
            return run(
                state, iter([PartialBatchList(batches)]) if _is_single_batch.get() else batches
            )

        return function

    return wrapper


def _convert_for_jax(data: Any) -> Any:
    is_foreign = hasattr(data, "__array__") and not isinstance(data, np.ndarray | jax.Array)
    return np.asarray(data) if is_foreign else data


def wrap_assign_with_copy(original: Method) -> Method:
    """A step donates its variables' arrays, so two variables must not hold the same one.

    They would after `target.assign(weight)`, and after a `fit` with `use_ema=True`.
    """

    @functools.wraps(original)
    def assign(variable: Any, value: Any) -> Any:
        if isinstance(value, keras.Variable) and integration.is_enabled:
            value = jax.numpy.copy(value.value)
        return original(variable, value)

    return assign
