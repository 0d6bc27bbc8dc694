"""The rule for dense, depthwise, strided, dilated and transposed convolutions."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp

from convolt.engine.graph import GraphNode
from convolt.engine.operations.convolution import ConvolutionOperation, ErrorSensitivity
from convolt.engine.patterns import Capture, Equation, OneOf, PatternMatch
from convolt.engine.rules.base import (
    Replacement,
    Rule,
    UnsupportedPatternError,
    ValueReader,
    require_float32,
)
from convolt.engine.rules.convolution_sensitivity import find_sensitivity, has_masked_taps
from convolt.engine.rules.epilogue import EpilogueMatcher
from convolt.engine.rules.window_geometry import (
    expand_to_nhwc,
    expand_to_two_axes,
    get_convolution_axes,
    is_image_batch,
)
from convolt.kernels.common.geometry import ConvolutionGeometry, WindowAxis

# Code is generated for each phase of a stride or an input dilation.
_MAX_PHASE_COUNT = 16
_MAX_DEPTHWISE_TAP_COUNT = 128


def _is_border_padding(padding_config: Sequence[tuple[int, int, int]]) -> bool:
    batch, *spatial, channel = map(tuple, padding_config)
    return batch == channel == (0, 0, 0) and all(
        min(before, after) >= 0 == interior for before, after, interior in spatial
    )


_CONVOLUTION = OneOf(
    Equation(
        "conv_general_dilated",
        Equation("pad", Capture("x", is_image_batch), 0, padding_config=_is_border_padding),
        Capture("weights"),
        lhs_dilation=lambda dilations: set(dilations) == {1},
    ),
    Equation("conv_general_dilated", Capture("x"), Capture("weights")),
)


def _build_convolution(match: PatternMatch) -> Replacement:
    """Fuses a convolution with the zero padding of its input and with its epilogue."""
    node, x, weights = match.root, match["x"], match["weights"]
    params = node.params
    require_float32(x, weights, node.output)
    if not is_image_batch(node.inputs[0]) or not is_image_batch(node.output):
        raise UnsupportedPatternError("only one- and two-dimensional convolutions have a kernel")
    if (axes := get_convolution_axes(node)) is None:
        raise UnsupportedPatternError("its channels do not come last")
    channels, filters, groups = x.shape[-1], node.output.shape[-1], params["feature_group_count"]
    if groups not in (1, channels) or params["batch_group_count"] != 1:
        raise UnsupportedPatternError(
            "grouped convolutions have no kernel, other than depthwise ones"
        )

    for pad in match.nodes[:-1]:
        configs = zip(axes, x.shape[1:-1], pad.params["padding_config"][1:-1], strict=True)
        axes = [
            replace(axis, input_size=size, padding_before=axis.padding_before + int(low))
            for axis, size, (low, _, _) in configs
        ]
    filter_axis, channel_axis, *spatial_axes = params["dimension_numbers"].rhs_spec
    weight_axes = (*spatial_axes, channel_axis, filter_axis)
    depthwise = groups > 1
    geometry = ConvolutionGeometry(
        *expand_to_two_axes(axes), filters if depthwise else channels, filters, depthwise
    )

    def read_operands(read: ValueReader) -> tuple[jax.Array, jax.Array]:
        images = expand_to_nhwc(read(x))
        if depthwise and filters > channels:
            images = jnp.repeat(images, filters // channels, axis=-1)
        return images, read(weights).transpose(weight_axes).reshape(geometry.weights_shape)

    if depthwise:
        return build_fused_convolution(
            "depthwise convolution", match.nodes, geometry, read_operands
        )
    sensitivity = replace(find_sensitivity(node.output), taps=has_masked_taps(weights))
    return build_fused_convolution("convolution", match.nodes, geometry, read_operands, sensitivity)


def build_fused_convolution(
    name: str,
    nodes: Sequence[GraphNode],
    geometry: ConvolutionGeometry,
    read_operands: Callable[[ValueReader], tuple[jax.Array, jax.Array]],
    sensitivity: ErrorSensitivity = ConvolutionOperation.sensitivity,
) -> Replacement:
    height_axis, width_axis = geometry.height_axis, geometry.width_axis
    stride_product, dilation_product = (
        height_axis.stride * width_axis.stride,
        height_axis.input_dilation * width_axis.input_dilation,
    )
    if min(stride_product, dilation_product) > 1:
        raise UnsupportedPatternError("it is both strided and transposed")
    if max(stride_product, dilation_product) > _MAX_PHASE_COUNT and not geometry.depthwise:
        raise UnsupportedPatternError(f"its strides multiply to more than {_MAX_PHASE_COUNT}")
    if (
        geometry.depthwise
        and max(geometry.tap_count, stride_product, dilation_product) > _MAX_DEPTHWISE_TAP_COUNT
    ):
        raise UnsupportedPatternError(
            f"it is depthwise with more than {_MAX_DEPTHWISE_TAP_COUNT} taps"
        )

    matcher = EpilogueMatcher(nodes[-1].output, tiled_pools_only=True)
    operation = _crop_operation(
        ConvolutionOperation(geometry, matcher.epilogue, sensitivity),
        # The next convolution crops its input alike, and XLA cancels its slice against the pad.
        crops_output=all(map(_is_dense_convolution, matcher.output.consumers)),
    )
    input_height, input_width, _ = operation.geometry.input_shape
    operand_buffers, output_shape = (
        operation.epilogue.describe_operands(1),
        matcher.epilogue.output_shape,
    )

    def compute_output(read: ValueReader) -> list[jax.Array]:
        x, weights = read_operands(read)
        operands = {
            name: array[:, *map(slice, operand_buffers[name].shape[1:])]
            for name, array in matcher.read_operands(read).items()
        }
        (y,) = operation(x=x[:, :input_height, :input_width], weights=weights, **operands)
        if y.shape[1:] != output_shape:
            sizes = zip(y.shape[1:], output_shape, strict=True)
            y = jnp.pad(y, [(0, 0), *((0, size - live_size) for live_size, size in sizes)])
        return [matcher.reshape_output(y)]

    return Replacement(
        " + ".join([name, *matcher.stage_names]),
        [*nodes, *matcher.nodes],
        [matcher.output],
        compute_output,
    )


def _is_dense_convolution(node: GraphNode) -> bool:
    return node.name == "conv_general_dilated" and node.params["feature_group_count"] == 1


def _crop_operation(operation: ConvolutionOperation, *, crops_output: bool) -> ConvolutionOperation:
    """Drops the inputs that no live output reads and, with `crops_output`, the dead outputs."""
    geometry, epilogue = operation.geometry, operation.epilogue
    live_height, live_width = operation.sensitivity.live_shape or (None, None)

    def crop_axes(
        axis: WindowAxis, pool: WindowAxis, live_size: int | None
    ) -> tuple[WindowAxis, WindowAxis]:
        # Outputs beyond the last complete pooling window are never computed.
        size = pool.output_size * pool.kernel_size
        if live_size:
            size = min(size, live_size) if crops_output else size
            last_input = (
                (live_size - 1) * axis.stride
                + (axis.kernel_size - 1) * axis.dilation
                - axis.padding_before
            )
            axis = replace(
                axis, input_size=min(axis.input_size, max(0, last_input) // axis.input_dilation + 1)
            )
        return replace(axis, output_size=size), replace(
            pool, input_size=size, output_size=size // pool.kernel_size
        )

    height_axis, pool_down = crop_axes(geometry.height_axis, epilogue.height_axis, live_height)
    width_axis, pool_across = crop_axes(geometry.width_axis, epilogue.width_axis, live_width)
    return replace(
        operation,
        geometry=replace(geometry, height_axis=height_axis, width_axis=width_axis),
        epilogue=replace(epilogue, height_axis=pool_down, width_axis=pool_across),
    )


CONVOLUTION_RULE = Rule(_CONVOLUTION, _build_convolution)
