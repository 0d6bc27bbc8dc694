"""The options of `convolt.train` and `convolt train`. This module imports neither Keras nor JAX."""

import math
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

import numpy as np

from convolt.errors import ConvoltError
from convolt.utils.option_errors import check_option, format_option

if TYPE_CHECKING:
    import keras

Effort = Literal["quick", "normal", "best"]
# Public spellings: "turn" is rotation with zoom, "mirror" a horizontal flip.
Augmentation = Literal["shift", "turn", "mirror", "erase"]


@dataclass(frozen=True, eq=False)
class TrainingOptions:
    """The validated arguments of one training. `None` selects a default that suits the data."""

    data: Any
    _: KW_ONLY
    test: Any = None
    out: str | Path | None = None
    resume: bool = False
    overwrite: bool = False
    images: bool = True
    quiet: bool = False
    model: str | Path | keras.Model | None = None
    effort: Effort = "normal"
    task: str | None = None
    epochs: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    image_size: int | str | tuple[int, int] | None = None
    augment: str | None = None
    validation: float = 0.1
    group: str | None = None
    label_from: str | None = None
    target: str | None = None
    ignore: Sequence[str] = ()
    categorical: Sequence[str] = ()
    latent: int | None = None
    noise: float | None = None
    weights: str | Path | None = None
    seed: int = 0
    trust: bool = False

    def __post_init__(self) -> None:
        for field in fields(self):
            if isinstance(value := getattr(self, field.name), np.generic):
                object.__setattr__(self, field.name, value.item())
        for name in ("ignore", "categorical"):
            if isinstance(value := getattr(self, name), str):
                object.__setattr__(self, name, (value,))
        object.__setattr__(self, "target", get_single_target(self.target))
        is_known_effort = self.effort in get_args(Effort)
        check_option("effort", self.effort, is_known_effort, "quick, normal or best")
        for name in ("epochs", "batch_size", "latent"):
            count = getattr(self, name)
            is_valid = count is None or (count >= 1 and count % 1 == 0)
            check_option(name, count, is_valid, "a positive integer")
        for name in ("learning_rate", "noise"):
            value = getattr(self, name)
            check_option(name, value, value is None or 0 < value < math.inf, "a positive number")
        fraction = self.validation
        check_option("validation", fraction, 0 <= fraction < 1, "a fraction below 1, such as 0.2")
        check_option("seed", self.seed, 0 <= self.seed < 2**32, "from 0 to 4294967295")
        self.parse_image_size()
        self.parse_augmentations()

    def parse_image_size(self) -> tuple[int, int] | None:
        """`image_size` as (height, width)."""
        if self.image_size is None or isinstance(self.image_size, tuple):
            return self.image_size
        match = re.fullmatch(r"([1-9][0-9]*)(?:[xX]([1-9][0-9]*))?", str(self.image_size))
        check_option("image_size", self.image_size, bool(match), "N or HEIGHTxWIDTH, in pixels")
        assert match
        return int(match[1]), int(match[2] or match[1])

    def parse_augmentations(self) -> tuple[Augmentation, ...] | None:
        if self.augment is None:
            return None
        requested = {word.strip() for word in self.augment.lower().split(",")} - {"none"}
        known: tuple[Augmentation, ...] = get_args(Augmentation)
        expected = f"none, or a subset of {','.join(known)}"
        check_option("augment", self.augment, requested <= set(known), expected)
        return tuple(name for name in known if name in requested)

    def to_json(self) -> dict[str, Any]:
        """The options that `resume` compares. The keys are a stored format."""
        return {
            "model": _redact_path(self.model),
            "effort": self.effort,
            "task": self.task,
            "epochs": self.epochs,
            "batch_size": self.batch_size,
            "learning_rate": self.learning_rate,
            "image_size": self.image_size,
            "augment": self.augment,
            "validation": self.validation,
            "group": self.group,
            "label_from": self.label_from,
            "target": self.target,
            "ignore": self.ignore,
            "categorical": self.categorical,
            "latent": self.latent,
            "noise": self.noise,
            "weights": _redact_path(self.weights),
            "seed": self.seed,
        }


def get_single_target(target: Any) -> Any:
    """The one column that `target` names. It is a list when it comes from the command line."""
    if isinstance(target, str) or not isinstance(target, Iterable):
        return target
    columns = list(target)
    if len(columns) > 1:
        raise ConvoltError(
            f"{format_option('target')} has {len(columns)} columns "
            f"({', '.join(map(str, columns))}). Multi-target regression and multi-label "
            "classification are not supported. Train one run for each target, and exclude the "
            f"other targets with {format_option('ignore')}."
        )
    return columns[0] if columns else None


def _redact_path(source: object) -> str | None:
    """The base name of a path, because runs are shared. A model object is stored as "own"."""
    if isinstance(source, str | os.PathLike):
        return Path(source).name
    return None if source is None else "own"
