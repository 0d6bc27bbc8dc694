import functools

import numpy as np
import pytest
from jax import lax

from tests.helpers.parity import (
    apply_max_pool,
    assert_parity,
    sample_normal,
)


@pytest.mark.parametrize(
    ("window", "strides", "padding"), [(2, 2, "VALID"), (3, 2, "SAME"), (3, 1, "SAME")]
)
def test_average_pool_each_window_matches_xla(window, strides, padding):
    def function(x):
        return (
            lax.reduce_window(
                x, 0.0, lax.add, (1, window, window, 1), (1, strides, strides, 1), padding
            )
            / 4
        )

    assert_parity(
        function,
        sample_normal(np.random.default_rng(0), 3, 9, 10, 6),
        expected_kernels="ConvolutionKernel.DepthwiseForward",
    )


@pytest.mark.parametrize(
    ("shape", "window", "strides", "padding"),
    [
        ((2, 7, 9, 5), (2, 2), (2, 2), "VALID"),
        ((2, 7, 9, 20), (2, 2), (2, 2), "SAME"),
        ((3, 12, 11, 17), (3, 3), (2, 2), "SAME"),
        ((1, 6, 6, 1), (3, 2), (1, 1), "SAME"),
        ((2, 11, 11, 8), (2, 2), (3, 4), "VALID"),
        ((2, 31, 33), (4,), (3,), "VALID"),
    ],
)
def test_max_pool_with_ties_matches_xla_argmax(shape, window, strides, padding):
    x = np.random.default_rng(0).integers(-2, 2, shape).astype(np.float32)
    function = functools.partial(apply_max_pool, window=window, strides=strides, padding=padding)
    assert_parity(
        function, x, expected_kernels="EpilogueForwardKernel EpilogueBackwardKernel", tolerance=0
    )
