"""An optimizer update: several elementwise results in one pass over memory.

    results[j][i] = expression(arrays[0][i], arrays[1][i], ..., scalars...)[j]

Arrays and results are [batch]; a scalar loop handles the remainder after the last full vector. A
result may alias an array: each iteration loads all inputs before it stores any result.
"""

from dataclasses import dataclass

from convolt.codegen.expression import OPCODE_EMITTERS, Expression
from convolt.kernels.common.base import BufferSpec, Kernel, TaskBuilder
from convolt.kernels.common.schedule import Schedule, partition_work


@dataclass(frozen=True)
class OptimizerUpdateKernel(Kernel):
    """`batch` is the length of the arrays."""

    expression: Expression
    arrays: tuple[str, ...]
    scalars: tuple[str, ...]
    overwritten: tuple[tuple[str, str], ...]

    @property
    def aliases(self) -> dict[str, str]:
        return dict(self.overwritten)

    def describe_operands(self, batch: int) -> dict[str, BufferSpec]:
        return {name: BufferSpec((batch,)) for name in self.arrays} | {
            name: BufferSpec(()) for name in self.scalars
        }

    def describe_results(self, batch: int) -> dict[str, BufferSpec]:
        return {f"y{index}": BufferSpec((batch,)) for index in range(len(self.expression.outputs))}

    def build_schedule(self, batch: int) -> Schedule:
        return partition_work(batch, 6 * len(self.arrays) / self.isa.lanes, multiple=64)

    def emit_task(self, builder: TaskBuilder) -> None:
        scalars = {name: builder.buffers[name][0] for name in self.scalars}
        for _, first, count in builder.emit_task_range():
            end = first + count
            main_end = end - count % builder.isa.lanes
            for lanes, start, stop in ((builder.isa.lanes, first, main_end), (1, main_end, end)):
                for index in builder.range(start, stop, lanes):
                    inputs = {
                        name: (builder.buffers[name] + index).load(lanes) for name in self.arrays
                    }
                    inputs |= {
                        name: value.broadcast_scalar(lanes) for name, value in scalars.items()
                    }
                    results = self.expression.evaluate(
                        inputs, OPCODE_EMITTERS, builder.make_zeros(lanes).coerce_operand
                    )
                    for name, result in zip(self.describe_results(1), results, strict=True):
                        (builder.buffers[name] + index).store(result)
