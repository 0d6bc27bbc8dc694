"""Declarative patterns over a `JaxprGraph`, matched from a root equation towards its inputs.

    x = Capture("x", where=is_image_batch)
    centered = Equation("sub", x, Capture("mean"))
    SQUARED_DEVIATION = OneOf(Equation("square", centered), Equation("mul", centered, centered))

A pattern is a DAG: an object or a name that occurs twice must match the same value both times.
"""

import abc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from convolt.engine.graph import GraphNode, GraphValue

_COMMUTATIVE_PRIMITIVES = frozenset(
    {"add", "add_any", "mul", "max", "min", "and", "or", "eq", "ne"}
)

type _Bindings = dict[Pattern | str, GraphValue]


class Pattern(abc.ABC):
    """Matches one value. With a `name`, the match exposes that value as `match[name]`."""

    name: str | None = None
    root_primitives: frozenset[str] = frozenset()
    """The primitives of the equations at which a match can be rooted."""

    def bind(self, value: GraphValue, bindings: _Bindings) -> Iterator[_Bindings]:
        """Yields each extension of `bindings` under which this pattern matches `value`."""
        keys: list[Pattern | str] = [self, self.name] if self.name else [self]
        if any(bindings.get(key, value) is not value for key in keys):
            return
        if self in bindings:
            yield bindings
        else:
            yield from self._bind_structure(value, bindings | dict.fromkeys(keys, value))

    @abc.abstractmethod
    def _bind_structure(self, value: GraphValue, bindings: _Bindings) -> Iterator[_Bindings]: ...


class Capture(Pattern):
    """An input of the match: any value that satisfies `where`."""

    def __init__(self, name: str, where: Callable[[GraphValue], bool] | None = None) -> None:
        self.name, self._predicate = name, where

    def _bind_structure(self, value: GraphValue, bindings: _Bindings) -> Iterator[_Bindings]:
        if self._predicate is None or self._predicate(value):
            yield bindings


class Constant(Pattern):
    """A value whose elements all equal one known number, which is or satisfies `expected`."""

    def __init__(
        self, expected: float | Callable[[float], bool] | None = None, *, name: str | None = None
    ) -> None:
        self.name, self._expected = name, expected

    def _bind_structure(self, value: GraphValue, bindings: _Bindings) -> Iterator[_Bindings]:
        if value.constant is not None and (
            self._expected is None or _is_satisfied(self._expected, value.constant)
        ):
            yield bindings


class Equation(Pattern):
    """The first output of an equation that has no effects and that no rule has matched.

    A number among `inputs` is a `Constant`, and without `inputs` any inputs match. A commutative
    primitive matches in both orders. Each of `params` is the expected value of that parameter of
    the equation, or a predicate on it.
    """

    def __init__(
        self,
        primitive: str,
        *inputs: Pattern | float,
        name: str | None = None,
        where: Callable[[GraphNode], bool] | None = None,
        **params: Any,
    ) -> None:
        self.name, self.root_primitives = name, frozenset({primitive})
        self._inputs = [each if isinstance(each, Pattern) else Constant(each) for each in inputs]
        self._predicate, self._params = where, params

    def _bind_structure(self, value: GraphValue, bindings: _Bindings) -> Iterator[_Bindings]:
        node = value.get_producer(*self.root_primitives)
        if node is None or node.output is not value or not self._is_accepted(node):
            return
        yield from _bind_all(self._inputs, node.inputs, bindings)
        if self._inputs and node.name in _COMMUTATIVE_PRIMITIVES:
            yield from _bind_all(self._inputs, node.inputs[::-1], bindings)

    def _is_accepted(self, node: GraphNode) -> bool:
        return (
            not node.is_matched
            and not node.equation.effects
            and len(self._inputs) in (0, len(node.inputs))
            and all(_is_satisfied(each, node.params[key]) for key, each in self._params.items())
            and (self._predicate is None or self._predicate(node))
        )


class OneOf(Pattern):
    """Any of `alternatives`, which are tried in order."""

    def __init__(self, *alternatives: Pattern, name: str | None = None) -> None:
        self.name, self._alternatives = name, alternatives
        self.root_primitives = frozenset().union(*(each.root_primitives for each in alternatives))

    def _bind_structure(self, value: GraphValue, bindings: _Bindings) -> Iterator[_Bindings]:
        for alternative in self._alternatives:
            yield from alternative.bind(value, bindings)


class OptionalEquation(OneOf):
    """`Equation(primitive, operand, ...)` if that matches, and otherwise `operand` itself."""

    def __init__(
        self, primitive: str, operand: Pattern, *other_inputs: Pattern | float, **options: Any
    ) -> None:
        super().__init__(Equation(primitive, operand, *other_inputs, **options), operand)


@dataclass(frozen=True)
class PatternMatch:
    """Matched equations. Only the outputs of `root` have consumers outside `nodes`."""

    nodes: Sequence[GraphNode]
    """In topological order."""
    captures: dict[str, GraphValue]

    @property
    def root(self) -> GraphNode:
        return self.nodes[-1]

    def __getitem__(self, name: str) -> GraphValue:
        return self.captures[name]


def find_matches(pattern: Pattern, root: GraphNode) -> Iterator[PatternMatch]:
    """Yields each match of `pattern` at `root` whose intermediate values do not escape it."""
    for bindings in pattern.bind(root.output, {}) if root.outputs else ():
        nodes = {
            value.producer
            for key, value in bindings.items()
            if isinstance(key, Equation) and value.producer
        }
        intermediates = {value for node in nodes - {root} for value in node.outputs}
        # A replacement cannot read an intermediate value either, because nothing computes it.
        inputs = {value for key, value in bindings.items() if isinstance(key, Capture)}
        if root in nodes and not any(
            value.is_result or value in inputs or not nodes.issuperset(value.consumers)
            for value in intermediates
        ):
            yield PatternMatch(
                sorted(nodes, key=lambda node: node.topological_index),
                {key: value for key, value in bindings.items() if isinstance(key, str)},
            )


def _is_satisfied(expected: Any, actual: Any) -> bool:
    return bool(expected(actual) if callable(expected) else expected == actual)


def _bind_all(
    patterns: Sequence[Pattern], values: Sequence[GraphValue], bindings: _Bindings
) -> Iterator[_Bindings]:
    if not patterns:
        yield bindings
        return
    for extended in patterns[0].bind(values[0], bindings):
        yield from _bind_all(patterns[1:], values[1:], extended)
