import numpy as np
import pytest

from convolt.codegen.ir.builder import IrBuilder
from convolt.codegen.ir.pointers import Variable
from convolt.codegen.target import AVX2


@pytest.mark.parametrize("count", [3, 16, 37])
def test_iterate_vectors_any_count_writes_exactly_that_many_elements(run_function, count):
    def emit_axpy(builder, x, y):
        for offset, lanes in builder.iterate_vectors(count):
            (y + offset).accumulate((x + offset).load(lanes) * 2, lanes)

    x, y = np.arange(64, dtype=np.float32), np.ones(64, np.float32)
    run_function(emit_axpy, x, y)
    np.testing.assert_array_equal(y, np.where(x < count, 2 * x + 1, 1))


def test_control_flow_loop_with_condition_matches_numpy(run_function):
    def emit_positive_sum(builder, x, y):
        total = Variable(builder.make_constant(0))
        for index in builder.iterate_unrolled(builder.to_index(11), 4):
            with builder.when(x[index] > 0):
                total += x[index]
        y[0] = total.value

    x, y = np.arange(-4, 12, dtype=np.float32), np.zeros(1, np.float32)
    run_function(emit_positive_sum, x, y)
    assert y[0] == np.maximum(x[:11], 0).sum()


def test_iterate_set_bits_comparison_mask_visits_true_lanes(run_function):
    def emit_sparse_copy(builder, x, y):
        for lane in builder.iterate_set_bits((x.load(8) > 0).pack_mask()):
            y[lane] = x[lane]

    x, y = np.float32([1, -2, 0, 4, 5, -6, -7, 8]), np.zeros(8, np.float32)
    run_function(emit_sparse_copy, x, y)
    np.testing.assert_array_equal(y, np.maximum(x, 0))


def test_value_python_condition_raises_type_error():
    with pytest.raises(TypeError, match=r"builder\.when"):
        bool(IrBuilder(AVX2).make_constant(1) > 0)
