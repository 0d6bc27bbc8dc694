"""The patches that take a `LayerLock` around Keras's calls, and release it for user code."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import keras
from keras.src.backend import Variable
from keras.src.backend.jax.trainer import JAXEpochIterator, Trainer
from keras.src.callbacks import CallbackList
from keras.src.saving import saving_lib
from keras.src.trainers.data_adapters.array_data_adapter import ArrayDataAdapter
from keras.src.trainers.trainer import BaseTrainer

from convolt.keras_integration.call_context import current_call
from convolt.keras_integration.layer_lock import LayerLock
from convolt.keras_integration.patch_registry import (
    Method,
    Patch,
    PatchFeature,
    Wrap,
    declare_patches,
)
from convolt.keras_integration.state import integration


@declare_patches(PatchFeature.THREAD_SAFETY)
def patches() -> Iterator[Patch]:
    """`fit` takes its own lock, which it stores in the call context."""
    for name in ("__call__", "stateless_call", "get_weights", "set_weights"):
        yield Wrap(keras.Layer, name, _lock_method)
    for name in ("save", "save_weights", "load_weights"):
        yield Wrap(keras.Model, name, _lock_method)
    for name in ("_save_model_to_fileobj", "_save_model_to_dir"):
        yield Wrap(saving_lib, name, _lock_method)
    for name in ("predict", "predict_on_batch"):
        yield Wrap(Trainer, name, _lock_method)
    for name in ("train_on_batch", "evaluate", "test_on_batch"):
        yield Wrap(Trainer, name, functools.partial(_lock_method, uses_metrics=True))
    for name in ("numpy", "__array__", "__float__", "__int__"):
        yield Wrap(Variable, name, _lock_conversion)
    for name in ("train_begin", "epoch_begin", "epoch_end", "train_end"):
        yield Wrap(CallbackList, f"on_{name}", _release_lock_for_callbacks)
    for name in ("test_begin", "test_end", "predict_begin", "predict_end"):
        yield Wrap(CallbackList, f"on_{name}", _allow_other_threads)
    yield Wrap(BaseTrainer, "get_metrics_result", _lock_method)
    yield Wrap(CallbackList, "on_train_batch_begin", _yield_to_waiting_threads)
    for name in ("__init__", "__next__", "reset"):
        yield Wrap(JAXEpochIterator, name, _allow_other_threads)
    # This reads the first batch, and then builds the model under a lock of its own.
    yield Wrap(Trainer, "_maybe_symbolic_build", _allow_other_threads)
    yield Wrap(BaseTrainer, "_symbolic_build", _lock_method)
    yield Wrap(JAXEpochIterator, "_get_iterator", _wrap_batch_iterator)


def _lock_method(original: Method, uses_metrics: bool = False) -> Method:
    @functools.wraps(original)
    def wrapper(layer: Any, /, *arguments: Any, **options: Any) -> Any:
        if not integration.is_enabled_for_model(layer):
            return original(layer, *arguments, **options)
        with LayerLock(layer, uses_metrics):
            return original(layer, *arguments, **options)

    return wrapper


def _lock_conversion(original: Method) -> Method:
    """Variables cannot be hashed, so they have no setting of their own."""

    @functools.wraps(original)
    def convert(variable: Any, /, *arguments: Any, **options: Any) -> Any:
        with LayerLock(variable):
            return original(variable, *arguments, **options)

    return convert


def _yield_to_waiting_threads(original: Method) -> Method:
    """Another thread's call need not wait for the end of an epoch."""

    @functools.wraps(original)
    def wrapper(callbacks: Any, batch: int, logs: Any = None) -> None:
        call = current_call.get()
        if call and call.lock and call.callbacks is callbacks and call.lock.has_waiters():
            call.model.state_sync()
            with call.lock.release_temporarily():
                pass
        original(callbacks, batch, logs)

    return wrapper


def _release_lock_for_callbacks(original: Method) -> Method:
    """Between epochs, a callback may wait for a thread that uses the model."""

    @functools.wraps(original)
    def wrapper(callbacks: Any, *arguments: Any, **options: Any) -> None:
        call = current_call.get()
        lock = call.lock if call and call.callbacks in (None, callbacks) else None
        with lock.release_temporarily() if lock else contextlib.nullcontext():
            original(callbacks, *arguments, **options)

    return wrapper


def _allow_other_threads(original: Method) -> Method:
    """Wraps a method that runs a data loader or callback, whose threads may use the model."""

    @functools.wraps(original)
    def wrapper(owner: Any, /, *arguments: Any, **options: Any) -> Any:
        call = current_call.get()
        if not call or _reads_arrays(owner):
            return original(owner, *arguments, **options)
        with call.state.allow_user_code():
            return original(owner, *arguments, **options)

    return wrapper


def _wrap_batch_iterator(original: Method) -> Method:
    def read_batches(batches: Iterator[Any]) -> Iterator[Any]:
        read_batch, end = _allow_other_threads(next), object()
        while (batch := read_batch(batches, end)) is not end:
            yield batch

    @functools.wraps(original)
    def get_iterator(epoch_iterator: Any) -> Any:
        batches = original(epoch_iterator)
        return batches if _reads_arrays(epoch_iterator) else read_batches(iter(batches))

    return get_iterator


def _reads_arrays(iterator: Any) -> bool:
    """An iterator over arrays runs no user code, and may trace a step with detached variables."""
    return type(getattr(iterator, "data_adapter", None)) is ArrayDataAdapter
