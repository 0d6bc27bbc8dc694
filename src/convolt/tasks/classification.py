"""Classification: class weights, selection of the best epoch, and temperature scaling."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import keras
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from convolt.data import ArrayLike, Dataset, Preprocessor, TargetType
from convolt.data.dataset import Array
from convolt.evaluation.inference import run_model
from convolt.evaluation.kaggle_submission import KaggleSubmission
from convolt.evaluation.metrics import (
    Metrics,
    SplitPredictions,
    compute_classification_metrics,
    compute_log_losses,
    find_minority_class,
)
from convolt.evaluation.prediction_writers import (
    LOW_CONFIDENCE_LABEL,
    FileSorter,
    OutputBatches,
    generate_frame_rows,
    write_csv,
)
from convolt.evaluation.sampling import RowSubset
from convolt.models.adapters import convert_to_classifier
from convolt.tasks.base import (
    EvaluationData,
    ModelEvaluation,
    PredictionOptions,
    Task,
    compute_column_importance,
)
from convolt.training.batch_loader import TrainingBatch
from convolt.training.checkpoint import EpochLog
from convolt.training.context import TrainingContext, TrainingResult, get_labels
from convolt.training.default_hyperparameters import resolve_hyperparameters
from convolt.training.flip_augmentation import add_flip_averaging, select_flip_augmentation
from convolt.training.loop import Objective, find_best_epoch, fit_model
from convolt.training.temperature_scaling import (
    apply_temperature,
    fit_temperature,
    fold_temperature,
)
from convolt.training.transfer_learning import train_with_backbone

# Classes are imbalanced when the largest is this many times the size of the smallest.
_IMBALANCE_RATIO = 3
_POSITIVE_CLASS_KEY = "sought_class"  # in the `settings` of run.json


class ClassificationTask(Task):
    name = "classify"
    target_type = TargetType.CATEGORICAL
    supported_options = ("top", "min_confidence", "sort_into", "like")

    def train_model(self, context: TrainingContext) -> TrainingResult:
        dataset, spec = context.dataset, context.model_spec
        class_count = len(dataset.classes)
        hyperparameters = resolve_hyperparameters(context.options, spec, len(dataset.train))
        weights, smoothing = _select_class_weights(context), hyperparameters.label_smoothing
        build_objective = partial(_build_objective, dataset, weights, smoothing)
        inputs = {name: samples.inputs for name, samples in context.splits.items()}
        objective = build_objective(get_labels(dataset.train), inputs.get("validation"))

        if spec.family == "backbone":
            model, submodel, inputs, history = train_with_backbone(
                context, hyperparameters, build_objective
            )
        else:
            hyperparameters = select_flip_augmentation(context, hyperparameters, build_objective)
            network = convert_to_classifier(context.build_network(class_count), class_count)
            stage = context.create_stage("train", hyperparameters)
            history = fit_model(network, inputs["train"], objective, stage)
            model = submodel = add_flip_averaging(network, context, hyperparameters)

        # Computed here, because calibration needs them and a backbone's features are cached.
        outputs = {
            name: run_model(submodel, RowSubset(rows, context.get_evaluated_rows(name)))
            for name, rows in inputs.items()
        }
        temperature = 1.0
        if dataset.validation:
            temperature = fit_temperature(outputs["validation"], get_labels(dataset.validation))
            model = fold_temperature(model, temperature)
        outputs = {name: apply_temperature(values, temperature) for name, values in outputs.items()}
        settings: dict[str, Any] = {"temperature": round(temperature, 4)}
        if class_count == 2:
            settings[_POSITIVE_CLASS_KEY] = index = choose_positive_class(dataset)
            context.add_note(f"Recall and average precision are of {dataset.classes[index]}.")
        best_epoch = find_best_epoch(history, objective)
        return TrainingResult(
            model, hyperparameters, history, best_epoch, settings, cached_outputs=outputs
        )

    def evaluate_model(self, context: TrainingContext, result: TrainingResult) -> ModelEvaluation:
        splits = {
            name: context.build_predictions(name, outputs)
            for name, outputs in result.cached_outputs.items()
        }
        positive_class = result.settings.get(_POSITIVE_CLASS_KEY)
        metrics = {
            name: compute_classification_metrics(split.outputs, split.targets, positive_class)
            for name, split in splits.items()
        }

        def compute_balanced_accuracy(outputs: Array, labels: Array) -> float:
            return compute_classification_metrics(outputs, labels)["balanced_accuracy"]

        importance = compute_column_importance(
            context, result.model, splits, compute_balanced_accuracy
        )
        return ModelEvaluation(splits, metrics, importance)

    def select_example_rows(self, split: SplitPredictions) -> NDArray[np.intp]:
        """One row of each class."""
        return np.unique(split.targets, return_index=True)[1]

    def compute_metrics(
        self,
        model: keras.Model,
        preprocessor: Preprocessor,
        settings: Mapping[str, Any],
        data: EvaluationData,
    ) -> Metrics:
        samples = data.read_labelled_samples()
        return compute_classification_metrics(
            run_model(model, samples.inputs), get_labels(samples), settings.get(_POSITIVE_CLASS_KEY)
        )

    def collect_predictions(
        self, batches: OutputBatches, classes: Sequence[str], options: PredictionOptions
    ) -> pd.DataFrame:
        return pd.concat(_generate_frames(batches, classes, options), ignore_index=True)

    def write_predictions(
        self,
        batches: OutputBatches,
        classes: Sequence[str],
        preprocessor: Preprocessor,
        options: PredictionOptions,
    ) -> None:
        if options.like:
            rows = KaggleSubmission(options.like, classes).generate_rows(batches)
        else:
            rows = generate_frame_rows(_generate_frames(batches, classes, options))
        write_csv(rows, options.out, options.protected_paths)


TASK = ClassificationTask()


def choose_positive_class(dataset: Dataset) -> int:
    """The class whose recall is reported for all splits: the minority class of the given data."""
    if dataset.original_labels is not None:
        return find_minority_class(dataset.original_labels)
    # The validation split has no synthetic rows.
    return find_minority_class(get_labels(dataset.validation or dataset.train))


def compute_class_weights(labels: Array, class_count: int) -> NDArray[np.float32] | None:
    """The loss weight of each class, with a mean of 1 over `labels`; None for balanced classes.

    The square root is a compromise. With inverse-frequency weights, a few rare rows dominate every
    step, and the minority class gets many false positives.
    """
    counts = np.maximum(1, np.bincount(labels, minlength=class_count))
    if counts.max() < _IMBALANCE_RATIO * counts.min():
        return None
    weights = counts**-0.5
    return np.asarray(weights / weights[labels].mean(), np.float32)


def _select_class_weights(context: TrainingContext) -> NDArray[np.float32] | None:
    weights = compute_class_weights(get_labels(context.dataset.train), len(context.dataset.classes))
    if weights is None:
        return None
    if context.model_spec.family == "table":
        # On tables, class weights were measured to worsen the ranking of the minority class.
        context.add_note("The classes are imbalanced. If recall is low, try `convolt balance`.")
        return None
    context.add_note("The classes are imbalanced, so the loss uses class weights.")
    return weights


def _build_objective(
    dataset: Dataset,
    class_weights: NDArray[np.float32] | None,
    label_smoothing: float,
    labels: Array,
    validation_inputs: ArrayLike | None,
) -> Objective:
    """`validation_inputs` are those of `dataset.validation`, or a backbone's features of them."""
    class_count = len(dataset.classes)
    validation_labels = get_labels(dataset.validation) if dataset.validation else labels[:0]

    def build_batch(inputs: Any, rows: NDArray[np.intp], _: np.random.Generator) -> TrainingBatch:
        targets = labels[rows].astype(np.int32)
        if class_weights is None:
            return inputs, targets
        return inputs, targets, class_weights[targets]

    def compute_loss(targets: Any, probabilities: Any) -> Any:
        one_hot = keras.ops.one_hot(keras.ops.cast(keras.ops.ravel(targets), "int32"), class_count)
        return keras.losses.categorical_crossentropy(
            one_hot, probabilities, label_smoothing=label_smoothing
        )

    def validate_model(model: keras.Model) -> Metrics:
        if validation_inputs is None:
            return {}
        outputs = run_model(model, validation_inputs)
        losses = compute_log_losses(outputs, validation_labels)
        row_weights = None if class_weights is None else class_weights[validation_labels]
        return {
            "loss": float(np.average(losses, weights=row_weights)),
            "accuracy": float(np.mean(outputs.argmax(axis=1) == validation_labels)),
        }

    # Accuracy is too coarse for model selection when any class has few validation rows.
    counts = np.bincount(validation_labels, minlength=class_count)
    uses_accuracy = counts.min() >= max(100, counts.max() / _IMBALANCE_RATIO)

    def get_selection_key(log: EpochLog) -> tuple[float, ...]:
        return log.get("val_accuracy", 0) * uses_accuracy, -log.get("val_loss", 0)

    return Objective(
        build_batch,
        compute_loss,
        validate_model,
        get_selection_key,
        divergence_threshold=4 * np.log(class_count),
        tracks_accuracy=True,
    )


def _generate_frames(
    batches: OutputBatches, classes: Sequence[str], options: PredictionOptions
) -> Iterator[pd.DataFrame]:
    """The `options.top` most probable classes of each input. Also applies `options.sort_into`."""
    sorter = options.sort_into and FileSorter(options.sort_into, classes, options.min_confidence)
    for batch, outputs in batches:
        if sorter:
            sorter.copy_files(batch.files, outputs)
        top_indices = np.argsort(-outputs, axis=1, kind="stable")[:, : options.top]
        probabilities = np.take_along_axis(outputs, top_indices, axis=1)
        labels = np.array(classes, object)[top_indices]
        labels[probabilities[:, 0] < options.min_confidence, 0] = LOW_CONFIDENCE_LABEL
        names = np.repeat(np.array(batch.names, object), top_indices.shape[1])
        yield pd.DataFrame(
            {"input": names, "label": labels.ravel(), "probability": probabilities.ravel()}
        )
