"""The sliding-window geometry of all convolution and pooling layers.

Output cell (y, x) reads the padded input at (y * stride + i * dilation, ...) for each kernel index
i. A one-dimensional layer is treated as two-dimensional with height 1.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from keras import layers

from convolt.report.page import Array

DEPTHWISE = layers.DepthwiseConv1D, layers.DepthwiseConv2D
SEPARABLE = layers.SeparableConv1D, layers.SeparableConv2D
TRANSPOSED = layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose
CONVOLUTIONS = layers.Conv1D, layers.Conv2D, layers.Conv3D, *DEPTHWISE, *SEPARABLE, *TRANSPOSED
MAX_POOLS = layers.MaxPooling1D, layers.MaxPooling2D, layers.MaxPooling3D
MEAN_POOLS = layers.AveragePooling1D, layers.AveragePooling2D, layers.AveragePooling3D
GLOBAL_MAX_POOLS = layers.GlobalMaxPooling1D, layers.GlobalMaxPooling2D, layers.GlobalMaxPooling3D
GLOBAL_MEAN_POOLS = layers.GlobalAvgPool1D, layers.GlobalAvgPool2D, layers.GlobalAvgPool3D
GLOBAL_POOLS = *GLOBAL_MAX_POOLS, *GLOBAL_MEAN_POOLS
WINDOWED = *CONVOLUTIONS, *MAX_POOLS, *MEAN_POOLS, *GLOBAL_POOLS


@dataclass(frozen=True)
class LayerWindowAxis:
    size: int
    stride: int = 1
    dilation: int = 1
    padding: int = 0
    # A transposed convolution first dilates its input by inserting zeros.
    input_dilation: int = 1

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1


def get_window_axes(layer: Any, lengths: tuple[int, ...]) -> list[LayerWindowAxis]:
    """The window along each spatial axis of an input with these lengths."""
    if isinstance(layer, GLOBAL_POOLS):
        return [LayerWindowAxis(length) for length in lengths]
    sizes = layer.kernel_size if isinstance(layer, CONVOLUTIONS) else layer.pool_size
    dilations = getattr(layer, "dilation_rate", (1,) * len(sizes))
    axes = []
    for index, length in enumerate(lengths):
        size, stride, dilation = sizes[index], layer.strides[index], dilations[index]
        span = LayerWindowAxis(size, dilation=dilation).span
        if isinstance(layer, TRANSPOSED):
            total = stride + span - 2 if layer.output_padding is None else span + span % 2 - 2
            if layer.output_padding is not None:
                total += int(np.broadcast_to(layer.output_padding, len(sizes))[index])
            padding = span - 1 if layer.padding == "valid" else min(-(-total // 2), span - 1)
            axes.append(LayerWindowAxis(size, 1, dilation, padding, input_dilation=stride))
        else:
            same = max((-(-length // stride) - 1) * stride + span - length, 0) // 2
            padding = {"valid": 0, "same": same, "causal": span - 1}[layer.padding]
            axes.append(LayerWindowAxis(size, stride, dilation, padding))
    return axes


def get_filters(layer: Any) -> Array:
    """A convolution's weights as (filter, channel in group, row, column), for cross-correlation.

    A separable layer's depthwise and pointwise kernels are multiplied into one.
    """
    if isinstance(layer, SEPARABLE):
        depthwise = np.asarray(layer.depthwise_kernel)
        pointwise = np.asarray(layer.pointwise_kernel).reshape(*depthwise.shape[-2:], -1)
        kernel = np.einsum("...cm,cmf->...cf", depthwise, pointwise)
    else:
        kernel = np.asarray(layer.kernel)
    if isinstance(layer, DEPTHWISE):
        kernel = kernel.reshape(*kernel.shape[:-2], 1, -1)
    if isinstance(layer, TRANSPOSED):
        kernel = np.flip(kernel, tuple(range(kernel.ndim - 2))).swapaxes(-1, -2)
    kernel = kernel[None] if kernel.ndim == 3 else kernel
    return np.asarray(kernel.transpose(3, 2, 0, 1), np.float32)


def extract_patch(
    maps: Array, axes: list[LayerWindowAxis], start: list[int], cells: list[int]
) -> Array:
    """The part of padded (channel, row, column) maps that a block of output cells reads."""
    for index, axis in enumerate(axes):
        extent = (cells[index] - 1) * axis.stride + axis.span
        dilated_indices = start[index] * axis.stride - axis.padding + np.arange(extent)
        source, remainder = np.divmod(dilated_indices, axis.input_dilation)
        inside = (remainder == 0) & (source >= 0) & (source < maps.shape[index + 1])
        gathered = np.take(maps, source, axis=index + 1, mode="clip")
        maps = np.where(inside[:, None] if index == 0 else inside, gathered, 0)
    return maps
