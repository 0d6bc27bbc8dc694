"""Which models are compiled, and the warning for a model that runs eagerly unrequested.

Keras sets `supports_jit = False` on some layers for TensorFlow's sake, where the step is still a
graph. On JAX the flag makes the whole model run eagerly.
"""

import functools
import inspect
from typing import Any
from weakref import WeakSet

import jax
from keras import layers

from convolt.keras_integration.model_introspection import is_builtin_layer
from convolt.keras_integration.patch_registry import Method
from convolt.keras_integration.state import integration
from convolt.utils.logging import log_warning_once

_TRACEABLE_LAYERS = (
    layers.RandomCrop,
    layers.RandomPerspective,
    layers.RandomRotation,
    layers.RandomShear,
    layers.RandomTranslation,
    layers.RandomZoom,
)
_CONFIGURATION_METHODS = {"__init__", "get_config", "from_config"}

_compiled_without_jit: WeakSet[Any] = WeakSet()
_loaded_without_jit: WeakSet[Any] = WeakSet()


def _is_traceable(layer: Any) -> bool:
    """A subclass that overrides the computation keeps its flag: its code may need eager mode."""
    for layer_class in type(layer).__mro__:
        if layer_class in _TRACEABLE_LAYERS:
            return True
        methods = {name for name, value in vars(layer_class).items() if inspect.isroutine(value)}
        if methods - _CONFIGURATION_METHODS:
            break
    return False


def _find_eager_layers(model: Any) -> list[Any]:
    return [
        layer
        for layer in model._flatten_layers()
        if not (layer.supports_jit or _is_traceable(layer))
    ]


def wrap_model_supports_jit(original: Method) -> Method:
    @functools.wraps(original)
    def model_supports_jit(model: Any) -> Any:
        return (
            not _find_eager_layers(model)
            if integration.is_enabled_for_model(model)
            else original(model)
        )

    return model_supports_jit


def record_jit_request(original: Method) -> Method:
    names = list(inspect.signature(original).parameters)[1:]

    @functools.wraps(original)
    def compile_model(model: Any, *arguments: Any, **options: Any) -> Any:
        _loaded_without_jit.discard(model)
        _compiled_without_jit.discard(model)
        if not (dict(zip(names, arguments, strict=False)) | options).get("jit_compile", "auto"):
            _compiled_without_jit.add(model)
        return original(model, *arguments, **options)

    return compile_model


def resolve_saved_jit_compile(original: Method) -> Method:
    """Keras saves what `jit_compile="auto"` resolved to, so a saved False may be no request."""

    @functools.wraps(original)
    def compile_from_config(model: Any, config: dict[str, Any]) -> Any:
        if not integration.is_enabled or config.get("jit_compile", "auto"):
            return original(model, config)
        model_layers = model._flatten_layers()
        # Only user code can need eager execution.
        if all(map(is_builtin_layer, model_layers)) or not all(
            layer.supports_jit for layer in model_layers
        ):
            return original(model, config | {"jit_compile": "auto"})
        result = original(model, config)
        _loaded_without_jit.add(model)
        return result

    return compile_from_config


def warn_if_eager(model: Any) -> None:
    if model.run_eagerly or model.jit_compile:
        return
    prefix = f"{model.name} runs eagerly, which is several times slower, because"
    if model in _loaded_without_jit:
        log_warning_once(
            f"{prefix} it was saved with jit_compile=False, the default of TensorFlow on a CPU. "
            "Set model.jit_compile = True after loading it."
        )
    elif model not in _compiled_without_jit and (eager_layers := _find_eager_layers(model)):
        names = ", ".join(f"{layer.name} ({type(layer).__name__})" for layer in eager_layers)
        log_warning_once(
            f"{prefix} supports_jit is False for {names}. Apply such layers to the data before "
            "the model, or pass jit_compile=False to compile() to accept eager execution."
        )


def wrap_random_crop(original: Method) -> Method:
    """`RandomCrop` slices with `start:stop`, which JAX rejects when `start` is traced."""

    @functools.wraps(original)
    def random_crop(layer: Any, images: Any, offsets: Any, *arguments: Any, **options: Any) -> Any:
        if any(isinstance(offset, jax.core.Tracer) for offset in offsets):
            axes, sizes = (layer.height_axis, layer.width_axis), (layer.height, layer.width)
            for offset, size, axis in zip(offsets, sizes, axes, strict=True):
                images = jax.lax.dynamic_slice_in_dim(images, offset, size, axis % images.ndim)
            offsets = (0, 0)
        return original(layer, images, offsets, *arguments, **options)

    return random_crop
