"""The rewrite rule record, and what a rule's builder returns or raises."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax

from convolt.engine.graph import GraphNode, GraphValue
from convolt.engine.patterns import Pattern, PatternMatch

ValueReader = Callable[[GraphValue], jax.Array]


@dataclass(frozen=True)
class Replacement:
    """Replaces `nodes`: `compute` returns the arrays of `outputs` at the last node's position."""

    description: str
    nodes: Sequence[GraphNode]
    outputs: Sequence[GraphValue]
    compute: Callable[[ValueReader], Sequence[jax.Array]]


@dataclass(frozen=True)
class Rule:
    """Rewrites the matches of `pattern`."""

    pattern: Pattern
    build: Callable[[PatternMatch], Replacement | list[Replacement] | None]
    """Returns None to skip a match, or raises `UnsupportedPatternError` to report why it does."""
    priority: int = 0
    """Each priority is one pass over the whole graph, highest first. A pattern that contains
    another rule's root needs the higher priority, because its own root comes later."""


class UnsupportedPatternError(Exception):
    """The operation has a kernel, but not for these operands or parameters. `explain` shows why."""


def require_float32(*values: GraphValue) -> None:
    for value in values:
        if value.aval.dtype != "float32":
            raise UnsupportedPatternError(
                f"it computes in {value.aval.dtype}, and the kernels are float32"
            )
        if not value.is_static_float32:
            raise UnsupportedPatternError("its shape is symbolic, empty or split between devices")
