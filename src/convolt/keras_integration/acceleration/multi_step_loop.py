"""One compiled loop that runs a step over any number of stacked batches.

The number of steps is an argument, not a shape. So a single compilation serves the first step, the
steady state and the remainder of an epoch, and results do not depend on how steps are grouped.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp

from convolt.engine import workspace
from convolt.keras_integration.call_context import KerasStep

# Two stacks are alive at a time. This keeps them small beside the 32 single batches that JAX lets
# stock Keras queue, and large enough that a call's cost in Python is a few percent of its work.
_STACK_BYTES = 4 << 20
_MAX_STEP_COUNT = 128


@dataclass(frozen=True)
class MultiStepLoop:
    run: workspace.CompiledStep
    """(memory, state, stacked batches, count) to (outputs, state, memory)."""
    memory_sizes: tuple[int, ...]
    capacity: int
    """The length of the stacks that `run` takes."""
    stacks_outputs: bool


def plan_loop(
    step: KerasStep,
    state: Any,
    batch: Any,
    stacks_outputs: bool,
    can_continue: Callable[[Any], Any] = lambda state: True,
) -> MultiStepLoop | None:
    """A loop over `step`, or None where it would be wrong or slower.

    The loop returns the last step's outputs, or with `stacks_outputs` those of every step. It
    stops early at a state for which `can_continue` is false.
    """
    if _compute_capacity(batch) < 2:
        return None
    # JAX caches this trace, so neither the loop nor a single step traces the model again.
    program, (outputs, new_state) = jax.make_jaxpr(step, return_shape=True)(state, batch)
    capacity = _compute_capacity((batch, outputs) if stacks_outputs else batch)
    if (
        capacity < 2
        or _get_signature(new_state) != _get_signature(state)
        or _is_slow_in_loop(program.jaxpr)
    ):
        return None
    if stacks_outputs and any(output.ndim == 0 for output in jax.tree.leaves(outputs)):
        return None
    stack = (capacity,) if stacks_outputs else ()

    def run(state: Any, batches: Any, count: int) -> tuple[Any, Any]:
        def has_next_step(carry: tuple[Any, Any, Any]) -> Any:
            index, _, state = carry
            return (index < count) & can_continue(state)

        def run_step(carry: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
            index, previous_outputs, state = carry
            outputs, state = step(state, jax.tree.map(lambda each: each[index], batches))
            if stacks_outputs:
                outputs = jax.tree.map(
                    lambda old, new: old.at[index].set(new), previous_outputs, outputs
                )
            return index + 1, outputs, state

        initial_outputs = jax.tree.map(
            lambda like: jnp.zeros(stack + like.shape, like.dtype), outputs
        )
        return jax.lax.while_loop(has_next_step, run_step, (0, initial_outputs, state))[1:]

    return MultiStepLoop(
        workspace.jit_with_workspace(run),
        workspace.compute_buffer_sizes(program.jaxpr),
        capacity,
        stacks_outputs,
    )


def _compute_capacity(arrays: Any) -> int:
    size = sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(arrays))
    return int(min(_MAX_STEP_COUNT, _STACK_BYTES // max(size, 1)))


def _get_signature(arrays: Any) -> Any:
    leaves, structure = jax.tree.flatten(arrays)
    return structure, [(leaf.shape, leaf.dtype) for leaf in leaves]


def _is_slow_in_loop(program: jax.extend.core.Jaxpr) -> bool:
    """XLA's own convolutions run four to eight times slower inside a loop."""
    return any(
        equation.primitive is jax.lax.conv_general_dilated_p for equation in program.eqns
    ) or any(map(_is_slow_in_loop, jax.extend.core.subjaxprs(program)))
