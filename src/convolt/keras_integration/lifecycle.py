"""Enabling and disabling Convolt."""

import importlib
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from convolt.errors import ConvoltError
from convolt.keras_integration.patch_registry import (
    PatchGroup,
    get_installed_patches,
    install_patches,
    uninstall_patches,
)
from convolt.keras_integration.state import integration
from convolt.utils.logging import log_warning_once

SUPPORTED_KERAS_VERSION = "3.16"


def enable(*, notes: bool = True) -> None:
    """Select Keras's JAX backend, and run `fit`, `evaluate` and `predict` on Convolt's kernels.

    Call it before `import keras`. `notes=False`, or `CONVOLT_NOTES=0` in the environment,
    silences the warnings about likely mistakes.
    """
    keras = load_keras()
    if not keras.__version__.startswith(f"{SUPPORTED_KERAS_VERSION}."):
        log_warning_once(
            f"Keras {keras.__version__} is not a version that Convolt supports, so models run as "
            f'stock Keras. For the speed-up: pip install "keras=={SUPPORTED_KERAS_VERSION}.*"'
        )
        return
    if keras.config.is_nnx_enabled():
        log_warning_once("Keras is in its Flax NNX mode, so models run as stock Keras.")
        return
    try:
        install_patches(*_list_patch_groups())
    except (ImportError, AttributeError) as error:
        log_warning_once(f"cannot patch this Keras ({error}), so models run as stock Keras.")
        return

    from convolt import engine

    engine.start_self_test()
    # Keras infers shapes with the data's dtypes, so plain int64 labels trigger this warning.
    warnings.filterwarnings(
        "ignore", "Explicitly requested dtype .* in ShapeDtypeStruct", UserWarning
    )
    integration.is_enabled = integration.is_configured = True
    integration.has_diagnostics = notes and os.environ.get("CONVOLT_NOTES") != "0"


def disable() -> None:
    """Run the models that are compiled from now on as stock Keras. The backend stays JAX."""
    integration.is_enabled, integration.is_configured = False, True


def uninstall_all_patches() -> None:
    """Reverts every patch. Models that were used under Convolt must be compiled again."""
    uninstall_patches(*get_installed_patches())
    integration.is_enabled = integration.is_configured = False


def _list_patch_groups() -> list[PatchGroup]:
    """Innermost first, where several groups wrap the same method."""
    from convolt.keras_integration import process_pools, thread_safety
    from convolt.keras_integration.acceleration import patches as acceleration
    from convolt.keras_integration.compat import import_hook, keras2_aliases
    from convolt.keras_integration.diagnostics import label_checks
    from convolt.keras_integration.tensorflow_semantics import patches as tensorflow_semantics

    return [
        tensorflow_semantics.patches,
        acceleration.patches,
        thread_safety.patches,
        label_checks.patches,
        keras2_aliases.patches,
        *import_hook.list_patch_groups(),
        process_pools.patches,
    ]


def enable_by_default() -> None:
    """Calls `enable`, unless the user has already called `enable` or `disable`."""
    if integration.is_configured:
        load_keras()
    else:
        enable()


def load_keras() -> Any:
    """Import Keras on the JAX backend, or raise if it is loaded on another backend."""
    if "keras" not in sys.modules:
        os.environ["KERAS_BACKEND"] = "jax"
        # Keras imports it for audio files alone, and it takes a quarter of the time to load Keras.
        with _defer_import("scipy", "signal"):
            importlib.import_module("keras")
    import keras

    if (backend := keras.backend.backend()) != "jax":
        remedy = "Move `import convolt; convolt.enable()` above every import of Keras or TensorFlow"
        if "ipykernel" in sys.modules:
            remedy += ", then restart the kernel and run the cells again"
        raise ConvoltError(
            f"Keras is already loaded on its {backend} backend, and Convolt needs JAX. {remedy}."
        )
    return keras


class _DeferredModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module(self.__name__), name)


@contextmanager
def _defer_import(package: str, name: str) -> Iterator[None]:
    """Within the block, `from package import name` defers the import until its first use.

    A `LazyLoader` would affect the user's own imports too. It is not thread-safe, and it loads a
    submodule twice if that is imported first.
    """
    contents, deferred = (
        vars(importlib.import_module(package)),
        _DeferredModule(f"{package}.{name}"),
    )
    contents.setdefault(name, deferred)
    try:
        yield
    finally:
        if contents[name] is deferred:
            del contents[name]
