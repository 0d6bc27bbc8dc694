"""The entry points: open data for training, or load it to evaluate a run."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from convolt.data.builtin_datasets import FASHION_CLASSES, SAMPLE_NAME
from convolt.data.dataset import Preprocessor, Samples, SkippedInput, TargetType
from convolt.data.discovery import discover_dataset
from convolt.data.images.decoding.headers import find_ignored_frames
from convolt.data.images.detection import detect_training_images, require_images
from convolt.data.images.preprocessing import ImagePreprocessor
from convolt.data.images.source import ImageSource
from convolt.data.images.store import ImageStore, build_unreadable_error
from convolt.data.raw_dataset import (
    RawDataset,
    RawSplit,
    build_missing_labels_error,
    drop_unknown_classes,
    get_class_indices,
    list_classes,
)
from convolt.data.splitting import check_classes
from convolt.data.tabular.input_drift import DriftCounter
from convolt.data.tabular.preprocessing import (
    SeriesPreprocessor,
    TablePreprocessor,
    TabularPreprocessor,
)
from convolt.data.tabular.source import SeriesSource, TableSource
from convolt.data.tabular.targets import encode_evaluation_rows, get_tabular_inputs
from convolt.errors import ConvoltError
from convolt.utils.text import format_name_list

DataSource = ImageSource | TableSource | SeriesSource


def open_data(
    data: Any,
    *,
    test: Any = None,
    target: str | None = None,
    target_type: TargetType | None = None,
    label_from: str | None = None,
    ignore: Sequence[str] = (),
    categorical: Sequence[str] = (),
    kind: str | None = None,
    class_names: Sequence[str] | None = None,
) -> DataSource:
    """Discover and validate the data without decoding it.

    `data` and `test` are each "sample", a path, an array or DataFrame, or `(inputs, labels)`.
    `kind` interprets an array or a table as "images", "table" or "series". A `kind` or a
    `target_type` of None is inferred. An explicit `target_type` also overrides the heuristics
    that reject labels of an unsupported task.
    """
    if isinstance(data, str) and data == SAMPLE_NAME:
        class_names = FASHION_CLASSES
    raw = discover_dataset(data, target, label_from)
    if "train" not in raw.splits:
        raw = replace(raw, splits={"train": raw.get_evaluation_split()})
    if test is not None:
        raw_test = discover_dataset(test, target, label_from)
        splits = raw.splits | {"test": raw_test.get_evaluation_split()}
        raw = RawDataset(splits, raw.skipped + raw_test.skipped, raw.notes + raw_test.notes)
    train, labelled = raw.splits["train"], target_type is not TargetType.NONE
    if labelled and (problem := train.unsupported_task):
        if train.labels is None or target_type is TargetType.CONTINUOUS:
            raise ConvoltError(problem)
        if target_type is None:
            raise ConvoltError(f"{problem} To train on the data as it is, give --task classify.")
        raw = replace(raw, notes=[*raw.notes, problem])

    images = detect_training_images(train, target, kind)
    if images is None:
        is_series = kind == "series" or getattr(train.inputs, "ndim", 2) > 2
        return (SeriesSource if is_series else TableSource)(
            _drop_repeated_table(raw if class_names is None else raw.with_class_names(class_names)),
            target=target,
            target_type=target_type,
            ignore=ignore,
            categorical=categorical,
            class_names=class_names,
            is_test_required=test is not None,
        )
    if categorical:
        raise ConvoltError("--categorical is for the columns of a table, not for images.")
    if target_type is TargetType.CONTINUOUS:
        raise ConvoltError("Images are classified; regression is for tables and series.")
    splits = {
        name: images if name == "train" else require_images(split, target)
        for name, split in raw.splits.items()
    }
    raw = replace(raw, splits=splits).with_class_names(class_names)
    if labelled:
        try:
            raw = _validate_image_labels(raw, test is not None, class_names)
        except ConvoltError as error:
            # The notes may name the cause, such as an empty directory for the second class.
            raise ConvoltError("\n".join([str(error), *raw.notes])) from None
    return ImageSource(raw, labelled, class_names)


def load_evaluation_samples(
    data: Any,
    preprocessor: Preprocessor,
    classes: Sequence[str],
    *,
    target: str | None = None,
    label_from: str | None = None,
    labelled: bool = True,
    on_note: Callable[[str], object] = lambda note: None,
) -> tuple[Samples, list[SkippedInput]]:
    """Apply a run's `preprocessor` to `data`, or to its test split if it has one.

    `on_note` is called with each message about how the data was read.
    """
    raw = discover_dataset(data, target, label_from)
    for note in raw.notes:
        on_note(note)
    split = raw.get_evaluation_split()
    if isinstance(preprocessor, TabularPreprocessor):
        if _has_index_labels(split, classes):
            split = split.with_class_names(classes)
        samples, skipped = encode_evaluation_rows(split, preprocessor, classes, labelled, target)
        drift = DriftCounter()
        drift.add_inputs(get_tabular_inputs(split), preprocessor)
        drift.log_warnings()
        return samples, raw.skipped + skipped
    assert isinstance(preprocessor, ImagePreprocessor)
    if preprocessor.is_format_1:
        split = split.to_file_order()
    split = require_images(split, target)
    if split.labels is None and labelled and "validation" in raw.splits:
        split = require_images(raw.splits["validation"], target)
    unknown: list[SkippedInput] = []
    if labelled:
        if split.labels is None:
            raise build_missing_labels_error()
        split = split.with_class_names(classes if _has_index_labels(split, classes) else None)
        split, unknown = drop_unknown_classes(split, classes)
    store = ImageStore({"test": split}, preprocessor, None)
    readable = store.select_samples(np.ones(len(store.names), bool), classes if labelled else ())
    if readable is None:
        raise build_unreadable_error(store.skipped)
    for note in (*store.describe_unreadable_classes(), *find_ignored_frames(split.inputs)):
        on_note(note)
    return readable, raw.skipped + unknown + store.skipped


def deserialize_preprocessor(record: dict[str, Any]) -> Preprocessor:
    """The inverse of `Preprocessor.to_json`."""
    try:
        for preprocessor_type in (ImagePreprocessor, TablePreprocessor, SeriesPreprocessor):
            if record["kind"] == preprocessor_type.kind:
                return preprocessor_type.from_json(record)
    except (KeyError, TypeError) as error:
        raise ConvoltError(f"The run's preprocessing record is damaged: {error}") from error
    raise ConvoltError(f"This version of Convolt cannot preprocess {record['kind']!r}. Upgrade it.")


def _drop_repeated_table(raw: RawDataset) -> RawDataset:
    """Single rows may recur by chance, but an identical table was passed twice."""
    splits = dict(raw.splits)
    if "test" not in splits:
        return raw
    if splits["test"].has_same_inputs(splits["train"]):
        raise ConvoltError("The test rows are the training rows. Give other rows, or no --test.")
    if "validation" not in splits or not splits["test"].has_same_inputs(splits.pop("validation")):
        return raw
    note = "The validation rows are the test rows, so training rows are held out instead."
    return RawDataset(splits, raw.skipped, [*raw.notes, note])


def _has_index_labels(split: RawSplit, classes: Sequence[str]) -> bool:
    """Whether the labels are indices into `classes`, as in the Fashion-MNIST files."""
    is_integer = split.labels is not None and split.labels.dtype.kind in "iu"
    has_numeric_class = any(name.lstrip("-").isdecimal() for name in classes)
    return is_integer and bool(classes) and not has_numeric_class


def _validate_image_labels(
    raw: RawDataset, is_test_required: bool, class_names: Sequence[str] | None
) -> RawDataset:
    """A copy of `raw` without unlabelled held-out splits and images of unknown classes."""
    train = raw.splits["train"]
    if train.labels is None:
        raise ConvoltError(
            f"The images have no labels: {format_name_list(train.names, 3)}. Put each class in its "
            "own directory, extract labels from the file names with --label-from, or give a CSV "
            "of names and labels. From Python, pass (images, labels)."
        )
    if (train.labels == "").any():
        raise ConvoltError(f"Sample {train.names[list(train.labels).index('')]} has no label.")
    check_classes(train.labels, "image")
    classes = list_classes(train.labels, class_names)
    splits, skipped, notes = dict(raw.splits), list(raw.skipped), list(raw.notes)
    for name in sorted(splits.keys() - {"train"}):
        labels = splits[name].labels
        distinct = np.unique([] if labels is None else labels)
        # Kaggle's `test/test/1.jpg` is unlabelled, and not of a class named "test".
        is_placeholder = len(distinct) == 1 and get_class_indices(distinct, classes)[0] < 0
        if labels is not None and not is_placeholder:
            splits[name], unknown = drop_unknown_classes(splits[name], classes)
            skipped += unknown
        elif name == "test" and is_test_required:
            raise build_missing_labels_error()
        else:
            del splits[name]
            notes.append(f"The {name} images have no labels, so they are not evaluated.")
    return RawDataset(splits, skipped, notes)
