"""Captured variables: a step reads them, but the model does not own them.

On TensorFlow each step reads the current value, as of an annealed loss weight. JAX would compile it
in as a constant. So a step that reads any is traced again, and reads each from a `jax.Ref`: a
mutable array that every assignment to the variable updates, with no further compilation.

The same wrappers let a callback use a variable that the model does own, in the middle of an epoch.
"""

import functools
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import jax
import keras
import numpy as np
from keras.src.backend.common.stateless_scope import get_stateless_scope, in_stateless_scope
from keras.src.trainers.trainer import BaseTrainer

from convolt.errors import ConvoltError
from convolt.keras_integration.call_context import KerasStep, current_call
from convolt.keras_integration.patch_registry import Method
from convolt.keras_integration.state import integration
from convolt.keras_integration.tensor_attributes import LogitsExport, logits_export
from convolt.keras_integration.trainable_snapshot import SNAPSHOT_ATTRIBUTE
from convolt.utils.logging import log_warning_once


class _CapturedVariableRef:
    def __init__(self, variable: Any) -> None:
        self.variable = variable
        value, distribution = variable._value, keras.distribution.distribution()
        with jax.ensure_compile_time_eval():
            if distribution and variable._layout is None:
                mesh = distribution.device_mesh.backend_mesh
                value = jax.device_put(value, jax.NamedSharding(mesh, jax.P()))
            self.ref = jax.new_ref(value)


@dataclass
class _StepTrace:
    """A step that is being traced. Variables cannot be hashed, so they are keyed by `id`."""

    model: Any
    values: dict[int, Any] = field(default_factory=dict)
    """The values that the step reads for captured variables."""
    read: dict[int, Any] = field(default_factory=dict)
    """The captured variables that it has read, other than those."""
    unread: dict[int, Any] = field(default_factory=dict)
    """The captured variables that it has assigned to, and not read back."""
    written: set[int] = field(default_factory=set)
    """All captured variables that it has assigned to."""

    def is_captured(self, variable: Any) -> bool:
        scope = get_stateless_scope()
        if variable._value is None or (scope and scope.get_current_value(variable) is not None):
            return False
        # Keras updates its own metrics even where a model's `metrics` leaves them out.
        metrics = [*self.model.metrics, *vars(BaseTrainer)["metrics"].fget(self.model)]
        return not any(variable is each for metric in metrics for each in metric.variables)

    def record_write(self, variable: Any) -> None:
        """A step may use a captured variable as scratch space.

        An example is a metric's reset, update and result. No value carries over to the next step.
        """
        optimizer = getattr(self.model, "optimizer", None)
        model_variables = [*self.model.variables, *getattr(optimizer, "variables", ())]
        if any(variable is each for each in model_variables):
            return
        if id(variable) in self.read or id(variable) in self.values or not in_stateless_scope():
            raise self.build_lost_update_error(variable)
        self.unread[id(variable)] = variable
        self.written.add(id(variable))

    def build_lost_update_error(self, variable: Any) -> ConvoltError:
        return ConvoltError(
            f"A step of {self.model.name} changes {variable.path}, which the model does not own, "
            "and on JAX the change would be lost. Make the variable, or the layer, metric or seed "
            "generator that holds it, an attribute of one of the model's layers."
        )


_trace: ContextVar[_StepTrace | None] = ContextVar("trace", default=None)
_refs: WeakValueDictionary[int, _CapturedVariableRef] = WeakValueDictionary()
"""By the variable's `id`, for as long as a step reads it."""
_written_refs: dict[int, _CapturedVariableRef] = {}
"""Those that a step assigns to. They hold the variable's value, so they outlive the step."""
_constants: WeakKeyDictionary[Any, dict[int, tuple[Any, Any]]] = WeakKeyDictionary()
"""By model, then by `id`: each variable that its steps hold as a constant, with that value."""


def track_captured_variables(model: Any, step: KerasStep) -> KerasStep:
    refs: dict[int, _CapturedVariableRef] = {}

    @functools.wraps(step)
    def run_tracked_step(state: Any, batch: Any) -> Any:
        trace, export = _StepTrace(model), LogitsExport()

        def run_recorded_step(state: Any, batch: Any) -> Any:
            trace.values = {key: captured.ref[...] for key, captured in refs.items()}
            with _trace.set(trace), logits_export.set(export):
                return step(state, batch)

        # JAX caches the trace, so a step that reads none is still traced only once.
        traced = jax.jit(run_recorded_step, inline=True)
        traced.trace(state, batch)
        for variable in trace.unread.values():
            raise trace.build_lost_update_error(variable)
        if not trace.read and not export.is_required:
            return traced(state, batch)
        for key, variable in trace.read.items():
            refs[key] = _refs.setdefault(key, _CapturedVariableRef(variable))
        return run_recorded_step(state, batch)

    return run_tracked_step


def wrap_variable_value(original: property) -> property:
    def value(variable: Any) -> Any:
        if variable._value is None and (call := current_call.get()):
            call.state.reattach_if_allowed()
        if (trace := _trace.get()) and trace.is_captured(variable):
            if id(variable) in trace.values:
                return variable._maybe_autocast(trace.values[id(variable)])
            trace.read[id(variable)] = variable
        elif trace:
            trace.unread.pop(id(variable), None)
        elif captured := _written_refs.get(id(variable)):
            with jax.ensure_compile_time_eval():
                variable._value = captured.ref[...]
        return original.__get__(variable)

    return property(value, doc=original.__doc__)


def wrap_variable_conversion(original: Method) -> Method:
    """A NumPy array or Python number has to be made while the step is traced.

    The step is therefore compiled again when the variable changes.
    """

    @functools.wraps(original)
    def convert(variable: Any, *arguments: Any, **options: Any) -> Any:
        if (trace := _trace.get()) and trace.is_captured(variable):
            _constants.setdefault(trace.model, {})[id(variable)] = (
                variable,
                np.array(variable._value),
            )
        with _trace.set(None):
            return original(variable, *arguments, **options)

    return convert


def wrap_variable_assign(original: Method) -> Method:
    @functools.wraps(original)
    def assign(variable: Any, value: Any) -> Any:
        if variable._value is None and (call := current_call.get()):
            call.state.reattach_if_allowed()
        if (trace := _trace.get()) and trace.is_captured(variable):
            trace.record_write(variable)
        result = original(variable, value)
        if trace and id(variable) in trace.written:
            captured = _refs.setdefault(id(variable), _CapturedVariableRef(variable))
            _written_refs[id(variable)] = captured
            assigned = get_stateless_scope().get_current_value(variable)
            captured.ref[...] = jax.lax.stop_gradient(assigned)
        return result

    return assign


def wrap_direct_assign(original: Method) -> Method:
    @functools.wraps(original)
    def direct_assign(variable: Any, value: Any) -> None:
        original(variable, value)
        if _refs and (captured := _refs.get(id(variable))):
            captured.ref[...] = variable._value
        if _constants:
            _invalidate_steps(variable)

    return direct_assign


def _invalidate_steps(variable: Any) -> None:
    """Replace the steps that hold another value of `variable` as a constant."""
    for model, constants in list(_constants.items()):
        if id(variable) not in constants:
            continue
        if np.array_equal(constants[id(variable)][1], variable._value, equal_nan=True):
            continue
        del _constants[model]
        if integration.has_diagnostics:
            log_warning_once(
                f"a step converts {variable.path} to a Python number or NumPy array, so each "
                "change of it compiles the step again. Compute with the variable itself instead."
            )
        for mode in ("train", "test", "predict"):
            if (function := getattr(model, f"{mode}_function")) is not None:
                getattr(model, f"make_{mode}_function")(force=True)
                # The new step must train the same weights, whatever `trainable` is by now.
                replacement = getattr(model, f"{mode}_function")
                getattr(replacement, SNAPSHOT_ATTRIBUTE, []).extend(
                    getattr(function, SNAPSHOT_ATTRIBUTE, [])
                )
