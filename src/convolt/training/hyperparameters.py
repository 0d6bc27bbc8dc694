"""Training hyperparameters: the optimizer, its learning rate schedule and the augmentations."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import keras

from convolt.training.options import Augmentation


@dataclass
class _OneCycleSchedule(keras.optimizers.schedules.LearningRateSchedule):  # type: ignore[misc]
    """Linear warmup for a tenth of the steps, then linear decay to zero."""

    peak_rate: float
    step_count: int

    def __call__(self, step: Any) -> Any:
        fraction = (keras.ops.cast(step, "float32") + 0.5) / self.step_count
        return self.peak_rate * keras.ops.minimum(fraction / 0.1, (1 - fraction) / 0.9)


@dataclass(frozen=True)
class Hyperparameters:
    """The defaults are those of Keras."""

    epochs: int
    batch_size: int = 32
    learning_rate: float = 1e-3
    optimizer: Literal["adam", "rmsprop"] = "adam"
    one_cycle: bool = False
    weight_decay: float = 0.0
    beta_2: float = 0.999  # the decay rate of Adam's second moment
    label_smoothing: float = 0.0
    clip_norm: float | None = None
    augmentations: tuple[Augmentation, ...] = ()

    def to_json(self) -> dict[str, Any]:
        """Entries of `settings` in run.json. The keys are a stored format."""
        return {
            "epochs": self.epochs,
            "batch_size": self.batch_size,
            "learning_rate": self.learning_rate,
            "optimizer": self.optimizer,
            "one_cycle": self.one_cycle,
            "weight_decay": self.weight_decay,
            "beta_2": self.beta_2,
            "label_smoothing": self.label_smoothing,
            "clip_norm": self.clip_norm,
            "augment": list(self.augmentations),
        }

    def count_steps_per_epoch(self, row_count: int) -> int:
        return math.ceil(row_count / self.batch_size)

    def build_optimizer(self, row_count: int) -> keras.optimizers.Optimizer:
        rate: Any = self.learning_rate
        if self.one_cycle:
            rate = _OneCycleSchedule(rate, self.epochs * self.count_steps_per_epoch(row_count))
        adam = partial(keras.optimizers.Adam, beta_2=self.beta_2)
        constructor = {"adam": adam, "rmsprop": keras.optimizers.RMSprop}[self.optimizer]
        # Keras's weight decay is decoupled, so Adam with weight decay is AdamW.
        optimizer = constructor(
            rate, weight_decay=self.weight_decay or None, global_clipnorm=self.clip_norm
        )
        optimizer.exclude_from_weight_decay(var_names=["bias", "beta", "gamma"])
        return optimizer
