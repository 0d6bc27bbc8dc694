"""MobileNetV3-Large at 224 pixels (Howard et al., 2019, table 1), for the prediction benchmark."""

from benchmarks.workloads.layers import (
    Activation,
    BatchNorm,
    Conv,
    Dense,
    GlobalPool,
    Layer,
    Residual,
    SqueezeExcite,
    Workload,
)

# Kernel size, expanded channels, output channels, squeezed channels, activation, stride.
_BOTTLENECKS = (
    (3, 16, 16, 0, "relu", 1),
    (3, 64, 24, 0, "relu", 2),
    (3, 72, 24, 0, "relu", 1),
    (5, 72, 40, 24, "relu", 2),
    (5, 120, 40, 32, "relu", 1),
    (5, 120, 40, 32, "relu", 1),
    (3, 240, 80, 0, "hard_silu", 2),
    (3, 200, 80, 0, "hard_silu", 1),
    (3, 184, 80, 0, "hard_silu", 1),
    (3, 184, 80, 0, "hard_silu", 1),
    (3, 480, 112, 120, "hard_silu", 1),
    (3, 672, 112, 168, "hard_silu", 1),
    (5, 672, 160, 168, "hard_silu", 2),
    (5, 960, 160, 240, "hard_silu", 1),
    (5, 960, 160, 240, "hard_silu", 1),
)


def _build_conv_block(
    filters: int, size: int, activation: str | None, stride: int = 1
) -> list[Layer]:
    """A convolution (depthwise when `filters` is 0), batch normalisation and the activation."""
    kind = "plain" if filters else "depthwise"
    conv = Conv(filters, size, "same", stride, activation=None, bias=False, kind=kind)
    return [conv, BatchNorm(), *([Activation(activation)] if activation else [])]


def _build_layers() -> tuple[Layer, ...]:
    channels = 16
    layers = _build_conv_block(channels, 3, "hard_silu", stride=2)
    for size, expanded, filters, squeezed, activation, stride in _BOTTLENECKS:
        body = [] if expanded == channels else _build_conv_block(expanded, 1, activation)
        body += _build_conv_block(0, size, activation, stride)
        body += [SqueezeExcite(squeezed)] if squeezed else []
        body += _build_conv_block(filters, 1, None)
        layers += [Residual(tuple(body))] if stride == 1 and filters == channels else body
        channels = filters
    head = GlobalPool(), Dense(1280, "hard_silu"), Dense(1000, "softmax")
    return *layers, *_build_conv_block(960, 1, "hard_silu"), *head


MOBILENET = Workload("mobilenet-v3", (224, 224, 3), _build_layers(), batch=32)
