"""Train unchanged Keras models several times faster on a CPU."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from convolt.errors import ConvoltError as ConvoltError

if TYPE_CHECKING:
    from convolt.api.image_dataset import images as images
    from convolt.api.run import Run as Run
    from convolt.api.run import load as load
    from convolt.api.training import train as train
    from convolt.engine import accelerate as accelerate
    from convolt.keras_integration import disable as disable
    from convolt.keras_integration import enable as enable
    from convolt.keras_integration import explain as explain
    from convolt.models.rbm.estimator import RBM as RBM
    from convolt.report.explorer import inspect as inspect

# Each name is imported on first use: JAX and Keras take seconds to load, and Keras must not load
# before `enable` has chosen its backend.
_PUBLIC_MODULES = {
    "accelerate": "convolt.engine",
    "disable": "convolt.keras_integration",
    "enable": "convolt.keras_integration",
    "explain": "convolt.keras_integration",
    "images": "convolt.api.image_dataset",
    "inspect": "convolt.report.explorer",
    "load": "convolt.api.run",
    "RBM": "convolt.models.rbm.estimator",
    "Run": "convolt.api.run",
    "train": "convolt.api.training",
}


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC_MODULES:
        raise AttributeError(f"module 'convolt' has no attribute {name!r}")
    return getattr(import_module(_PUBLIC_MODULES[name]), name)


def __dir__() -> list[str]:
    return sorted([*_PUBLIC_MODULES, "ConvoltError"])
