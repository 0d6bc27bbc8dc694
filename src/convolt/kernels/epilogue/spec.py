"""The epilogue of a convolution or of batch normalization's statistics.

    y = dropout(maxpool(dropout(activation(z * scale + shift + residual))))

z is [batch, height, width, channels], and pooling pads with -inf. Every operation is optional, and
at most one dropout is present. For the backward pass, the forward pass saves one byte per output:
the argmax index in the window, or NO_GRADIENT_INDEX where dropout or the activation zeroes the
gradient. It also saves the activation's derivative, unless that is always 0 or 1. So neither z nor
the unpooled activation is stored.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from convolt.codegen.expression import ActivationSpec
from convolt.codegen.ir.values import Index, Value
from convolt.kernels.common.base import BufferSpec, TaskBuilder
from convolt.kernels.common.geometry import WindowAxis

NO_GRADIENT_INDEX = 255
MAX_WINDOW_SIZE = 64
"""The loop over a window is unrolled, so the code size grows with it."""


@dataclass(frozen=True)
class Epilogue:
    height_axis: WindowAxis
    width_axis: WindowAxis
    channels: int
    scale: bool = False
    shift: bool = False
    residual: bool = False
    activation: ActivationSpec | None = None
    keep_rate: float | None = None
    drops_after_pool: bool = False
    saves_for_backward: bool = False

    @classmethod
    def create_identity(cls, height: int, width: int, channels: int) -> Epilogue:
        return cls(WindowAxis(height, height), WindowAxis(width, width), channels)

    @property
    def input_shape(self) -> tuple[int, int, int]:
        return self.height_axis.input_size, self.width_axis.input_size, self.channels

    @property
    def output_shape(self) -> tuple[int, int, int]:
        return self.height_axis.output_size, self.width_axis.output_size, self.channels

    @property
    def window_size(self) -> int:
        return self.height_axis.kernel_size * self.width_axis.kernel_size

    @property
    def is_tiled(self) -> bool:
        return self.height_axis.is_tiled and self.width_axis.is_tiled

    @property
    def has_binary_derivative(self) -> bool:
        return self.activation is not None and self.activation.has_binary_derivative

    @property
    def needs_argmax_index(self) -> bool:
        return self.window_size > 1 or self.has_binary_derivative or self.keep_rate is not None

    @property
    def needs_derivative(self) -> bool:
        return self.activation is not None and not self.activation.has_binary_derivative

    @property
    def cycles(self) -> float:
        """The estimated cost per vector of z."""
        instruction_count = len(self.activation.value.instructions) if self.activation else 0
        return 3 + (3 * instruction_count + 8) * self.needs_derivative

    def describe_operands(self, batch: int) -> dict[str, BufferSpec]:
        mask_shape = self.output_shape if self.drops_after_pool else self.input_shape
        present = {
            "scale": self.scale and BufferSpec((self.channels,)),
            "shift": self.shift and BufferSpec((self.channels,)),
            "residual": self.residual and BufferSpec((batch, *self.input_shape)),
            "keep": self.keep_rate is not None and BufferSpec((batch, *mask_shape), "bool"),
        }
        return {name: buffer for name, buffer in present.items() if buffer}

    def describe_saved_buffers(self, batch: int) -> dict[str, BufferSpec]:
        shape = (batch, *self.output_shape)
        present = {
            "argmax": self.needs_argmax_index and BufferSpec(shape, "uint8"),
            "derivative": self.needs_derivative and BufferSpec(shape),
        }
        return {name: buffer for name, buffer in present.items() if buffer}

    def describe_results(self, batch: int) -> dict[str, BufferSpec]:
        saved = self.describe_saved_buffers(batch) if self.saves_for_backward else {}
        return {"y": BufferSpec((batch, *self.output_shape))} | saved


def iterate_window_indices(
    builder: TaskBuilder, axis: WindowAxis, output: Index
) -> Iterator[tuple[Index, Value | None]]:
    """Yields each tap's clamped input index and its bounds check, or None if it needs none."""
    for tap in range(axis.kernel_size):
        first = tap - axis.padding_before
        index = output * axis.stride + first
        if first >= 0 and first + (axis.output_size - 1) * axis.stride < axis.input_size:
            yield index, None
        else:
            clamped = builder.to_index(index).clamp_min(0).clamp_max(axis.input_size - 1)
            yield clamped, clamped.equals(index)
