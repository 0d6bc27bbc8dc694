"""Workloads as Keras models of stock layers, on whichever backend Keras has loaded."""

from collections.abc import Iterable
from typing import Any

import keras

from benchmarks.workloads import layers as spec
from benchmarks.workloads.data import make_data
from benchmarks.workloads.layers import Workload

__all__ = ["build_model", "make_data"]

_CONVOLUTIONS = {
    "plain": "Conv{}D",
    "depthwise": "DepthwiseConv{}D",
    "separable": "SeparableConv{}D",
    "transposed": "Conv{}DTranspose",
}
_POOLS = {"max": "MaxPooling{}D", "mean": "AveragePooling{}D"}
_CELLS = {"rnn": keras.layers.SimpleRNN, "lstm": keras.layers.LSTM, "gru": keras.layers.GRU}


def build_model(workload: Workload, **compile_options: Any) -> keras.Model:
    """The compiled model; `compile_options` go to `Model.compile`."""
    reads_tokens = isinstance(workload.layers[0], spec.Embedding)
    inputs = keras.Input(workload.input_shape, dtype="int32" if reads_tokens else "float32")
    model = keras.Model(inputs, _apply_layers(workload.layers, inputs))
    model.compile(
        optimizer=workload.optimizer,
        loss="binary_crossentropy" if workload.reconstructs else "sparse_categorical_crossentropy",
        metrics=None if workload.reconstructs else ["accuracy"],
        **compile_options,
    )
    return model


def _apply_layers(layers: Iterable[spec.Layer], x: keras.KerasTensor) -> keras.KerasTensor:
    for layer in layers:
        if isinstance(layer, spec.Residual):
            x = keras.layers.Add()([x, _apply_layers(layer.body, x)])
        elif isinstance(layer, spec.SqueezeExcite):
            gates = (
                spec.Conv(layer.squeezed, 1),
                spec.Conv(x.shape[-1], 1, activation="hard_sigmoid"),
            )
            means = keras.layers.GlobalAveragePooling2D(keepdims=True)(x)
            x = keras.layers.Multiply()([x, _apply_layers(gates, means)])
        else:
            x = _build_layer(layer, rank=len(x.shape) - 2)(x)
    return x


def _build_layer(layer: spec.Layer, rank: int) -> keras.Layer:
    def get_layer_class(name: str) -> Any:
        return getattr(keras.layers, name.format(rank))

    match layer:
        case spec.Conv():
            return get_layer_class(_CONVOLUTIONS[layer.kind])(
                **({} if layer.kind == "depthwise" else {"filters": layer.filters}),
                kernel_size=layer.size,
                strides=layer.stride,
                padding=layer.padding,
                dilation_rate=layer.dilation,
                activation=layer.activation,
                use_bias=layer.bias,
            )
        case spec.Pool(kind, size, stride, padding):
            return get_layer_class(_POOLS[kind])(size, stride, padding)
        case spec.GlobalPool(kind):
            return get_layer_class("Global" + _POOLS[kind])()
        case spec.Dense(units, activation):
            return keras.layers.Dense(units, activation)
        case spec.Activation(name):
            return keras.layers.Activation(name)
        case spec.BatchNorm():
            return keras.layers.BatchNormalization()
        case spec.Dropout(rate):
            return keras.layers.Dropout(rate)
        case spec.Flatten():
            return keras.layers.Flatten()
        case spec.Upsample(factor):
            return get_layer_class("UpSampling{}D")(factor)
        case spec.ZeroPad(width):
            return get_layer_class("ZeroPadding{}D")(width)
        case spec.Embedding(vocabulary, width, masked):
            return keras.layers.Embedding(vocabulary, width, mask_zero=masked)
        case spec.Recurrent(cell, units, sequences, bidirectional, dropout):
            recurrent = _CELLS[cell](units, return_sequences=sequences, dropout=dropout)
            return keras.layers.Bidirectional(recurrent) if bidirectional else recurrent
    raise TypeError(f"No Keras layer for {layer!r}")
