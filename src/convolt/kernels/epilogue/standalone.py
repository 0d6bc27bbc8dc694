"""An epilogue without a convolution (batch normalization, max pooling), and its gradient."""

from dataclasses import dataclass

from convolt.codegen.ir.pointers import Pointer, Variable
from convolt.codegen.ir.values import Index, Value
from convolt.kernels.common.base import BufferSpec, Kernel, TaskBuilder
from convolt.kernels.common.prefetch import PrefetchStream, iterate_image_buffers
from convolt.kernels.common.schedule import Schedule, partition_work
from convolt.kernels.common.sizes import ceil_div
from convolt.kernels.epilogue.backward import EpilogueGradientProducer
from convolt.kernels.epilogue.forward import EpilogueEmitter
from convolt.kernels.epilogue.spec import Epilogue

# Results are prefetched too: on Intel cores, alternating stores to two arrays serialize their cache
# misses.
_PREFETCH_DISTANCE_BYTES = 4096


def _estimate_row_cycles(kernel: Kernel, epilogue: Epilogue) -> float:
    vectors = epilogue.width_axis.input_size * ceil_div(epilogue.channels, kernel.isa.lanes)
    return 2 * epilogue.cycles * vectors


def _create_prefetch_streams(
    builder: TaskBuilder, kernel: Kernel, row: Value, shape: tuple[int, int, int]
) -> list[PrefetchStream]:
    """Returns a stream per image buffer, from `row`. A unit is one vector of `shape`."""
    height, width, channels = shape
    vectors = height * width * ceil_div(channels, builder.isa.lanes)
    return [
        PrefetchStream(buffer + (row * size // height + _PREFETCH_DISTANCE_BYTES), size / vectors)
        for buffer, size in iterate_image_buffers(
            builder, kernel.describe_operands(1) | kernel.describe_results(1)
        )
    ]


@dataclass(frozen=True)
class EpilogueForwardKernel(Kernel):
    """y = epilogue(x)"""

    epilogue: Epilogue

    def describe_operands(self, batch: int) -> dict[str, BufferSpec]:
        return {
            "x": BufferSpec((batch, *self.epilogue.input_shape))
        } | self.epilogue.describe_operands(batch)

    def describe_results(self, batch: int) -> dict[str, BufferSpec]:
        return self.epilogue.describe_results(batch)

    def build_schedule(self, batch: int) -> Schedule:
        height_axis = self.epilogue.height_axis
        return partition_work(
            batch * height_axis.output_size,
            height_axis.kernel_size * _estimate_row_cycles(self, self.epilogue),
        )

    def emit_task(self, builder: TaskBuilder) -> None:
        height, width, channels = self.epilogue.input_shape
        rows = self.epilogue.height_axis.output_size
        for _, first, count in builder.emit_task_range():
            for row in builder.range(first, first + count):
                image = builder.to_index(row // rows)
                image_start = builder.buffers["x"] + image * (height * width * channels)

                def get_x_address(
                    y: Index, x: Index, image_start: Pointer = image_start
                ) -> Pointer:
                    return image_start + y * (width * channels) + x * channels

                streams = _create_prefetch_streams(
                    builder, self, builder.to_index(row), self.epilogue.output_shape
                )
                EpilogueEmitter(builder, self.epilogue).emit_row(
                    image, builder.to_index(row % rows), get_x_address, streams
                )


@dataclass(frozen=True)
class EpilogueBackwardKernel(Kernel):
    """With dz the gradient of `x * scale + shift + residual`:

        dx = dz * scale        dresidual = dz
        sums[task] = (Σ dz, Σ dz * x), partial sums of the gradients of shift and scale

    Without a scale, dx serves as dresidual and the second sum is zero.
    """

    epilogue: Epilogue

    def describe_operands(self, batch: int) -> dict[str, BufferSpec]:
        epilogue = self.epilogue
        scaling = {
            "x": BufferSpec((batch, *epilogue.input_shape)),
            "scale": BufferSpec((epilogue.channels,)),
        }
        return EpilogueGradientProducer(epilogue).describe_operands(batch) | (
            scaling if epilogue.scale else {}
        )

    @property
    def _dz_name(self) -> str:
        return "dresidual" if self.epilogue.scale and self.epilogue.residual else "dx"

    @property
    def aliases(self) -> dict[str, str]:
        # The previous kernel has just written dy, so its memory is still in the cache.
        return {"dy": self._dz_name} if self.epilogue.window_size == 1 else {}

    def describe_results(self, batch: int) -> dict[str, BufferSpec]:
        epilogue = self.epilogue
        maps = BufferSpec((batch, *epilogue.input_shape))
        sums = BufferSpec((*self.build_schedule(batch).task_counts, 2, epilogue.channels))
        return {"dx": maps, "sums": sums, self._dz_name: maps}

    def build_schedule(self, batch: int) -> Schedule:
        return partition_work(
            batch * self.epilogue.height_axis.input_size, _estimate_row_cycles(self, self.epilogue)
        )

    def emit_task(self, builder: TaskBuilder) -> None:
        channels = self.epilogue.channels
        sums = builder.allocate_private(2, channels)
        for task, first, count in builder.emit_task_range():
            builder.fill_zeros(sums, 2 * channels)
            for row in builder.range(first, first + count):
                self._emit_row(builder, builder.to_index(row), sums)
            builder.copy_elements(
                builder.buffers["sums"] + task * (2 * channels), sums, 2 * channels
            )

    def _emit_row(self, builder: TaskBuilder, row: Value, sums: Pointer) -> None:
        height, width, channels = self.epilogue.input_shape
        start = row * (width * channels)
        dz = builder.buffers[self._dz_name] + start
        EpilogueGradientProducer(self.epilogue).write_row(
            builder, row // height, row % height, dz, channels
        )
        streams = _create_prefetch_streams(builder, self, row, self.epilogue.input_shape)
        for channel, lanes in builder.iterate_vectors(channels):
            dshift = Variable(builder.make_zeros(lanes))
            dscale = Variable(builder.make_zeros(lanes))
            for x in builder.range(width):
                for stream in streams:
                    stream.emit_prefetch()
                offset = x * channels + channel
                gradient = (dz + offset).load(lanes)
                dshift += gradient
                if self.epilogue.scale:
                    dscale += gradient * (builder.buffers["x"] + (start + offset)).load(lanes)
                    scale = (builder.buffers["scale"] + channel).load(lanes)
                    (builder.buffers["dx"] + (start + offset)).store(gradient * scale, lanes)
            (sums + channel).accumulate(dshift.value, lanes)
            (sums + (channels + channel)).accumulate(dscale.value, lanes)
