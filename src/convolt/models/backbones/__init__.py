"""Pretrained image feature extractors, reimplemented with built-in Keras layers."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import keras

from convolt.errors import ConvoltError
from convolt.models.backbones import dinov2, mobilenet
from convolt.models.backbones.weights import Array, Checkpoint, download_weights, load_checkpoint

__all__ = ["BACKBONES", "Backbone", "load_backbone", "load_features"]

MIN_IMAGE_SIZE = 32


@dataclass(frozen=True)
class Backbone:
    """An architecture and the location of its pretrained weights.

    `build(image_size)` returns the model without those weights, and
    `convert_weights(layer, checkpoint)` returns one layer's weights in Keras's layout.
    """

    summary: str
    repository: str
    revision: str
    build: Callable[[int], keras.Model]
    convert_weights: Callable[[keras.Layer, Checkpoint], list[Array]]
    feature_layers: tuple[str, ...] = ()
    """Layers whose outputs transfer to a new task better than the last layer's."""


BACKBONES = {
    "mobilenet-v3": Backbone(
        "MobileNetV3-Large, pretrained on ImageNet: the fast backbone for photos",
        "timm/mobilenetv3_large_100.ra_in1k",
        "96f46a1c52932f27492dff66c72378eb99b443a7",
        mobilenet.build_model,
        mobilenet.convert_weights,
        # The last layer is specialized to ImageNet's classes. These encode textures and parts.
        feature_layers=("pool", "blocks-5-0-se-pool"),
    ),
    "dinov2-small": Backbone(
        "DINOv2 ViT-S/14, pretrained without labels: the accurate backbone for photos",
        "facebook/dinov2-small",
        "ed25f3a31f01632728cabb09d1542f84ab7b0056",
        dinov2.build_model,
        dinov2.convert_weights,
    ),
}


def load_backbone(name: str, image_size: int = 224, weights: Path | None = None) -> keras.Model:
    """A trainable model that maps square RGB images in [0, 255] to feature vectors.

    `weights` is a `model.safetensors` file or its directory. By default, the file is downloaded
    from the Hugging Face hub and cached.
    """
    if name not in BACKBONES:
        raise ConvoltError(f"There is no backbone {name!r}. Choose from {', '.join(BACKBONES)}.")
    if image_size < MIN_IMAGE_SIZE:
        raise ConvoltError(
            f"{name} requires an image size of at least {MIN_IMAGE_SIZE} pixels, not {image_size}."
        )
    backbone = BACKBONES[name]
    checkpoint = load_checkpoint(
        weights or download_weights(backbone.repository, backbone.revision)
    )
    model = backbone.build(image_size)
    for layer in model.layers:
        if layer.weights:
            try:
                layer.set_weights(backbone.convert_weights(layer, checkpoint))
            except (KeyError, ValueError) as error:
                raise ConvoltError(
                    f"{weights} does not contain the weights of {name}: no tensor matches layer "
                    f"{layer.name}. They are published as {backbone.repository}."
                ) from error
    return model


def load_features(name: str, image_size: int = 224, weights: Path | None = None) -> keras.Model:
    """Like `load_backbone`, but the model outputs the features that `convolt train` uses."""
    model = load_backbone(name, image_size, weights)
    features = [
        keras.layers.Flatten()(model.get_layer(layer_name).output)
        for layer_name in BACKBONES[name].feature_layers
    ]
    if not features:
        return model
    return keras.Model(model.input, keras.layers.Concatenate()(features), name=model.name)
