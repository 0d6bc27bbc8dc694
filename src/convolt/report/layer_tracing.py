"""Record the inputs and outputs of every layer of a Keras model.

Each layer's `call` is wrapped for the duration of one trace, so Sequential, functional, nested and
subclassed models are handled alike. The dependencies between layers are read from the jaxpr.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np
from jax.extend import core

from convolt.errors import ConvoltError
from convolt.models.adapters import list_all_layers
from convolt.report.page import Array

_get_trace_state: Callable[[], object] = core.get_opaque_trace_state


@dataclass
class LayerCall:
    """One call of one layer. `trace_layer_calls` returns arrays without the batch axis."""

    layer: Any
    path: tuple[str, ...]
    inputs: list[Any]
    outputs: list[Any] = field(default_factory=list)
    # A recurrent layer's state at every time step, or a dropout layer's keep mask.
    auxiliary: Any = None
    # Indices of the calls that produce this one's inputs; -1 is the model's input.
    sources: list[int] = field(default_factory=list)

    @property
    def is_channels_first(self) -> bool:
        return getattr(self.layer, "data_format", None) == "channels_first"


# Replaces a layer's call. It receives the `LayerCall`, and `layer.call` bound to its arguments.
LayerHook = Callable[[LayerCall, "partial[Any]"], Any]


def run_with_hook(model: Any, weights: list[Any], inputs: Any, hook: LayerHook) -> Any:
    """Run the model in inference mode with `hook` on each layer, without changing its state."""
    state = keras.StatelessScope(list(zip(model.variables, weights, strict=True)))
    with state, _install_hook(model, hook):
        return model(inputs, training=False)


def get_variable_values(model: Any) -> list[Any]:
    if keras.backend.backend() != "jax":
        raise ConvoltError(
            f"Inspecting a model needs Keras on JAX, and it is on {keras.backend.backend()}. "
            "Call convolt.enable() before importing Keras."
        )
    return [variable.value for variable in model.variables]


def trace_layer_calls(model: Any, batch: Any) -> list[LayerCall]:
    """Run `batch` through the model, and record each layer's arrays for the first sample."""
    calls: list[LayerCall] = []

    def record_call(layer_call: LayerCall, call: partial[Any]) -> Any:
        layer_call.auxiliary = _compute_auxiliary_output(layer_call, call)
        result = jax.tree.map(partial(_copy_if_aliased, layer_call.inputs), call())
        layer_call.outputs = _get_array_leaves(result)
        if layer_call.outputs:
            calls.append(layer_call)
        return result

    def collect_arrays(weights: list[Any], inputs: Any) -> Any:
        run_with_hook(model, weights, inputs, record_call)
        return [
            (layer_call.inputs, layer_call.outputs, layer_call.auxiliary) for layer_call in calls
        ]

    weights = get_variable_values(model)
    traced = jax.jit(collect_arrays).trace(weights, batch)
    _resolve_sources(calls, traced.jaxpr.jaxpr, len(weights))
    values = jax.tree.map(_get_first_sample, traced.lower().compile()(weights, batch))
    for layer_call, value in zip(calls, values, strict=True):
        layer_call.inputs, layer_call.outputs, layer_call.auxiliary = value
    return calls


@contextmanager
def _install_hook(model: Any, hook: LayerHook) -> Iterator[None]:
    # Tracers cannot escape a scan or a nested jit, so layers inside one are not hooked.
    outer_trace = _get_trace_state()
    stack: list[Any] = []
    hooked_layers: list[Any] = []

    def intercept_call(layer: Any, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not all(map(_is_container, stack)) or _get_trace_state() != outer_trace:
            return call(*args, **kwargs)
        stack.append(layer)
        try:
            if _is_container(layer):
                initial_count = len(hooked_layers)
                result = call(*args, **kwargs)
                # If none of its sublayers could be hooked, the container counts as one call.
                if len(hooked_layers) > initial_count:
                    return result
            hooked_layers.append(layer)
            tensors = _get_array_leaves(
                (args, {k: v for k, v in kwargs.items() if "mask" not in k})
            )
            layer_call = LayerCall(layer, tuple(parent.name for parent in stack), tensors)
            return hook(layer_call, partial(call, *args, **kwargs))
        finally:
            stack.pop()

    operations = _list_operations(model)
    instance_calls = [vars(operation).get("call") for operation in operations]
    for operation in operations:
        vars(operation)["call"] = partial(intercept_call, operation, operation.call)
    try:
        yield
    finally:
        for operation, instance_call in zip(operations, instance_calls, strict=True):
            del vars(operation)["call"]
            if instance_call is not None:
                vars(operation)["call"] = instance_call


def _list_operations(model: Any) -> list[Any]:
    """Every layer below the model, and the bare operations (`x + y`) of functional models."""
    layers = list_all_layers(model)
    operations = [op for layer in layers for op in getattr(layer, "operations", ())]
    return list(
        {
            id(operation): operation for operation in layers + operations if operation is not model
        }.values()
    )


def _is_container(layer: Any) -> bool:
    """Whether `layer` is a model, or a custom block whose weights all belong to sublayers."""
    if isinstance(layer, keras.Model):
        return True
    if type(layer).__module__.startswith("keras.") or not isinstance(layer, keras.Layer):
        return False
    children = layer._flatten_layers(include_self=False, recursive=False)
    child_weight_ids = {id(weight) for child in children for weight in child.weights}
    is_wrapper = isinstance(layer, keras.layers.RNN | keras.layers.Wrapper)
    return bool(children) and not is_wrapper and child_weight_ids >= set(map(id, layer.weights))


def _compute_auxiliary_output(layer_call: LayerCall, call: partial[Any]) -> Any:
    layer = layer_call.layer
    if isinstance(layer, keras.layers.Dropout):
        return call.func(jnp.ones_like(layer_call.inputs[0]), training=True) != 0
    if isinstance(layer, keras.layers.Bidirectional):
        recurrent = [layer, layer.forward_layer, layer.backward_layer]
    elif isinstance(layer, keras.layers.RNN):
        recurrent = [layer]
    else:
        return None
    if layer.return_sequences:
        return None
    states = jax.tree.leaves(
        [operation.states for operation in recurrent[-2:] if operation.stateful]
    )
    initial_states = [(state, state.value) for state in states]
    for operation in recurrent:
        operation.return_sequences = True
    try:
        return _get_array_leaves(call())[0]
    finally:
        for operation in recurrent:
            operation.return_sequences = False
        # A stateful layer must start its real call from the same state.
        for state, value in initial_states:
            state.assign(value)


def _copy_if_aliased(inputs: list[Any], output: Any) -> Any:
    """A layer that returns its input unchanged still needs a distinct variable in the jaxpr."""
    return jnp.copy(output) if any(output is tensor for tensor in inputs) else output


def _resolve_sources(calls: list[LayerCall], jaxpr: core.Jaxpr, weight_count: int) -> None:
    structure = jax.tree.structure(
        [(layer_call.inputs, layer_call.outputs, layer_call.auxiliary) for layer_call in calls]
    )
    variables = jax.tree.unflatten(structure, jaxpr.outvars)
    origins = {id(variable): {-1} for variable in jaxpr.invars[weight_count:]}
    for index, (_, outputs, _) in enumerate(variables):
        for variable in outputs:
            origins.setdefault(id(variable), {index})

    def get_origins(operands: Any) -> set[int]:
        return {origin for operand in operands for origin in origins.get(id(operand), ())}

    for equation in jaxpr.eqns:
        for variable in equation.outvars:
            origins.setdefault(id(variable), get_origins(equation.invars))
    for layer_call, (inputs, _, _) in zip(calls, variables, strict=True):
        layer_call.sources = sorted(get_origins(inputs))


def _get_array_leaves(tree: Any) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]


def _get_first_sample(batch: Any) -> Array:
    values = np.asarray(batch).astype(np.float32, copy=False)
    return np.asarray(values[0]) if values.ndim else values
