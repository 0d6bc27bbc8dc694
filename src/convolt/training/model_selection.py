"""Selection of the model and the image size, before any image is decoded."""

import os
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import keras

from convolt.data import DataSource, ImageSource
from convolt.errors import ConvoltError
from convolt.models.adapters import convert_to_channels_last, get_input_shape
from convolt.models.backbones import load_features
from convolt.models.loading import load_builder
from convolt.models.registry import (
    ModelBuilder,
    ModelFamily,
    ReferenceHyperparameters,
    get_model_entry,
)
from convolt.runs import open_model
from convolt.training.options import Effort, TrainingOptions
from convolt.utils.option_errors import format_option

# Smaller images have too little detail for a pretrained network, and train quickly from scratch.
_MIN_BACKBONE_IMAGE_SIZE = 96
_CNN_ARGUMENTS = {
    "quick": {"width": 16},
    "normal": {"width": 32},
    "best": {"width": 64, "stem": 32},
}
_DEFAULT_BACKBONES = {"quick": "mobilenet-v3", "normal": "mobilenet-v3", "best": "dinov2-small"}
_BACKBONE_IMAGE_SIZES = {"quick": 160, "normal": 224, "best": 224}


@dataclass(frozen=True)
class ModelSpec:
    name: str
    family: ModelFamily | Literal["custom"]
    build: ModelBuilder | None = None
    reference_hyperparameters: ReferenceHyperparameters | None = None
    file: Path | None = None
    image_size: tuple[int, int] | None = None
    channels: int | None = None


def get_requested_model_spec(options: TrainingOptions) -> ModelSpec | None:
    """The model that `options.model` names, if it is set."""
    model = options.model
    if model is None:
        return None
    if isinstance(model, keras.Model):
        return _create_custom_spec(model, "own", None)  # The name is stored in run.json.
    if not isinstance(model, str | os.PathLike):
        raise ConvoltError(f"model must be a name, a file or a Keras model, not {model!r}.")
    path = Path(model)
    if path.suffix.lower() == ".py":
        return ModelSpec(path.name, "custom", load_builder(path), file=path)
    if path.suffix.lower() == ".keras":
        return _create_custom_spec(open_model(path, options.trust), path.name, path)
    return get_builtin_spec(str(model).lower(), options.effort)


def resolve_model_spec(
    requested: ModelSpec | None, source: DataSource, options: TrainingOptions
) -> tuple[ModelSpec, str | None]:
    """The model for `source`, and a note if it was selected automatically."""
    if requested is None:
        name, reason = _select_default_model(source, options.effort)
        spec = get_builtin_spec(name, options.effort)
        note = f"Chose {name}: {reason}. --model overrides this."
    elif requested.name == "mlp" and source.kind != "images":
        spec = get_builtin_spec("dense", options.effort)
        note = "For data other than images, mlp means dense."
    else:
        spec, note = requested, None
    if options.weights and spec.family != "backbone":
        raise ConvoltError(
            f"{format_option('weights')} requires a pretrained backbone, not {spec.name}."
        )
    if isinstance(source, ImageSource):
        size = options.parse_image_size() or spec.image_size
        spec = replace(spec, image_size=size or _select_image_size(spec, source, options.effort))
        return _load_backbone(spec, options.weights) if spec.family == "backbone" else spec, note
    if spec.family in ("classic", "modern", "backbone"):
        raise ConvoltError(
            f"{spec.name} is a model for images, and this data is not images. "
            f"Omit {format_option('model')}, or choose dense, rnn, lstm or gru."
        )
    if options.image_size or options.parse_augmentations():
        raise ConvoltError(
            f"{format_option('image_size')} and {format_option('augment')} require image data."
        )
    return replace(spec, image_size=None, channels=None), note


def get_builtin_spec(name: str, effort: Effort) -> ModelSpec:
    entry = get_model_entry(name)
    if entry.family == "backbone":
        return ModelSpec(name, entry.family, channels=3)
    if name == "cnn":
        build: Any = entry.build
        return ModelSpec(name, entry.family, partial(build, **_CNN_ARGUMENTS[effort]))
    return ModelSpec(name, entry.family, entry.build, entry.reference_hyperparameters)


def _create_custom_spec(model: keras.Model, name: str, file: Path | None) -> ModelSpec:
    """The input shape of an existing model, if it has one, sets the image size and channels."""
    model = convert_to_channels_last(model)
    spec = ModelSpec(name, "custom", lambda input_shape, classes: model, file=file)
    match get_input_shape(model):
        case (int(height), int(width), int(channels)):
            return replace(spec, image_size=(height, width), channels=channels)
        case (None, None, int(channels)):
            return replace(spec, channels=channels)
        case (int(height), int(width)):
            return replace(spec, image_size=(height, width), channels=1)
    return spec


def _load_backbone(spec: ModelSpec, weights: str | Path | None) -> ModelSpec:
    """Load the weights now, so that a failure is reported before minutes of image decoding."""
    assert spec.image_size
    height, width = spec.image_size
    if height != width:
        raise ConvoltError(
            f"{spec.name} requires a square {format_option('image_size')}, not {height}x{width}."
        )
    backbone = load_features(spec.name, height, Path(weights) if weights else None)
    return replace(spec, build=lambda input_shape, classes: backbone)


def _select_default_model(source: DataSource, effort: Effort) -> tuple[str, str]:
    """The model's name and the reason for it."""
    if source.kind == "table":
        return "dense", "the data is a table"
    if not isinstance(source, ImageSource):
        return "gru", "the data is sequences"
    height, width = source.size
    if min(height, width) < _MIN_BACKBONE_IMAGE_SIZE:
        return "cnn", f"{height}x{width} images are small enough to train from scratch"
    reason = f"images of about {height}x{width} benefit from a pretrained network"
    return _DEFAULT_BACKBONES[effort], reason


def _select_image_size(spec: ModelSpec, source: ImageSource, effort: Effort) -> tuple[int, int]:
    if spec.family == "backbone":
        return _BACKBONE_IMAGE_SIZES[effort], _BACKBONE_IMAGE_SIZES[effort]
    if spec.name == "photo":
        return 150, 150
    height, width = source.size
    max_size = 150 if spec.family == "custom" else _MIN_BACKBONE_IMAGE_SIZE
    factor = min(1, max_size / max(height, width))
    return max(1, round(height * factor)), max(1, round(width * factor))
