"""The built-in models, by the name that `--model` takes."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import keras

from convolt.errors import ConvoltError
from convolt.models.architectures import autoencoders, cnn, reference, series
from convolt.models.backbones import BACKBONES

ModelBuilder = Callable[[tuple[int, ...], int], keras.Model]
ModelFamily = Literal["classic", "modern", "table", "recurrent", "autoencoder", "rbm", "backbone"]


@dataclass(frozen=True)
class ReferenceHyperparameters:
    """The hyperparameters that a classic model's tutorial uses."""

    epochs: int
    batch_size: int
    optimizer: Literal["adam", "rmsprop"] = "adam"


@dataclass(frozen=True)
class ModelEntry:
    """`build` is None for the RBM and the backbones, which have no self-contained source."""

    family: ModelFamily
    summary: str
    build: ModelBuilder | None = None
    reference_hyperparameters: ReferenceHyperparameters | None = None

    @property
    def source(self) -> str:
        """A Python file for `--model` that builds the same network."""
        assert self.build is not None
        function = inspect.getsource(self.build).replace(f"def {self.build.__name__}", "def build")
        return f"import keras\nfrom keras import layers\n\n\n{function}"


def _create_entry(
    build: ModelBuilder,
    family: ModelFamily,
    hyperparameters: ReferenceHyperparameters | None = None,
) -> ModelEntry:
    return ModelEntry(family, inspect.getdoc(build) or "", build, hyperparameters)


ARCHITECTURES = {
    "cnn": _create_entry(cnn.build_cnn, "modern"),
    "mlp": _create_entry(reference.build_mlp, "classic", ReferenceHyperparameters(50, 32)),
    "cnn-16": _create_entry(reference.build_cnn_16, "classic", ReferenceHyperparameters(10, 200)),
    "cnn-16-8": _create_entry(
        reference.build_cnn_16_8, "classic", ReferenceHyperparameters(10, 200)
    ),
    "cnn-32-64": _create_entry(
        reference.build_cnn_32_64, "classic", ReferenceHyperparameters(12, 128)
    ),
    "cnn-64-32": _create_entry(
        reference.build_cnn_64_32, "classic", ReferenceHyperparameters(20, 64)
    ),
    "cnn-64-64": _create_entry(
        reference.build_cnn_64_64, "classic", ReferenceHyperparameters(25, 32)
    ),
    "photo": _create_entry(
        cnn.build_photo_cnn, "classic", ReferenceHyperparameters(15, 32, "rmsprop")
    ),
    "dense": _create_entry(series.build_dense, "table"),
    "rnn": _create_entry(series.build_rnn, "recurrent"),
    "lstm": _create_entry(series.build_lstm, "recurrent"),
    "gru": _create_entry(series.build_gru, "recurrent"),
    "autoencoder": _create_entry(autoencoders.build_autoencoder, "autoencoder"),
    "denoiser": _create_entry(autoencoders.build_denoiser, "autoencoder"),
}
MODELS = {
    **ARCHITECTURES,
    "rbm": ModelEntry("rbm", "A restricted Boltzmann machine, whose hidden units are features."),
    **{name: ModelEntry("backbone", backbone.summary) for name, backbone in BACKBONES.items()},
}


def get_model_entry(name: str) -> ModelEntry:
    if name not in MODELS:
        raise ConvoltError(
            f"There is no model called {name!r}. Give a .keras file, a .py file or one of: "
            f"{', '.join(MODELS)}."
        )
    return MODELS[name]
