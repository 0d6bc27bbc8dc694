import jax.numpy as jnp
import numpy as np
import pytest

from convolt.codegen.target import VECTOR_ISAS
from tests.helpers.parity import assert_parity, sample_normal

# Together these tile the rows and the reduction axis, each with a remainder.
SHAPES = [((1,), 5, 1), ((7,), 1003, 10), ((3, 333), 21, 131), ((2000,), 9, 3), ((33,), 70, 1100)]


@pytest.mark.parametrize("isa", VECTOR_ISAS, ids=lambda isa: isa.name)
@pytest.mark.parametrize(("batch", "inputs", "outputs"), SHAPES)
def test_matmul_each_shape_and_isa_matches_xla(batch, inputs, outputs, isa, use_isa):
    use_isa(isa)
    random = np.random.default_rng(0)
    x, weights = sample_normal(random, *batch, inputs), sample_normal(random, inputs, outputs)
    assert (
        len(assert_parity(jnp.matmul, x, weights, expected_kernels="MatmulKernel", tolerance=1e-5))
        == 3
    )
