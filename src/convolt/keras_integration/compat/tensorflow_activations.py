"""Implements `tf.nn`'s activations with Keras's, under TensorFlow's signatures."""

import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

from convolt.keras_integration.patch_registry import (
    Assign,
    Method,
    Patch,
    PatchFeature,
    Wrap,
    declare_patches,
)

ActivationFunction = Callable[..., Any]


# Each of these takes Keras's function, and then the arguments of TensorFlow's.
def _call_with_features(keras_function: ActivationFunction, features: Any, name: Any = None) -> Any:
    return keras_function(features)


def _call_with_x(keras_function: ActivationFunction, x: Any, name: Any = None) -> Any:
    return keras_function(x)


def _call_with_axis(
    keras_function: ActivationFunction, logits: Any, axis: int | None = None, name: Any = None
) -> Any:
    return keras_function(logits, axis=-1 if axis is None else axis)


def _call_gelu(
    keras_function: ActivationFunction, features: Any, approximate: bool = False, name: Any = None
) -> Any:
    return keras_function(features, approximate=approximate)


def _call_leaky_relu(
    keras_function: ActivationFunction, features: Any, alpha: float = 0.2, name: Any = None
) -> Any:
    return keras_function(features, negative_slope=alpha)


def _call_swish(keras_function: ActivationFunction, features: Any, beta: Any = 1.0) -> Any:
    from keras import ops

    if isinstance(beta, int | float) and beta == 1:
        return keras_function(features)
    return ops.multiply(features, ops.sigmoid(ops.multiply(beta, features)))


ACTIVATIONS: dict[str, ActivationFunction] = {
    "elu": _call_with_features,
    "relu": _call_with_features,
    "relu6": _call_with_features,
    "selu": _call_with_features,
    "softplus": _call_with_features,
    "softsign": _call_with_features,
    "sigmoid": _call_with_x,
    "tanh": _call_with_x,
    "softmax": _call_with_axis,
    "log_softmax": _call_with_axis,
    "gelu": _call_gelu,
    "leaky_relu": _call_leaky_relu,
    "silu": _call_swish,
    "swish": _call_swish,
}


@functools.cache
def get_keras_activations() -> dict[str, ActivationFunction]:
    """Each activation by name, with TensorFlow's signature."""
    import keras

    def adapt_signature(name: str) -> ActivationFunction:
        keras_function = getattr(keras.activations, name)

        @functools.wraps(keras_function, assigned=("__name__", "__doc__"), updated=())
        def activation(*arguments: Any, **options: Any) -> Any:
            return ACTIVATIONS[name](keras_function, *arguments, **options)

        return activation

    return {name: adapt_signature(name) for name in ACTIVATIONS}


@declare_patches(PatchFeature.COMPATIBILITY)
def patches() -> Iterator[Patch]:
    """TensorFlow's own `tf.nn.relu` cannot take JAX's arrays, so it passes those to Keras."""
    nn = importlib.import_module("tensorflow").nn
    aliases = []
    for name, adapted in get_keras_activations().items():
        original = getattr(nn, name)
        dispatcher = _build_dispatcher(original, adapted)
        aliases += [(original, name), (dispatcher, name)]
        yield Assign(nn, name, dispatcher)
    yield from build_serialization_patches(aliases)


def _build_dispatcher(
    original: ActivationFunction, adapted: ActivationFunction
) -> ActivationFunction:
    import jax
    import keras

    @functools.wraps(original)
    def activation(*arguments: Any, **options: Any) -> Any:
        values = (*arguments, *options.values())
        is_traced = any(isinstance(value, jax.core.Tracer | keras.KerasTensor) for value in values)
        return (adapted if is_traced else original)(*arguments, **options)

    return activation


def build_serialization_patches(aliases: list[tuple[ActivationFunction, str]]) -> Iterator[Patch]:
    """A layer that is given an alias stores Keras's function of that name, and loads anywhere."""
    import keras
    from keras.src import activations, api_export

    pairs = [(alias, getattr(keras.activations, name)) for alias, name in aliases]

    def wrap_get(original: Method) -> Method:
        return lambda identifier: original(
            next((function for alias, function in pairs if alias is identifier), identifier)
        )

    yield Wrap(activations, "get", wrap_get)
    for alias, function in pairs:
        # A `Lambda` keeps the alias itself, and saves it by this name.
        registered_name = api_export.get_name_from_symbol(function)
        yield Assign(api_export.REGISTERED_OBJS_TO_NAMES, alias, registered_name)
