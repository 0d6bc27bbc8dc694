"""The epoch loop, with resumption, a divergence check and a checkpoint after each epoch."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras

from convolt.data import ArrayLike
from convolt.data.dataset import Array
from convolt.errors import ConvoltError
from convolt.evaluation.metrics import Metrics, format_metrics
from convolt.training.batch_loader import BatchBuilder, EpochBatches, train_on_batches
from convolt.training.batch_norm_recalibration import build_batch_norm_recalibrator
from convolt.training.checkpoint import Checkpoint, EpochLog
from convolt.training.distributed import collectives
from convolt.training.hyperparameters import Hyperparameters
from convolt.utils.option_errors import format_option
from convolt.utils.progress import ProgressReporter

_RECALIBRATION_BATCH_COUNT = 16


class DivergedError(ConvoltError):
    """Training diverged, so its checkpoint must not be resumed."""


@dataclass(frozen=True)
class Objective:
    """The task-specific part of training a Keras model."""

    build_batch: BatchBuilder
    compute_loss: Callable[[Any, Any], Any]
    validate_model: Callable[[keras.Model], Metrics]
    # The epoch with the greatest key is the best.
    get_selection_key: Callable[[EpochLog], tuple[float, ...]] = lambda log: (
        -log.get("val_loss", 0),
    )
    # A loss far worse than that of a constant prediction, which is 1 for standardized targets.
    divergence_threshold: float = 100.0
    tracks_accuracy: bool = False


ObjectiveBuilder = Callable[[Array, ArrayLike | None], Objective]
"""Builds an objective from the training labels and the validation inputs."""


@dataclass(frozen=True)
class TrainingStage:
    """One run of the epoch loop. A training is a sequence of one or more stages."""

    name: str
    hyperparameters: Hyperparameters
    seed: int
    checkpoint_path: Path
    progress: ProgressReporter

    def load_checkpoint(self) -> Checkpoint:
        """The checkpoint of an interrupted training, or an empty one."""
        if not self.checkpoint_path.exists():
            return Checkpoint()
        checkpoint, epochs = Checkpoint.load(self.checkpoint_path), self.hyperparameters.epochs
        self.progress.log_info(f"Resuming after epoch {len(checkpoint.history)} of {epochs}.")
        return checkpoint


def run_epochs(
    stage: TrainingStage,
    checkpoint: Checkpoint,
    train_epoch: Callable[[int], Metrics],
    update_checkpoint: Callable[[], None],
    row_count: int,
    divergence_threshold: float = math.inf,
) -> None:
    """Run the epochs that `checkpoint.history` lacks, and append their logs to it.

    `train_epoch` takes the epoch number, from 1. `update_checkpoint` copies the model's state into
    `checkpoint`, which is then saved.
    """
    history, epochs = checkpoint.history, stage.hyperparameters.epochs
    for epoch in range(len(history) + 1, epochs + 1):
        start_time = time.perf_counter()
        metrics = train_epoch(epoch)
        seconds = time.perf_counter() - start_time
        history.append(metrics | {"stage": stage.name, "seconds": round(seconds, 3)})
        _check_divergence(history, divergence_threshold, stage.hyperparameters, row_count)
        update_checkpoint()
        checkpoint.save(stage.checkpoint_path)
        # A training with many short epochs prints about twenty lines.
        if seconds > 2 or epoch % math.ceil(epochs / 20) == 0 or epoch == epochs:
            summary = f"{format_metrics(metrics)} ({seconds:.1f} s)"
            stage.progress.log_info(f"Epoch {epoch}/{epochs}: {summary}")


def fit_model(
    model: keras.Model, inputs: ArrayLike, objective: Objective, stage: TrainingStage
) -> list[EpochLog]:
    """Train `model` or resume from the stage's checkpoint, then restore its best weights."""
    hyperparameters = stage.hyperparameters
    # A wrapper is compiled, so that the saved model has no optimizer and no custom loss.
    trainer = keras.Sequential([keras.Input(inputs.shape[1:]), model])
    with collectives.enter_distribution_scope():
        accuracy = keras.metrics.SparseCategoricalAccuracy(name="accuracy")
        optimizer = hyperparameters.build_optimizer(len(inputs))
        tracked_metrics = [accuracy] if objective.tracks_accuracy else []
        trainer.compile(optimizer, objective.compute_loss, metrics=tracked_metrics)
        optimizer.build(trainer.trainable_variables)
    variables = [*model.variables, *optimizer.variables]

    collectives.broadcast_file(stage.checkpoint_path)
    checkpoint = stage.load_checkpoint()
    if history := checkpoint.history:
        _restore_variables(variables, checkpoint.state)
    step_count = hyperparameters.count_steps_per_epoch(len(inputs))
    recalibrate_statistics = build_batch_norm_recalibrator(model, step_count)

    def train_epoch(epoch: int) -> Metrics:
        batches = EpochBatches(inputs, objective.build_batch, hyperparameters, (stage.seed, epoch))
        with stage.progress.show_bar(
            f"Epoch {epoch}/{hyperparameters.epochs}", step_count
        ) as on_step:
            metrics = train_on_batches(trainer, batches, on_step)
            if recalibrate_statistics:
                recalibrate_statistics(batches.build_unaugmented_inputs(_RECALIBRATION_BATCH_COUNT))
        metrics |= {f"val_{name}": value for name, value in objective.validate_model(model).items()}
        return collectives.broadcast_from_leader(metrics)

    def update_checkpoint() -> None:
        if find_best_epoch(history, objective) == len(history):
            checkpoint.best_weights = model.get_weights()
        checkpoint.state = [variable.numpy() for variable in variables]

    threshold = objective.divergence_threshold
    run_epochs(stage, checkpoint, train_epoch, update_checkpoint, len(inputs), threshold)
    model.set_weights(checkpoint.best_weights)
    return history


def find_best_epoch(history: list[EpochLog], objective: Objective) -> int:
    """The number of the best epoch, from 1. The later epoch wins a tie."""
    return max((objective.get_selection_key(log), epoch) for epoch, log in enumerate(history, 1))[1]


def _restore_variables(variables: list[keras.Variable], values: list[Array]) -> None:
    if [tuple(variable.shape) for variable in variables] != [value.shape for value in values]:
        raise ConvoltError(
            "The checkpoint's variable shapes do not match the model. "
            f"To restart, use {format_option('overwrite')}."
        )
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


def _check_divergence(
    history: list[EpochLog], threshold: float, hyperparameters: Hyperparameters, row_count: int
) -> None:
    loss, learning_rate = history[-1]["loss"], hyperparameters.learning_rate
    # A high loss may be transient in the first of several epochs, but not in two in a row.
    recent_losses = [log["loss"] for log in history[-2:]]
    is_persistent = len(recent_losses) == 2 or hyperparameters.epochs == 1
    # A step changes a weight by about the learning rate. Until those changes add up, a high loss is
    # that of the initial weights.
    step_count = hyperparameters.count_steps_per_epoch(row_count)
    has_changed_weights = learning_rate * step_count * len(history) >= 1
    if not math.isfinite(loss + history[-1].get("val_loss", 0)):
        reason = "the loss is not finite"
    elif min(recent_losses) > threshold and is_persistent and has_changed_weights:
        reason = f"the loss is {loss:.3g}, far worse than chance level"
    else:
        return
    raise DivergedError(
        f"Training diverged in epoch {len(history)}: {reason}. "
        f"Try a {format_option('learning_rate')} well below {learning_rate:g}."
    )
