"""The range check on Embedding indices. JAX returns NaN past the table, and wraps negative indices.

Compiled code cannot raise, and host callbacks are slow. So a step records its first invalid index
in an extra element of its state, the status, which the host reads once the step has ended. The step
clamps the index, so the weights stay finite.
"""

import functools
from contextvars import ContextVar
from typing import Any
from weakref import WeakSet

import jax
import jax.extend
import jax.numpy as jnp
import keras
import numpy as np
from jax.experimental import checkify
from keras.src.backend.common.symbolic_scope import in_symbolic_scope

from convolt.errors import ConvoltError
from convolt.keras_integration.call_context import KerasStep
from convolt.keras_integration.model_introspection import is_builtin_layer
from convolt.keras_integration.patch_registry import Method
from convolt.keras_integration.state import integration

_VALID_STATUS = np.zeros(2, np.int32)
"""A status is (layer number from 1, index), or zeros if every index was valid."""

_live_embeddings: WeakSet[Any] = WeakSet()
_checker: ContextVar[IndexChecker | None] = ContextVar("index_checker", default=None)


class IndexChecker:
    """Checks the Embedding lookups of one step function."""

    def __init__(self) -> None:
        self._layers: list[Any] = []

    def wrap_step(self, step: KerasStep) -> KerasStep:
        """`step`, over a state that has the status as its last element."""

        @functools.wraps(step)
        def checked_step(state: Any, batch: Any) -> Any:
            arguments, status = (state[:-1], batch), state[-1]
            with _checker.set(self):
                program, shapes = jax.make_jaxpr(step, return_shape=True)(*arguments)
            results, failures = _evaluate_with_checks(program, jax.tree.leaves(arguments))
            for has_failed, payload in failures:
                # After a `shard_map`, there is one error for each device.
                payload = payload.reshape(-1, 2)[jnp.argmax(has_failed)]
                status = jnp.where(jnp.any(has_failed) & self.is_valid(status), payload, status)
            outputs, state = jax.tree.unflatten(jax.tree.structure(shapes), results)
            return outputs, (*state, status)

        # JAX caches this trace, which the loop and the workspace's size both need.
        return jax.jit(checked_step, inline=True)

    @staticmethod
    def append_status(state: Any) -> Any:
        return (*state, _VALID_STATUS)

    @staticmethod
    def is_valid(status: Any) -> Any:
        return status[0] == 0

    def raise_if_invalid(self, status: Any) -> None:
        layer_number, index = np.asarray(status).tolist()
        if layer_number:
            raise _create_error(self._layers[layer_number - 1], index)

    def trace_check(self, layer: Any, indices: Any) -> Any:
        """Add the check of `indices` to the step that is being traced, and return them clamped."""
        self._layers.append(layer)
        index = _find_extreme_index(jnp, indices)
        status = jnp.array([len(self._layers), index], np.int32)
        checkify.debug_check((index >= 0) & (index < layer.input_dim), "{}", status)
        return jnp.clip(indices, 0, layer.input_dim - 1)


def _evaluate_with_checks(program: Any, arguments: list[Any]) -> tuple[list[Any], list[Any]]:
    """A closed jaxpr's results, and (has_failed, status) for each of its checks.

    `checkify` carries a check out of loops and rematerialization. It is applied to single equations
    because its error gains a device axis at every `shard_map`, so would grow exponentially.
    """
    jaxpr, failures = program.jaxpr, []
    values = dict(
        zip([*jaxpr.constvars, *jaxpr.invars], [*program.consts, *arguments], strict=True)
    )

    def read_value(atom: Any) -> Any:
        return atom.val if isinstance(atom, jax.extend.core.Literal) else values[atom]

    for equation in jaxpr.eqns:
        primitive, inputs = equation.primitive, list(map(read_value, equation.invars))
        bind = functools.partial(
            primitive.bind, *inputs, **primitive.get_bind_params(equation.params)
        )
        with equation.ctx.manager:
            if not equation.effects:
                outputs = bind()
            elif primitive.name == "jit":
                outputs, inner_failures = _evaluate_with_checks(equation.params["jaxpr"], inputs)
                failures += inner_failures
            else:
                error, outputs = checkify.checkify(bind)()
                failures += [(error._pred[key], *error._payload[key]) for key in error._pred]
        outputs = outputs if primitive.multiple_results else [outputs]
        values.update(zip(equation.outvars, outputs, strict=True))
    return list(map(read_value, jaxpr.outvars)), failures


def create_index_checker(model: Any) -> IndexChecker | None:
    """None if the model's steps cannot reach an Embedding. User code may reach any that exists."""
    layers = model._flatten_layers()
    has_embedding = any(isinstance(layer, keras.layers.Embedding) for layer in layers)
    losses = filter(callable, keras.tree.flatten(getattr(model, "loss", None)))
    has_user_loss = any(not getattr(loss, "__module__", "").startswith("keras.") for loss in losses)
    has_user_code = has_user_loss or not all(map(is_builtin_layer, layers))
    return IndexChecker() if has_embedding or (_live_embeddings and has_user_code) else None


def wrap_embedding_build(original: Method) -> Method:
    @functools.wraps(original)
    def build(layer: Any, /, *arguments: Any, **options: Any) -> None:
        original(layer, *arguments, **options)
        _live_embeddings.add(layer)

    return build


def wrap_embedding_call(original: Method) -> Method:
    @functools.wraps(original)
    def call(layer: Any, inputs: Any, *arguments: Any, **options: Any) -> Any:
        checker = _checker.get()
        # Shape inference substitutes arbitrary sizes for unknown ones, and so invents positions.
        if (
            (checker or integration.is_enabled)
            and not options.get("reverse")
            and not in_symbolic_scope()
        ):
            indices = keras.ops.convert_to_tensor(inputs, sparse=False)
            if indices.dtype not in (np.int32, np.int64):
                indices = indices.astype(np.int32)
            if checker:
                inputs = checker.trace_check(layer, indices)
            else:
                _check_eagerly(layer, indices)
        return original(layer, inputs, *arguments, **options)

    return call


def _check_eagerly(layer: Any, indices: Any) -> None:
    # TimeDistributed calls its layer under vmap, whose tracer holds the values of all time steps.
    while isinstance(indices, jax.core.Tracer) and hasattr(indices, "batch_dim"):
        indices = indices.val
    if isinstance(indices, jax.core.Tracer):
        indices = indices.to_concrete_value()
    # An array that spans several processes cannot be read in one of them.
    if indices is None or not getattr(indices, "is_fully_addressable", True):
        return
    index = int(_find_extreme_index(np, np.asarray(indices)))
    if not 0 <= index < layer.input_dim:
        raise _create_error(layer, index)


def _find_extreme_index(array_module: Any, indices: Any) -> Any:
    """The minimum if it is negative, else the maximum."""
    minimum = indices.min(initial=0)
    return array_module.where(minimum < 0, minimum, indices.max(initial=0))


def _create_error(layer: Any, index: int) -> ConvoltError:
    remedy = "Indices must not be negative" if index < 0 else f"Use input_dim >= {index + 1}"
    return ConvoltError(
        f"Embedding layer {layer.name} received index {index}, which is not in "
        f"[0, {layer.input_dim}) for input_dim={layer.input_dim}. {remedy}."
    )
