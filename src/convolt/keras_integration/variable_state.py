"""The values of a model's variables while Keras has detached them for a sequence of steps."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import jax
from keras.src.backend.common.stateless_scope import in_stateless_scope

from convolt.keras_integration.layer_lock import allow_preemption
from convolt.keras_integration.trainable_snapshot import use_traced_trainable

_WEIGHTS = ("trainable_variables", "non_trainable_variables")
_STATE_NAMES = {
    "train": (*_WEIGHTS, "optimizer_variables", "metrics_variables"),
    "test": (*_WEIGHTS, "metrics_variables"),
    "predict": _WEIGHTS,
}


@dataclass
class VariableStateGuard:
    """Reattaches the latest values after an error, or when user code needs the variables."""

    model: Any
    mode: str
    latest: deque[tuple[Any, ...]] = field(default_factory=lambda: deque(maxlen=1))
    """The outputs and state of the latest step, which may still be running."""
    step_function: Any = None
    """The function that the values were last detached for, and so are partitioned for."""
    can_reattach: bool = False
    """Whether user code is running between steps, and has not yet used the variables."""

    def detach_state(self) -> Any:
        names = dict.fromkeys(_STATE_NAMES[self.mode], True)
        return self.model._get_jax_state(**names, purge_model_variables=True)

    @contextmanager
    def use_detached_state(self) -> Iterator[Any]:
        """The variables' values, detached as they are in a step.

        A step that bypasses its state to read a variable then fails when it is traced, as in stock
        Keras. It would otherwise keep the current value as a constant.
        """
        try:
            yield self.detach_state()
        finally:
            self.restore_variables()

    @contextmanager
    def allow_user_code(self) -> Iterator[None]:
        """A block in which a callback or data loader may use the model, from any thread."""
        was_allowed, self.can_reattach = self.can_reattach, True
        try:
            with allow_preemption(self.reattach_if_allowed):
                yield
        finally:
            self.can_reattach &= was_allowed

    def reattach_if_allowed(self) -> None:
        """Keras does this only for a callback that reads `self.model`."""
        if self.can_reattach and not in_stateless_scope():
            self.can_reattach = False
            if not self.model._jax_state_synced:
                for variable, value in self._pair_variables_with_values():
                    variable._direct_assign(value)
                self.model._jax_state_synced = True

    def restore_variables(self) -> None:
        """An error or Ctrl-C may stop Keras before it reattaches the values."""
        for variable, value in self._pair_variables_with_values():
            if not _is_alive(variable._value):
                variable._value = value

    def wait_for_step(self) -> None:
        for array in self._list_live_arrays():
            array.block_until_ready()

    def is_step_finished(self) -> bool:
        return all(array.is_ready() for array in self._list_live_arrays())

    def _list_live_arrays(self) -> list[Any]:
        return list(filter(_is_alive, jax.tree.leaves(list(self.latest))))

    def _pair_variables_with_values(self) -> Iterator[tuple[Any, Any]]:
        for _, state, *_ in self.latest:
            for name, values in zip(_STATE_NAMES[self.mode], state, strict=False):
                yield from zip(self._get_variables(name), values, strict=False)

    def _get_variables(self, name: str) -> Any:
        if name == "optimizer_variables":
            return self.model.optimizer.variables
        with use_traced_trainable(self.step_function):
            return getattr(self.model, name)


def _is_alive(array: Any) -> bool:
    return array is not None and not array.is_deleted()
