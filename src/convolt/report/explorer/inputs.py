"""Convert the input of `inspect` to a batch for the model."""

import math
import os
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import layers

from convolt.data import DataFile, ImagePreprocessor
from convolt.data.images.decoding.decoder import UnreadableImageError
from convolt.data.images.decoding.headers import find_ignored_frames
from convolt.errors import ConvoltError
from convolt.models.adapters import has_channels_first_layer
from convolt.report.formatting import format_shape
from convolt.report.page import Array
from convolt.utils.logging import logger

Shape = tuple[int | None, ...]

# The image size for a model with dynamic spatial dimensions.
_DEFAULT_IMAGE_SIZE = 224
_SCALING_LAYERS = layers.Rescaling, layers.Normalization, layers.Lambda
_SCALING_OPERATIONS = {"Divide", "TrueDivide", "Multiply", "Subtract", "Add"}


def build_input_batch(model: Any, sample: Any) -> Any:
    """A batch that holds the sample, or zeros for None. Several inputs come as a list or a dict."""
    declared = _get_declared_inputs(model)
    if declared is None:
        if sample is None:
            raise ConvoltError(f"{model.name} does not know its input shape. Give it an input.")
        is_nested = isinstance(sample, dict | tuple)
        return keras.tree.map_structure(_build_batch, sample) if is_nested else _build_batch(sample)
    if not keras.tree.is_nested(declared):
        return _build_batch(sample, declared)
    if sample is None:
        return keras.tree.map_structure(lambda shape: _build_batch(None, shape), declared)
    if isinstance(declared, dict) and isinstance(sample, dict) and declared.keys() == sample.keys():
        return {name: _build_batch(sample[name], tensor) for name, tensor in declared.items()}
    if isinstance(sample, list | tuple) and len(sample) == len(declared):
        pairs = zip(sample, keras.tree.flatten(declared), strict=True)
        return keras.tree.pack_sequence_as(declared, [_build_batch(*pair) for pair in pairs])
    names = ", ".join(tensor.name for tensor in keras.tree.flatten(declared))
    raise ConvoltError(
        f"{model.name} takes several inputs ({names}). "
        "Give convolt.inspect a list or a dict with one array for each."
    )


def read_model_input(
    model: Any, path: str | os.PathLike[str], pixel_max: float | None
) -> tuple[Array, str]:
    """Read an image at the model's input size. Also return a note on its pixel range."""
    declared = _get_declared_inputs(model)
    shape: Any = declared.shape[1:] if isinstance(declared, keras.KerasTensor) else ()
    channels_first = has_channels_first_layer(model)
    if len(shape) == 1 and shape[0] and math.isqrt(shape[0]) ** 2 == shape[0]:
        height = width = math.isqrt(shape[0])
        channels = 1
    elif len(shape) == 2:
        (height, width), channels = shape, 1
    elif len(shape) == 3 and shape[0 if channels_first else 2] in (1, 3):
        height, width, channels = (*shape[1:], shape[0]) if channels_first else shape
    else:
        raise ConvoltError(
            f"{model.name} does not take one greyscale or RGB image. "
            "Give convolt.inspect its input as an array."
        )
    pixels = read_image(
        path,
        ImagePreprocessor(height or _DEFAULT_IMAGE_SIZE, width or _DEFAULT_IMAGE_SIZE, channels),
    )
    note = "as requested"
    if pixel_max is None:
        pixel_max, note = _infer_pixel_max(model)
    pixels = np.moveaxis(pixels, -1, 0) if channels_first else pixels
    scaled = pixels.astype(np.float32) * (pixel_max / 255)
    return (
        scaled.reshape([length or _DEFAULT_IMAGE_SIZE for length in shape]),
        f"The pixel range is 0 to {pixel_max:g}, {note}.",
    )


def read_image(path: str | os.PathLike[str], preprocessor: ImagePreprocessor) -> Array:
    file = DataFile.from_path(path)
    for note in find_ignored_frames([file]):
        logger.warning(note)
    try:
        return preprocessor.read_file(file)
    except UnreadableImageError as error:
        raise ConvoltError(f"Cannot read {os.fspath(path)}: {error}.") from None


def _infer_pixel_max(model: Any) -> tuple[float, str]:
    """Infer the pixel range from the first layers, because a model file does not store it."""
    hint = "(--pixel-max sets another range)"
    for layer in _iterate_operations(model):
        if isinstance(layer, _SCALING_LAYERS) or type(layer).__name__ in _SCALING_OPERATIONS:
            return 255, f"because the model scales them itself {hint}"
        if weights := getattr(layer, "weights", None):
            if not (np.asarray(weights[0]) % 1).any():
                break
            return 1, f"as is usual for a model that does not scale them itself {hint}"
    return 255, f"because the model has no learned filter that expects less {hint}"


def _iterate_operations(model: Any) -> Iterator[Any]:
    for layer in getattr(model, "operations", None) or model.layers:
        yield from _iterate_operations(layer) if isinstance(layer, keras.Model) else [layer]


def _get_declared_inputs(model: Any) -> Any:
    """The model's input tensors in their structure, or None if it declares none."""
    if getattr(model, "inputs", None):
        return model.inputs[0] if len(model.inputs) == 1 else model.input
    shape = (model.get_build_config() or {}).get("input_shape")
    if isinstance(shape, list | tuple) and all(isinstance(n, int | None) for n in shape):
        return keras.KerasTensor((None, *shape[1:]))
    return None


def _build_batch(sample: Any, tensor: Any = None) -> Array:
    size, *expected_shape = tensor.shape if tensor is not None else (1, *np.shape(sample))
    shape_text = format_shape(tuple(length or "any" for length in expected_shape))
    if sample is None and None in expected_shape:
        raise ConvoltError(f"The model takes inputs of any size ({shape_text}). Give it an image.")
    try:
        dtype = "float32" if tensor is None else tensor.dtype
        array = np.zeros(expected_shape, dtype) if sample is None else np.asarray(sample, dtype)
    except (TypeError, ValueError) as error:
        raise ConvoltError(f"The input must be an array of numbers: {error}") from None
    # The sample itself, a grey image with no channel axis, or a batch of one.
    for candidate in (array, array[..., None], *(array if array.shape[:1] == (1,) else ())):
        if _is_compatible_shape(candidate.shape, tuple(expected_shape)):
            return np.repeat(candidate[None], size or 1, axis=0)
    raise ConvoltError(
        f"The model takes one input of shape {shape_text}, but got {format_shape(array.shape)}."
    )


def _is_compatible_shape(shape: tuple[int, ...], expected_shape: Shape) -> bool:
    return len(shape) == len(expected_shape) and all(
        length in (None, actual) for actual, length in zip(shape, expected_shape, strict=True)
    )
