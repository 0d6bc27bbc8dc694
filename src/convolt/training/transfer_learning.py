"""Transfer learning: cache a backbone's features, train a head, and optionally fine-tune."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers

from convolt.data import ArrayLike
from convolt.data.dataset import Array
from convolt.evaluation.inference import iterate_output_batches
from convolt.evaluation.sampling import sample_row_indices
from convolt.training.augmentation import augment_images
from convolt.training.checkpoint import EpochLog
from convolt.training.context import TrainingContext, get_labels
from convolt.training.hyperparameters import Hyperparameters
from convolt.training.loop import Objective, ObjectiveBuilder, find_best_epoch, fit_model
from convolt.training.options import Augmentation
from convolt.utils.atomic_write import write_atomically

# An epoch of fine-tuning costs about two forward passes, which is too slow for other backbones.
_FINE_TUNED_BACKBONES = ("mobilenet-v3",)
_FINE_TUNING_HYPERPARAMETERS = Hyperparameters(
    6, 16, 3e-4, one_cycle=True, weight_decay=0.05, augmentations=("shift", "mirror")
)


def train_with_backbone(
    context: TrainingContext, hyperparameters: Hyperparameters, build_objective: ObjectiveBuilder
) -> tuple[keras.Model, keras.Model, dict[str, ArrayLike], list[EpochLog]]:
    """Return the model, a submodel with its inputs by split, and the history.

    The submodel gives the model's outputs. It is the head alone if the cached features are valid.
    """
    dataset, spec, options = context.dataset, context.model_spec, context.options
    shape, labels = dataset.preprocessor.shape, get_labels(dataset.train)
    assert spec.build
    backbone = spec.build(shape, len(dataset.classes))
    images = {name: samples.inputs for name, samples in context.splits.items()}
    # Cached features are the same in every epoch, so each image gets one augmented copy.
    augmented = _AugmentedImages(images["train"], hyperparameters.augmentations, options.seed)
    features = {
        name: _extract_features(context, backbone, name, inputs)
        for name, inputs in (images | {"train": augmented}).items()
    }

    head = _build_head(features["train"], len(dataset.classes))
    objective = build_objective(np.resize(labels, len(augmented)), features.get("validation"))
    stage = context.create_stage("head", replace(hyperparameters, augmentations=()))
    history = fit_model(head, features["train"], objective, stage)
    model = keras.Sequential([keras.Input(shape), backbone, *head.layers])
    if options.effort != "best" or spec.name not in _FINE_TUNED_BACKBONES:
        return model, head, features, history

    head_epochs, frozen_weights = len(history), model.get_weights()
    objective = build_objective(labels, images.get("validation"))
    history = history + _fine_tune_backbone(context, model, objective)
    if find_best_epoch(history, objective) > head_epochs:
        return model, model, images, history
    context.add_note("Fine-tuning did not improve on the frozen backbone, and was reverted.")
    model.set_weights(frozen_weights)
    return model, head, features, history


def _build_head(features: ArrayLike, class_count: int) -> keras.Model:
    sample = features[sample_row_indices(len(features), 2000)]
    # One standard deviation for all features, so that nearly constant ones are not amplified.
    mean = sample.mean(axis=0)
    std = float((sample - mean).std()) or 1.0
    return keras.Sequential(
        [
            keras.Input(features.shape[1:]),
            layers.Rescaling(1 / std, (-mean / std).tolist()),
            layers.Dropout(0.2),
            # Measured at over one percentage point better than a linear head, at negligible cost.
            layers.Dense(512, activation="relu"),
            layers.Dropout(0.2),
            layers.Dense(class_count, activation="softmax", kernel_initializer="zeros"),
        ]
    )


def _fine_tune_backbone(
    context: TrainingContext, model: keras.Model, objective: Objective
) -> list[EpochLog]:
    """Train the second half of the backbone. Early layers have generic features, such as edges."""
    context.progress.log_info("Fine-tuning the backbone.")
    backbone = model.layers[0]
    backbone.trainable = True
    for index, layer in enumerate(backbone.layers):
        is_batch_norm = isinstance(layer, layers.BatchNormalization)
        layer.trainable = index >= len(backbone.layers) // 2 and not is_batch_norm
    hyperparameters = _FINE_TUNING_HYPERPARAMETERS
    if (augmentations := context.options.parse_augmentations()) is not None:
        hyperparameters = replace(hyperparameters, augmentations=augmentations)
    stage = context.create_stage("fine-tune", hyperparameters)
    return fit_model(model, context.dataset.train.inputs, objective, stage)


def _extract_features(
    context: TrainingContext, backbone: keras.Model, split_name: str, images: ArrayLike
) -> ArrayLike:
    """The backbone's outputs, cached in the checkpoint directory."""
    path = context.checkpoint_directory / f"features-{split_name}.npy"
    shape = (len(images), backbone.output_shape[-1])
    if not path.exists():
        model_name = context.model_spec.name
        context.progress.log_info(f"Running {model_name} on {len(images):,} {split_name} images.")
        header = {"descr": "<f4", "fortran_order": False, "shape": shape}
        with (
            write_atomically(path) as temporary_path,
            temporary_path.open("wb") as file,
            context.progress.show_bar("Features", len(images)) as update_progress,
        ):
            np.lib.format.write_array_header_1_0(file, header)
            row_count = 0
            for batch in iterate_output_batches(backbone, images):
                file.write(batch.astype("<f4").tobytes())
                update_progress(row_count := row_count + len(batch))
    return _MappedFeatures(path, shape)


@dataclass(frozen=True)
class _MappedFeatures:
    """An array that is memory-mapped for each read, so that resident memory stays bounded."""

    path: Path
    shape: tuple[int, ...]

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> Array:
        return np.array(np.load(self.path, mmap_mode="r")[rows])


@dataclass(frozen=True)
class _AugmentedImages:
    """`images`, followed by an augmented copy of each if there are any `augmentations`."""

    images: ArrayLike
    augmentations: tuple[Augmentation, ...]
    seed: int

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self.images.shape[1:]

    def __len__(self) -> int:
        return len(self.images) * (2 if self.augmentations else 1)

    def __getitem__(self, rows: Any) -> Array:
        is_copy, source_rows = np.divmod(np.arange(len(self))[rows], len(self.images))
        images = self.images[source_rows]
        if not is_copy.any():
            return images
        random = np.random.default_rng((self.seed, source_rows[0]))
        augmented = augment_images(images, self.augmentations, random)
        return np.where(is_copy[:, None, None, None], augmented, images)
