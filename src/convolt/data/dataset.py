"""The data model that training consumes: splits, preprocessors and skipped inputs."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
ProgressCallback = Callable[[int, int], None]


class TargetType(Enum):
    """What a model predicts for each sample."""

    CATEGORICAL = auto()
    CONTINUOUS = auto()
    NONE = auto()


class ArrayLike(Protocol):
    """An array, or a lazy sequence that returns arrays for slices and index arrays."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __len__(self) -> int: ...

    def __getitem__(self, rows: slice | Array, /) -> Array: ...


class Preprocessor(Protocol):
    """The fitted, serializable input transform that training and prediction share."""

    @property
    def kind(self) -> str: ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    def to_json(self) -> dict[str, Any]: ...


@dataclass(frozen=True)
class SkippedInput:
    """An input that was excluded, with the reason."""

    path: str
    reason: str

    def to_json(self) -> dict[str, str]:
        return {"path": self.path, "reason": self.reason}


@dataclass(frozen=True)
class DuplicatePair:
    """Two images that are equal, possibly up to compression, size, brightness or orientation.

    `images` is set only for the first pairs of a data set. Either image may be in no split.
    """

    first: str
    second: str
    first_label: str | None
    second_label: str | None
    identical: bool
    images: tuple[Array, ...] = field(default=(), compare=False, repr=False)

    @property
    def conflicting(self) -> bool:
        return self.first_label != self.second_label


@dataclass(frozen=True)
class Samples:
    """Preprocessed inputs with their names, and class indices or regression targets if known."""

    inputs: ArrayLike
    labels: Array | None
    names: Sequence[str]

    def __len__(self) -> int:
        return len(self.names)


@dataclass(frozen=True)
class Dataset:
    """The preprocessed splits of a data set.

    `original_labels` is set for images. It has the class indices of the given validation split, or
    else of the training split, before any image was dropped or held out.
    """

    train: Samples
    validation: Samples | None
    test: Samples | None
    classes: tuple[str, ...]
    preprocessor: Preprocessor
    fingerprint: str
    skipped: tuple[SkippedInput, ...] = ()
    duplicates: tuple[DuplicatePair, ...] = ()
    notes: tuple[str, ...] = ()
    original_labels: Array | None = field(default=None, compare=False, repr=False)


def format_sample_name(name: str, split_name: str) -> str:
    """Row numbers recur in different splits, so they are qualified with the split name."""
    return f"row {name} ({split_name})" if name.isdecimal() else name


def compute_fingerprint(description: object, *arrays: Array) -> str:
    """A SHA-256 digest of a JSON-serializable `description` and of `arrays`."""
    digest = hashlib.sha256(json.dumps(description, sort_keys=True).encode())
    for array in arrays:
        digest.update(np.ascontiguousarray(array).tobytes())
    return digest.hexdigest()
