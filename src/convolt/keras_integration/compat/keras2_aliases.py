"""Keras 2 compatibility: aliases for moved modules, and errors that name a replacement."""

import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NoReturn

from convolt.errors import ConvoltError
from convolt.keras_integration.patch_registry import (
    Assign,
    Patch,
    PatchFeature,
    Wrap,
    declare_patches,
)
from convolt.utils.logging import log_warning_once

TF_KERAS = "keras._tf_keras.keras"
"""What `tensorflow.keras` means: Keras, and a few old tools such as `ImageDataGenerator`."""

MOVED_MODULES = {
    "keras": (
        "engine engine.base_layer engine.input_spec engine.sequential engine.topology "
        "engine.training"
    ),
    "keras.callbacks": "callbacks",
    "keras.layers": (
        "advanced_activations convolutional convolutional_recurrent core embeddings experimental "
        "experimental.preprocessing merge merging noise normalization "
        "normalization.batch_normalization normalization.layer_normalization pooling "
        "preprocessing recurrent wrappers"
    ),
    "keras.optimizers": "experimental",
    "keras.utils": "data_utils generic_utils image_utils layer_utils np_utils vis_utils",
}
"""Old submodules, by the module that has their contents in Keras 3."""

REMOVED_METHODS = {
    "fit_generator": "model.fit(generator, ...)",
    "evaluate_generator": "model.evaluate(generator, ...)",
    "predict_generator": "model.predict(generator, ...)",
    "predict_proba": "model.predict(x)",
    "predict_classes": "model.predict(x).argmax(axis=-1), or model.predict(x) > 0.5 for one output",
    "reset_states": "layer.reset_state() for each stateful layer",
}
RENAMED_ARGUMENTS = {
    "lr": "learning_rate={}",
    "nb_epoch": "epochs={}",
    "workers": "keras.utils.PyDataset(workers={})",
    "use_multiprocessing": "keras.utils.PyDataset(use_multiprocessing={})",
    "max_queue_size": "keras.utils.PyDataset(max_queue_size={})",
}


class MissingAttributeError(ConvoltError, AttributeError):
    """Also an AttributeError, so that `hasattr` returns False."""


class RenamedArgumentError(ConvoltError, ValueError, TypeError):
    """Also the types that Keras raises, so that a script's own `except` keeps working."""


@declare_patches(PatchFeature.COMPATIBILITY)
def patches() -> Iterator[Patch]:
    import keras

    for module_name, old_names in MOVED_MODULES.items():
        yield from _alias_submodules(module_name, old_names.split())
    yield from _restore_preprocessing()
    for name, replacement in REMOVED_METHODS.items():
        yield Assign(keras.Model, name, _RemovedMethod(name, replacement))
    yield Assign(keras.optimizers.Optimizer, "lr", property(_get_lr, _set_lr))
    yield Wrap(keras.optimizers.Optimizer, "__init__", _reject_removed_arguments)
    yield Wrap(keras.Model, "fit", _reject_removed_arguments)


def _alias_submodules(module_name: str, old_names: list[str]) -> Iterator[Patch]:
    module = importlib.import_module(module_name)
    for name in old_names:
        yield Assign(sys.modules, f"{module_name}.{name}", module)
    last_parts = {name.rpartition(".")[2] for name in old_names}

    # Not plain attributes: `from keras.layers import *` would bind them over the user's names.
    def get_moved_module(name: str) -> ModuleType:
        if name not in last_parts:
            raise AttributeError(f"module {module_name!r} has no attribute {name!r}")
        return module

    tf_keras = importlib.import_module(TF_KERAS)
    for owner in (module, functools.reduce(getattr, module_name.split(".")[1:], tf_keras)):
        yield Assign(owner, "__getattr__", get_moved_module)


def _restore_preprocessing() -> Iterator[Patch]:
    """Keras 3 has `ImageDataGenerator`, `Tokenizer` and others only under `tensorflow.keras`."""
    import keras

    for name in ("image", "sequence", "text"):
        complete = importlib.import_module(f"{TF_KERAS}.preprocessing.{name}")
        module = vars(keras.preprocessing).get(name, complete)
        yield Assign(keras.preprocessing, name, module)
        yield Assign(sys.modules, f"keras.preprocessing.{name}", module)
        for attribute in vars(complete).keys() - vars(module).keys():
            yield Assign(module, attribute, getattr(complete, attribute))


def _describe_removal(name: str, replacement: str) -> str:
    return f"`{name}` is gone from Keras 3. Write {replacement}"


class _RemovedMethod:
    def __init__(self, name: str, replacement: str) -> None:
        self._message = _describe_removal(name, replacement)

    def __get__(self, instance: object, owner: type) -> NoReturn:
        raise MissingAttributeError(self._message)


def _get_lr(optimizer: Any) -> Any:
    if "lr" not in vars(optimizer):
        raise MissingAttributeError(_describe_removal("lr", "optimizer.learning_rate"))
    return vars(optimizer)["lr"]


def _set_lr(optimizer: Any, value: Any) -> None:
    """Keras allows this assignment, and a user-defined optimizer may rely on it."""
    if type(optimizer).__module__.startswith("keras."):
        log_warning_once(
            "setting `optimizer.lr` does nothing in Keras 3. Set optimizer.learning_rate."
        )
    vars(optimizer)["lr"] = value


def _reject_removed_arguments(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        for old, new in RENAMED_ARGUMENTS.items():
            if old in options:
                raise RenamedArgumentError(_describe_removal(f"{old}=", new.format(options[old])))
        return original(*arguments, **options)

    return wrapper
