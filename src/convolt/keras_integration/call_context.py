"""The `fit`, `evaluate` or `predict` call in progress, and which callbacks observe its steps."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from keras.src import callbacks as keras_callbacks
from keras.src.utils import is_default

from convolt.keras_integration.diagnostics.input_checks import DiagnosticsSession
from convolt.keras_integration.layer_lock import LayerLock
from convolt.keras_integration.variable_state import VariableStateGuard

type KerasStep = Callable[[Any, Any], tuple[Any, Any]]
"""Keras's `train_step`, `test_step` or `predict_step`: (state, batch) to (outputs, state)."""


@dataclass
class TrainerCallContext:
    model: Any
    mode: str
    """Keras's name for the kind of step: train, test or predict."""
    diagnostics: DiagnosticsSession | None = None
    """The session of this `fit`, or of the `fit` that this call validates."""
    lock: LayerLock | None = None
    """The lock of a `fit`, which it releases for other threads between steps and epochs."""
    callbacks: Any = None
    """Keras's `CallbackList`, once the call has begun."""
    has_batch_callbacks: bool = True
    pending_checks: deque[tuple[Any, Callable[[Any], None]]] = field(default_factory=deque)
    """Each unchecked step's status, and the function that raises for an invalid Embedding index."""

    def __post_init__(self) -> None:
        self.state = VariableStateGuard(self.model, self.mode)

    def run_pending_checks(self, *, wait: bool) -> None:
        """Check the steps that have ended, or with `wait` all of them."""
        while self.pending_checks and (wait or self.pending_checks[0][0].is_ready()):
            # After an error, the later steps' statuses must not raise a second one.
            remaining, self.pending_checks = self.pending_checks, deque()
            status, check = remaining.popleft()
            check(status)
            self.pending_checks = remaining

    def fetch_batch(self, state: Any, iterator: Iterator[Any]) -> tuple[Any, Any]:
        """The state and the next batch. A data loader that uses the model may change the state."""
        request_time, was_synced = time.perf_counter(), self.model._jax_state_synced
        batch = next(iterator)
        if self.model._jax_state_synced and not was_synced:
            state = self.state.detach_state()
            self.model._jax_state_synced = False
        if self.diagnostics:
            self.diagnostics.record_fetch(self.mode, request_time, self.state.is_step_finished)
            self.diagnostics.check_batch(self.mode, batch)
        self.run_pending_checks(wait=False)
        return state, batch

    @property
    def step_function(self) -> Any:
        return getattr(self.model, f"{self.mode}_function")

    def has_per_step_callback(self) -> bool:
        """Whether a callback would observe that several steps ran in one call."""
        return any(map(_needs_every_step, self.get_batch_callbacks()))

    def get_batch_callbacks(self) -> list[Any]:
        """The callbacks that do anything before or after a step."""
        if type(self.callbacks) is not keras_callbacks.CallbackList:
            return [self.callbacks]
        hooks = [f"on_{self.mode}_batch_begin", f"on_{self.mode}_batch_end"]
        if self.mode == "train":
            hooks += ["on_batch_begin", "on_batch_end"]
        return [
            callback
            for callback in self.callbacks.callbacks
            if not all(is_default(getattr(callback, hook, None)) for hook in hooks)
            and not _ignores_steps(callback)
        ]


current_call: ContextVar[TrainerCallContext | None] = ContextVar("current_call", default=None)


def get_model_call(model: Any) -> TrainerCallContext | None:
    call = current_call.get()
    return call if call and call.model is model else None


def _ignores_steps(callback: Any) -> bool:
    """Whether a built-in callback has batch hooks, but is configured to do nothing in them."""
    if type(callback) in (keras_callbacks.ModelCheckpoint, keras_callbacks.BackupAndRestore):
        return bool(callback.save_freq == "epoch")
    if type(callback) is keras_callbacks.ProgbarLogger:
        return callback.verbose != 1 and callback.target is not None
    return False


def _needs_every_step(callback: Any) -> bool:
    is_progress_bar = type(callback) is keras_callbacks.ProgbarLogger
    return getattr(callback, "needs_every_step", not is_progress_bar)
