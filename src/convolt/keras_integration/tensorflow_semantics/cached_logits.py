"""Cross-entropy on the logits of a softmax or sigmoid output, as on TensorFlow.

There the activation caches its input on its output, and the loss uses that. On JAX the loss would
clip saturated probabilities, which zeroes their gradient, or with `from_logits=True` apply the
activation twice.
"""

import functools
from typing import Any

from keras.src.backend.common.tensor_attributes import get_tensor_attr, set_tensor_attr

from convolt.keras_integration.call_context import current_call
from convolt.keras_integration.patch_registry import Method
from convolt.keras_integration.state import integration
from convolt.keras_integration.tensor_attributes import LOGITS, get_logits

_ACTIVATION_NAME = "_convolt_activation_name"


def wrap_activation(name: str, original: Method) -> Method:
    @functools.wraps(original)
    def activation(x: Any, *arguments: Any, **options: Any) -> Any:
        output = original(x, *arguments, **options)
        if integration.is_enabled or current_call.get():
            set_tensor_attr(output, LOGITS, x)
            set_tensor_attr(output, _ACTIVATION_NAME, name)
        return output

    return activation


def wrap_cross_entropy(activation_name: str, original: Method) -> Method:
    """`activation_name` is the activation that `original` applies to logits."""

    @functools.wraps(original)
    def cross_entropy(target: Any, output: Any, from_logits: bool = False, **options: Any) -> Any:
        uses_logits = from_logits or get_tensor_attr(output, _ACTIVATION_NAME) == activation_name
        is_enabled = integration.is_enabled or current_call.get()
        if uses_logits and is_enabled and (logits := get_logits(output)) is not None:
            output, from_logits = logits, True
        return original(target, output, from_logits, **options)

    return cross_entropy
