"""MobileNetV3-Large (Howard et al., 2019) without its classifier. It outputs 1,280 features."""

from functools import partial
from typing import NamedTuple

import keras
from keras import KerasTensor, layers

from convolt.models.backbones.weights import (
    ZERO_INIT,
    Array,
    Checkpoint,
    build_imagenet_normalization,
    get_layer_tensor,
)


class Bottleneck(NamedTuple):
    kernel_size: int
    stride: int
    expanded_channels: int
    squeeze_channels: int
    filters: int
    activation: str


STAGES = (
    (Bottleneck(3, 2, 64, 0, 24, "relu"), Bottleneck(3, 1, 72, 0, 24, "relu")),
    (
        Bottleneck(5, 2, 72, 24, 40, "relu"),
        Bottleneck(5, 1, 120, 32, 40, "relu"),
        Bottleneck(5, 1, 120, 32, 40, "relu"),
    ),
    (
        Bottleneck(3, 2, 240, 0, 80, "hard_silu"),
        Bottleneck(3, 1, 200, 0, 80, "hard_silu"),
        Bottleneck(3, 1, 184, 0, 80, "hard_silu"),
        Bottleneck(3, 1, 184, 0, 80, "hard_silu"),
    ),
    (
        Bottleneck(3, 1, 480, 120, 112, "hard_silu"),
        Bottleneck(3, 1, 672, 168, 112, "hard_silu"),
    ),
    (
        Bottleneck(5, 2, 672, 168, 160, "hard_silu"),
        Bottleneck(5, 1, 960, 240, 160, "hard_silu"),
        Bottleneck(5, 1, 960, 240, 160, "hard_silu"),
    ),
)


def build_model(image_size: int) -> keras.Model:
    pixels = keras.Input((image_size, image_size, 3), name="pixels")
    x = build_imagenet_normalization()(pixels)
    x = _apply_conv(x, "conv_stem", size=3, stride=2, filters=16)
    stem = _apply_batch_norm(x, "bn1", "hard_silu")

    x = _apply_batch_norm(_apply_conv(stem, "blocks-0-0-conv_dw", size=3), "blocks-0-0-bn1", "relu")
    x = _apply_batch_norm(_apply_conv(x, "blocks-0-0-conv_pw", filters=16), "blocks-0-0-bn2")
    x = layers.Add(name="blocks-0-0-add")([stem, x])
    for stage, bottlenecks in enumerate(STAGES, start=1):
        for index, bottleneck in enumerate(bottlenecks):
            x = _apply_bottleneck(x, f"blocks-{stage}-{index}", bottleneck)
    x = _apply_batch_norm(
        _apply_conv(x, "blocks-6-0-conv", filters=960), "blocks-6-0-bn1", "hard_silu"
    )

    x = layers.GlobalAveragePooling2D(name="pool")(x)
    features = layers.Dense(1280, "hard_silu", name="conv_head", **ZERO_INIT)(x)
    return keras.Model(pixels, features, name="mobilenet_v3")


def _apply_bottleneck(inputs: KerasTensor, name: str, block: Bottleneck) -> KerasTensor:
    x = _apply_conv(inputs, f"{name}-conv_pw", filters=block.expanded_channels)
    x = _apply_batch_norm(x, f"{name}-bn1", block.activation)
    x = _apply_conv(x, f"{name}-conv_dw", block.kernel_size, block.stride)
    x = _apply_batch_norm(x, f"{name}-bn2", block.activation)
    if block.squeeze_channels:
        gate = layers.GlobalAveragePooling2D(keepdims=True, name=f"{name}-se-pool")(x)
        gate = layers.Dense(
            block.squeeze_channels, "relu", name=f"{name}-se-conv_reduce", **ZERO_INIT
        )(gate)
        excitation = layers.Dense(
            block.expanded_channels, "hard_sigmoid", name=f"{name}-se-conv_expand", **ZERO_INIT
        )
        x = layers.Multiply(name=f"{name}-se")([x, excitation(gate)])
    x = _apply_batch_norm(_apply_conv(x, f"{name}-conv_pwl", filters=block.filters), f"{name}-bn3")
    has_residual = block.stride == 1 and block.filters == inputs.shape[-1]
    return layers.Add(name=f"{name}-add")([inputs, x]) if has_residual else x


def _apply_conv(
    x: KerasTensor, name: str, size: int = 1, stride: int = 1, filters: int | None = None
) -> KerasTensor:
    """A convolution without bias, depthwise unless `filters` is given."""
    if stride > 1:
        # PyTorch pads symmetrically, but Keras's "same" is asymmetric for a strided convolution.
        x = layers.ZeroPadding2D(size // 2, name=f"{name}-pad")(x)
    options = {"padding": "valid" if stride > 1 else "same", "use_bias": False, "name": name}
    if filters is None:
        return layers.DepthwiseConv2D(size, stride, depthwise_initializer="zeros", **options)(x)
    return layers.Conv2D(filters, size, stride, **options, **ZERO_INIT)(x)


def _apply_batch_norm(x: KerasTensor, name: str, activation: str | None = None) -> KerasTensor:
    x = layers.BatchNormalization(momentum=0.9, epsilon=1e-5, name=name)(x)
    return layers.Activation(activation, name=f"{name}-{activation}")(x) if activation else x


def convert_weights(layer: keras.Layer, checkpoint: Checkpoint) -> list[Array]:
    get_tensor = partial(get_layer_tensor, checkpoint, layer)
    # PyTorch's kernels are (filter, channel, row, column).
    match layer:
        case layers.BatchNormalization():
            return [get_tensor(name) for name in ("weight", "bias", "running_mean", "running_var")]
        case layers.DepthwiseConv2D():
            return [get_tensor("weight").transpose(2, 3, 0, 1)]
        case layers.Conv2D():
            return [get_tensor("weight").transpose(2, 3, 1, 0)]
        case _:
            return [get_tensor("weight").squeeze((2, 3)).T, get_tensor("bias")]
