"""The gradient of an epilogue, as a row producer for the backward kernels."""

from collections.abc import Callable
from dataclasses import dataclass

from convolt.codegen.ir.pointers import Pointer
from convolt.codegen.ir.values import WORD, Value
from convolt.kernels.common.base import BufferSpec, TaskBuilder
from convolt.kernels.common.row_blocks import store_padded
from convolt.kernels.epilogue.spec import Epilogue, iterate_window_indices


@dataclass(frozen=True)
class EpilogueGradientProducer:
    """Computes the gradient of `z * scale + shift + residual` from dy, row by row."""

    epilogue: Epilogue

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.epilogue.input_shape

    def describe_operands(self, batch: int) -> dict[str, BufferSpec]:
        return {
            "dy": BufferSpec((batch, *self.epilogue.output_shape))
        } | self.epilogue.describe_saved_buffers(batch)

    def compute_argmax_gradient(self, load_operand: Callable[[str], Value]) -> Value:
        """Returns the gradient at an output's argmax, ignoring NO_GRADIENT_INDEX.

        `load_operand(name)` loads that output's element of an operand.
        """
        epilogue = self.epilogue
        gradient = (
            load_operand("dy") * load_operand("derivative")
            if epilogue.needs_derivative
            else load_operand("dy")
        )
        return gradient * (1 / epilogue.keep_rate) if epilogue.keep_rate else gradient

    def write_row(
        self, builder: TaskBuilder, image: Value, row: Value, target: Pointer, pixel_stride: int
    ) -> None:
        height_axis = self.epilogue.height_axis
        width_axis = self.epilogue.width_axis
        channels = self.epilogue.channels
        tiled = self.epilogue.is_tiled
        covered = (
            width_axis.output_size * width_axis.kernel_size
            if tiled and height_axis.output_size * height_axis.kernel_size == height_axis.input_size
            else 0
        )
        builder.fill_zeros(
            target + covered * pixel_stride, (width_axis.input_size - covered) * pixel_stride
        )

        padded_row = row + height_axis.padding_before
        first = (padded_row + height_axis.stride - height_axis.kernel_size).clamp_min(
            0
        ) // height_axis.stride
        for pooled_row in builder.range(
            first, (padded_row // height_axis.stride + 1).clamp_max(height_axis.output_size)
        ):
            first_window_index = (
                (padded_row - pooled_row * height_axis.stride) * width_axis.kernel_size
            ).cast_to(WORD)
            for column in builder.range(width_axis.output_size):
                output = (
                    (image * height_axis.output_size + pooled_row) * width_axis.output_size + column
                ) * channels
                for channel, lanes in builder.iterate_vectors(channels):
                    gradients = self._compute_window_gradients(
                        builder, output + channel, lanes, first_window_index
                    )
                    for (x, inside), value in zip(
                        iterate_window_indices(builder, width_axis, column), gradients, strict=True
                    ):
                        pixel = target + (x * pixel_stride + channel)
                        if tiled:
                            store_padded(pixel, value, lanes, pixel_stride - channels)
                        else:
                            pixel.accumulate(
                                value if inside is None else inside.select(value, 0), lanes
                            )

    def _compute_window_gradients(
        self, builder: TaskBuilder, output: Value, lanes: int, first_window_index: Value
    ) -> list[Value]:
        """Returns the gradient of each element in one window row, for a vector of outputs."""
        gradient = self.compute_argmax_gradient(
            lambda name: (builder.buffers[name] + output).load(lanes)
        )
        if not self.epilogue.needs_argmax_index:
            return [gradient]
        argmax_index = (builder.buffers["argmax"] + output).load(lanes).cast_to(WORD)
        taps = range(self.epilogue.width_axis.kernel_size)
        return [argmax_index.equals(first_window_index + tap).select(gradient, 0) for tap in taps]
