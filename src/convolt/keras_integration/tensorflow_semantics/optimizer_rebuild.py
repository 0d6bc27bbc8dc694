"""An optimizer whose model has other trainable weights than it was built for.

On TensorFlow it is built in the first step, after the first callbacks, and then updates whichever
of its weights it receives. On JAX, Keras builds it before any callback runs, and matches weights by
position alone.
"""

import functools
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

import keras

from convolt.errors import ConvoltError
from convolt.keras_integration.call_context import current_call
from convolt.keras_integration.patch_registry import Method
from convolt.keras_integration.state import integration

_STALE_OPTIMIZER_MESSAGE = (
    "The optimizer was built for other weights than are trainable now: `trainable` has changed, or "
    "another model has used it. Compile the model again, with a new optimizer."
)


class StaleOptimizerError(ConvoltError, ValueError):
    """Also the type that Keras raises, so that a script's own `except` keeps working."""


_sample_batches: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
"""By model: the shapes that a loss and metrics are built from."""
_unbuilt_variable_counts: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
"""By optimizer: how many variables it had before Keras built it."""


def wrap_symbolic_build(original: Method) -> Method:
    @functools.wraps(original)
    def symbolic_build(model: Any, iterator: Any = None, data_batch: Any = None) -> None:
        is_newly_compiled = model.train_function is None and model.test_function is None
        if current_call.get() and (is_newly_compiled or model not in _sample_batches):
            _sample_batches[model] = keras.tree.map_structure(_get_array_spec, data_batch)
        optimizer = model.optimizer
        size = None if optimizer is None or optimizer.built else len(optimizer._variables)
        original(model, iterator, data_batch)
        # A model's own `build` may have built it for some of the weights, as in a GAN.
        if size is not None and _is_built_for(optimizer, model.trainable_variables):
            _unbuilt_variable_counts[optimizer] = size

    return symbolic_build


def _get_array_spec(array: Any) -> Any:
    return None if array is None else SimpleNamespace(shape=array.shape, dtype=array.dtype)


def build_for_first_step(model: Any) -> None:
    """Rebuilds after a callback has recompiled the model or changed `trainable`."""
    optimizer = model.optimizer
    if (
        optimizer in _unbuilt_variable_counts
        and not _is_built_for(optimizer, model.trainable_variables)
        and int(optimizer.iterations) == 0
    ):
        # In place, because the script may hold the optimizer or its learning rate.
        for variable in optimizer._variables[_unbuilt_variable_counts[optimizer] :]:
            optimizer._tracker.untrack(variable)
        optimizer._trainable_variables_indices.clear()
        optimizer.built = False
    if model in _sample_batches:
        model._symbolic_build(data_batch=_sample_batches[model])


def wrap_stateless_apply(original: Method) -> Method:
    @functools.wraps(original)
    def stateless_apply(
        optimizer: Any, optimizer_variables: Any, grads: Any, trainable_variables: Any
    ) -> Any:
        call = current_call.get()
        weights = call.model.trainable_variables if call else []
        is_model_optimizer = (
            call and optimizer is call.model.optimizer and len(grads) == len(weights)
        )
        if call and is_model_optimizer and optimizer.built and _has_changed(optimizer, call.model):
            # Averaging reads every weight that the optimizer knows, frozen or not.
            if optimizer.use_ema or not _get_ids(weights) < _get_ids(
                optimizer._trainable_variables
            ):
                raise StaleOptimizerError(_STALE_OPTIMIZER_MESSAGE)
            variables = [*weights, *optimizer.variables]
            values = [*trainable_variables, *optimizer_variables]
            with keras.StatelessScope(list(zip(variables, values, strict=True))) as scope:
                optimizer.apply(grads, weights)
            values = [scope.get_current_value(variable) for variable in variables]
            return values[: len(weights)], values[len(weights) :]
        try:
            return original(optimizer, optimizer_variables, grads, trainable_variables)
        except ValueError as error:
            if not (integration.is_enabled and "the optimizer was built with" in str(error)):
                raise
            raise StaleOptimizerError(_STALE_OPTIMIZER_MESSAGE) from error

    return stateless_apply


def wrap_finalize_variable_values(original: Method) -> Method:
    """At its end, `fit` pairs the averages with the weights that are trainable by then."""

    @functools.wraps(original)
    def finalize_variable_values(optimizer: Any, var_list: Any) -> None:
        call = current_call.get()
        if (
            call
            and _get_ids(var_list) == _get_ids(call.model.trainable_weights)
            and _get_ids(optimizer._trainable_variables) <= _get_ids(call.model.variables)
        ):
            var_list = optimizer._trainable_variables
        original(optimizer, var_list)

    return finalize_variable_values


def _has_changed(optimizer: Any, model: Any) -> bool:
    """Whether the optimizer was built for other weights, which Keras must not pair by position.

    It may pair those of an identical model: scripts reuse one optimizer for every fold.
    """
    known, weights = optimizer._trainable_variables, model.trainable_variables
    has_same_shapes = [each.shape for each in known] == [each.shape for each in weights]
    is_other_instance = has_same_shapes and not _get_ids(known) <= _get_ids(model.variables)
    return not (is_other_instance or _is_built_for(optimizer, weights))


def _is_built_for(optimizer: Any, weights: list[Any]) -> bool:
    return _get_ids(optimizer._trainable_variables) == _get_ids(weights)


def _get_ids(variables: list[Any]) -> set[int]:
    return set(map(id, variables))
