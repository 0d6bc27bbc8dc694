"""Makes stateful RNNs keep their state, as they do eagerly and on Keras's other backends.

A step on JAX keeps only what `layer.variables` lists, and Keras leaves an RNN's state out of that.
So each batch would silently start from zeros in a script that Convolt has moved to JAX. The state
stays out of `layer.weights`, and thereby out of saved files.
"""

import functools
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

import keras

from convolt.keras_integration.state import integration

_built_under_convolt: WeakSet[Any] = WeakSet()


def wrap_create_state_variables(original: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)
    def create_state_variables(layer: Any, batch_size: int) -> None:
        original(layer, batch_size)
        if integration.is_enabled:
            _built_under_convolt.add(layer)

    return create_state_variables


def wrap_rnn_variables(original: property) -> property:
    def variables(layer: Any) -> Any:
        states = keras.tree.flatten(layer.states) if layer in _built_under_convolt else []
        return original.__get__(layer) + states

    return property(variables, doc=original.__doc__)
