"""Runs in a new worker of a process pool, and gives it the parent's settings."""

import os
from collections.abc import Iterator
from types import ModuleType

from convolt.keras_integration import process_pools
from convolt.keras_integration.compat import import_hook
from convolt.keras_integration.lifecycle import disable, enable
from convolt.keras_integration.patch_registry import (
    Patch,
    PatchFeature,
    declare_patches,
    install_patches,
)
from convolt.keras_integration.post_import_hooks import build_import_hook
from convolt.keras_integration.state import integration


def configure_worker(*, is_enabled: bool, has_diagnostics: bool) -> None:
    integration.is_enabled, integration.has_diagnostics = is_enabled, has_diagnostics
    install_patches(process_pools.patches, import_hook.import_statement_patches, _keras_hook)


@declare_patches(PatchFeature.WORKER_PROCESSES)
def _keras_hook() -> Iterator[Patch]:
    """Enables Convolt when the worker imports Keras: most never do, and it takes seconds."""
    yield from build_import_hook(
        "keras", _apply_settings, before=lambda: os.environ.update(KERAS_BACKEND="jax")
    )


def _apply_settings(keras: ModuleType) -> None:
    # A fork server may have imported Keras on another backend, which cannot be changed.
    if keras.backend.backend() != "jax":
        return
    is_enabled, integration.is_enabled = integration.is_enabled, False
    enable(notes=integration.has_diagnostics)
    if not is_enabled:
        disable()
