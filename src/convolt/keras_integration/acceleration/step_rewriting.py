"""Applies the engine's rewrite to the forward pass of a Keras step.

The rewrite must see the forward pass before JAX differentiates it, so it cannot wrap the whole
step. Instead a step sets a context variable while it is traced, and the outermost forward pass
inside it (`compute_loss_and_updates`, else `stateless_call`) reads it. Eager code is never
rewritten.
"""

import functools
import os
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import jax

from convolt import engine
from convolt.keras_integration.call_context import KerasStep
from convolt.keras_integration.tensor_attributes import export_attributes, set_attributes
from convolt.utils.logging import log_warning_once

_should_rewrite: ContextVar[bool] = ContextVar("rewriting", default=False)


def rewrite_step(step: KerasStep) -> KerasStep:
    """The step with its forward passes rewritten, or unchanged if the rewrite fails.

    With `CONVOLT_STRICT=1` in the environment, the rewrite's error is raised instead.
    """

    @functools.wraps(step)
    def run_with_rewrite(state: Any, batch: Any) -> Any:
        with _should_rewrite.set(True):
            return step(state, batch)

    @functools.wraps(step)
    def run_with_fallback(state: Any, batch: Any) -> Any:
        try:
            # A separate trace, so that a failure leaves no equations in the caller's.
            return jax.jit(run_with_rewrite, inline=True)(state, batch)
        except Exception as error:
            failure = error
        # An error in the user's model is raised again here, just as stock Keras raises it.
        result = step(state, batch)
        if os.environ.get("CONVOLT_STRICT") == "1":
            raise failure
        error_name = type(failure).__name__
        log_warning_once(
            f"a step of this model cannot be rewritten ({error_name}), so it runs on XLA."
        )
        return result

    return run_with_fallback


def wrap_forward_pass(
    original: Callable[..., Any], accelerate: Callable[..., Any] | None = None
) -> Callable[..., Any]:
    """Wrap a Keras method so that it is rewritten when it is a step's outermost forward pass."""

    @functools.wraps(original)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        if not _should_rewrite.get():
            return original(*arguments, **options)

        # Keras attaches a mask to the tensor object. So the inputs are passed by closure, which
        # preserves their identity, and the outputs' masks are returned as extra results.
        def run_with_attributes() -> tuple[Any, list[Any]]:
            result = original(*arguments, **options)
            return result, [export_attributes(leaf) for leaf in jax.tree.leaves(result)]

        with _should_rewrite.set(False):
            result, exported = (accelerate or engine.accelerate)(run_with_attributes)()
        for leaf, attributes in zip(jax.tree.leaves(result), exported, strict=True):
            set_attributes(leaf, attributes)
        return result

    return wrapper
