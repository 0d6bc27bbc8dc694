"""Horizontal flips, which preserve some labels (a shirt) and change others (b becomes d)."""

from dataclasses import replace

import keras

from convolt.evaluation.sampling import RowSubset, sample_row_indices
from convolt.models.architectures.cnn import build_cnn
from convolt.training.context import TrainingContext, get_labels
from convolt.training.hyperparameters import Hyperparameters
from convolt.training.loop import ObjectiveBuilder, fit_model
from convolt.utils.progress import ProgressReporter

# Few rows and many epochs: like the full training, a trial must reach the overfitting regime.
_TRIAL_ROW_COUNT, _TRIAL_EPOCHS = 2000, 30


def add_flip_averaging(
    model: keras.Model, context: TrainingContext, hyperparameters: Hyperparameters
) -> keras.Model:
    """Test-time augmentation: a `cnn` trained with flips at best effort averages both views."""
    if not (_is_best_effort_cnn(context) and "mirror" in hyperparameters.augmentations):
        return model
    shape, (*hidden_layers, output_layer) = model.input_shape[1:], model.layers
    features = keras.Sequential([keras.Input(shape), *hidden_layers], name="features")
    images = keras.Input(shape)
    # The unflipped view is last, because the report explains a layer's last call.
    views = [features(keras.ops.flip(images, axis=2)), features(images)]
    average = keras.Model(images, keras.layers.Average()(views), name="both_views")
    return keras.Sequential([keras.Input(shape), average, output_layer], name=model.name)


def select_flip_augmentation(
    context: TrainingContext, hyperparameters: Hyperparameters, build_objective: ObjectiveBuilder
) -> Hyperparameters:
    """At best effort, add flips if they lower the validation loss of a small trial network."""
    dataset, options = context.dataset, context.options
    has_default_augmentations = options.augment is None and hyperparameters.augmentations
    if not (_is_best_effort_cnn(context) and has_default_augmentations and dataset.validation):
        return hyperparameters
    context.progress.log_info("Training a small network with and without horizontal flips.")
    rows = sample_row_indices(len(dataset.train), _TRIAL_ROW_COUNT)
    objective = build_objective(get_labels(dataset.train)[rows], dataset.validation.inputs)

    def run_trial(name: str, candidate: Hyperparameters) -> float:
        keras.utils.set_random_seed(options.seed)
        model = build_cnn(dataset.preprocessor.shape, len(dataset.classes), width=16)
        stage = context.create_stage(name, replace(candidate, epochs=_TRIAL_EPOCHS, batch_size=64))
        stage = replace(stage, progress=ProgressReporter(quiet=True))
        fit_model(model, RowSubset(dataset.train.inputs, rows), objective, stage)
        return objective.validate_model(add_flip_averaging(model, context, candidate))["loss"]

    with_flips = replace(hyperparameters, augmentations=(*hyperparameters.augmentations, "mirror"))
    baseline_loss = run_trial("trial-plain", hyperparameters)
    flip_loss = run_trial("trial-mirror", with_flips)
    is_improvement = flip_loss < baseline_loss
    context.add_note(
        f"Horizontal flips are {'enabled' if is_improvement else 'disabled'}: in a trial the "
        f"validation loss was {flip_loss:.3f} with flips and {baseline_loss:.3f} without."
    )
    keras.utils.set_random_seed(options.seed)
    return with_flips if is_improvement else hyperparameters


def _is_best_effort_cnn(context: TrainingContext) -> bool:
    return context.model_spec.family == "modern" and context.options.effort == "best"
