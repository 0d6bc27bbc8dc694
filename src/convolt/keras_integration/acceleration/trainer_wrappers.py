"""Wrappers of the trainer's methods, which maintain the call context and replace the step."""

import contextlib
import functools
import inspect
import sys
from typing import Any

import jax.extend
import numpy as np

from convolt.keras_integration.acceleration.array_iterator import iterate_array_epoch
from convolt.keras_integration.acceleration.jit_support import (
    warn_if_eager,
)
from convolt.keras_integration.acceleration.step_function import (
    StepFunction,
    accepts_numpy_inputs,
    wrap_stock_function,
)
from convolt.keras_integration.acceleration.step_rewriting import rewrite_step
from convolt.keras_integration.call_context import (
    KerasStep,
    TrainerCallContext,
    current_call,
    get_model_call,
)
from convolt.keras_integration.diagnostics.input_checks import DiagnosticsSession
from convolt.keras_integration.layer_lock import LayerLock
from convolt.keras_integration.patch_registry import Method
from convolt.keras_integration.state import integration
from convolt.keras_integration.tensorflow_semantics.batch_methods import (
    wrap_single_batch_function,
)
from convolt.keras_integration.tensorflow_semantics.captured_variables import (
    track_captured_variables,
)
from convolt.keras_integration.tensorflow_semantics.embedding_range import (
    create_index_checker,
)
from convolt.keras_integration.tensorflow_semantics.optimizer_rebuild import (
    build_for_first_step,
)
from convolt.keras_integration.tensorflow_semantics.trainable_changes import (
    warn_trainable_changed,
    wrap_trainable_snapshot,
)
from convolt.keras_integration.trainable_snapshot import is_untraced, use_traced_trainable


def _sync_in_callback(model: Any) -> None:
    """Syncs the state before a step is replaced, because the new step may partition it anew."""
    if get_model_call(model):
        model.state_sync()


def wrap_compile(original: Method) -> Method:
    @functools.wraps(original)
    def wrapper(model: Any, *arguments: Any, **options: Any) -> Any:
        _sync_in_callback(model)
        integration.enabled_at_compile[model] = integration.is_enabled
        return original(model, *arguments, **options)

    return wrapper


def wrap_make_function(original: Method) -> Method:
    @wrap_trainable_snapshot
    @wrap_single_batch_function
    @functools.wraps(original)
    def wrapper(model: Any, step: KerasStep, **options: Any) -> Any:
        _sync_in_callback(model)
        if not integration.is_enabled_for_model(model):
            return original(model, step, **options)
        warn_if_eager(model)
        if model.run_eagerly or not model.jit_compile:
            return wrap_stock_function(model, original(model, step, **options), None)
        step = rewrite_step(track_captured_variables(model, step))
        if checker := create_index_checker(model):
            step = checker.wrap_step(step)
            if shardings := options.get("out_shardings"):
                options["out_shardings"] = (shardings[0], (*shardings[1], None))
        if model.steps_per_execution == 1:
            return StepFunction(model, step, options.get("out_shardings"), checker)
        return wrap_stock_function(model, original(model, step, **options), checker)

    return wrapper


def _run_in_context(
    call: TrainerCallContext, original: Method, arguments: Any, options: Any
) -> Any:
    if outer := current_call.get():
        # A callback may run a model that shares layers with the one in training.
        outer.state.reattach_if_allowed()
    if call.model._jax_state_synced:
        # If the first step failed, an earlier call's state would replace the current weights.
        call.model._jax_state = None
    # Ctrl-C inside one of JAX's operations can leave it with no current trace, and so unusable.
    with jax.extend.core.take_current_trace() as trace:
        same_trace = jax.extend.core.set_current_trace(trace)
    with (
        same_trace,
        current_call.set(call if integration.is_enabled_for_model(call.model) else None),
    ):
        try:
            return original(call.model, *arguments, **options)
        except BaseException:
            # Of Keras's own methods, only `fit` does this.
            call.model.state_sync()
            raise


def wrap_get_jax_state(original: Method) -> Method:
    @functools.wraps(original)
    def wrapper(
        model: Any, *flags: bool, purge_model_variables: bool = False, **named_flags: bool
    ) -> Any:
        if not (call := get_model_call(model)):
            return original(
                model, *flags, purge_model_variables=purge_model_variables, **named_flags
            )
        if call.mode == "train" and is_untraced(call.step_function):
            build_for_first_step(model)
        call.state.step_function = call.step_function
        with use_traced_trainable(call.state.step_function) as has_changed:
            if has_changed and call.mode == "train":
                warn_trainable_changed(model)
            state = original(model, *flags, **named_flags)
            if purge_model_variables:
                call.state.latest.append((None, state))
                model._purge_model_variables(*flags, **named_flags)
        return state

    return wrapper


def wrap_state_sync(original: Method) -> Method:
    @functools.wraps(original)
    def wrapper(model: Any) -> None:
        call = get_model_call(model)
        if not call:
            original(model)
            return
        # A callback of `fit` gets here while the lock is released, and another call may be running.
        with LayerLock(model):
            if not model._jax_state_synced:
                call.state.can_reattach = False
                with use_traced_trainable(call.state.step_function):
                    original(model)
            if sys.exception():
                call.state.restore_variables()
                # Keras leaves it False if the first step fails, and a paused `fit` relies on it.
                model._jax_state_synced = True
        call.run_pending_checks(wait=True)

    return wrapper


def wrap_trainer_method(mode: str, original: Method) -> Method:
    @functools.wraps(original)
    def wrapper(model: Any, *arguments: Any, **options: Any) -> Any:
        outer = current_call.get()
        diagnostics = (
            outer.diagnostics if outer and options.get("_use_cached_eval_dataset") else None
        )
        return _run_in_context(
            TrainerCallContext(model, mode, diagnostics=diagnostics), original, arguments, options
        )

    return wrapper


def wrap_predict_on_batch(original: Method) -> Method:
    @functools.wraps(original)
    def wrapper(model: Any, x: Any) -> Any:
        if (
            integration.is_enabled_for_model(model)
            and accepts_numpy_inputs()
            and all(type(leaf) is np.ndarray for leaf in jax.tree.leaves(x))
            and all(layer.built for layer in model._flatten_layers())
        ):
            model.make_predict_function()
            if isinstance(model.predict_function, StepFunction):
                with use_traced_trainable(model.predict_function):
                    return model.predict_function.predict(x)
        return _run_in_context(TrainerCallContext(model, "predict"), original, (x,), {})

    return wrapper


def wrap_fit(original: Method) -> Method:
    names = list(inspect.signature(original).parameters)[1:]

    @functools.wraps(original)
    def wrapper(model: Any, *arguments: Any, **options: Any) -> Any:
        call = TrainerCallContext(
            model,
            "train",
            lock=LayerLock(model, uses_metrics=True)
            if integration.is_enabled_for_model(model)
            else None,
        )
        if integration.has_diagnostics:
            call.diagnostics = DiagnosticsSession(
                model, dict(zip(names, arguments, strict=False)) | options
            )
        with call.lock or contextlib.nullcontext():
            history = _run_in_context(call, original, arguments, options)
        if call.diagnostics:
            call.diagnostics.check_history(history)
        return history

    return wrapper


def wrap_on_begin(original: Method) -> Method:
    @functools.wraps(original)
    def wrapper(callbacks: Any) -> None:
        if (call := current_call.get()) and call.callbacks is None:
            call.callbacks = callbacks
            if call.diagnostics and call.mode == "train":
                call.diagnostics.check_training_arrays()
        original(callbacks)

    return wrapper


def wrap_enumerate_iterator(original: Method) -> Method:
    @functools.wraps(original)
    def wrapper(epoch_iterator: Any) -> Any:
        call = current_call.get()
        if call:
            call.has_batch_callbacks = bool(call.get_batch_callbacks())
        return (call and iterate_array_epoch(call, epoch_iterator)) or original(epoch_iterator)

    return wrapper


def wrap_batch_hook(original: Method) -> Method:
    """Keras submits every step's logs to a thread, even when no callback will read them."""

    @functools.wraps(original)
    def wrapper(callbacks: Any, batch: int, logs: Any = None) -> None:
        call = current_call.get()
        if not call or call.callbacks is not callbacks:
            original(callbacks, batch, logs)
        elif call.has_batch_callbacks:
            with call.state.allow_user_code():
                original(callbacks, batch, logs)

    return wrapper
