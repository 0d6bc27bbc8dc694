"""Changing `trainable` on a model that is in use, as GAN tutorials and callbacks do.

On TensorFlow a step keeps the setting that it was traced with, until the model is compiled again.
On JAX, Keras partitions the variables into trainable and frozen at each call, and passes them to
the old step by position: that raises, or worse, gives one layer the weights of another.
"""

import functools
from typing import Any

from convolt.keras_integration.call_context import KerasStep
from convolt.keras_integration.patch_registry import Method
from convolt.keras_integration.state import integration
from convolt.keras_integration.trainable_snapshot import (
    SNAPSHOT_ATTRIBUTE,
    apply_trainable_snapshot,
)
from convolt.utils.logging import log_warning_once, logger


def wrap_trainable_snapshot(make_function: Method) -> Method:
    @functools.wraps(make_function)
    def wrapper(model: Any, step: KerasStep, **options: Any) -> Any:
        if not integration.is_enabled_for_model(model) or model.run_eagerly:
            return make_function(model, step, **options)
        snapshot: list[tuple[Any, bool]] = []

        @functools.wraps(step)
        def run_with_snapshot(state: Any, batch: Any) -> Any:
            if not snapshot:
                parts = [*model._flatten_layers(), *model.variables]
                snapshot.extend((part, part._trainable) for part in parts)
            # A batch of another shape is traced later, when the settings may have changed.
            with apply_trainable_snapshot(snapshot):
                return step(state, batch)

        function = make_function(model, run_with_snapshot, **options)
        setattr(function, SNAPSHOT_ATTRIBUTE, snapshot)
        return function

    return wrapper


def warn_trainable_changed(model: Any) -> None:
    if integration.has_diagnostics:
        log_warning_once(
            f"`trainable` has changed since {model.name} was first trained. As on TensorFlow, it "
            "keeps training the same weights until you compile it again."
        )


def wrap_make_train_function(original: Method) -> Method:
    """Keras warns of this on TensorFlow, but not on JAX. Most GAN tutorials trigger it."""

    @functools.wraps(original)
    def make_train_function(model: Any, *arguments: Any, **options: Any) -> None:
        is_checked = (
            model.train_function is None
            and integration.has_diagnostics
            and integration.is_enabled_for_model(model)
        )
        if is_checked and model.weights and not model.trainable_weights:
            logger.warning(
                f"every weight of {model.name} is frozen, so it cannot learn. Keras 3 reads "
                "`trainable` when it trains, not when it compiles: set it to True around the call."
            )
        original(model, *arguments, **options)

    return make_train_function
