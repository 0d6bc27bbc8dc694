"""Liveness analysis of spatial positions: which outputs of a convolution can affect the result.

A pool or a stride may skip positions, such as an odd last row. The inputs that only those positions
read must not enter a large Winograd transform, which would mix them into their live neighbors.
"""

from collections.abc import Sequence

import numpy as np

from convolt.engine.graph import GraphNode, GraphValue
from convolt.engine.rules.window_geometry import get_convolution_axes, get_pooling_axes
from convolt.kernels.common.geometry import WindowAxis


def find_live_shape(output: GraphValue, nodes: Sequence[GraphNode]) -> tuple[int, int] | None:
    """The (height, width) of the live positions of `output`, if they are a top-left rectangle.

    `nodes` are the equations, in topological order, through which the positions of `output` are
    traced. Any other consumer reads every position.
    """
    live_masks: dict[GraphNode | None, np.ndarray] = {}
    for value in reversed([output, *(node.output for node in nodes)]):
        mask = np.zeros(value.shape[1:-1], bool)
        for consumer in value.consumers:
            is_traced = consumer in live_masks
            reads = _find_reads(consumer, value, live_masks[consumer]) if is_traced else np.True_
            if reads is None:
                return None
            mask |= reads
        live_masks[value.producer] = mask
    mask = mask.reshape(len(mask), -1)
    height, width = int(mask.any(axis=1).sum()), int(mask.any(axis=0).sum())
    return (height, width) if height and mask[:height, :width].all() else None


def _find_reads(
    node: GraphNode, value: GraphValue, live_outputs: np.ndarray
) -> np.ndarray | np.bool | None:
    """The positions of `value` that the `live_outputs` of `node` read, or None if unknown."""
    axes: Sequence[WindowAxis] | None
    match node.name:
        case "conv_general_dilated":
            axes = get_convolution_axes(node)
        case "reduce_window_max" | "reduce_window_sum":
            axes = get_pooling_axes(node)
        case "pad":
            configs = node.params["padding_config"][1:-1]
            sizes = zip(value.shape[1:-1], live_outputs.shape, configs, strict=True)
            axes = [
                WindowAxis.from_numbers(size, out, 1, 1, 1, gap + 1, low)
                for size, out, (low, _, gap) in sizes
            ]
        case _ if node.output.shape[:-1] == value.shape[:-1]:
            return live_outputs
        case _:
            return np.True_ if live_outputs.all() else None
    if axes is None:
        return None
    mask = live_outputs
    for index, axis in enumerate(axes[: mask.ndim]):
        mask = _find_axis_reads(axis, mask.swapaxes(0, index)).swapaxes(0, index)
    return mask


def _find_axis_reads(axis: WindowAxis, live_outputs: np.ndarray) -> np.ndarray:
    """Maps a mask whose first axis indexes the outputs of `axis` to a mask of its inputs."""
    reads = np.zeros((axis.input_size, *live_outputs.shape[1:]), bool)
    starts = np.arange(axis.output_size) * axis.stride - axis.padding_before
    for tap in range(axis.kernel_size):
        positions, remainders = np.divmod(starts + tap * axis.dilation, axis.input_dilation)
        is_input = (remainders == 0) & (positions >= 0) & (positions < axis.input_size)
        reads[positions[is_input]] |= live_outputs[is_input]
    return reads
