"""Converts the shapes and window parameters of equations to the kernels' NHWC geometry."""

import math
from collections.abc import Sequence

import jax

from convolt.engine.graph import GraphNode, GraphValue
from convolt.kernels.common.geometry import WindowAxis

# The indirection table of a row block holds 32-bit offsets.
_MAX_IMAGE_ELEMENT_COUNT = 1 << 28


def is_image_batch(value: GraphValue) -> bool:
    """Whether `value` can be [batch, height, width, channel], or the same with no width."""
    return (
        len(value.shape) in (3, 4)
        and value.is_static_float32
        and math.prod(value.shape[1:]) <= _MAX_IMAGE_ELEMENT_COUNT
    )


def get_image_shape(value: GraphValue) -> tuple[int, int, int]:
    _, height, *width, channels = value.shape
    return height, width[0] if width else 1, channels


def expand_to_nhwc(array: jax.Array) -> jax.Array:
    return array if array.ndim == 4 else array[:, :, None]


def expand_to_two_axes(axes: Sequence[WindowAxis]) -> tuple[WindowAxis, WindowAxis]:
    return axes[0], axes[1] if len(axes) == 2 else WindowAxis(1, 1)


def get_convolution_axes(node: GraphNode) -> list[WindowAxis] | None:
    """The spatial axes of a `conv_general_dilated`, if it is channels-last."""
    params, (x, weights) = node.params, node.inputs
    lhs_spec, rhs_spec, out_spec = params["dimension_numbers"]
    rank = len(x.shape)
    if not lhs_spec == out_spec == (0, rank - 1, *range(1, rank - 1)):
        return None
    axis_parameters = (
        x.shape[1:-1],
        node.output.shape[1:-1],
        [weights.shape[axis] for axis in rhs_spec[2:]],
        params["window_strides"],
        params["rhs_dilation"],
        params["lhs_dilation"],
        [before for before, _ in params["padding"]],
    )
    return [WindowAxis.from_numbers(*each) for each in zip(*axis_parameters, strict=True)]


def get_pooling_axes(node: GraphNode) -> tuple[WindowAxis, WindowAxis] | None:
    """The spatial axes of a `reduce_window`, if it is an undilated channels-last pool."""
    params, (x,) = node.params, node.inputs
    if not is_image_batch(x) or not is_image_batch(node.output):
        return None
    if {*params["base_dilation"], *params["window_dilation"]} != {1}:
        return None
    axis_parameters = (
        x.shape,
        node.output.shape,
        params["window_dimensions"],
        params["window_strides"],
        params["padding"],
    )
    axes = []
    for size, output_size, window_size, stride, pads in zip(*axis_parameters, strict=True):
        if not all(0 <= pad < window_size for pad in pads):
            return None
        axes.append(WindowAxis.from_numbers(size, output_size, window_size, stride, 1, 1, pads[0]))
    batch, *spatial, channel = axes
    is_spatial_only = (
        batch.kernel_size == batch.stride == channel.kernel_size == channel.stride == 1
    )
    return (
        expand_to_two_axes(spatial)
        if is_spatial_only and any(axis.kernel_size > 1 for axis in spatial)
        else None
    )
