"""Elementary functions on float32 vectors, accurate to a few ulps. All propagate NaN."""

import math
from collections.abc import Sequence

from convolt.codegen.ir.values import FLOAT, WORD, Value

# Adding this to a float leaves its nearest integer in the low mantissa bits.
_ROUNDING_BIAS = 1.5 * 2**23
BITS_OF_ONE, _BITS_OF_ROOT_HALF = 0x3F800000, 0x3F3504F3
# Cody-Waite split of ln 2: the high part has few enough bits to multiply exactly.
_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH

# log(erfc(x) / t) + x² as a polynomial in t = 1 / (1 + x / 2), from Numerical Recipes (erfcc).
_ERFC = (
    -1.26551223, 1.00002368, 0.37409196, 0.09678418, -0.18628806,
    0.27886807, -1.13520398, 1.48851587, -0.82215223, 0.17087277,
)  # fmt: skip


def _evaluate_polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.coerce_operand(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _split_exponential(x: Value) -> tuple[Value, Value]:
    """Returns 2ⁿ and eʳ - 1, where x = n ln 2 + r. 2ⁿ eʳ saturates to 0 and infinity."""
    x = x.clamp_min(-88.0).clamp_max(89.0)
    # 2¹²⁸ overflows although eˣ is finite up to 88.72, so there n stays 127 and r grows.
    shifted = (x * (1 / math.log(2))).clamp_max(127.0) + _ROUNDING_BIAS
    exponent = shifted - _ROUNDING_BIAS
    reduced = x - exponent * _LN2_HIGH - exponent * _LN2_LOW
    power = ((shifted.bitcast_to(WORD) + 127) << 23).bitcast_to(FLOAT)
    return power, reduced * _evaluate_polynomial(
        reduced, [1 / math.factorial(n) for n in range(1, 8)]
    )


def absolute(x: Value) -> Value:
    return x.builder.call_intrinsic("fabs", x, x)


def sqrt(x: Value) -> Value:
    return x.builder.call_intrinsic("sqrt", x, x)


def exp(x: Value) -> Value:
    power, fraction = _split_exponential(x)
    return power * (fraction + 1)


def expm1(x: Value) -> Value:
    power, fraction = _split_exponential(x)
    return power.equals(1).select(fraction, power * (fraction + 1) - 1)


def log(x: Value) -> Value:
    """n ln 2 + 2 atanh((m - 1) / (m + 1)), where x = 2ⁿ m and m is between √½ and √2."""
    bits = x.bitcast_to(WORD) + (BITS_OF_ONE - _BITS_OF_ROOT_HALF)
    exponent = (bits >> 23).cast_to(FLOAT) - 127
    mantissa = ((bits & 0x7FFFFF) + _BITS_OF_ROOT_HALF).bitcast_to(FLOAT)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = ratio * _evaluate_polynomial(ratio * ratio, [2 / n for n in range(1, 10, 2)])
    finite = series + exponent * _LN2_LOW + exponent * _LN2_HIGH
    # As in XLA, a subnormal number counts as zero.
    small = (absolute(x) < 2.0**-126).select(x.coerce_operand(-math.inf), math.nan)
    return (x < 2.0**-126).select(small, (x < math.inf).select(finite, x))


def log1p(x: Value) -> Value:
    rounded = x + 1
    correction = (x - (rounded - 1)) / rounded
    return log(rounded) + (absolute(correction) < 1).select(correction, 0)


def logistic(x: Value) -> Value:
    return 1 / (1 + exp(-x))


def tanh(x: Value) -> Value:
    # Above 10 the result is 1 in float32; the clamp avoids infinity / infinity.
    power, fraction = _split_exponential(x.clamp_max(10.0) * 2)
    numerator = power * fraction + (power - 1)
    return numerator / (numerator + 2)


def erf(x: Value) -> Value:
    # Near 0, 1 - erfc(x) cancels, so the Maclaurin series is used.
    series = [
        2 / math.sqrt(math.pi) * (-1) ** n / math.factorial(n) / (2 * n + 1) for n in range(6)
    ]
    return (absolute(x) < 0.5).select(x * _evaluate_polynomial(x * x, series), 1 - erfc(x))


def erfc(x: Value) -> Value:
    t = 1 / (1 + absolute(x) * 0.5)
    tail = t * exp(_evaluate_polynomial(t, _ERFC) - x * x)
    return (x < 0).select(2 - tail, tail)
