"""Workloads as PyTorch modules, written as an expert would write them for a CPU.

Where PyTorch has no cheap equivalent it skips the work: it pads strided convolutions
symmetrically, and processes masked tokens like any others. The module returns logits.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import nn

from benchmarks.workloads import layers as spec
from benchmarks.workloads.data import make_data
from benchmarks.workloads.layers import Workload

_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": partial(nn.ReLU, inplace=True),
    "leaky_relu": partial(nn.LeakyReLU, 0.2, inplace=True),
    "elu": partial(nn.ELU, inplace=True),
    "selu": partial(nn.SELU, inplace=True),
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
    "silu": nn.SiLU,
    "hard_silu": nn.Hardswish,
    "gelu": nn.GELU,
}
_INCREASING = {"relu", "leaky_relu", "elu", "selu", "tanh", "sigmoid"}
_CELLS = {"rnn": nn.RNN, "lstm": nn.LSTM, "gru": nn.GRU}


def build_model(workload: Workload, layout: torch.memory_format = torch.channels_last) -> nn.Module:
    example = to_tensor(workload, make_data(workload, 2)[0], layout)
    # The loss takes logits, so the last activation is removed.
    layers = _reorder_activations(workload.layers)[:-1]
    return _build_sequential(layers, example).to(memory_format=layout).train()


def to_tensor(workload: Workload, array: np.ndarray, layout: torch.memory_format) -> torch.Tensor:
    """Inputs as the module takes them. Signals become images of one row, as PyTorch runs them."""
    tensor = torch.from_numpy(array)
    if not workload.is_convolutional:
        return tensor
    images = tensor if tensor.ndim == 4 else tensor[:, None]
    return images.permute(0, 3, 1, 2).clone(memory_format=layout)


def _reorder_activations(layers: Sequence[spec.Layer]) -> list[spec.Layer]:
    """Split activations off their layers, and move each after max pooling where that is exact."""
    steps: list[spec.Layer] = []
    for layer in layers:
        match layer, steps[-1:]:
            case spec.Conv(activation=str(name)) | spec.Dense(activation=str(name)), _:
                steps += dataclasses.replace(layer, activation=None), spec.Activation(name)
            case spec.Pool("max"), [spec.Activation(name)] if name in _INCREASING:
                steps.insert(-1, layer)
            case _:
                steps.append(layer)
    return steps


@torch.no_grad()
def _build_sequential(layers: Sequence[spec.Layer], example: torch.Tensor) -> nn.Sequential:
    modules = nn.Sequential()
    for layer in layers:
        modules.append(_build_module(layer, example).eval())
        example = modules[-1](example)
    return modules


def _build_module(layer: spec.Layer, example: torch.Tensor) -> nn.Module:
    channels = example.shape[1 if example.ndim == 4 else -1]
    one_row = example.ndim == 4 and example.shape[2] == 1

    def make_pair(value: int, single_row_height: int = 1) -> tuple[int, int]:
        return single_row_height if one_row else value, value

    match layer:
        case spec.Conv(kind="separable"):
            depthwise = dataclasses.replace(layer, kind="depthwise", bias=False)
            pointwise = spec.Conv(layer.filters, 1, bias=layer.bias)
            return _build_sequential([depthwise, pointwise], example)
        case spec.Conv(filters, size, "same", stride, kind="transposed"):
            margin = (size - stride + 1) // 2
            extra = 2 * margin - (size - stride)
            geometry = make_pair(size), make_pair(stride), make_pair(margin, 0), make_pair(extra, 0)
            return nn.ConvTranspose2d(channels, filters, *geometry, bias=layer.bias)
        case spec.Conv(filters, size, padding, stride, dilation, kind="plain" | "depthwise"):
            margin = dilation * (size // 2) if padding == "same" else 0
            geometry = make_pair(size), make_pair(stride), make_pair(margin, 0), make_pair(dilation)
            filters, groups = (channels, channels) if layer.kind == "depthwise" else (filters, 1)
            return nn.Conv2d(channels, filters, *geometry, groups, layer.bias)
        case spec.Pool(kind, size, stride, padding):
            margin = (size - 1) // 2 if padding == "same" else 0
            ceil_mode = padding == "same" and size % 2 == 0
            pool = nn.MaxPool2d if kind == "max" else nn.AvgPool2d
            return pool(
                make_pair(size), make_pair(stride), make_pair(margin, 0), ceil_mode=ceil_mode
            )
        case spec.GlobalPool(kind) if example.ndim == 4:
            pool = nn.AdaptiveMaxPool2d if kind == "max" else nn.AdaptiveAvgPool2d
            return nn.Sequential(pool(1), nn.Flatten())
        case spec.GlobalPool(kind):
            return _Function(partial(torch.amax if kind == "max" else torch.mean, dim=1))
        case spec.Flatten() if example.ndim == 4 and not example.is_contiguous():
            # Flattening in memory order is a view, where nn.Flatten would copy.
            return _Function(lambda x: x.permute(0, 2, 3, 1).flatten(1))
        case spec.Flatten():
            return nn.Flatten()
        case spec.Dense(units):
            return nn.Linear(channels, units)
        case spec.Activation(name):
            return _ACTIVATIONS[name]()
        case spec.BatchNorm():
            return nn.BatchNorm2d(channels)
        case spec.Dropout(rate):
            return nn.Dropout(rate)
        case spec.Upsample(factor):
            return nn.Upsample(scale_factor=make_pair(factor))
        case spec.ZeroPad(width):
            rows, columns = make_pair(width, 0)
            return nn.ZeroPad2d((columns, columns, rows, rows))
        case spec.Residual(body):
            return _Branch(torch.add, _build_sequential(_reorder_activations(body), example))
        case spec.SqueezeExcite(squeezed):
            squeeze = nn.AdaptiveAvgPool2d(1), nn.Conv2d(channels, squeezed, 1), nn.ReLU(True)
            excite = nn.Conv2d(squeezed, channels, 1), nn.Hardsigmoid()
            return _Branch(torch.mul, nn.Sequential(*squeeze, *excite))
        case spec.Embedding(vocabulary, width):
            return nn.Embedding(vocabulary, width)
        case spec.Recurrent():
            return _Recurrent(layer, channels)
    raise TypeError(f"No PyTorch module for {layer!r}")


class _Function(nn.Module):
    def __init__(self, function: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.function(x)


class _Branch(nn.Module):
    def __init__(self, join: Callable[..., torch.Tensor], body: nn.Module) -> None:
        super().__init__()
        self.join = join
        self.body = body

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.join(x, self.body(x))


class _Recurrent(nn.Module):
    def __init__(self, layer: spec.Recurrent, features: int) -> None:
        super().__init__()
        self.sequences = layer.sequences
        self.dropout = nn.Dropout(layer.dropout) if layer.dropout else nn.Identity()
        self.cell = _CELLS[layer.cell](
            features, layer.units, batch_first=True, bidirectional=layer.bidirectional
        )
        # PyTorch adds a second bias to the first. Of Keras's cells only the GRU learns one.
        for name, parameter in self.cell.named_parameters():
            parameter.requires_grad = layer.cell == "gru" or not name.startswith("bias_hh")

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        outputs, state = self.cell(self.dropout(x))
        if self.sequences:
            return outputs
        last = state[0] if isinstance(state, tuple) else state
        return last.transpose(0, 1).flatten(1)
