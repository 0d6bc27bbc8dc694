import math

import numpy as np
import pytest

from convolt.codegen import vector_math

SPECIAL_VALUES = [0, 1e-20, -1e-20, -1, 1e30, -1e30, np.inf, -np.inf, np.nan]
REFERENCES = {
    "absolute": np.abs,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf),
    "erfc": np.vectorize(math.erfc),
}


@pytest.mark.parametrize("name", REFERENCES)
def test_function_regular_and_special_values_match_float64_reference(run_function, name):
    magnitudes = np.geomspace(1e-6, 80, 500)
    x = np.float32([*magnitudes, *-magnitudes, *SPECIAL_VALUES])
    actual = np.empty_like(x)

    def emit_map(builder, source, target):
        for offset, lanes in builder.iterate_vectors(len(x)):
            value = getattr(vector_math, name)((source + offset).load(lanes))
            (target + offset).store(value, lanes)

    run_function(emit_map, x, actual)
    with np.errstate(all="ignore"):
        expected = REFERENCES[name](x.astype(np.float64))
    # erfc's relative error grows with x², the magnitude of its exponent.
    tolerance = 2e-5 if name == "erfc" else 5e-7
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=1e-37)
