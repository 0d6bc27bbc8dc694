"""The rewrite under JAX's transformations, and its fallback to XLA."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from convolt import engine
from tests.helpers.parity import (
    apply_batch_norm,
    apply_dropout,
    apply_max_pool,
    assert_close,
    assert_parity,
    compute_output_and_gradients,
    convolve,
    sample_normal,
)

random = np.random.default_rng(0)
X, WEIGHTS = sample_normal(random, 3, 8, 8, 4), sample_normal(random, 3, 3, 4, 4) / 4


def run_network(weights, x):
    x = apply_dropout(apply_max_pool(jax.nn.silu(convolve(x, weights, "SAME"))))
    x = jax.nn.relu(apply_batch_norm(x, weights[0, 0, 0], weights[0, 0, 1]))
    return jnp.sin(x @ weights[1, 1]).sum(axis=(1, 2, 3))


def sum_output(function):
    return lambda *arguments: function(*arguments).sum()


TRANSFORMS = {
    "eager": lambda f: jax.grad(sum_output(f))(WEIGHTS, X),
    "forward mode": lambda f: jax.jit(lambda: jax.jvp(f, (WEIGHTS, X), (WEIGHTS, X))),
    "linearize": lambda f: jax.jit(lambda: jax.linearize(f, WEIGHTS, X)[1](WEIGHTS, X)),
    "jacobian": lambda f: jax.jit(lambda: jax.jacrev(f)(WEIGHTS, X)),
    "hessian product": lambda f: jax.jit(
        lambda: jax.jvp(lambda w: jax.grad(sum_output(f))(w, X), (WEIGHTS,), (WEIGHTS,))
    ),
    "gradient penalty": lambda f: jax.jit(
        lambda: jax.grad(lambda w: jnp.square(jax.grad(sum_output(f), 1)(w, X)).sum())(WEIGHTS)
    ),
    "vmap": lambda f: jax.jit(lambda: jax.vmap(f, (None, 0))(WEIGHTS, np.stack([X, -X]))),
    "vmap of grad": lambda f: jax.jit(
        lambda: jax.vmap(jax.grad(sum_output(f)), (None, 0))(WEIGHTS, np.stack([X, -X]))
    ),
    "remat outside": lambda f: jax.jit(lambda: jax.grad(jax.checkpoint(sum_output(f)))(WEIGHTS, X)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_accelerate_under_each_transform_matches_xla(name):
    def apply_transform(function):
        output = TRANSFORMS[name](function)
        return output() if callable(output) else output

    assert_close(apply_transform(engine.accelerate(run_network)), apply_transform(run_network))


def test_accelerate_with_jit_disabled_matches_xla():
    with jax.disable_jit():
        assert_close(engine.accelerate(run_network)(WEIGHTS, X), run_network(WEIGHTS, X))


@pytest.mark.parametrize("wrap", ["jit", "checkpoint", "scan"])
def test_accelerate_nested_jaxpr_is_rewritten(wrap):
    def layer(x, weights):
        return jnp.tanh(convolve(x, weights, "SAME"))

    def function(x, weights):
        if wrap == "scan":
            return lax.scan(lambda x, w: (layer(x, w), None), x, jnp.stack([weights, -weights]))[0]
        return getattr(jax, wrap)(layer)(x, weights)

    assert_parity(function, X, WEIGHTS, expected_kernels="ConvolutionKernel WeightGradientKernel")


UNSUPPORTED_CONVOLUTIONS = {
    "bfloat16": lambda x, w: convolve(x.astype("bfloat16"), w.astype("bfloat16")).astype("float32"),
    "channels do not come last": lambda x, w: lax.conv(
        x, w.transpose(3, 1, 0, 2)[:, :, :2].repeat(3, 1)[:, :8], (1, 1), "VALID"
    ),
    "grouped": lambda x, w: convolve(x, w[:, :, :2], feature_group_count=2),
    "two-dimensional": lambda x, w: lax.conv_general_dilated(
        x[:, None], w[None], (1, 1, 1), "VALID", dimension_numbers=("NDHWC", "DHWIO", "NDHWC")
    ),
    "both strided and transposed": lambda x, w: convolve(
        x, w, [(1, 1)] * 2, (2, 2), lhs_dilation=(3, 3)
    ),
}


@pytest.mark.parametrize("reason", UNSUPPORTED_CONVOLUTIONS)
def test_list_decisions_unsupported_convolution_reports_reason(reason):
    function = UNSUPPORTED_CONVOLUTIONS[reason]
    (decision,) = [
        each
        for each in engine.list_decisions(function, X, WEIGHTS)
        if each.reason is engine.DecisionReason.UNSUPPORTED
    ]
    assert reason in decision.message
    assert not decision.accelerated
    actual = compute_output_and_gradients(engine.accelerate(function), X, WEIGHTS)
    assert_close(actual, compute_output_and_gradients(function, X, WEIGHTS), tolerance=0)


def test_accelerate_with_x64_enabled_matches_xla():
    with jax.enable_x64(True):
        for dtype, tolerance in ((np.float64, 1e-12), (np.float32, 1e-4)):
            arguments = WEIGHTS.astype(dtype), X.astype(dtype)
            actual = jax.jit(jax.grad(sum_output(engine.accelerate(run_network))))(*arguments)
            assert_close(actual, jax.grad(sum_output(run_network))(*arguments), tolerance)


def test_accelerate_empty_batch_keeps_shape():
    assert engine.accelerate(lambda x: apply_max_pool(convolve(x, WEIGHTS)))(X[:0]).shape == (
        0,
        3,
        3,
        4,
    )


def test_accelerate_symbolic_batch_exports_without_kernels():
    def function(x):
        x = apply_dropout(apply_max_pool(convolve(x, WEIGHTS)))
        return apply_batch_norm(x, WEIGHTS[0, 0, 0], 0.0) @ WEIGHTS[0, 0]

    images = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 8, 8, 4"), np.float32)
    exported = jax.export.export(jax.jit(engine.accelerate(function)))(images)
    assert "convolt" not in exported.mlir_module().replace("test_rewriter", "").replace(
        "convolt/", ""
    )
    assert_close(jax.jit(function)(X), engine.accelerate(function)(X))


def test_accelerate_lowered_for_gpu_has_no_custom_calls():
    traced = jax.jit(jax.grad(sum_output(engine.accelerate(run_network)))).trace(WEIGHTS, X)
    assert "custom_call @convolt" in traced.lower(lowering_platforms=("cpu",)).as_text()
    assert "custom_call @convolt" not in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_accelerate_value_with_two_consumers_is_materialized():
    def function(x, weights):
        z = jax.nn.relu(convolve(x, weights, "SAME"))
        return apply_max_pool(z) + z[:, ::2, ::2]

    assert_parity(function, X, WEIGHTS, expected_kernels="ConvolutionKernel EpilogueForwardKernel")
    assert "conv_general" not in str(jax.make_jaxpr(engine.accelerate(function))(X, WEIGHTS))


def test_accelerate_non_array_arguments_and_results_pass_through():
    def function(images, *, padding):
        return {"y": convolve(images["x"], WEIGHTS, padding), "padding": padding, "none": None}

    result = engine.accelerate(function)({"x": X}, padding="SAME")
    assert (result["padding"], result["none"]) == ("SAME", None)
    assert_close(result["y"], convolve(X, WEIGHTS, "SAME"))


def test_accelerate_debug_callback_still_runs():
    received = []

    def function(x):
        y = convolve(x, WEIGHTS)
        jax.debug.callback(received.append, y)
        return jax.nn.relu(y)

    jax.jit(engine.accelerate(function))(X)
    jax.effects_barrier()
    assert_close(received, [convolve(X, WEIGHTS)])
