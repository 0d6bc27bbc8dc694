"""Default hyperparameters by model family and effort, and the user's overrides of them."""

import math
from dataclasses import replace
from typing import get_args

from convolt.training.hyperparameters import Hyperparameters
from convolt.training.model_selection import ModelSpec
from convolt.training.options import Augmentation, Effort, TrainingOptions

# Training processes about this many examples at quick, normal and best effort...
_EXAMPLE_BUDGETS = {
    "modern": (100_000, 270_000, 3_400_000),
    "custom": (100_000, 500_000, 1_500_000),
    "table": (100_000, 400_000, 1_200_000),
    "recurrent": (100_000, 320_000, 1_200_000),
    "autoencoder": (100_000, 400_000, 1_500_000),
    "backbone": (100_000, 200_000, 400_000),
}
# ...but runs no more than this many epochs on a small data set.
_MAX_EPOCHS = {
    "modern": (15, 40, 150),
    "custom": (10, 30, 60),
    "table": (30, 80, 200),
    "recurrent": (50, 150, 400),
    "autoencoder": (20, 80, 200),
    "backbone": (10, 15, 20),
}
# In fewer epochs a network does not overfit, and augmentation only slows its convergence.
_MIN_EPOCHS_FOR_AUGMENTATION = 10
_MIN_EPOCHS_FOR_ERASING, _MIN_ROWS_FOR_ERASING = 30, 10_000


def resolve_hyperparameters(
    options: TrainingOptions, model_spec: ModelSpec, row_count: int
) -> Hyperparameters:
    """The defaults for `row_count` training rows, overridden by those that `options` sets."""
    if reference := model_spec.reference_hyperparameters:
        epochs = math.ceil(reference.epochs / 5) if options.effort == "quick" else reference.epochs
        defaults = Hyperparameters(
            options.epochs or epochs, reference.batch_size, optimizer=reference.optimizer
        )
    else:
        defaults = get_default_hyperparameters(
            model_spec.family, model_spec.name, options.effort, row_count, options.epochs
        )
    augmentations = options.parse_augmentations()
    return replace(
        defaults,
        batch_size=options.batch_size or defaults.batch_size,
        learning_rate=options.learning_rate or defaults.learning_rate,
        augmentations=defaults.augmentations if augmentations is None else augmentations,
    )


def get_default_hyperparameters(
    family: str, model_name: str, effort: Effort, row_count: int, epochs: int | None = None
) -> Hyperparameters:
    level = get_args(Effort).index(effort)
    budget_epochs = round(_EXAMPLE_BUDGETS[family][level] / row_count)
    epochs = epochs or min(max(level + 1, budget_epochs), _MAX_EPOCHS[family][level])
    # A small data set gets small batches, so that an epoch still has a few dozen steps.
    batch_size = min(128, max(16, 2 ** int(math.log2(max(1, row_count / 32)))))
    base = Hyperparameters(epochs, batch_size, one_cycle=True)
    match family:
        case "modern":
            base = replace(base, learning_rate=8e-3, label_smoothing=0.1)
            if augmentations := _get_default_augmentations(epochs, row_count):
                weight_decay = (0.05, 0.05, 0.1)[level]
                return replace(base, weight_decay=weight_decay, augmentations=augmentations)
            # Weight decay is a short training's only regularization. With the default beta_2, the
            # large gradients of the first steps would dominate Adam's second moment throughout.
            return replace(base, weight_decay=0.15, beta_2=0.95)
        case "table":
            return replace(base, learning_rate=5e-3, weight_decay=0.05)
        case "recurrent":
            learning_rate = 2e-3 if model_name == "rnn" else 1e-2
            return replace(base, learning_rate=learning_rate, weight_decay=0.05, clip_norm=1.0)
        case "autoencoder":
            return replace(base, batch_size=min(64, batch_size), learning_rate=3e-3, clip_norm=1.0)
        case "backbone":
            return replace(base, learning_rate=2e-3, weight_decay=0.05, label_smoothing=0.1)
    # Nothing is known about a custom model, so it gets Keras's defaults.
    return Hyperparameters(epochs)


def _get_default_augmentations(epochs: int, row_count: int) -> tuple[Augmentation, ...]:
    if epochs >= _MIN_EPOCHS_FOR_ERASING and row_count >= _MIN_ROWS_FOR_ERASING:
        return ("shift", "erase")
    return ("shift",) if epochs >= _MIN_EPOCHS_FOR_AUGMENTATION else ()
