"""Intercepts `import tensorflow` in the user's own code.

Without TensorFlow it returns a shim. Libraries, especially Keras, must still find TensorFlow
absent. So the shim never enters `sys.modules`: `__import__` is wrapped, and checks its caller.
"""

import builtins
import importlib.util
import linecache
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

from convolt.keras_integration.compat import tensorflow_activations, tensorflow_shim
from convolt.keras_integration.compat.backend_detection import has_tensorflow_fallback
from convolt.keras_integration.compat.tensorflow_shim import (
    get_shim,
    resolve_module,
)
from convolt.keras_integration.patch_registry import (
    Assign,
    Method,
    Patch,
    PatchFeature,
    PatchGroup,
    Wrap,
    declare_patches,
    install_patches,
)


def has_tensorflow() -> bool:
    return "tensorflow" in sys.modules or importlib.util.find_spec("tensorflow") is not None


def list_patch_groups() -> list[PatchGroup]:
    if not has_tensorflow():
        return [import_statement_patches, tensorflow_shim.patches]
    if "tensorflow" in sys.modules:
        return [import_statement_patches, _array_patches, tensorflow_activations.patches]
    return [import_statement_patches]


@declare_patches(PatchFeature.COMPATIBILITY)
def import_statement_patches() -> Iterator[Patch]:
    """Installing these does not import Keras."""
    yield Wrap(builtins, "__import__", _wrap_import)


def _wrap_import(original: Method) -> Method:
    is_installed = has_tensorflow()

    def __import__(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        if level or name.partition(".")[0] != "tensorflow" or not _is_user_module(globals):
            return original(name, globals, locals, fromlist, level)
        install_patches(_array_patches)
        if not is_installed:
            if _is_optional_import(sys._getframe(1)):
                raise ModuleNotFoundError("No module named 'tensorflow'", name="tensorflow")
            module = resolve_module(name, fromlist or ())
            return module if fromlist else get_shim()
        install_patches(tensorflow_activations.patches)
        if fromlist and name.startswith("tensorflow.keras."):
            return resolve_module(name, fromlist)
        return original(name, globals, locals, fromlist, level)

    return __import__


def _is_user_module(namespace: dict[str, Any] | None) -> bool:
    """Whether these globals are of a script, a notebook or a module that was not installed."""
    if namespace is None:
        return False
    name, file = namespace.get("__name__", "__main__"), namespace.get("__file__")
    if name == "__main__":
        return True
    if not file or name.partition(".")[0] in ("keras", "tensorflow"):
        return False
    return not {"site-packages", "dist-packages"} & set(Path(file).parts)


def _is_optional_import(frame: FrameType) -> bool:
    source = "".join(linecache.getlines(frame.f_code.co_filename))
    return has_tensorflow_fallback(source, frame.f_lineno)


@declare_patches(PatchFeature.COMPATIBILITY)
def _array_patches() -> Iterator[Patch]:
    """Code written for TensorFlow calls `model(x).numpy()`."""
    import numpy as np
    from jax._src.array import ArrayImpl

    yield Assign(ArrayImpl, "numpy", lambda array: np.array(array)[()])
