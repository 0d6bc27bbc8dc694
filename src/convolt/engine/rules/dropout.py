"""The rule for dropout's mask."""

import math

import jax

from convolt.engine.graph import GraphValue
from convolt.engine.operations.dropout import DropoutMaskOperation
from convolt.engine.patterns import Capture, Equation, PatternMatch
from convolt.engine.rules.base import Replacement, Rule, ValueReader

_MAX_ELEMENT_COUNT = 1 << 31


def _is_threefry_key(key: GraphValue) -> bool:
    is_threefry = str(key.aval.dtype) == "key<fry>" and jax.config.jax_threefry_partitionable
    return is_threefry and not key.shape


def _build_bernoulli_pattern() -> Equation:
    """`jax.random.uniform(key) < rate`, where 23 random bits are a mantissa in [1, 2)."""
    bits = Equation("random_bits", Capture("key", _is_threefry_key), name="bits", bit_width=32)
    mantissa = Equation("shift_right_logical", bits, 9)
    one_to_two = Equation("bitcast_convert_type", Equation("or", mantissa, 0x3F800000))
    scaled = Equation("add", Equation("mul", Equation("sub", one_to_two, 1), 1), 0)
    rate = Capture("rate", lambda value: math.prod(value.shape) == 1)
    return Equation("lt", Equation("max", scaled, 0, name="uniform"), rate)


def _build_dropout_mask(match: PatternMatch) -> Replacement | None:
    uniform, shape = match["uniform"], match["bits"].shape
    if not uniform.is_static_float32 or uniform.shape != shape:
        return None
    if math.prod(shape) >= _MAX_ELEMENT_COUNT:
        return None

    def compute_mask(read: ValueReader) -> list[jax.Array]:
        rate = jax.lax.stop_gradient(read(match["rate"])).reshape(())
        return DropoutMaskOperation(shape)(key=jax.random.key_data(read(match["key"])), rate=rate)

    return Replacement("dropout mask", match.nodes, match.root.outputs, compute_mask)


DROPOUT_MASK_RULE = Rule(_build_bernoulli_pattern(), _build_dropout_mask, priority=1)
