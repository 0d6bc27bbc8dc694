"""A shim for the `tensorflow` module when TensorFlow is not installed.

It contains Keras, and the few names that tutorials use around it and that mean the same on JAX. Any
other name raises an error with a migration hint.
"""

import functools
import importlib
import inspect
import logging
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any, NoReturn

from convolt.errors import ConvoltError
from convolt.keras_integration.compat import tensorflow_activations
from convolt.keras_integration.compat.keras2_aliases import TF_KERAS, MissingAttributeError
from convolt.keras_integration.patch_registry import (
    Assign,
    Method,
    Patch,
    PatchFeature,
    Wrap,
    declare_patches,
)

_FROM_KERAS = ("initializers", "losses", "metrics", "optimizers")
_DTYPES = ("bool", "uint8", "int32", "int64", "float16", "float32", "float64")

_MIGRATION_HINTS = {
    "data": "Pass NumPy arrays, a keras.utils.PyDataset or convolt.images(path) to fit",
    "image": "Use keras.ops.image, or Keras's preprocessing layers",
    "random": "Use keras.random",
    **dict.fromkeys(("config", "test", "device"), "Delete the line, since JAX chooses the device"),
    "GradientTape": "Use model.fit, or jax.grad on model.stateless_call",
    "function": "Delete it, since `fit` compiles its own step",
    "constant": "Use a NumPy array",
    "io": "Use Python's own files, or keras.utils.load_img",
}
_DEFAULT_HINT = "Use keras.ops, which has most of its operations under the same names"


class MissingModuleError(ConvoltError, ModuleNotFoundError):
    """Also an ImportError, so that a script's own `except` keeps working."""


class _ShimModule(ModuleType):
    def __init__(self, name: str, /, **contents: Any) -> None:
        super().__init__(name)
        vars(self).update(contents)

    def __reduce__(self) -> tuple[Any, ...]:
        """joblib pickles the globals that a function uses, and `tf` may be among them."""
        return resolve_module, (self.__name__, ())

    def __getattr__(self, name: str) -> Any:
        full_name = f"{self.__name__}.{name}"
        migration_hint = _MIGRATION_HINTS.get(full_name.split(".")[1], _DEFAULT_HINT)
        raise MissingAttributeError(_describe_missing_tensorflow(full_name, migration_hint))


@functools.cache
def get_shim() -> ModuleType:
    keras = importlib.import_module(TF_KERAS)
    # Most tutorials begin by printing the version.
    version = f"none (Keras {keras.__version__} on JAX, through Convolt)"
    return _ShimModule(
        "tensorflow",
        keras=keras,
        nn=_ShimModule("tensorflow.nn", **tensorflow_activations.get_keras_activations()),
        random=_ShimModule("tensorflow.random", set_seed=_set_seed),
        config=_ShimModule("tensorflow.config", list_physical_devices=_list_devices),
        get_logger=lambda: logging.getLogger("tensorflow"),
        version=_ShimModule("tensorflow.version", VERSION=version),
        __version__=version,
        newaxis=None,
        **{name: getattr(keras, name) for name in _FROM_KERAS},
        **{name: name for name in _DTYPES},
    )


def _set_seed(seed: int) -> None:
    import keras
    import numpy as np

    # Keras would also seed NumPy, over the seed that the script may have given it.
    state = np.random.get_state()
    keras.utils.set_random_seed(int(seed))
    np.random.set_state(state)


def _list_devices(device_type: str | None = None) -> list[Any]:
    import jax

    return [each for each in jax.local_devices() if device_type in (None, each.platform.upper())]


def resolve_module(name: str, attributes: Sequence[str]) -> Any:
    """The module of this name in the shim. It must have all `attributes`."""
    path = name.replace(".python.keras", ".keras").split(".")[1:]
    try:
        module = functools.reduce(getattr, path, get_shim())
        for attribute in set(attributes) - {"*"}:
            getattr(module, attribute)
    except AttributeError as error:
        raise MissingModuleError(f"Cannot import from {name}: {error}") from None
    return module


@declare_patches(PatchFeature.COMPATIBILITY)
def patches() -> Iterator[Patch]:
    """Adds migration hints to the parts of Keras that need TensorFlow."""
    import keras
    from keras.src.utils import module_utils

    adapted = tensorflow_activations.get_keras_activations()
    aliases = [(function, name) for name, function in adapted.items()]
    yield from tensorflow_activations.build_serialization_patches(aliases)
    message = (
        "This part of Keras needs TensorFlow, which is not installed. For datasets, use NumPy "
        "arrays or a keras.utils.PyDataset; or pip install tensorflow"
    )
    yield Assign(module_utils.tensorflow, "import_error_msg", message)
    tf_keras = importlib.import_module(TF_KERAS)
    for name, function in list(vars(tf_keras.backend).items()):
        # Some of these would fail on a JAX array before they import TensorFlow.
        if inspect.isfunction(function) and _is_written_in_tensorflow(function):
            yield Assign(tf_keras.backend, name, _build_missing_function(name))
    for module in (keras.utils, keras.preprocessing, tf_keras.preprocessing):
        yield Wrap(module, "image_dataset_from_directory", _wrap_image_dataset)


def _wrap_image_dataset(original: Method) -> Method:
    @functools.wraps(original)
    def read_directory(*arguments: Any, **options: Any) -> Any:
        if options.get("format", "tf") != "tf":
            return original(*arguments, **options)
        hint = "Write convolt.images(directory, size=...)"
        raise MissingModuleError(_describe_missing_tensorflow("image_dataset_from_directory", hint))

    return read_directory


def _is_written_in_tensorflow(function: Callable[..., Any]) -> bool:
    return function.__module__ == "keras.src.legacy.backend" and "tf" in function.__code__.co_names


def _build_missing_function(name: str) -> Callable[..., NoReturn]:
    def raise_missing(*arguments: Any, **options: Any) -> NoReturn:
        raise MissingModuleError(
            _describe_missing_tensorflow(f"keras.backend.{name}", _DEFAULT_HINT)
        )

    return raise_missing


def _describe_missing_tensorflow(name: str, hint: str) -> str:
    return f"`{name}` needs TensorFlow, which is not installed. {hint}; or pip install tensorflow"
