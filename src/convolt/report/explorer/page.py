"""Assemble the layer explorer's page."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import keras
import numpy as np

from convolt.errors import ConvoltError
from convolt.report import image_encoding
from convolt.report.explorer import inputs, layer_costs
from convolt.report.explorer.activation_views import build_views, convert_to_feature_maps
from convolt.report.explorer.layer_table import LayerRow, build_layer_rows
from convolt.report.layer_tracing import LayerCall, trace_layer_calls
from convolt.report.page import Array, Page, render_template

_MAX_PAGE_BYTES = 9_000_000
# The size of a layer's markup and text, in addition to its view.
_TEXT_BYTES_PER_LAYER = 4_000
_MAX_LISTED_CLASSES = 10


@dataclass(frozen=True)
class ExplorerPage(Page):
    """The explorer's page, and the table that it shows."""

    layers: list[LayerRow] = field(repr=False)
    parameters: int
    multiplications: int
    notes: list[str]


def inspect(
    model: Any,
    image: Any = None,
    classes: Sequence[str] | None = None,
    *,
    pixel_max: float | None = None,
    title: str | None = None,
    notes: Sequence[str] = (),
) -> ExplorerPage:
    """Trace one input through a Keras model, layer by layer.

    `image` is an array, used unchanged, or the path of an image file, which is resized and scaled
    to 0..`pixel_max`. Without one, the page shows the layers and their filters, and no data.
    `classes` names the outputs. The result displays itself in a notebook; `.save(path)` writes it.
    """
    if not isinstance(model, keras.Model):
        raise ConvoltError(f"inspect() takes a Keras model, but got a {type(model).__name__}.")
    notes = list(notes)
    if isinstance(image, str | os.PathLike):
        image, note = inputs.read_model_input(model, image, pixel_max)
        notes.append(note)
    batch = inputs.build_input_batch(model, image)
    if not model.built:
        model(batch)
    calls = trace_layer_calls(model, batch)
    if not calls:
        raise ConvoltError(f"{model.name} calls no Keras layer, so there is nothing to trace.")

    has_data = image is not None
    channels_first = layer_costs.has_channels_first(calls)
    rows = build_layer_rows(model, batch, calls)
    budget = _MAX_PAGE_BYTES - _TEXT_BYTES_PER_LAYER * len(calls)
    parameters = layer_costs.count_parameters(model.weights)
    multiplications = sum(row.multiplications or 0 for row in rows)
    sample = convert_to_feature_maps(jax.tree.leaves(batch)[0][0], channels_first)
    html = render_template(
        "explorer.html",
        title=title or model.name,
        rows=rows,
        views=build_views(calls, channels_first, has_data, budget),
        palette=image_encoding.PALETTE.tolist(),
        classes=[] if classes is None else list(map(str, classes)),
        parameters=parameters,
        multiplications=multiplications,
        notes=notes,
        has_data=has_data,
        input_shape=jax.tree.leaves(batch)[0].shape[1:],
        input_image=_encode_input(sample) if has_data else None,
        probabilities=_get_top_probabilities(calls[-1], classes) if has_data else [],
    )
    return ExplorerPage(html, rows, parameters, multiplications, notes)


def _encode_input(maps: Array) -> str:
    pixels = np.moveaxis(maps, 0, -1)
    if image_encoding.is_image_shape(pixels.shape) and len(pixels) > 1:
        return image_encoding.encode_image(image_encoding.rescale_to_pixels(pixels), 320)
    return image_encoding.encode_heatmaps(maps[None, :, 0] if len(pixels) == 1 else maps[:1], 320)


def _get_top_probabilities(
    last: LayerCall, classes: Sequence[str] | None
) -> list[tuple[str, float]]:
    """The most probable classes, if the model outputs probabilities or `classes` is given."""
    output = last.outputs[0]
    activation = getattr(getattr(last.layer, "activation", None), "__name__", "")
    if output.ndim != 1 or not np.isfinite(output).all():
        return []
    if activation == "sigmoid" and len(output) == 1:
        output = np.array([1 - output[0], output[0]])
    if classes is not None and len(classes) != len(output):
        raise ConvoltError(f"The model has {len(output)} classes, but got {len(classes)} names.")
    if activation != "sigmoid" and not (output.min() >= 0 and abs(output.sum() - 1) < 1e-3):
        if classes is None:
            return []
        output = np.asarray(jax.nn.softmax(output))
    names = [f"class {index}" for index in range(len(output))] if classes is None else classes
    top_indices = np.argsort(-output, kind="stable")[:_MAX_LISTED_CLASSES]
    return [(str(names[index]), float(output[index])) for index in top_indices]
