"""The mapping from outputs to input indices in a convolution or a pooling window."""

from dataclasses import dataclass
from functools import cached_property
from typing import SupportsInt

from convolt.kernels.common.sizes import ceil_div, round_up


@dataclass(frozen=True)
class WindowAxis:
    """One spatial axis. For each tap `t` of the kernel, output `o` reads the input at

        (o * stride + t * dilation - padding_before) / input_dilation

    Indices that are out of bounds or not integers are padding.
    """

    input_size: int
    output_size: int
    kernel_size: int = 1
    stride: int = 1
    dilation: int = 1
    input_dilation: int = 1
    padding_before: int = 0

    @classmethod
    def from_numbers(cls, *numbers: SupportsInt) -> WindowAxis:
        """Converts NumPy integers to Python integers."""
        return cls(*map(int, numbers))

    def transpose(self) -> WindowAxis:
        """Returns the axis of the input gradient, which uses the flipped kernel."""
        padding_before = (self.kernel_size - 1) * self.dilation - self.padding_before
        return WindowAxis(
            self.output_size,
            self.input_size,
            self.kernel_size,
            self.input_dilation,
            self.dilation,
            self.stride,
            padding_before,
        )

    @property
    def has_unit_strides(self) -> bool:
        return self.stride == self.dilation == self.input_dilation == 1

    @property
    def is_tiled(self) -> bool:
        """Whether the windows are contiguous, disjoint and unpadded."""
        return (
            self.stride == self.kernel_size
            and not self.padding_before
            and self.output_size * self.kernel_size <= self.input_size
        )


@dataclass(frozen=True)
class ConvolutionGeometry:
    """A convolution of channels-last images. A 1D convolution has width 1.

    The weights are [kernel height, kernel width, channels, filters]. In a depthwise convolution
    filter `i` reads only channel `i`, and they are [kernel height, kernel width, 1, filters].
    """

    height_axis: WindowAxis
    width_axis: WindowAxis
    channels: int
    filters: int
    depthwise: bool = False

    def transpose(self) -> ConvolutionGeometry:
        height_axis, width_axis = self.height_axis.transpose(), self.width_axis.transpose()
        return ConvolutionGeometry(
            height_axis, width_axis, self.filters, self.channels, self.depthwise
        )

    @property
    def tap_count(self) -> int:
        return self.height_axis.kernel_size * self.width_axis.kernel_size

    @property
    def input_shape(self) -> tuple[int, int, int]:
        return self.height_axis.input_size, self.width_axis.input_size, self.channels

    @property
    def output_shape(self) -> tuple[int, int, int]:
        return self.height_axis.output_size, self.width_axis.output_size, self.filters

    @property
    def weights_shape(self) -> tuple[int, int, int, int]:
        return (
            self.height_axis.kernel_size,
            self.width_axis.kernel_size,
            1 if self.depthwise else self.channels,
            self.filters,
        )


@dataclass(frozen=True)
class AxisTiling:
    """An axis divided into tiles of `tile_size` outputs, all with the same input access pattern.

    Indices refer to the padded input. The last tiles may extend past the end of the output.
    """

    axis: WindowAxis
    tile_size: int
    multiple: int = 1

    @cached_property
    def tile_count(self) -> int:
        return round_up(ceil_div(self.axis.output_size, self.tile_size), self.multiple)

    @property
    def input_step(self) -> int:
        return self.tile_size * self.axis.stride // self.axis.input_dilation

    @cached_property
    def _taps(self) -> list[list[tuple[int, int]]]:
        axis = self.axis
        return [
            [
                (tap, index // axis.input_dilation)
                for tap in range(axis.kernel_size)
                if (index := output * axis.stride + tap * axis.dilation - axis.padding_before)
                % axis.input_dilation
                == 0
            ]
            for output in range(self.tile_size)
        ]

    @cached_property
    def padding_before(self) -> int:
        """The padding before the first input element."""
        return max([0, *(-index for input_taps in self._taps for _, index in input_taps)])

    def get_taps(self, output: int) -> list[tuple[int, int]]:
        """Returns the (tap, input index) pairs of `output` in the first tile."""
        return [(tap, index + self.padding_before) for tap, index in self._taps[output]]

    @cached_property
    def input_span(self) -> int:
        """One past the last input index that the first tile reads."""
        indices = (index for input_taps in self._taps for _, index in input_taps)
        return 1 + self.padding_before + max([-self.padding_before, *indices])

    @cached_property
    def padded_size(self) -> int:
        """The length of the padded input."""
        return max(
            (self.tile_count - 1) * self.input_step + self.input_span,
            self.padding_before + self.axis.input_size,
        )
