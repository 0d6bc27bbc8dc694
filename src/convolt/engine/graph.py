"""A jaxpr as a flat dataflow graph, with links from each value to its producer and consumers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jax.extend import source_info_util
from jax.extend.core import Literal

# Primitives that map splat arrays (all elements equal) to a splat array.
_CONSTANT_FOLDERS: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": np.asarray,
    "convert_element_type": np.asarray,
    "copy": np.asarray,
    "reshape": np.asarray,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "sqrt": np.sqrt,
}


@dataclass(eq=False)
class GraphValue:
    """An SSA value of the program."""

    aval: Any
    producer: GraphNode | None = None
    consumers: list[GraphNode] = field(default_factory=list)
    is_result: bool = False
    constant: float | None = None
    """The value of every element, if the array is a splat that is known at trace time."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(getattr(self.aval, "shape", ()))

    @property
    def is_static_float32(self) -> bool:
        """Whether it can be a kernel operand: float32, unsharded, with a static, nonempty shape."""
        aval = self.aval
        if getattr(aval, "dtype", None) != np.float32:
            return False
        is_varying = getattr(aval, "vma", None) or getattr(
            getattr(aval, "mat", None), "varying", None
        )
        is_static = all(isinstance(size, int) and size > 0 for size in self.shape)
        return is_static and not is_varying and not any(aval.sharding.spec)

    def get_single_consumer(self, *names: str) -> GraphNode | None:
        """The only consumer, if it is unmatched and, when `names` are given, one of them."""
        if self.is_result or len(self.consumers) != 1 or self.consumers[0].is_matched:
            return None
        return self.consumers[0] if not names or self.consumers[0].name in names else None

    def get_producer(self, *names: str) -> GraphNode | None:
        return self.producer if self.producer and self.producer.name in names else None


@dataclass(eq=False)
class GraphNode:
    """One equation."""

    equation: Any
    inputs: list[GraphValue]
    scope: Any
    topological_index: int
    outputs: list[GraphValue] = field(default_factory=list)
    is_matched: bool = False

    @property
    def name(self) -> str:
        return str(self.equation.primitive.name)

    @property
    def params(self) -> dict[str, Any]:
        return dict(self.equation.params)

    @property
    def output(self) -> GraphValue:
        return self.outputs[0]

    def get_other_input(self, value: GraphValue) -> GraphValue:
        """The input of a binary equation that is not `value`."""
        return self.inputs[1] if self.inputs[0] is value else self.inputs[0]

    def restore_source_info(self) -> Any:
        """A context in which new equations get this one's traceback and name stack."""
        scope = source_info_util.current_name_stack() + self.scope
        return source_info_util.user_context(self.equation.source_info.traceback, name_stack=scope)

    def bind(self, arguments: Sequence[Any], **changed_params: Any) -> list[Any]:
        primitive = self.equation.primitive
        with self.restore_source_info(), self.equation.ctx.manager:
            results = primitive.bind(
                *arguments, **primitive.get_bind_params(self.params | changed_params)
            )
        return list(results) if primitive.multiple_results else [results]


def _is_inlinable_jit(equation: Any) -> bool:
    """Whether `equation` is a `jit` call without sharding constraints."""
    if equation.primitive.name != "jit":
        return False
    shardings = (*equation.params["in_shardings"], *equation.params["out_shardings"])
    return all(type(each).__name__ == "UnspecifiedValue" for each in shardings)


def get_inlinable_body(equation: Any) -> Any:
    return equation.params["jaxpr"] if _is_inlinable_jit(equation) else None


class JaxprGraph:
    """A jaxpr's live equations in topological order, with the bodies from `get_body` inlined."""

    def __init__(
        self, closed_jaxpr: Any, get_body: Callable[[Any], Any] = get_inlinable_body
    ) -> None:
        self._get_body = get_body
        self.nodes: list[GraphNode] = []
        self.constants: dict[GraphValue, Any] = {}
        self.inputs = [
            GraphValue(each.aval) for each in getattr(closed_jaxpr, "jaxpr", closed_jaxpr).invars
        ]
        self.results = self._add_jaxpr(closed_jaxpr, self.inputs, source_info_util.new_name_stack())
        for result in self.results:
            result.is_result = True
        self._link_live_nodes()

    def _add_constant(self, array: Any, aval: Any, is_literal: bool) -> GraphValue:
        is_number = is_literal and not aval.shape and np.issubdtype(aval.dtype, np.number)
        value = GraphValue(
            aval,
            constant=float(np.asarray(array)) if is_number and aval.dtype.kind != "c" else None,
        )
        self.constants[value] = array
        return value

    def _add_jaxpr(
        self, closed_jaxpr: Any, inputs: Sequence[GraphValue], outer_scope: Any
    ) -> list[GraphValue]:
        jaxpr = getattr(closed_jaxpr, "jaxpr", closed_jaxpr)
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        for variable, array in zip(
            jaxpr.constvars, getattr(closed_jaxpr, "consts", ()), strict=True
        ):
            values[variable] = self._add_constant(array, variable.aval, is_literal=False)

        def read_atom(atom: Any) -> GraphValue:
            if isinstance(atom, Literal):
                return self._add_constant(atom.val, atom.aval, is_literal=True)
            return values[atom]

        for equation in jaxpr.eqns:
            arguments = [read_atom(atom) for atom in equation.invars]
            scope = outer_scope + equation.source_info.name_stack
            if (body := self._get_body(equation)) is not None:
                outputs = self._add_jaxpr(body, arguments, scope)
            else:
                node = GraphNode(equation, arguments, scope, len(self.nodes))
                outputs = node.outputs = [GraphValue(each.aval, node) for each in equation.outvars]
                self.nodes.append(node)
                _fold_constant(node)
            values.update(zip(equation.outvars, outputs, strict=True))
        return [read_atom(atom) for atom in jaxpr.outvars]

    def _link_live_nodes(self) -> None:
        live_nodes = []
        for node in reversed(self.nodes):
            if node.equation.effects or any(
                each.consumers or each.is_result for each in node.outputs
            ):
                live_nodes.append(node)
                for value in node.inputs:
                    value.consumers.insert(0, node)
        self.nodes = live_nodes[::-1]


def _fold_constant(node: GraphNode) -> None:
    constants = [each.constant for each in node.inputs]
    if (
        node.name in _CONSTANT_FOLDERS
        and None not in constants
        and node.output.aval.dtype == np.float32
    ):
        with np.errstate(all="ignore"):
            node.output.constant = float(_CONSTANT_FOLDERS[node.name](*map(np.float32, constants)))
