"""The rule for a `scan` whose body is a recurrent cell: matmuls and elementwise arithmetic.

Equations that do not depend on the state are hoisted out of the loop: computed once if they are
loop-invariant, and otherwise vectorized over time. The rest is lowered as traced, so masks,
dropout, activations and custom cells need no special case.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp

from convolt.engine.expression_lowering import (
    UnsupportedExpressionError,
    evaluate_node,
    get_array_or_constant,
)
from convolt.engine.graph import GraphNode, GraphValue, JaxprGraph
from convolt.engine.operations.matmul import MatmulOperation
from convolt.engine.operations.rnn import CellSignature, MatmulHook, RnnOperation
from convolt.engine.patterns import Equation, PatternMatch
from convolt.engine.rules.base import Replacement, Rule, ValueReader
from convolt.engine.rules.matmul import is_dense_matmul
from convolt.engine.runtime.custom_call import NamedArrays

# Hoisted, each of these would cost a pass over the whole sequence. In the cell it is nearly free.
_CHEAP_PRIMITIVES = ("add", "split", "slice", "broadcast_in_dim")


def _build_rnn(match: PatternMatch) -> Replacement | None:
    try:
        analysis = _ScanAnalysis(match.root)
    except UnsupportedExpressionError:
        return None
    return Replacement("recurrent cell", match.nodes, match.root.outputs, analysis.compute_outputs)


def _find_dependent_values(nodes: list[GraphNode], start: list[GraphValue]) -> set[GraphValue]:
    reached = set(start)
    for node in nodes:
        if reached.intersection(node.inputs):
            reached.update(node.outputs)
    return reached


class _ScanAnalysis:
    def __init__(self, scan: GraphNode) -> None:
        self._scan, self._body = scan, JaxprGraph(scan.params["jaxpr"])
        body = self._body
        if len(body.results) != len(scan.outputs) or len(body.inputs) != len(scan.inputs):
            raise UnsupportedExpressionError
        # The scanned operands come last, and have one more axis outside the body than inside.
        carry_count = sum(
            inner.shape == outer.shape
            for inner, outer in zip(body.results, scan.outputs, strict=True)
        )
        unscanned_count = sum(
            inner.shape == outer.shape
            for inner, outer in zip(body.inputs, scan.inputs, strict=True)
        )
        self._states = {
            value: f"s{index:03}"
            for index, value in enumerate(
                body.inputs[unscanned_count - carry_count : unscanned_count]
            )
        }
        if not self._states or not all(
            value.is_static_float32 and len(value.shape) == 2 for value in body.results
        ):
            raise UnsupportedExpressionError
        if not isinstance(scan.params["length"], int) or not scan.params["length"]:
            raise UnsupportedExpressionError
        self._batch_size = body.results[0].shape[0]
        self._time_varying = _find_dependent_values(body.nodes, body.inputs[unscanned_count:])
        self._cell_nodes = self._select_cell_nodes()
        self._name_operands()

        widths = [
            value.shape[1]
            for value in (*self._states, *body.results, *self._invariants, *self._inputs)
        ]
        widths += [
            value.shape[1]
            for node in self._cell_nodes
            for value in node.outputs
            if value.aval.dtype != bool
        ]
        signature = CellSignature(
            self._get_row_types(self._states | self._invariants),
            self._get_row_types(self._inputs),
            self._get_row_types(self._masks),
            {
                name: jax.ShapeDtypeStruct(node.inputs[1].shape, jnp.float32)
                for node, name in self._matmuls.items()
            },
        )
        units = math.gcd(*widths)
        if any(value.shape[1] != 1 and value.shape[1] % units for value in self._masks):
            raise UnsupportedExpressionError
        self._operation = RnnOperation.from_cell_function(
            self._evaluate_cell, signature, units, scan.params["length"], scan.params["reverse"]
        )

    def _get_row_types(self, names: dict[GraphValue, str]) -> dict[str, Any]:
        return {
            name: jax.ShapeDtypeStruct((self._batch_size, value.shape[1]), jnp.float32)
            for value, name in names.items()
        }

    def _select_cell_nodes(self) -> list[GraphNode]:
        state_dependent = _find_dependent_values(self._body.nodes, list(self._states))
        cell_nodes: list[GraphNode] = []
        for node in reversed(self._body.nodes):
            is_batched = all(
                len(value.shape) == 2 and value.shape[0] == self._batch_size
                for value in node.outputs
            )
            consumers = {consumer for value in node.outputs for consumer in value.consumers}
            is_cheap = node.name in _CHEAP_PRIMITIVES and all(
                len(value.shape) == 2 for value in node.inputs
            )
            if node.output in state_dependent:
                if not is_batched:
                    raise UnsupportedExpressionError
                cell_nodes.append(node)
            elif (
                is_batched
                and is_cheap
                and node.output in self._time_varying
                and consumers <= set(cell_nodes)
            ):
                cell_nodes.append(node)
        if any(value.shape[0] != self._batch_size for value in self._body.results):
            raise UnsupportedExpressionError
        return cell_nodes[::-1]

    def _name_operands(self) -> None:
        """Names the cell's operands. A loop invariant becomes a state that is never updated."""
        self._matmuls = {
            node: f"m{index}"
            for index, node in enumerate(filter(is_dense_matmul, self._cell_nodes))
        }
        cell_values = {
            *self._states,
            *(value for node in self._cell_nodes for value in node.outputs),
        }
        if any(node.inputs[1] in cell_values | self._time_varying for node in self._matmuls):
            raise UnsupportedExpressionError
        required_values = [
            value
            for node in self._cell_nodes
            for value in node.inputs[: 1 if node in self._matmuls else None]
        ]
        self._invariants: dict[GraphValue, str] = {}
        self._inputs: dict[GraphValue, str] = {}
        self._masks: dict[GraphValue, str] = {}
        for index, value in enumerate(dict.fromkeys([*required_values, *self._body.results])):
            if value in cell_values or value.constant is not None:
                continue
            is_mask = value.aval.dtype == bool and value in self._time_varying
            if len(value.shape) != 2 or not (is_mask or value.is_static_float32):
                raise UnsupportedExpressionError
            group = (
                self._masks
                if is_mask
                else self._inputs
                if value in self._time_varying
                else self._invariants
            )
            group[value] = f"x{index}"

    def _evaluate_cell(
        self, states: NamedArrays, inputs: NamedArrays, matrices: NamedArrays, hook: MatmulHook
    ) -> tuple[NamedArrays, NamedArrays]:
        arguments = states | inputs
        arrays = {
            value: arguments[name]
            for value, name in (self._states | self._invariants | self._inputs).items()
        }
        arrays |= {value: arguments[name] != 0 for value, name in self._masks.items()}
        sum_outputs = {node: _follow_additions(node.output) for node in self._matmuls}
        for node in self._cell_nodes:
            if node in self._matmuls:
                arrays[node.inputs[1]] = matrices[self._matmuls[node]]
            evaluate_node(node, arrays)
            for matmul in (each for each, end in sum_outputs.items() if end is node.output):
                arrays[node.output] = hook(
                    self._matmuls[matmul], arrays[matmul.inputs[0]], arrays[node.output]
                )
        results = [get_array_or_constant(value, arrays) for value in self._body.results]
        new_states = states | dict(zip(self._states.values(), results, strict=False))
        return new_states, {
            f"y{index:03}": each for index, each in enumerate(results[len(self._states) :])
        }

    def compute_outputs(self, read: ValueReader) -> list[jax.Array]:
        arrays = self._body.constants | dict(
            zip(self._body.inputs, map(read, self._scan.inputs), strict=True)
        )
        for node in self._body.nodes:
            if node not in self._cell_nodes:
                arrays.update(
                    zip(
                        node.outputs,
                        self._evaluate_hoisted_node(node, [arrays[each] for each in node.inputs]),
                        strict=True,
                    )
                )

        def broadcast_to_batch(value: GraphValue) -> jax.Array:
            array = jnp.asarray(arrays[value], jnp.float32)
            return jnp.broadcast_to(array, (*array.shape[:-2], self._batch_size, value.shape[1]))

        operands = {
            name: broadcast_to_batch(value)
            for value, name in (self._states | self._invariants | self._inputs).items()
        }
        operands |= {
            name: jax.lax.stop_gradient(broadcast_to_batch(value))
            for value, name in self._masks.items()
        }
        operands |= {name: arrays[node.inputs[1]] for node, name in self._matmuls.items()}
        results = self._operation(**operands)
        return results[: len(self._states)] + results[len(self._states) + len(self._invariants) :]

    def _evaluate_hoisted_node(self, node: GraphNode, arguments: list[Any]) -> list[Any]:
        axes = [0 if value in self._time_varying else None for value in node.inputs]
        if 0 not in axes:
            return node.bind(arguments)
        if is_dense_matmul(node) and axes == [0, None]:
            return MatmulOperation()(x=arguments[0], weights=arguments[1])
        return list(jax.vmap(node.bind, (axes,))(arguments))


def _follow_additions(value: GraphValue) -> GraphValue:
    while (node := value.get_single_consumer("add")) and node.output.shape == value.shape:
        value = node.output
    return value


RNN_RULE = Rule(Equation("scan"), _build_rnn)
