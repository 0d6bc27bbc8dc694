"""Carrying the mask and logits that Keras attaches to a tensor across JAX transformations.

They belong to the tensor object, and the engine's rewrite and `jax.grad` both return new objects.
TensorFlow has no such boundary between a model's output and its losses and metrics.
"""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import jax
from keras.src.backend.common.tensor_attributes import get_tensor_attr, set_tensor_attr

from convolt.keras_integration.state import integration

LOGITS = "_keras_logits"
_MASK = "_keras_mask"


@dataclass
class LogitsExport:
    """Whether the rewritten forward passes of a step also return their outputs' logits.

    They do so only on demand: an extra result prevents fusing a kernel with its activation.
    """

    has_omitted_logits: bool = False
    is_required: bool = False


logits_export: ContextVar[LogitsExport | None] = ContextVar("logits_export", default=None)


def get_logits(tensor: Any) -> Any:
    """The input of the activation that produced `tensor`, or None. A miss requests the export."""
    logits = get_tensor_attr(tensor, LOGITS)
    if logits is None and (export := logits_export.get()) and export.has_omitted_logits:
        export.is_required = True
    return logits


def export_attributes(tensor: Any) -> dict[str, Any]:
    """The attributes of `tensor` that a rewritten forward pass must return beside it."""
    attributes = _get_attributes(tensor)
    if LOGITS in attributes and (export := logits_export.get()) and not export.is_required:
        export.has_omitted_logits = True
        del attributes[LOGITS]
    return attributes


def set_attributes(tensor: Any, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        set_tensor_attr(tensor, name, value)


def copy_attributes_to_primals(original: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a forward pass. `jax.grad` returns the `primal` of each auxiliary output's tracer."""

    @functools.wraps(original)
    def wrapper(model: Any, *arguments: Any, **options: Any) -> Any:
        result = original(model, *arguments, **options)
        if integration.is_enabled_for_model(model):
            for leaf in jax.tree.leaves(result):
                if (primal := _get_primal(leaf)) is not leaf:
                    set_attributes(primal, jax.tree.map(_get_primal, _get_attributes(leaf)))
        return result

    return wrapper


def _get_primal(tensor: Any) -> Any:
    return getattr(tensor, "primal", tensor)


def _get_attributes(tensor: Any) -> dict[str, Any]:
    values = {name: get_tensor_attr(tensor, name) for name in (_MASK, LOGITS)}
    return {name: value for name, value in values.items() if value is not None}
