"""The dropout mask, bit-identical to that of `jax.random.bernoulli`.

    keep[i] = uniform(a ^ b) < rate,  where (a, b) = threefry2x32(key, (0, first + i))

keep is [batch]; its last vector is stored partially. Threefry is from Salmon et al., "Parallel
random numbers: as easy as 1, 2, 3" (2011).
"""

from dataclasses import dataclass

from convolt.codegen.ir.values import BYTE, FLOAT, WORD, Value
from convolt.codegen.vector_math import BITS_OF_ONE
from convolt.kernels.common.base import BufferSpec, Kernel, TaskBuilder
from convolt.kernels.common.schedule import Schedule, partition_work

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA
# Each round depends on the previous one; interleaving vectors hides the latency.
_INTERLEAVED_VECTORS = 4


def _threefry(key: tuple[Value, Value], counter: Value) -> Value:
    keys = [each.broadcast_scalar(counter.lanes) for each in (*key, key[0] ^ key[1] ^ _PARITY)]
    a, b = keys[0], counter + keys[1]
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            a += b
            b = (b << bits | b >> 32 - bits) ^ a
        a, b = a + keys[group % 3], b + (keys[(group + 1) % 3] + group)
    return a ^ b


@dataclass(frozen=True)
class BernoulliKernel(Kernel):
    """`batch` is the number of samples, which must be below 2³²."""

    def describe_operands(self, batch: int) -> dict[str, BufferSpec]:
        return {
            "key": BufferSpec((2,), "uint32"),
            "rate": BufferSpec(()),
            "first": BufferSpec((1,), "uint32"),
        }

    def describe_results(self, batch: int) -> dict[str, BufferSpec]:
        return {"keep": BufferSpec((batch,), "bool")}

    def build_schedule(self, batch: int) -> Schedule:
        return partition_work(batch, 30 / self.isa.lanes, multiple=64)

    def emit_task(self, builder: TaskBuilder) -> None:
        lanes = self.isa.lanes * _INTERLEAVED_VECTORS
        key = (builder.buffers["key"][0], builder.buffers["key"][1])
        rate = builder.buffers["rate"][0]
        counters = builder.make_vector(range(lanes), WORD) + builder.buffers["first"][0]
        for _, first, count in builder.emit_task_range():
            end = first + count
            for start in builder.range(first, end, lanes):
                bits = _threefry(key, counters + builder.to_index(start).cast_to(WORD))
                keep = ((bits >> 9 | BITS_OF_ONE).bitcast_to(FLOAT) - 1 < rate).cast_to(BYTE)
                builder.store_partial(builder.buffers["keep"] + start, keep, end - start)
