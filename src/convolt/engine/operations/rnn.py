"""A recurrent layer's loop over time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.sharding import AbstractMesh

from convolt.engine.operations.matmul import call_matmul
from convolt.engine.primitives import OperandNames, Operation
from convolt.engine.rnn_cell_lowering import CellResults, LoweredCell, lower_cell
from convolt.engine.runtime.custom_call import NamedArrays
from convolt.engine.sharding import map_over_shards
from convolt.kernels.matmul.kernel import MatmulPass

MatmulHook = Callable[[str, jax.Array, jax.Array], jax.Array]
"""Called for each matmul with the matrix name, the left operand, and the product plus the terms
that are directly added to it. The cell continues with the returned value."""
HookedCellFunction = Callable[[NamedArrays, NamedArrays, NamedArrays, MatmulHook], CellResults]
"""Maps (states, step inputs, matrices, hook) to (new states, step outputs)."""


class CellSignature(NamedTuple):
    """The shapes of a cell function's arguments. Masks are the inputs that have no gradient."""

    states: dict[str, Any]
    inputs: dict[str, Any]
    masks: dict[str, Any]
    matrices: dict[str, Any]


@jax.custom_jvp
def _substitute_residual(value: jax.Array, residual: jax.Array) -> jax.Array:
    """Returns `residual` instead of recomputing `value`. The gradient flows to both."""
    return residual


_substitute_residual.defjvp(lambda primals, tangents: (primals[1], tangents[0] + tangents[1]))


def _return_unchanged(_name: str, _left: jax.Array, value: jax.Array) -> jax.Array:
    return value


def _select_arrays(arrays: NamedArrays, names: Any, prefix: str = "") -> NamedArrays:
    return {name: arrays[prefix + name] for name in names}


def _prefix_names(prefix: str, arrays: dict[str, Any]) -> dict[str, Any]:
    return {prefix + name: each for name, each in arrays.items()}


@dataclass(frozen=True)
class RnnOperation(Operation):
    """Takes a cell's arguments, with time-major inputs. Returns the final states, then outputs.

    The residuals are the states and matmul results of each time step. The rest is recomputed.
    """

    inference_cell: LoweredCell
    training_forward_cell: LoweredCell
    backward_cell: LoweredCell
    output_names: OperandNames
    cell_function: HookedCellFunction = field(compare=False)
    signature: CellSignature = field(compare=False)

    @classmethod
    def from_cell_function(
        cls,
        cell_function: HookedCellFunction,
        signature: CellSignature,
        units: int,
        length: int,
        reverse: bool,
    ) -> RnnOperation:
        def run_inference(
            states: NamedArrays, inputs: NamedArrays, matrices: NamedArrays
        ) -> CellResults:
            return cell_function(states, inputs, matrices, _return_unchanged)

        def run_recording(
            states: NamedArrays, inputs: NamedArrays, matrices: NamedArrays
        ) -> CellResults:
            recorded = _prefix_names("previous ", states)

            def record_matmul(name: str, left: jax.Array, value: jax.Array) -> jax.Array:
                recorded.update({f"left {name}": left, f"value {name}": value})
                return value

            new_states, outputs = cell_function(states, inputs, matrices, record_matmul)
            return new_states, outputs | recorded

        def run_backward(
            dstates: NamedArrays, step_inputs: NamedArrays, matrices: NamedArrays
        ) -> CellResults:
            def recompute_step(
                states: NamedArrays, inputs: NamedArrays, values: NamedArrays
            ) -> CellResults:
                inputs = inputs | _select_arrays(step_inputs, signature.masks)
                return cell_function(
                    states,
                    inputs,
                    matrices,
                    lambda name, _, value: _substitute_residual(value, values[name]),
                )

            primals = (
                _select_arrays(step_inputs, signature.states, "previous "),
                _select_arrays(step_inputs, signature.inputs),
                _select_arrays(step_inputs, matrices, "value "),
            )
            cotangents = dstates, _select_arrays(step_inputs, outputs, "d ")
            dstates, dinputs, dvalues = jax.vjp(recompute_step, *primals)[1](cotangents)
            return dstates, _prefix_names("d ", dinputs | dvalues)

        shapes = (signature.states, signature.inputs | signature.masks, signature.matrices)
        outputs, recorded = (
            jax.eval_shape(run_inference, *shapes)[1],
            jax.eval_shape(run_recording, *shapes)[1],
        )
        step_inputs = shapes[1] | recorded | _prefix_names("d ", outputs)
        backward = lower_cell(
            run_backward, (shapes[0], step_inputs, shapes[2]), units, length, not reverse
        )
        required_names = {
            *outputs,
            *backward.kernel.describe_operands(1),
            *_prefix_names("left ", signature.matrices),
        }

        def run_training_forward(*arguments: NamedArrays) -> CellResults:
            states, recorded = run_recording(*arguments)
            return states, _select_arrays(recorded, required_names & set(recorded))

        forward = [
            lower_cell(each, shapes, units, length, reverse)
            for each in (run_inference, run_training_forward)
        ]
        return cls(forward[0], forward[1], backward, tuple(outputs), cell_function, signature)

    def _flatten_results(self, states: NamedArrays, outputs: NamedArrays) -> list[jax.Array]:
        return [
            *_select_arrays(states, self.signature.states).values(),
            *_select_arrays(outputs, self.output_names).values(),
        ]

    def apply_sharded(self, mesh: AbstractMesh, operands: NamedArrays) -> list[jax.Array]:
        states, inputs, masks, _ = self.signature
        axes = dict.fromkeys(states, 0) | dict.fromkeys(inputs | masks, 1)
        return map_over_shards(
            mesh, self, operands, axes, [0] * len(states) + [1] * len(self.output_names)
        )

    def reference(self, operands: NamedArrays) -> list[jax.Array]:
        states, inputs, masks, matrices = (
            _select_arrays(operands, names) for names in self.signature
        )
        kernel = self.inference_cell.kernel

        def run_step(states: NamedArrays, inputs: NamedArrays) -> CellResults:
            return self.cell_function(states, inputs, matrices, _return_unchanged)

        return self._flatten_results(
            *lax.scan(run_step, states, inputs | masks, kernel.length, kernel.reverse)
        )

    def forward(
        self, operands: NamedArrays, differentiated: OperandNames
    ) -> tuple[list[jax.Array], NamedArrays]:
        states, outputs = (
            self.training_forward_cell if differentiated else self.inference_cell
        ).run_sequence(operands)
        return self._flatten_results(states, outputs), _select_arrays(
            outputs, set(outputs) - set(self.output_names)
        )

    def backward(
        self,
        operands: NamedArrays,
        residuals: NamedArrays,
        cotangents: Sequence[jax.Array],
        differentiated: OperandNames,
    ) -> NamedArrays:
        names = [*self.signature.states, *(f"d {name}" for name in self.output_names)]
        gradients, step_gradients = self.backward_cell.run_sequence(
            operands | residuals | dict(zip(names, cotangents, strict=True))
        )
        for name in self.signature.matrices.keys() & differentiated:
            left, dvalue = residuals[f"left {name}"], step_gradients[f"d {name}"]
            gradients[name] = call_matmul(
                MatmulPass.WEIGHT_GRADIENT, operands[name].shape, left, dvalue
            )
        return gradients | _select_arrays(step_gradients, self.signature.inputs, "d ")
