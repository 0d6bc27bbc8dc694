"""Download and read pretrained weights, and normalize pixels as those weights expect."""

from collections.abc import Mapping
from pathlib import Path

import keras
import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from convolt.errors import ConvoltError

Array = NDArray[np.floating]
Checkpoint = Mapping[str, Array]

WEIGHTS_FILE = "model.safetensors"

# The checkpoint overwrites every weight. A random initializer would make JAX compile a generator
# for each shape, which takes seconds whenever the model is built or loaded.
ZERO_INIT = {"kernel_initializer": "zeros"}

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


def download_weights(repository: str, revision: str) -> Path:
    """The file's path in the hub's cache. A cached revision needs no network access."""
    import huggingface_hub

    try:
        return Path(huggingface_hub.hf_hub_download(repository, WEIGHTS_FILE, revision=revision))
    except Exception as error:
        # The hub client propagates its HTTP library's exceptions, which have no common base class.
        raise ConvoltError(
            f"The pretrained weights {repository} are not cached, and could not be "
            f"downloaded from the Hugging Face hub ({type(error).__name__}).\n"
            f"Connect once, or put their {WEIGHTS_FILE} in a directory and pass it to --weights, "
            "or train from scratch with --model cnn (less accurate on few photos)."
        ) from error


def load_checkpoint(location: Path) -> Checkpoint:
    """The tensors by name. Reading the safetensors format executes no code."""
    path = location / WEIGHTS_FILE if location.is_dir() else location
    try:
        return safetensors.numpy.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise ConvoltError(f"Cannot read pretrained weights from {path}: {error}") from error


def get_layer_tensor(checkpoint: Checkpoint, layer: keras.Layer, name: str) -> Array:
    """The tensor `name` of the PyTorch module that `layer` is named after, with - for dots."""
    return checkpoint[f"{layer.name.replace('-', '.')}.{name}"]


def build_imagenet_normalization() -> keras.Layer:
    """A layer that standardizes pixels in [0, 255] with ImageNet's channel statistics."""
    channels = list(zip(IMAGENET_MEAN, IMAGENET_STD, strict=True))
    return keras.layers.Rescaling(
        scale=[1 / (255 * std) for _, std in channels],
        offset=[-mean / std for mean, std in channels],
        name="standardise",
    )
