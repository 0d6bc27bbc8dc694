"""Lowers one time step of a recurrent layer, written in JAX, to the expression of an RNN kernel."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax

from convolt.codegen.expression import Operand
from convolt.engine.expression_lowering import (
    ExpressionBuilder,
    UnsupportedExpressionError,
    trace_graph,
)
from convolt.engine.graph import GraphNode, GraphValue
from convolt.engine.runtime.custom_call import NamedArrays, call_kernel
from convolt.kernels.rnn.cell import CellSpec, RecurrentMatrix
from convolt.kernels.rnn.sequence import RnnSequenceKernel

CellResults = tuple[NamedArrays, NamedArrays]
CellFunction = Callable[[NamedArrays, NamedArrays, NamedArrays], CellResults]
"""Maps (states, step inputs, matrices) to (new states, step outputs)."""

# Code is generated for each block. An LSTM has four, one for each gate.
_MAX_BLOCK_COUNT = 8


class _BlockExpressionBuilder(ExpressionBuilder):
    """Splits the last axis into blocks of `units`, so that slices and concatenations are free."""

    def __init__(
        self, inputs: dict[GraphValue, str], matrices: dict[GraphValue, str], units: int
    ) -> None:
        self._units, self._matrix_names = units, matrices
        self.matrices: dict[str, RecurrentMatrix] = {}
        super().__init__(
            {
                value: [f"{name}.{block}" for block in range(self.count_blocks(value))]
                for value, name in inputs.items()
            }
        )

    def count_blocks(self, value: GraphValue) -> int:
        block_count = max(1, value.shape[-1] // self._units) if value.shape else 1
        if block_count > _MAX_BLOCK_COUNT:
            raise UnsupportedExpressionError
        return block_count

    def _count_whole_blocks(self, column_count: int) -> int:
        if column_count < 0 or column_count % self._units:
            raise UnsupportedExpressionError
        return int(column_count // self._units)

    def lower_node(self, node: GraphNode, value: GraphValue) -> list[Operand]:
        params, first = node.params, node.inputs[0]
        if node.name == "dot_general":
            return self._lower_matmul(node)
        if (
            node.name in ("split", "slice", "pad", "concatenate")
            and first.shape[:-1] != value.shape[:-1]
        ):
            raise UnsupportedExpressionError
        if node.name == "split" and params["axis"] == 1:
            start = sum(params["sizes"][: node.outputs.index(value)])
            return self.lower_value(first)[self._count_whole_blocks(start) :][
                : self._count_whole_blocks(value.shape[1])
            ]
        if node.name == "slice" and set(params["strides"] or [1]) == {1}:
            return self.lower_value(first)[self._count_whole_blocks(params["start_indices"][1]) :][
                : self._count_whole_blocks(value.shape[1])
            ]
        if node.name == "concatenate" and all(
            self._count_whole_blocks(each.shape[1]) for each in node.inputs
        ):
            return [operand for each in node.inputs for operand in self.lower_value(each)]
        if node.name == "pad" and node.inputs[1].constant == 0:
            row_padding, (before, after, interior) = params["padding_config"]
            if not any(row_padding) and not interior:
                return [
                    *[0.0] * self._count_whole_blocks(before),
                    *self.lower_value(first),
                    *[0.0] * self._count_whole_blocks(after),
                ]
        if node.name == "broadcast_in_dim" and tuple(params["broadcast_dimensions"]) == (0, 1):
            return list(
                itertools.islice(itertools.cycle(self.lower_value(first)), self.count_blocks(value))
            )
        return super().lower_node(node, value)

    def _lower_matmul(self, node: GraphNode) -> list[Operand]:
        (left, right), ((left_axes, right_axes), _) = node.inputs, node.params["dimension_numbers"]
        if right not in self._matrix_names or tuple(left_axes) != (1,):
            raise UnsupportedExpressionError
        name, column_count = self._matrix_names[right], node.output.shape[1]
        self.matrices[name] = RecurrentMatrix(
            name, left.shape[1], column_count, tuple(right_axes) == (1,)
        )
        product = self.add_instruction("dot", name, *self.lower_value(left))
        return [
            self.add_instruction("block", product, float(block))
            for block in range(self._count_whole_blocks(column_count))
        ]


@dataclass(frozen=True)
class LoweredCell:
    """The arguments of an RNN kernel, except its ISA, which is chosen at lowering time."""

    spec: CellSpec
    length: int
    reverse: bool
    output_sources: tuple[tuple[str, str], ...]
    """(cell output, kernel result) pairs. Equal outputs share one result."""

    @property
    def kernel(self) -> RnnSequenceKernel:
        return RnnSequenceKernel(self.spec, self.length, self.reverse)

    def run_sequence(self, arrays: NamedArrays) -> CellResults:
        """Returns the final states, and the outputs of every time step."""
        results = call_kernel(self.kernel, len(arrays[self.spec.states[0][0]]), arrays)
        states = {name: results[f"last {name}"] for name, _ in self.spec.states}
        return states, {name: results[source] for name, source in self.output_sources}


def lower_cell(
    cell_function: CellFunction,
    shapes: tuple[Any, Any, Any],
    units: int,
    length: int,
    reverse: bool,
) -> LoweredCell:
    """`shapes` are those of the three arguments of `cell_function`."""
    graph, (_, output_shapes) = trace_graph(cell_function, *shapes)
    states, sequences, matrices = jax.tree.unflatten(jax.tree.structure(shapes), graph.inputs)
    new_states, outputs = jax.tree.unflatten(
        jax.tree.structure((shapes[0], output_shapes)), graph.results
    )
    sequences = {
        name: value for name, value in sequences.items() if value.consumers or value.is_result
    }
    builder = _BlockExpressionBuilder(
        {value: name for name, value in (states | sequences).items()},
        {value: name for name, value in matrices.items()},
        units,
    )
    names_by_operands: dict[tuple[Operand, ...], str] = {}
    sources = [
        (name, names_by_operands.setdefault(tuple(builder.lower_value(value)), name))
        for name, value in outputs.items()
    ]
    expression = builder.build_expression(
        itertools.chain(*map(builder.lower_value, new_states.values()), *names_by_operands)
    )
    if not builder.matrices:
        raise UnsupportedExpressionError

    def get_widths(values: dict[str, GraphValue]) -> tuple[tuple[str, int], ...]:
        return tuple((name, int(value.shape[1])) for name, value in values.items())

    result_widths = get_widths({name: outputs[name] for name in names_by_operands.values()})
    spec = CellSpec(
        expression,
        units,
        get_widths(states),
        get_widths(sequences),
        result_widths,
        tuple(builder.matrices.values()),
    )
    return LoweredCell(spec, length, reverse, tuple(sources))
