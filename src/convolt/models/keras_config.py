"""The Keras configuration that runs are built and executed in, whatever `keras.json` says."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import keras
import numpy as np

from convolt.models.adapters import list_all_layers

_mutex = threading.Lock()
# The user's data format and floatx, once for each open scope. They are global to the process, and
# scopes in different threads close in any order, so only the last to close restores them.
_user_settings: list[tuple[str, str]] = []


@contextmanager
def use_default_config() -> Iterator[None]:
    """Set `channels_last` and `float32` for the block, and then restore the user's values."""
    with _mutex:
        policy = keras.config.dtype_policy()
        current = keras.config.image_data_format(), keras.config.floatx()
        _user_settings.append(_user_settings[0] if _user_settings else current)
        # A thread's default policy is derived from floatx. Any other was chosen explicitly.
        if policy.name == _user_settings[0][1]:
            keras.config.set_dtype_policy("float32")
        _apply_settings("channels_last", "float32")
    try:
        yield
    finally:
        with _mutex:
            keras.config.set_dtype_policy(policy)
            settings = _user_settings.pop()
            if not _user_settings:
                _apply_settings(*settings)


def pin_rescaling_axis(model: keras.Model) -> keras.Model:
    """Make a run's model callable by a program that uses `channels_first`.

    Other layers store their data format. A per-feature `Rescaling` reads the global setting.
    """
    if keras.config.image_data_format() == "channels_first":
        for layer in list_all_layers(model):
            is_per_feature = isinstance(layer, keras.layers.Rescaling) and np.ndim(layer.scale) > 0
            if is_per_feature and "call" not in vars(layer):
                layer.call = use_default_config()(layer.call)
    return model


def _apply_settings(data_format: str, floatx: str) -> None:
    keras.config.set_image_data_format(data_format)
    keras.config.set_floatx(floatx)
