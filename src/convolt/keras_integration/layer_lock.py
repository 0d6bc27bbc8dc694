"""Mutual exclusion between threads that use the same layers, variables or metrics.

On JAX, Keras detaches a model's variables during a call and donates their buffers to each step, so
a concurrent call would read or write back deleted arrays. Calls that share state therefore run one
at a time, in order of arrival. Calls on unrelated models run in parallel, and what a call shares is
computed only while another thread has a lock.
"""

import functools
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import keras

from convolt.utils.logging import log_warning_once

_WARNING_TIMEOUT_SECONDS = 60

# Entering the mutex directly is faster than entering the condition, which is written in Python.
_mutex = threading.RLock()
_condition = threading.Condition(_mutex)
_queue: list[LayerLock] = []
"""The locks that are held or waited for, in order of arrival."""


class LayerLock:
    """A reentrant lock on a variable, layer or model, and on everything that it contains."""

    def __init__(self, layer: Any, uses_metrics: bool = False) -> None:
        # A call that resets the metrics would corrupt those of a call that it preempts.
        self._can_preempt = not uses_metrics
        self._on_preempt: Callable[[], None] | None = None
        self._layer = layer
        self._thread_id = threading.get_ident()
        self._is_held = False

    def __enter__(self) -> None:
        try:
            with _mutex:
                _queue.append(self)
                while len(_queue) > 1 and (blockers := self._list_blockers()):
                    if self._can_preempt and all(other._on_preempt for other in blockers):
                        for other in blockers:
                            other._preempt()
                    elif not _condition.wait(_WARNING_TIMEOUT_SECONDS):
                        log_warning_once(
                            f"a call of {self._layer.name} is waiting for a call in another thread "
                            "that uses the same layers. If that call waits for this "
                            "thread, give this thread a copy of the model."
                        )
                self._is_held = True
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *exception_info: object) -> None:
        with _mutex:
            self._is_held = False
            if self in _queue:
                _queue.remove(self)
            if _queue:
                _condition.notify_all()

    @contextmanager
    def release_temporarily(self) -> Iterator[None]:
        self.__exit__()
        try:
            yield
        finally:
            self.__enter__()

    def has_waiters(self) -> bool:
        if len(_queue) == 1:
            return False
        with _mutex:
            return any(not other._is_held and self._conflicts_with(other) for other in _queue)

    def _is_held_by_this_thread(self) -> bool:
        return self._is_held and self._thread_id == threading.get_ident()

    def _preempt(self) -> None:
        if self._on_preempt:
            self._on_preempt()
        self.__exit__()

    def _list_blockers(self) -> list[LayerLock]:
        conflicts = [other for other in _queue if self._conflicts_with(other)]
        holders = [other for other in conflicts if other._is_held]
        # A nested lock must not queue behind a thread that waits for the outer lock.
        if holders or any(other._is_held_by_this_thread() for other in _queue):
            return holders
        return [other for other in conflicts if other in _queue[: _queue.index(self)]]

    def _conflicts_with(self, other: LayerLock) -> bool:
        return other._thread_id != self._thread_id and (
            not self._ids.isdisjoint(other._ids)
            or self._has_training_variable(other._layer)
            or other._has_training_variable(self._layer)
        )

    def _has_training_variable(self, variable: Any) -> bool:
        """Not part of `_ids`, because the optimizer and metrics are built under the lock."""
        if not isinstance(variable, keras.Variable) or not isinstance(self._layer, keras.Model):
            return False
        optimizer_variables = getattr(getattr(self._layer, "optimizer", None), "variables", ())
        variables = [*optimizer_variables, *self._layer.metrics_variables]
        return any(variable is other for other in variables)

    @functools.cached_property
    def _ids(self) -> set[int]:
        layer = self._layer
        if not isinstance(layer, keras.Layer):
            return {id(layer)}
        variables = layer.variables
        # A layer without state, such as Rescaling, may serve a model and its data loader at once.
        if layer.built and not variables and not isinstance(layer, keras.Model):
            return set()
        compiled = getattr(layer, "_compile_metrics", None)
        metrics = [compiled._user_metrics, compiled._user_weighted_metrics] if compiled else []
        shared_metrics = [
            metric for metric in keras.tree.flatten(metrics) if isinstance(metric, keras.Metric)
        ]
        return set(map(id, [*layer._flatten_layers(), *variables, *shared_metrics]))


@contextmanager
def allow_preemption(on_preempt: Callable[[], None]) -> Iterator[None]:
    """Lets a waiting thread take this thread's locks during the block, after `on_preempt`.

    The block may be waiting for that thread, as for a data loader that calls the model.
    """
    with _mutex:
        locks = [lock for lock in _queue if lock._is_held_by_this_thread() and not lock._on_preempt]
        for lock in locks:
            lock._on_preempt = on_preempt
        if len(_queue) > len(locks):
            _condition.notify_all()
    try:
        yield
    finally:
        with _mutex:
            for lock in locks:
                lock._on_preempt = None
        for lock in locks:
            if not lock._is_held:
                lock.__enter__()


def _reset_locks() -> None:
    """The threads that hold locks do not exist in a forked process."""
    global _mutex, _condition
    _mutex = threading.RLock()
    _condition = threading.Condition(_mutex)
    _queue.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_locks)
