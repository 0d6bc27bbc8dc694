import jax
import numpy as np
import pytest

from convolt import engine
from tests.helpers.parity import (
    apply_batch_norm,
    apply_dropout,
    apply_max_pool,
    assert_parity,
    sample_normal,
)

EPILOGUES = {
    "relu": lambda z, _: jax.nn.relu(z),
    "residual": lambda z, other: jax.nn.relu(other + z),
    "pool": lambda z, _: apply_dropout(apply_max_pool(jax.nn.gelu(z))),
    "overlapping pool": lambda z, _: apply_max_pool(jax.nn.relu(z), (3, 3), (2, 2), "SAME"),
}


@pytest.mark.parametrize("epilogue", EPILOGUES)
def test_batch_norm_each_epilogue_matches_xla(epilogue, every_isa):
    random = np.random.default_rng(0)
    x, other = sample_normal(random, 2, 6, 13, 11, 21)

    def function(x, gamma, beta, other):
        return EPILOGUES[epilogue](apply_batch_norm(x, gamma, beta), other)

    assert_parity(
        function,
        x + 2,
        *sample_normal(random, 2, 21),
        other,
        expected_kernels="MomentsKernel EpilogueForwardKernel EpilogueBackwardKernel",
    )


def test_variance_with_large_mean_is_accurate():
    x = sample_normal(np.random.default_rng(0), 64, 32, 32, 3) + 1000
    with engine.record_kernels() as kernels:
        variance = jax.jit(engine.accelerate(lambda x: x.var((0, 1, 2))))(x)
    assert kernels
    np.testing.assert_allclose(variance, x.astype(float).var((0, 1, 2)), rtol=1e-4)
