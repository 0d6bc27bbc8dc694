"""A discovered data set: up to three splits, before decoding and before the validation split."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from convolt.data.dataset import Array, SkippedInput
from convolt.data.io.files import DataFile
from convolt.data.io.table import Table, normalize_spelling
from convolt.errors import ConvoltError
from convolt.utils.text import format_name_list, sort_unique_names

SPLIT_NAMES = ("train", "validation", "test")
TRAIN, VALIDATION, TEST = range(3)

_SPLIT_KEYWORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing", "t10k"), "test"),
}


@dataclass(frozen=True)
class RawSplit:
    """Image files, an array or a table, with a class or a number for each sample if known."""

    inputs: Sequence[DataFile] | Array | Table
    labels: Array | None
    names: Sequence[str]
    # The error message for supervised training, if the labels are not one class per image.
    unsupported_task: str | None = None
    # The images of the array were transposed when they were read, because EMNIST is column-major.
    is_transposed: bool = False

    def __len__(self) -> int:
        return len(self.names)

    def has_same_inputs(self, other: RawSplit) -> bool:
        """Whether both are the same table or the same array."""
        inputs, other_inputs = self.inputs, other.inputs
        if isinstance(inputs, Table) and isinstance(other_inputs, Table):
            return inputs.columns == other_inputs.columns and all(
                np.array_equal(inputs.get_text(name), other_inputs.get_text(name))
                for name in inputs.columns
            )
        if isinstance(inputs, np.ndarray) and isinstance(other_inputs, np.ndarray):
            return np.array_equal(inputs, other_inputs, equal_nan=True)
        return False

    def with_class_names(self, class_names: Sequence[str] | None) -> RawSplit:
        """A copy whose labels are class names, which those of image files are already."""
        if self.labels is None or isinstance(self.inputs, Sequence):
            return self
        return replace(self, labels=format_class_labels(self.labels, class_names))

    def to_file_order(self) -> RawSplit:
        """Undoes the EMNIST transposition, which runs of format 1 were trained without."""
        if not (self.is_transposed and isinstance(self.inputs, np.ndarray)):
            return self
        return replace(self, inputs=self.inputs.mT, is_transposed=False)

    def select_rows(self, rows: Array) -> RawSplit:
        inputs = self.inputs
        assert not isinstance(inputs, Table)
        return RawSplit(
            inputs[rows] if isinstance(inputs, np.ndarray) else [inputs[row] for row in rows],
            None if self.labels is None else self.labels[rows],
            [self.names[row] for row in rows],
        )


@dataclass(frozen=True)
class RawDataset:
    """The splits by name, and messages about how they were read."""

    splits: dict[str, RawSplit]
    skipped: list[SkippedInput] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def with_class_names(self, class_names: Sequence[str] | None) -> RawDataset:
        splits = {name: split.with_class_names(class_names) for name, split in self.splits.items()}
        return replace(self, splits=splits)

    def get_evaluation_split(self) -> RawSplit:
        """The test split, or else the validation split, or else the training split."""
        return next(
            self.splits[split_name]
            for split_name in reversed(SPLIT_NAMES)
            if split_name in self.splits
        )


def parse_split_name(name: str) -> str | None:
    """The split that a name such as `Valid`, `seg_test` or `x_train.npy` refers to."""
    words = re.split(r"[^a-z0-9]+", unicodedata.normalize("NFKC", name).lower())
    split_names = {_SPLIT_KEYWORDS[word] for word in words if word in _SPLIT_KEYWORDS}
    return split_names.pop() if len(split_names) == 1 else None


def format_class_labels(labels: Array, class_names: Sequence[str] | None = None) -> Array:
    """Labels as text. `3.0` and `3` are one class, and integers index `class_names`."""
    values, rows = np.unique(labels, return_inverse=True)
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise ConvoltError("Some labels are NaN or infinite. Remove those samples.")
    if values.dtype.kind == "f" and (values == np.rint(values)).all():
        values = values.astype(np.int64)
    if class_names is not None and values.dtype.kind in "iu":
        if values.min() < 0 or values.max() >= len(class_names):
            raise ConvoltError(
                f"{len(class_names)} class names do not cover {format_name_list(values)}."
            )
        values = np.array(class_names)[values]
    return np.asarray(values.astype(str)[rows])


def list_classes(labels: Array, class_names: Sequence[str] | None = None) -> tuple[str, ...]:
    present = sort_unique_names(np.unique(labels))
    if class_names is not None and set(present) <= set(class_names):
        return tuple(name for name in class_names if name in present)
    return present


def get_class_indices(labels: Array, classes: Sequence[str]) -> Array:
    """Each label's index in `classes`, or -1. An exact match precedes a normalized one."""
    indices = {normalize_spelling(name): index for index, name in enumerate(classes)}
    exact = {name: index for index, name in enumerate(classes)}
    values, rows = np.unique(labels, return_inverse=True)
    matches = [exact.get(value, indices.get(normalize_spelling(value), -1)) for value in values]
    return np.array(matches, np.int64)[rows]


def drop_unknown_classes(
    split: RawSplit, classes: Sequence[str]
) -> tuple[RawSplit, list[SkippedInput]]:
    """Removes the held-out samples whose class is not in `classes`, and lists them."""
    assert split.labels is not None
    is_known = get_class_indices(split.labels, classes) >= 0
    if is_known.all():
        return split, []
    if not is_known.any():
        raise ConvoltError(
            f"None of the evaluation classes, {format_name_list(sort_unique_names(split.labels))}, "
            f"is in the training data: {format_name_list(classes)}. Classes are matched by name."
        )
    skipped = [
        SkippedInput(
            split.names[row], f"its class {str(split.labels[row])!r} is not in the training data"
        )
        for row in np.flatnonzero(~is_known).tolist()
    ]
    return split.select_rows(np.flatnonzero(is_known)), skipped


def find_label_column(table: Table, target: str | None) -> str | None:
    """The column `target`, or else the first column with a conventional label name."""
    if target is not None:
        return table.resolve_column(target, "--target")
    return next(filter(None, map(table.find_column, ("label", "labels", "target", "class"))), None)


def build_missing_labels_error() -> ConvoltError:
    return ConvoltError(
        "The evaluation data has no labels. It needs them in the form of the training data: class "
        "directories, --label-from or the target column. To label it, use `convolt predict`."
    )
