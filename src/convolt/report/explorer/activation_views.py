"""Each layer's activations as data for the page, within a byte budget for all layers.

Images are 8-bit. The printed numbers are the model's float32 values; a large model includes them
for fewer channels, and then for a smaller block of cells.
"""

import base64
import json
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np

from convolt.report import image_encoding
from convolt.report.explorer import window_geometry
from convolt.report.layer_tracing import LayerCall
from convolt.report.page import Array

ActivationView = dict[str, Any]


class _DetailLevel(NamedTuple):
    channels: int
    # The maximum edge length of the block of exact values, and of a feature map's image.
    cells: int
    pixels: int


_DETAIL_LEVELS = [
    *(_DetailLevel(channels, 256, 256) for channels in (128, 64, 32, 16, 8)),
    *(_DetailLevel(8, cells, 112) for cells in (64, 32, 16)),
    *(_DetailLevel(8, cells, 56) for cells in (8, 4, 2)),
    *(
        _DetailLevel(4, 2, 32),
        _DetailLevel(2, 1, 32),
        _DetailLevel(1, 1, 16),
        _DetailLevel(1, 0, 8),
    ),
]
_MAX_VECTOR_LENGTH = 16_384
# A sliding-window layer also stores its inputs and weights, so it gets more of the budget.
_WINDOW_BUDGET_WEIGHT = 4


def build_views(
    calls: list[LayerCall], channels_first: bool, include_values: bool, budget: int
) -> list[ActivationView]:
    """One view per call. Without `include_values`, a view has nothing derived from the input."""
    views: list[ActivationView] = [{} for _ in calls]
    # Small layers come first, so that their unused budget passes to the large ones.
    order = sorted(range(len(calls)), key=lambda i: sum(a.size for a in calls[i].inputs[:1]))
    budget_weights = [
        _WINDOW_BUDGET_WEIGHT if type(calls[i].layer) in window_geometry.WINDOWED else 1
        for i in order
    ]
    for rank, index in enumerate(order):
        max_bytes = budget * budget_weights[rank] // sum(budget_weights[rank:])
        for detail in _DETAIL_LEVELS:
            view = _build_view(calls[index], channels_first, include_values, detail, max_bytes)
            if view is not None and (size := len(json.dumps(view))) <= max_bytes:
                views[index] = view
                budget -= size
                break
    return views


def convert_to_feature_maps(values: Array, channels_first: bool) -> Array:
    """Reshape to (channel, row, column). A sequence is one row, a volume its central slice."""
    maps = np.moveaxis(np.atleast_1d(values), 0 if channels_first else -1, 0)
    while maps.ndim > 3:
        maps = maps[:, maps.shape[1] // 2]
    return maps.reshape(len(maps), *(1,) * (3 - maps.ndim), *maps.shape[1:])


def _build_view(
    layer_call: LayerCall,
    channels_first: bool,
    include_values: bool,
    detail: _DetailLevel,
    max_bytes: int,
) -> ActivationView | None:
    layer = layer_call.layer
    is_state = layer_call.auxiliary is not None and hasattr(layer, "return_sequences")
    activations = layer_call.auxiliary if is_state else layer_call.outputs[0]
    maps = convert_to_feature_maps(activations, channels_first)
    has_window = type(layer) in window_geometry.WINDOWED and layer_call.inputs[0].ndim in (2, 3)
    is_convolution = has_window and isinstance(layer, window_geometry.CONVOLUTIONS)
    layout = "vector" if maps[0].size == 1 else "series" if activations.ndim == 2 else "maps"
    count = min(len(maps), detail.channels)
    if layout == "vector" and not has_window:
        count = min(len(maps), _MAX_VECTOR_LENGTH, detail.channels * 128)
    view: ActivationView = {"layout": layout, "shape": maps.shape, "count": count}
    if not maps.size:
        return {}
    if is_convolution and layout == "maps":
        view |= _encode_filters(window_geometry.get_filters(layer)[:count])
    if not include_values:
        return view

    cells = [min(maps.shape[1], detail.cells), min(maps.shape[2], detail.cells)]
    if layout == "series":
        cells[1] = min(maps.shape[2], detail.cells**2)
    start = [(maps.shape[axis + 1] - cells[axis]) // 2 for axis in (0, 1)]
    block = maps[:count, start[0] : start[0] + cells[0], start[1] : start[1] + cells[1]]
    arrays = {"values": block}
    if has_window and block.size:
        source = convert_to_feature_maps(layer_call.inputs[0], channels_first)
        view["window"], window_arrays = _build_window(
            layer_call, source, len(maps), count, start, cells
        )
        arrays |= window_arrays
    # Base64 takes 16 characters per three values. Skip the images if the values exceed the budget.
    if sum(array.size for array in arrays.values()) * 16 // 3 > max_bytes:
        return None

    view |= {
        "start": start,
        "cells": cells,
        "arrays": {k: _encode_float32(v) for k, v in arrays.items()},
    }
    view["image"] = _encode_activations(maps[:count], layout, detail)
    if layout == "vector":
        view["columns"] = _get_wrap_width(count)
    if layer_call.auxiliary is not None and not is_state:
        keep_mask = convert_to_feature_maps(layer_call.auxiliary, channels_first)
        view["dropped"] = _encode_activations((maps * keep_mask)[:count], layout, detail)
        view["droppedFraction"] = float(1 - keep_mask.mean())
    return view


def _build_window(
    layer_call: LayerCall,
    source: Array,
    channels: int,
    count: int,
    start: list[int],
    cells: list[int],
) -> tuple[ActivationView, dict[str, Array]]:
    """The geometry, weights and inputs for a block of outputs in the first `count` channels."""
    layer = layer_call.layer
    rank = layer_call.inputs[0].ndim - 1
    axes = [window_geometry.LayerWindowAxis(1)] * (2 - rank) + window_geometry.get_window_axes(
        layer, source.shape[3 - rank :]
    )
    window: ActivationView = {"axes": [asdict(axis) for axis in axes], "input": source.shape}
    arrays = {}
    if isinstance(layer, window_geometry.CONVOLUTIONS):
        arrays["weights"] = window_geometry.get_filters(layer)[:count]
        if layer.use_bias:
            arrays["bias"] = np.asarray(layer.bias)[:count]
        depth = arrays["weights"].shape[1]
        activation = getattr(layer.activation, "__name__", "activation")
        window |= {"kind": "convolution", "activation": activation}
    else:
        depth = 1
        is_max = isinstance(layer, (*window_geometry.MAX_POOLS, *window_geometry.GLOBAL_MAX_POOLS))
        window["kind"] = "max" if is_max else "mean"
    # Output channel c reads `depth` input channels from (c // filters_per_group) * depth on.
    filters_per_group = channels * depth // len(source)
    input_channel_count = -(-count // filters_per_group) * depth
    arrays["patch"] = window_geometry.extract_patch(
        source[:input_channel_count], axes, start, cells
    )
    window |= {"depth": depth, "filtersPerGroup": filters_per_group}
    window["patch"] = arrays["patch"].shape
    return window, arrays


def _encode_filters(filters: Array) -> ActivationView:
    _, depth, height, width = filters.shape
    if height * width == 1:
        return {}
    if depth == 3:
        return {"filters": image_encoding.encode_rgb_filters(filters.transpose(0, 2, 3, 1))}
    strongest = np.square(filters).sum(axis=(2, 3)).argmax(axis=1)
    slices = filters[np.arange(len(filters)), strongest]
    return {"filters": image_encoding.encode_heatmaps(slices, 32), "sliced": depth > 1}


def _encode_activations(maps: Array, layout: str, detail: _DetailLevel) -> str:
    if layout == "maps":
        return image_encoding.encode_heatmaps(maps, detail.pixels)
    if layout == "series":
        return image_encoding.encode_heatmaps(maps[None, :, 0], 4 * detail.pixels)
    columns = _get_wrap_width(len(maps))
    padded = np.pad(maps.ravel(), (0, -len(maps) % columns))
    return image_encoding.encode_heatmaps(padded.reshape(1, -1, columns), columns)


def _get_wrap_width(length: int) -> int:
    """The row length for a wrapped vector: a power of two that gives a wide image."""
    return min(length, max(16, int(2 ** np.ceil(np.log2(2 * np.sqrt(length))))))


def _encode_float32(array: Array) -> str:
    return base64.b64encode(np.ascontiguousarray(array, "<f4").tobytes()).decode()
