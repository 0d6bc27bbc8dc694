"""Each layer's parameter count, multiplication count and receptive field."""

import math
import re
from dataclasses import dataclass
from typing import Any

import keras
from keras import layers

from convolt.report.explorer import window_geometry
from convolt.report.formatting import format_shape
from convolt.report.layer_tracing import LayerCall

_RECURRENT = layers.SimpleRNN, layers.GRU, layers.LSTM
# Layers whose output at a spatial position depends only on their input at that position.
_POINTWISE = (
    *(layers.Activation, layers.ReLU, layers.LeakyReLU, layers.PReLU, layers.ELU, layers.Softmax),
    *(layers.BatchNormalization, layers.LayerNormalization, layers.Normalization, layers.Rescaling),
    *(layers.Dropout, layers.GaussianNoise, layers.GaussianDropout, layers.Identity, layers.Dense),
    *(layers.Add, layers.Subtract, layers.Multiply, layers.Average, layers.Maximum, layers.Minimum),
    *(layers.Concatenate, layers.Embedding, layers.Masking),
    *(layers.ZeroPadding1D, layers.ZeroPadding2D, layers.Cropping1D, layers.Cropping2D),
    # Augmentation does nothing at inference.
    *(layers.RandomFlip, layers.RandomRotation, layers.RandomTranslation, layers.RandomZoom),
    *(layers.RandomContrast, layers.RandomBrightness),
)
_POINTWISE_OPERATIONS = {
    *("Add", "Subtract", "Multiply", "Divide", "TrueDivide", "Concatenate", "Cast"),
    *("Relu", "Relu6", "Gelu", "Silu", "Sigmoid", "Tanh", "HardSilu", "HardSigmoid"),
}
_GLOBAL = layers.Flatten, layers.RNN, layers.Bidirectional, *window_geometry.GLOBAL_POOLS


def count_parameters(weights: list[Any]) -> int:
    return sum(math.prod(weight.shape) for weight in weights)


def format_parameter_count(layer: Any) -> str:
    """The parameter count with its formula, such as "3 x 3 x 64 x 64 + 64 = 36,928"."""
    weights = getattr(layer, "weights", [])
    total = f"{count_parameters(weights):,}"
    terms = [format_shape(tuple(weight.shape)) for weight in weights]
    if len(terms) > 2 and len(set(terms)) == 1:
        terms = [f"{len(terms)} x {terms[0]}"]
    expression = " + ".join(terms)
    return f"{expression} = {total}" if " " in expression else total


def count_multiplications(layer_call: LayerCall) -> int | None:
    """The number of activation-weight products for one sample, or None if it is unknown."""
    layer = layer_call.layer
    weights = getattr(layer, "weights", [])
    if not weights or isinstance(layer, layers.Embedding):
        return 0
    inputs, outputs = layer_call.inputs[0], layer_call.outputs[0]
    kernels = count_parameters([weight for weight in weights if "kernel" in weight.name])
    if isinstance(layer, window_geometry.CONVOLUTIONS):
        maps = inputs if isinstance(layer, window_geometry.TRANSPOSED) else outputs
        return kernels * int(maps.size // maps.shape[0 if layer_call.is_channels_first else -1])
    inner = layer.layer if isinstance(layer, layers.TimeDistributed) else layer
    if isinstance(inner, layers.Dense):
        return kernels * int(outputs.size // inner.units)
    if isinstance(getattr(layer, "forward_layer", layer), _RECURRENT):
        return kernels * len(inputs)
    if isinstance(layer, layers.EinsumDense):
        # Each output sums over the kernel's axes that the output lacks.
        _, axes, output_axes = re.split(",|->", layer.equation)
        summed = (
            n for axis, n in zip(axes, layer.kernel.shape, strict=True) if axis not in output_axes
        )
        return int(outputs.size * math.prod(summed))
    if type(layer) is layers.MultiHeadAttention and len({a.shape for a in layer_call.inputs}) == 1:
        return kernels * int(inputs.size // inputs.shape[-1])
    normalising = layers.BatchNormalization, layers.LayerNormalization, layers.Normalization
    return int(outputs.size) if isinstance(layer, (*normalising, layers.PReLU)) else None


@dataclass(frozen=True)
class _ReceptiveField:
    """Per axis, in input cells: the field's size, and the distance between adjacent fields."""

    size: tuple[float, ...]
    jump: tuple[float, ...]


def compute_receptive_fields(calls: list[LayerCall], lengths: tuple[int, ...]) -> list[str]:
    """Each call's receptive field, as text, in an input with the spatial dimensions `lengths`.

    It is "all" after a global operation, and empty after a layer whose field is unknown.
    """
    ones = (1.0,) * len(lengths)
    fields: dict[int, _ReceptiveField | str] = {-1: _ReceptiveField(ones, ones) if lengths else ""}
    for index, layer_call in enumerate(calls):
        fields[index] = _propagate_field(
            layer_call, [fields[source] for source in layer_call.sources]
        )
    return [
        field if isinstance(field, str) else format_shape(tuple(map(math.ceil, field.size)))
        for field in list(fields.values())[1:]
    ]


def _propagate_field(
    layer_call: LayerCall, sources: list[_ReceptiveField | str]
) -> _ReceptiveField | str:
    layer = layer_call.layer
    if "all" in sources or isinstance(layer, _GLOBAL):
        return "all"
    known = [source for source in sources if isinstance(source, _ReceptiveField)]
    if not known or len(known) < len(sources):
        return ""
    size = tuple(map(max, zip(*(field.size for field in known), strict=True)))
    jump = known[0].jump
    if isinstance(layer, window_geometry.WINDOWED) and layer_call.inputs[0].ndim == len(size) + 1:
        # The lengths decide only the padding, which does not widen the field.
        axes = window_geometry.get_window_axes(layer, (1,) * len(size))
        per_axis = list(zip(size, jump, axes, strict=True))
        return _ReceptiveField(
            tuple(
                extent + (axis.span - 1) // axis.input_dilation * distance
                for extent, distance, axis in per_axis
            ),
            tuple(distance * axis.stride / axis.input_dilation for _, distance, axis in per_axis),
        )
    operation = None if isinstance(layer, keras.Layer) else type(layer).__name__
    if isinstance(layer, _POINTWISE) or operation in _POINTWISE_OPERATIONS:
        return _ReceptiveField(size, jump)
    return ""


def has_channels_first(calls: list[LayerCall]) -> bool:
    return any(layer_call.is_channels_first for layer_call in calls)
