"""The pattern matcher, and the priorities of rules."""

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
from jax import lax

from convolt.engine.graph import JaxprGraph
from convolt.engine.patterns import (
    Capture,
    Constant,
    Equation,
    OneOf,
    OptionalEquation,
    find_matches,
)
from convolt.engine.rewriter import DecisionReason, RewritePlan
from convolt.engine.rules import FORWARD_RULES
from convolt.engine.rules.base import Replacement, Rule, UnsupportedPatternError
from tests.helpers.parity import assert_close, sample_normal

X, Y = Capture("x"), Capture("y")
EXP = Equation("exp", X)
ARRAYS = tuple(sample_normal(np.random.default_rng(0), 2, 3, 4))


def build_graph(function):
    return JaxprGraph(jax.make_jaxpr(function)(*ARRAYS))


def list_matches(pattern, graph):
    return [match for node in graph.nodes for match in find_matches(pattern, node)]


def square_exp(x, y):
    exp = lax.exp(x)
    return exp * exp


def return_exp(x, y):
    exp = lax.exp(x)
    return -exp, exp


SUB_EXP = Equation("sub", EXP, Y)
NEG_EXP = Equation("neg", EXP)
SQUARE = OneOf(Equation("square", X), Equation("integer_pow", X, y=2))
OPTIONAL_ABS = Equation("neg", OptionalEquation("abs", EXP))
LAST_AXIS_SUM = Equation("reduce_sum", X, axes=lambda axes: axes[-1] == 1)
FRACTION = Equation("mul", X, Constant(lambda constant: 0 < constant < 1))
SCALAR_OUTPUT = Equation("reduce_sum", where=lambda node: not node.output.shape)
SCALAR_INPUT = Equation("neg", Capture("x", lambda value: not value.shape))

# (pattern, function of (x, y), whether it matches)
CASES = {
    "tree": (SUB_EXP, lambda x, y: lax.exp(x) - y, True),
    "other primitive": (SUB_EXP, lambda x, y: lax.log(x) - y, False),
    "noncommutative, swapped": (SUB_EXP, lambda x, y: y - lax.exp(x), False),
    "commutative, swapped": (Equation("add", EXP, Y), lambda x, y: y + lax.exp(x), True),
    "other input count": (Equation("sub", X), lambda x, y: x - y, False),
    "repeated name": (Equation("sub", EXP, Capture("x")), lambda x, y: lax.exp(x) - x, True),
    "repeated name, two values": (
        Equation("sub", EXP, Capture("x")),
        lambda x, y: lax.exp(x) - y,
        False,
    ),
    "shared equation": (Equation("mul", EXP, EXP), square_exp, True),
    "shared equation, two values": (
        Equation("mul", EXP, EXP),
        lambda x, y: lax.exp(x) * lax.exp(x),
        False,
    ),
    "first alternative": (SQUARE, lambda x, y: lax.square(x), True),
    "second alternative": (SQUARE, lambda x, y: x**2, True),
    "other parameter": (SQUARE, lambda x, y: x**3, False),
    "optional, present": (OPTIONAL_ABS, lambda x, y: -abs(lax.exp(x)), True),
    "optional, absent": (OPTIONAL_ABS, lambda x, y: -lax.exp(x), True),
    "optional, repeated": (OPTIONAL_ABS, lambda x, y: -abs(abs(lax.exp(x))), False),
    "constant": (Equation("mul", X, 2), lambda x, y: 2 * x, True),
    "folded constant": (Equation("mul", X, 2), lambda x, y: x * (jnp.ones_like(x) + 1), True),
    "other constant": (Equation("mul", X, 2), lambda x, y: 3 * x, False),
    "constant predicate": (FRACTION, lambda x, y: x * 0.5, True),
    "constant predicate, false": (FRACTION, lambda x, y: x * 2, False),
    "not a constant": (Equation("mul", X, Constant()), lambda x, y: x * y, False),
    "parameter predicate": (LAST_AXIS_SUM, lambda x, y: x.sum(1), True),
    "parameter predicate, false": (LAST_AXIS_SUM, lambda x, y: x.sum(0), False),
    "equation predicate": (SCALAR_OUTPUT, lambda x, y: x.sum(), True),
    "equation predicate, false": (SCALAR_OUTPUT, lambda x, y: x.sum(0), False),
    "capture predicate": (SCALAR_INPUT, lambda x, y: -x.sum(), True),
    "capture predicate, false": (SCALAR_INPUT, lambda x, y: -x, False),
    "inside jit": (NEG_EXP, lambda x, y: -jax.jit(lax.exp)(x), True),
    "input with another consumer": (NEG_EXP, lambda x, y: -lax.exp(x) + x, True),
    "intermediate with another consumer": (NEG_EXP, lambda x, y: lax.add(*return_exp(x, y)), False),
    "intermediate is a result": (NEG_EXP, return_exp, False),
    "intermediate is captured": (Equation("mul", EXP, Y), square_exp, False),
    "second output": (
        Equation("neg", Equation("split", X)),
        lambda x, y: -jnp.split(x, 2, 1)[1],
        False,
    ),
    "no equation": (X, lambda x, y: -x, False),
}


@pytest.mark.parametrize("case", CASES)
def test_find_matches_each_case_accepts_or_rejects(case):
    pattern, function, expected = CASES[case]
    assert bool(list_matches(pattern, build_graph(function))) is expected


def test_match_named_patterns_expose_values_and_ordered_nodes():
    graph = build_graph(lambda x, y: lax.exp(x) * 3 - y)
    product = Equation("mul", Constant(name="factor"), EXP, name="product")
    (match,) = list_matches(Equation("sub", product, Y), graph)
    assert match.nodes == graph.nodes
    assert match.root is graph.nodes[-1]
    assert [match["x"], match["y"]] == graph.inputs
    assert match["product"] is graph.nodes[1].output
    assert match["factor"].constant == 3


def test_find_matches_conflicting_capture_backtracks_to_other_operand_order():
    graph = build_graph(lambda x, y: (x + y) / y)
    (match,) = list_matches(Equation("div", Equation("add", X, Y), X), graph)
    assert [match["y"], match["x"]] == graph.inputs


def test_find_matches_optional_equation_with_another_consumer_becomes_an_input():
    pattern = Equation("neg", OptionalEquation("exp", X))
    assert [
        len(match.nodes) for match in list_matches(pattern, build_graph(lambda x, y: -lax.exp(x)))
    ] == [2, 1]
    assert [len(match.nodes) for match in list_matches(pattern, build_graph(return_exp))] == [1]


def test_find_matches_already_matched_equation_is_rejected():
    graph = build_graph(lambda x, y: -lax.exp(x))
    graph.nodes[0].is_matched = True
    assert not list_matches(NEG_EXP, graph)


def test_find_matches_equation_with_effects_is_rejected():
    def print_rows(x, y):
        return lax.scan(lambda total, row: (total + row, jax.debug.print("{}", row)), y[0], x)[0]

    assert not list_matches(Equation("scan"), build_graph(print_rows))


def build_layer_norm_pattern():
    def build_mean(operand):
        total = Equation("reduce_sum", operand, axes=(2,))
        return Equation("div", Equation("broadcast_in_dim", total), Constant())

    # `jnp.var` computes its own mean, and returns NaN unless the element count is positive.
    variance = build_mean(Equation("square", Equation("sub", X, build_mean(X))))
    variance = Equation("select_n", Capture("has_elements"), Constant(), variance)
    inverse_std = Equation("rsqrt", Equation("add", variance, Constant(name="epsilon")))
    scale = Equation("mul", inverse_std, OptionalEquation("broadcast_in_dim", Capture("gamma")))
    scaled = Equation("mul", Equation("sub", X, build_mean(X)), scale)
    return Equation("add", scaled, OptionalEquation("broadcast_in_dim", Capture("beta")))


def build_layer_norm(match):
    def compute_output(read):
        normalized = jax.nn.standardize(read(match["x"]), epsilon=match["epsilon"].constant)
        return [normalized * read(match["gamma"]) + read(match["beta"])]

    return Replacement("layer norm", match.nodes, match.root.outputs, compute_output)


def build_sum(match):
    def compute_output(read):
        return [read(match["x"]).sum(match.root.params["axes"])]

    return Replacement("sum", match.nodes, match.root.outputs, compute_output)


SUM_RULE = Rule(Equation("reduce_sum", X), build_sum)


def list_replacements(plan):
    return [decision.operation for decision in plan.iterate_decisions() if decision.accelerated]


@pytest.mark.parametrize(
    ("priority", "expected", "sum_count"), [(1, {"layer norm", "sum"}, 1), (0, {"sum"}, 4)]
)
def test_layer_norm_rule_with_higher_priority_claims_earlier_sums(priority, expected, sum_count):
    random = np.random.default_rng(0)
    x, weights = sample_normal(random, 2, 5, 8), list(sample_normal(random, 2, 8))
    layer = keras.layers.LayerNormalization()
    layer.build(x.shape)

    def function(x, weights):
        return layer.stateless_call(weights, [], x)[0].sum(1)

    rules = [*FORWARD_RULES, SUM_RULE, Rule(build_layer_norm_pattern(), build_layer_norm, priority)]
    plan = RewritePlan(jax.make_jaxpr(function)(x, weights), rules)
    assert set(list_replacements(plan)) == expected
    assert list_replacements(plan).count("sum") == sum_count
    assert_close(plan.evaluate(x, *weights), [function(x, weights)])


def reject_match(match):
    raise UnsupportedPatternError("its axis is unsupported")


@pytest.mark.parametrize("build", [reject_match, lambda match: None])
def test_rule_rejected_at_higher_priority_falls_through_to_next_rule(build):
    closed_jaxpr = jax.make_jaxpr(jnp.sum)(ARRAYS[0])
    plan = RewritePlan(closed_jaxpr, [SUM_RULE, Rule(SUM_RULE.pattern, build, priority=1)])
    assert list_replacements(plan) == ["sum"]


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (build_sum, (DecisionReason.REPLACED, "runs as sum")),
        (reject_match, (DecisionReason.UNSUPPORTED, "its axis is unsupported")),
        (lambda match: None, (DecisionReason.NO_MATCH, "no rule matches it")),
    ],
)
def test_decision_each_builder_outcome_has_its_reason(build, expected):
    plan = RewritePlan(jax.make_jaxpr(jnp.sum)(ARRAYS[0]), [Rule(SUM_RULE.pattern, build)])
    (decision,) = plan.iterate_decisions()
    assert (decision.reason, decision.message) == expected
