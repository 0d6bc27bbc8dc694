"""Passing the effect of `enable()` on to the workers of `multiprocessing` and loky (joblib).

Both send a new worker a pickled dictionary before anything else, and ignore its unknown keys. One
more entry configures the worker as it is unpickled.
"""

import functools
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from convolt.keras_integration.patch_registry import (
    Method,
    Patch,
    PatchFeature,
    PatchGroup,
    Wrap,
    declare_patches,
    install_patches,
)
from convolt.keras_integration.post_import_hooks import build_import_hook
from convolt.keras_integration.state import integration

_SPAWN_MODULES = (
    "multiprocessing.spawn",
    "joblib.externals.loky.backend.spawn",
    "loky.backend.spawn",
)


class _WorkerSetup:
    def __reduce__(self) -> tuple[Any, ...]:
        # Source text, because the worker gets `sys.path` only after it has unpickled this.
        source = (
            f"import sys; sys.path[:] = {list(map(str, sys.path))!r}\n"
            "from convolt.keras_integration.launcher.pool_worker import configure_worker\n"
            f"configure_worker(is_enabled={integration.is_enabled}, "
            f"has_diagnostics={bool(integration.has_diagnostics)})"
        )
        return exec, (source, {})


@declare_patches(PatchFeature.WORKER_PROCESSES)
def patches() -> Iterator[Patch]:
    for name in _SPAWN_MODULES:
        yield from build_import_hook(name, _patch_spawn_module)


def _patch_spawn_module(spawn: ModuleType) -> None:
    patch = Wrap(spawn, "get_preparation_data", _add_worker_setup)
    install_patches(PatchGroup(PatchFeature.WORKER_PROCESSES, lambda: [patch]))


def _add_worker_setup(original: Method) -> Method:
    @functools.wraps(original)
    def get_preparation_data(*arguments: Any, **options: Any) -> Any:
        return original(*arguments, **options) | {"convolt": _WorkerSetup()}

    return get_preparation_data
