"""The replacement for a model's `train_function`, `test_function` and `predict_function`."""

import functools
import itertools
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import keras
import numpy as np
from keras.src.backend import config

from convolt.engine import workspace
from convolt.keras_integration.acceleration.multi_step_loop import MultiStepLoop, plan_loop
from convolt.keras_integration.call_context import (
    KerasStep,
    TrainerCallContext,
    get_model_call,
)
from convolt.keras_integration.patch_registry import Method
from convolt.keras_integration.tensorflow_semantics.embedding_range import IndexChecker


@dataclass
class StackedBatches:
    """Stacked batches, of which the first `count` are to be run in one call."""

    loop: MultiStepLoop
    batches: Any
    count: int


class StepFunction:
    """Runs one batch as Keras's own function does, or several batches in one compiled loop."""

    def __init__(
        self, model: Any, step: KerasStep, out_shardings: Any, checker: IndexChecker | None
    ) -> None:
        self._checker = checker
        self._model = model
        self._step = step
        self._run_single_step = workspace.jit_with_workspace(
            step, out_shardings=out_shardings and (*out_shardings, None)
        )
        self._run_read_only_step = workspace.jit_with_workspace(
            functools.partial(_compute_outputs_and_changes, step), donate_state=False
        )
        self._memory_sizes: dict[Any, tuple[int, ...]] = {}
        self._loops: dict[Any, MultiStepLoop | None] = {}
        weakref.finalize(self, workspace.clear_workspace)

    def get_loop(self, state: Any, batch: Any, stacks_outputs: bool) -> MultiStepLoop | None:
        """The loop over batches of this shape, or None if a loop would not be faster."""
        state = self._append_status(state)
        leaves, structure = jax.tree.flatten((state, batch))
        key = (structure, *((leaf.shape, leaf.dtype) for leaf in leaves))
        if key not in self._loops:
            self._loops[key] = plan_loop(
                self._step, state, batch, stacks_outputs, self._can_continue
            )
        return self._loops[key]

    def _append_status(self, state: Any) -> Any:
        return self._checker.append_status(state) if self._checker else state

    def _can_continue(self, state: Any) -> Any:
        return self._checker.is_valid(state[-1]) if self._checker else True

    def predict(self, x: Any) -> Any:
        """`predict_on_batch`, without detaching and reattaching every weight."""
        trainable, non_trainable = (
            self._model.trainable_variables,
            self._model.non_trainable_variables,
        )
        state = self._append_status((_get_values(trainable), _get_values(non_trainable)))
        outputs, changes, status, memory = self._run_read_only_step(
            self._acquire_workspace("predict", state, (x,)), state, (x,)
        )
        workspace.release_workspace(memory)
        if self._checker:
            self._checker.raise_if_invalid(*status)
        for index, value in changes.items():
            non_trainable[index].assign(value)
        return jax.tree.map(np.array, outputs)

    def __call__(self, state: Any, iterator: Iterator[Any]) -> tuple[Any, Any]:
        call = get_model_call(self._model) or TrainerCallContext(self._model, "train")
        state, data = call.fetch_batch(state, iterator)
        state = self._append_status(state)
        if isinstance(data, StackedBatches):
            run, memory = data.loop.run, workspace.acquire_workspace(data.loop.memory_sizes)
            arguments: tuple[Any, ...] = (memory, state, data.batches, data.count)
        else:
            run, arguments = (
                self._run_single_step,
                (self._acquire_workspace(call.mode, state, data), state, data),
            )
        # A step donates the arrays of `state`, so Ctrl-C between running a step and storing its
        # result would lose the weights. Python handles signals only between bytecodes, and
        # `extend(starmap(...))` calls and stores within one.
        call.state.latest.extend(itertools.starmap(run, [arguments]))
        outputs, state, memory = call.state.latest[0]
        call.state.latest.append((outputs, state))
        workspace.release_workspace(memory)
        if isinstance(data, StackedBatches) and data.loop.stacks_outputs:
            outputs = jax.tree.map(lambda stack: _concatenate_outputs(stack, data.count), outputs)
        return outputs, _defer_check(call, self._checker, state) if self._checker else state

    def _acquire_workspace(self, mode: str, state: Any, batch: Any) -> workspace.WorkspaceBuffers:
        distribution, sharding = keras.distribution.distribution(), None
        # The workspace depends on all of a step's results, which gathers any that are sharded.
        if isinstance(distribution, keras.distribution.DataParallel) and mode != "predict":
            mesh = distribution.device_mesh.backend_mesh
            sharding = jax.NamedSharding(mesh, jax.sharding.PartitionSpec())
        elif distribution is not None:
            return []
        key = tuple(map(np.shape, jax.tree.leaves(batch)))
        if key not in self._memory_sizes:
            program = jax.make_jaxpr(self._step)(state, batch).jaxpr
            self._memory_sizes[key] = workspace.compute_buffer_sizes(program)
        return workspace.acquire_workspace(self._memory_sizes[key], sharding)


def wrap_stock_function(model: Any, function: Method, checker: IndexChecker | None) -> Method:
    """Keras's own step function, for eager execution or `steps_per_execution` above 1."""

    def run_function(state: Any, iterator: Iterator[Any]) -> tuple[Any, Any]:
        call = get_model_call(model) or TrainerCallContext(model, "train")
        state, data = call.fetch_batch(state, iterator)
        outputs, state = function(checker.append_status(state) if checker else state, iter([data]))
        state = _defer_check(call, checker, state) if checker else state
        call.state.latest.append((None, state))
        return outputs, state

    return run_function


def _defer_check(call: TrainerCallContext, checker: IndexChecker, state: Any) -> Any:
    """Return `state` without its status. Keras must store the state before an error is raised."""
    call.pending_checks.append((state[-1], checker.raise_if_invalid))
    return state[:-1]


def accepts_numpy_inputs() -> bool:
    """Whether NumPy arrays can be passed to a step with no device placement or casting."""
    return (
        keras.distribution.distribution() is None
        and config.x64_mode() != "explicit_x64"
        and jax.default_backend() == "cpu"
    )


def _get_values(variables: list[Any]) -> list[Any]:
    """The `value` property's checks would add a few percent to a small model's prediction."""
    return [each.value if each._value is None else each._value for each in variables]


def _compute_outputs_and_changes(
    step: KerasStep, state: Any, batch: Any
) -> tuple[Any, dict[int, Any], list[Any]]:
    """Predicting changes few variables or none: a stateful RNN's, say, or a random seed."""
    outputs, (_, non_trainable, *status) = step(state, batch)
    program = jax.make_jaxpr(step)(state, batch).jaxpr
    first_in, first_out = len(state[0]), len(program.outvars) - len(non_trainable) - len(status)
    changes = {
        index: value
        for index, value in enumerate(non_trainable)
        if not _is_passed_through(program, first_in + index, first_out + index)
    }
    return outputs, changes, status


def _is_passed_through(program: Any, argument_index: int, result_index: int) -> bool:
    """Whether this result of a jaxpr is that argument, possibly through a nested `jit`."""
    argument, result = program.invars[argument_index], program.outvars[result_index]
    for equation in program.eqns:
        is_nested = equation.primitive.name == "jit"
        if is_nested and argument in equation.invars and result in equation.outvars:
            indices = equation.invars.index(argument), equation.outvars.index(result)
            return _is_passed_through(equation.params["jaxpr"].jaxpr, *indices)
    return result is argument


def _concatenate_outputs(stack: jax.Array, count: int) -> Any:
    return np.concatenate(np.asarray(stack)[:count])
