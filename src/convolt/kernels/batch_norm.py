"""The mean and the sum of squared deviations of each channel, in one pass over memory.

    moments[task] = (mean, Σ (x - mean)²) over the task's pixels

x is [pixels, channels] and moments is [tasks, 2, channels]. Each block of pixels is read twice from
the cache, for its mean and then its deviations, and merged into the task's moments by the formula
of Chan, Golub and LeVeque. Unlike Σ x² - n mean², this stays accurate when the mean is large. The
last block and the last vector of channels may be partial.
"""

from dataclasses import dataclass

from convolt.codegen.ir.pointers import Variable
from convolt.codegen.ir.values import FLOAT
from convolt.kernels.common.base import BufferSpec, Kernel, TaskBuilder
from convolt.kernels.common.schedule import Schedule, partition_work
from convolt.kernels.common.sizes import ceil_div

_BLOCK_FLOATS = 2048


@dataclass(frozen=True)
class MomentsKernel(Kernel):
    """`batch` is the number of pixels."""

    channels: int

    def describe_operands(self, batch: int) -> dict[str, BufferSpec]:
        return {"x": BufferSpec((batch, self.channels))}

    def describe_results(self, batch: int) -> dict[str, BufferSpec]:
        return {"moments": BufferSpec((*self.build_schedule(batch).task_counts, 2, self.channels))}

    def build_schedule(self, batch: int) -> Schedule:
        return partition_work(batch, 5 * ceil_div(self.channels, self.isa.lanes))

    def emit_task(self, builder: TaskBuilder) -> None:
        channels, block_size = self.channels, max(8, min(32, _BLOCK_FLOATS // self.channels))
        means = builder.allocate_private(channels)
        squared_deviation_sums = builder.allocate_private(channels)
        for task, first, pixels in builder.emit_task_range():
            builder.fill_zeros(means, channels)
            builder.fill_zeros(squared_deviation_sums, channels)
            for offset in builder.range(0, pixels, block_size):
                count = (pixels - offset).clamp_max(block_size)
                previous_count = builder.to_index(offset).cast_to(FLOAT)
                block_count = count.cast_to(FLOAT)
                weight = block_count / (previous_count + block_count)
                for channel, lanes in builder.iterate_vectors(channels):
                    x = builder.buffers["x"] + ((first + offset) * channels + channel)
                    total = Variable(builder.make_zeros(lanes))
                    squared_deviations = Variable(builder.make_zeros(lanes))
                    for pixel in builder.range(count):
                        total += (x + pixel * channels).load(lanes)
                    mean = total.value * (1 / block_count)
                    for pixel in builder.range(count):
                        (x + (pixel + block_size) * channels).prefetch()
                        deviation = (x + pixel * channels).load(lanes) - mean
                        squared_deviations += deviation * deviation
                    delta = mean - (means + channel).load(lanes)
                    (means + channel).accumulate(delta * weight, lanes)
                    (squared_deviation_sums + channel).accumulate(
                        squared_deviations.value + delta * (previous_count * weight) * delta, lanes
                    )
            task_moments = builder.buffers["moments"] + task * (2 * channels)
            builder.copy_elements(task_moments, means, channels)
            builder.copy_elements(task_moments + channels, squared_deviation_sums, channels)
