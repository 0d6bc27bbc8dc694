"""Traces a function, applies the rules to its equations, and evaluates the rewritten graph."""

import enum
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from convolt.engine.graph import GraphNode, GraphValue, JaxprGraph
from convolt.engine.patterns import find_matches
from convolt.engine.rules import FORWARD_RULES, UPDATE_RULES
from convolt.engine.rules.base import Replacement, Rule, UnsupportedPatternError
from convolt.engine.self_test import get_unavailable_reason

_PRIMITIVES_WITH_BODY = ("scan", "checkpoint", "remat2")


class DecisionReason(enum.Enum):
    REPLACED = enum.auto()
    """A rule replaced the equation with a kernel."""
    NO_MATCH = enum.auto()
    """No rule applies to the equation, as for a reshape or a cast."""
    UNSUPPORTED = enum.auto()
    """A pattern matched, but the kernel does not support these operands or parameters."""
    KERNELS_UNAVAILABLE = enum.auto()
    """The backend is not the CPU, or the self-test failed."""


@dataclass(frozen=True)
class Decision:
    """Whether one operation of a traced function runs on a kernel or on XLA, and why."""

    scope: str
    """JAX's name stack, which holds the names of layers."""
    operation: str
    reason: DecisionReason
    message: str
    """`reason` in detail, for the user."""

    @property
    def accelerated(self) -> bool:
        return self.reason is DecisionReason.REPLACED


class RewritePlan:
    """The replacements for a jaxpr, and the plans for the bodies of its scans and checkpoints."""

    def __init__(self, closed_jaxpr: Any, rules: Sequence[Rule]) -> None:
        self._graph = JaxprGraph(closed_jaxpr)
        self._replacements: dict[GraphNode, Replacement] = {}
        self._rejections: dict[GraphNode, tuple[DecisionReason, str]] = {}
        for priority in sorted({rule.priority for rule in rules}, reverse=True):
            self._apply_rules([rule for rule in rules if rule.priority == priority])
        self._body_plans = {
            node: RewritePlan(node.params["jaxpr"], rules)
            for node in self._graph.nodes
            if not node.is_matched and node.name in _PRIMITIVES_WITH_BODY
        }

    def _apply_rules(self, rules: Sequence[Rule]) -> None:
        for node in self._graph.nodes:
            for rule in rules:
                if not node.is_matched and node.name in rule.pattern.root_primitives:
                    self._apply_rule(rule, node)

    def _apply_rule(self, rule: Rule, root: GraphNode) -> None:
        if message := get_unavailable_reason():
            self._rejections[root] = DecisionReason.KERNELS_UNAVAILABLE, message
            return
        try:
            built = next(filter(None, map(rule.build, find_matches(rule.pattern, root))), None)
        except UnsupportedPatternError as error:
            self._rejections.setdefault(root, (DecisionReason.UNSUPPORTED, str(error)))
            return
        for replacement in [built] if isinstance(built, Replacement) else built or []:
            for node in replacement.nodes:
                node.is_matched = True
            last_node = max(replacement.nodes, key=lambda node: node.topological_index)
            self._replacements[last_node] = replacement

    @property
    def has_replacements(self) -> bool:
        return bool(self._replacements) or any(
            plan.has_replacements for plan in self._body_plans.values()
        )

    def evaluate(self, *arguments: Any) -> list[Any]:
        constants = self._graph.constants
        arrays = constants | dict(zip(self._graph.inputs, arguments, strict=True))

        def read_value(value: GraphValue) -> jax.Array:
            return jax.numpy.asarray(
                arrays[value], value.aval.dtype if value in constants else None
            )

        for node in self._graph.nodes:
            if replacement := self._replacements.get(node):
                with replacement.nodes[0].restore_source_info():
                    results = replacement.compute(read_value)
                arrays.update(zip(replacement.outputs, results, strict=True))
            elif not node.is_matched:
                inputs = [arrays[value] for value in node.inputs]
                results = node.bind(inputs, **self._rewrite_body(node))
                arrays.update(zip(node.outputs, results, strict=True))
        return [arrays[value] for value in self._graph.results]

    def _rewrite_body(self, node: GraphNode) -> dict[str, Any]:
        """The parameters of `node` that change when its body is rewritten."""
        plan = self._body_plans.get(node)
        if plan is None or not plan.has_replacements:
            return {}
        closed_jaxpr = jax.make_jaxpr(plan.evaluate)(*(value.aval for value in plan._graph.inputs))
        if node.name == "scan":
            return {"jaxpr": closed_jaxpr}
        # The body of a checkpoint is an open jaxpr, which cannot hold constants.
        return {} if closed_jaxpr.consts else {"jaxpr": closed_jaxpr.jaxpr}

    def iterate_decisions(self, outer_scope: str = "") -> Iterator[Decision]:
        descriptions = {
            node: replacement.description
            for replacement in self._replacements.values()
            for node in replacement.nodes
        }
        accelerated_scopes = {str(node.scope) for node in descriptions}
        for node in self._graph.nodes:
            scope = "/".join(filter(None, [outer_scope, str(node.scope)]))
            if description := descriptions.get(node):
                yield Decision(
                    scope, description, DecisionReason.REPLACED, f"runs as {description}"
                )
            elif node in self._rejections:
                yield Decision(scope, node.name, *self._rejections[node])
            elif node in self._body_plans:
                yield from self._body_plans[node].iterate_decisions(scope)
            elif str(node.scope) not in accelerated_scopes:
                yield Decision(scope, node.name, DecisionReason.NO_MATCH, "no rule matches it")


def _trace_call[Result](
    function: Callable[[], Result],
) -> tuple[Any, Callable[[Sequence[Any]], Result]]:
    """Returns the jaxpr of `function()`, and a function that rebuilds its result from arrays."""
    template_leaves: list[Any] = []
    structures: list[Any] = []

    def compute_array_leaves() -> list[jax.Array]:
        leaves, structure = jax.tree.flatten(function())
        structures.append(structure)
        template_leaves.extend(
            jax.Array if isinstance(leaf, jax.Array) else leaf for leaf in leaves
        )
        return [leaf for leaf in leaves if isinstance(leaf, jax.Array)]

    def rebuild_result(arrays: Sequence[Any]) -> Result:
        array_leaves = map(jax.numpy.asarray, arrays)
        result: Result = structures[0].unflatten(
            next(array_leaves) if leaf is jax.Array else leaf for leaf in template_leaves
        )
        return result

    return jax.make_jaxpr(compute_array_leaves)(), rebuild_result


def accelerate[**Parameters, Result](
    function: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """Wraps `function` so that its supported operations run on Convolt's kernels.

    Apply it to a forward function, inside `jax.grad` and `jax.jit`. The function is traced as
    `jax.jit` would trace it, except that non-array arguments are passed through unchanged.
    """
    return _wrap_with_rules(function, FORWARD_RULES)


def accelerate_update[**Parameters, Result](
    function: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """Wraps an optimizer update so that it reads each variable and its moments only once."""
    return _wrap_with_rules(function, UPDATE_RULES)


def _wrap_with_rules[**Parameters, Result](
    function: Callable[Parameters, Result], rules: Sequence[Rule]
) -> Callable[Parameters, Result]:
    @functools.wraps(function)
    def call_rewritten(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        closed_jaxpr, rebuild_result = _trace_call(lambda: function(*args, **kwargs))
        plan = RewritePlan(closed_jaxpr, rules)
        if plan.has_replacements:
            return rebuild_result(plan.evaluate())
        return rebuild_result(jax.core.eval_jaxpr(closed_jaxpr.jaxpr, closed_jaxpr.consts))

    return call_rewritten


def list_decisions(function: Callable[..., Any], *arguments: Any) -> list[Decision]:
    """The decisions of `accelerate` for one call. `arguments` may be `jax.ShapeDtypeStruct`s."""
    plan = RewritePlan(jax.make_jaxpr(function)(*arguments), FORWARD_RULES)
    return list(dict.fromkeys(plan.iterate_decisions()))
