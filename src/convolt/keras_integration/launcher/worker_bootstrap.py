"""Enabling Convolt in the processes that a script starts with `multiprocessing`.

Such a process imports the script again, before any code of its parent can run. An unedited
script has no `enable()` of its own, so the process is given this file to import instead.
"""

import os
import runpy
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import spawn
from typing import Any

from convolt.keras_integration.lifecycle import enable
from convolt.keras_integration.patch_registry import (
    Method,
    PatchFeature,
    PatchGroup,
    Wrap,
    install_patches,
    uninstall_patches,
)

_SCRIPT = "CONVOLT_WORKERS_SCRIPT"


@contextmanager
def redirect_worker_imports(enabled: bool) -> Iterator[None]:
    def wrap_preparation(original: Method) -> Method:
        def get_preparation_data(name: str) -> dict[str, Any]:
            preparation: dict[str, Any] = original(name)
            # Workers pickle the script's classes under this alias, which refers to the launcher.
            sys.modules["__mp_main__"] = sys.modules["__main__"]
            if enabled and (script := preparation.get("init_main_from_path")):
                os.environ[_SCRIPT], preparation["init_main_from_path"] = script, __file__
            return preparation

        return get_preparation_data

    patch = Wrap(spawn, "get_preparation_data", wrap_preparation)
    install_patches(group := PatchGroup(PatchFeature.WORKER_PROCESSES, lambda: [patch]))
    try:
        yield
    finally:
        uninstall_patches(group)


if __name__ == "__mp_main__":
    enable()
    # `__file__` is kept, because `multiprocessing` uses it to detect a completed import.
    globals().update(runpy.run_path(os.environ[_SCRIPT], run_name=__name__), __file__=__file__)
