"""The input and the result of a task's training."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

from convolt.data import Dataset, Samples
from convolt.data.dataset import Array
from convolt.errors import ConvoltError
from convolt.evaluation.metrics import SplitPredictions
from convolt.evaluation.sampling import RowSubset, sample_row_indices
from convolt.models.adapters import PIXEL_SCALE, FeatureScale, has_input_scaling, wrap_model
from convolt.training.checkpoint import EpochLog
from convolt.training.hyperparameters import Hyperparameters
from convolt.training.loop import TrainingStage
from convolt.training.model_selection import ModelSpec
from convolt.training.options import TrainingOptions
from convolt.utils.option_errors import format_option
from convolt.utils.progress import ProgressReporter

# Metrics on the training split only indicate overfitting, for which a sample is enough.
_MAX_EVALUATED_TRAINING_ROWS = 10_000


@dataclass(frozen=True)
class TrainingResult:
    model: keras.Model
    hyperparameters: Hyperparameters
    history: list[EpochLog]
    best_epoch: int
    settings: dict[str, Any] = field(default_factory=dict)  # the task's entries in run.json
    galleries: dict[str, Array] = field(default_factory=dict)  # for the report, by title
    cached_outputs: dict[str, Array] = field(default_factory=dict)
    """The model's outputs for the evaluated rows of each split, if training computed them."""


@dataclass(frozen=True)
class TrainingContext:
    dataset: Dataset
    model_spec: ModelSpec
    options: TrainingOptions
    checkpoint_directory: Path
    progress: ProgressReporter
    notes: list[str] = field(default_factory=list)  # the training's messages for run.json

    @property
    def splits(self) -> dict[str, Samples]:
        splits = {name: getattr(self.dataset, name) for name in ("train", "validation", "test")}
        return {name: samples for name, samples in splits.items() if samples}

    @property
    def has_images(self) -> bool:
        return self.dataset.preprocessor.kind == "images"

    def add_note(self, text: str) -> None:
        """Print `text` and keep it for run.json, such as the reason for an automatic choice."""
        self.notes.append(text)
        self.progress.log_info(text)

    def create_stage(self, name: str, hyperparameters: Hyperparameters) -> TrainingStage:
        path = self.checkpoint_directory / f"{name}.npz"
        return TrainingStage(name, hyperparameters, self.options.seed, path, self.progress)

    def get_evaluated_rows(self, split_name: str) -> NDArray[np.intp]:
        row_count = len(self.splits[split_name])
        max_count = _MAX_EVALUATED_TRAINING_ROWS if split_name == "train" else row_count
        return sample_row_indices(row_count, max_count)

    def get_evaluated_inputs(self, split_name: str) -> RowSubset:
        return RowSubset(self.splits[split_name].inputs, self.get_evaluated_rows(split_name))

    def build_predictions(self, split_name: str, outputs: Array) -> SplitPredictions:
        """Pair the evaluated rows of a labelled split with their `outputs`."""
        samples, inputs = self.splits[split_name], self.get_evaluated_inputs(split_name)
        names = [samples.names[row] for row in inputs.rows]
        return SplitPredictions(inputs, names, get_labels(samples)[inputs.rows], outputs)

    def build_network(self, output_count: int) -> keras.Model:
        """The selected network, adapted to the shape and the units of the data."""
        spec, preprocessor = self.model_spec, self.dataset.preprocessor
        assert spec.build
        shape = network_shape = preprocessor.shape
        if spec.family == "recurrent" and self.has_images:
            network_shape = (shape[0], shape[1] * shape[2])
        try:
            model = spec.build(network_shape, output_count)
        except ValueError as error:
            raise ConvoltError(
                f"{spec.name} does not accept inputs of shape {shape}. Use a larger "
                f"{format_option('image_size')}, or another {format_option('model')}."
            ) from error
        model = wrap_model(model, shape)
        if has_input_scaling(model):
            return model
        if spec.family == "custom":
            action = "divides pixels by 255" if self.has_images else "standardizes the inputs"
            self.add_note(f"The model has no scaling layer, so one was added that {action}.")
        return wrap_model(
            model, shape, before=[get_input_scale(preprocessor).build_standardization_layer()]
        )


def get_labels(samples: Samples) -> Array:
    assert samples.labels is not None
    return samples.labels


def get_input_scale(preprocessor: Any) -> FeatureScale:
    if preprocessor.kind == "images":
        return PIXEL_SCALE
    return FeatureScale(np.array(preprocessor.mean), np.array(preprocessor.std))
