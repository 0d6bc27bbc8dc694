import jax
import numpy as np
import pytest

from convolt import engine
from tests.helpers import guarded_memory


@pytest.mark.parametrize("shape", [(1,), (7, 9), (3, 50, 41, 67)])
def test_dropout_mask_threefry_key_is_identical_to_jax(shape, every_isa):
    def function(key):
        return jax.random.bernoulli(key, 0.6, shape)

    with engine.record_kernels() as kernels:
        mask = jax.jit(engine.accelerate(function))(jax.random.key(123))
    np.testing.assert_array_equal(mask, function(jax.random.key(123)))
    (lowered,) = kernels
    guarded_memory.check_memory_safety(*lowered)


def test_dropout_mask_other_generator_is_unchanged():
    def function(key):
        return jax.random.bernoulli(key, 0.6, (40, 40))

    key = jax.random.key(1, impl="rbg")
    np.testing.assert_array_equal(engine.accelerate(function)(key), function(key))
    with jax.threefry_partitionable(False):
        key = jax.random.key(1)
        np.testing.assert_array_equal(engine.accelerate(function)(key), function(key))
