import jax
import jax.numpy as jnp
import numpy as np
import pytest

from convolt import engine
from convolt.codegen.expression import Expression, Instruction
from convolt.engine.operations.optimizer_update import OptimizerUpdateOperation
from tests.helpers import guarded_memory
from tests.helpers.parity import (
    assert_close,
    sample_normal,
)


@pytest.mark.parametrize("name", ["log", "log1p"])
def test_update_logarithm_over_full_range_matches_numpy(name):
    edge_cases = [0, -0.0, -1, -2, 1, 1e-30, -1e-30, 3e38, np.inf, -np.inf, np.nan]
    x = np.float32([*edge_cases, *np.geomspace(1e-12, 1e12, 9000), *-np.geomspace(1e-12, 1, 300)])
    logarithm = OptimizerUpdateOperation(
        Expression((Instruction(name, ("x",)),), (Expression.get_result_name(0),))
    )
    with engine.record_kernels() as kernels, np.errstate(all="ignore"):
        (actual,) = logarithm(x=jnp.asarray(x))
        np.testing.assert_allclose(actual, getattr(np, name)(x.astype(float)), rtol=4e-7)
    assert kernels


def apply_adam(weights, gradient, mean, square, rate):
    mean = mean + (gradient - mean) * 0.1
    square = square + (jnp.square(gradient) - square) * 0.001
    return weights - mean * rate / (jnp.sqrt(square) + 1e-7), mean, square


def test_update_adam_runs_as_one_in_place_kernel(every_isa):
    weights, gradient, mean, square = sample_normal(np.random.default_rng(0), 4, 301, 257)
    arguments = [*map(jnp.asarray, (weights, gradient, mean, np.abs(square))), jnp.float32(0.01)]
    with engine.record_kernels() as kernels:
        actual = jax.jit(engine.accelerate_update(apply_adam))(*arguments)
    assert_close(actual, apply_adam(*arguments), 1e-6)
    np.testing.assert_array_equal(arguments[0], weights)
    ((kernel, batch),) = kernels
    assert len(kernel.aliases) == 3
    guarded_memory.check_memory_safety(kernel, batch)


def test_update_with_reduction_of_own_output_matches_xla():
    def apply_normalized_update(weights, gradient, mean):
        mean = mean + gradient
        return weights - mean / jnp.linalg.norm(mean), mean

    arguments = sample_normal(np.random.default_rng(0), 3, 100, 100)
    assert_close(
        engine.accelerate_update(apply_normalized_update)(*arguments),
        apply_normalized_update(*arguments),
        1e-6,
    )
