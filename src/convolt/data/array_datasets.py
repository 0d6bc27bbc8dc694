"""Array data sets: from Python, in `.npz` and `.npy` files, or in IDX files."""

import re
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from convolt.data.dataset import Array
from convolt.data.io.files import DataFile, build_format_error
from convolt.data.io.idx import check_array_size, read_idx
from convolt.data.io.table import Table
from convolt.data.raw_dataset import RawDataset, RawSplit, parse_split_name
from convolt.errors import ConvoltError
from convolt.utils.text import format_name_list

_LABEL_WORDS = {"y", "label", "labels", "target", "targets", "idx1"}
_INPUT_WORDS = {"x", "image", "images", "data", "inputs", "features", "idx3"}
_READ_ERRORS = OSError, EOFError, ValueError, MemoryError, zipfile.BadZipFile, zlib.error


def parse_python_data(data: Any) -> RawDataset:
    """`x`, `(x, y)`, or `((x, y), (x_test, y_test))` as Keras's data sets return."""
    if not (isinstance(data, tuple) and len(data) == 2):
        return RawDataset({"train": build_array_split(data, None)})
    if all(isinstance(pair, tuple) and len(pair) == 2 for pair in data):
        return RawDataset(
            {"train": build_array_split(*data[0]), "test": build_array_split(*data[1])}
        )
    return RawDataset({"train": build_array_split(*data)})


def build_array_split(inputs: Any, labels: Any) -> RawSplit:
    """`inputs` is a DataFrame, or anything that converts to a numeric NumPy array."""
    values = Table.from_frame(inputs) if hasattr(inputs, "columns") else to_numeric_array(inputs)
    if not isinstance(values, Table) and values.ndim < 2:
        raise ConvoltError(f"Expected an array with a row for each sample, got {values.shape}.")
    if labels is not None:
        labels = _normalize_labels(np.asarray(labels), len(values))
    return RawSplit(values, labels, [str(row) for row in range(len(values))])


def to_numeric_array(inputs: Any) -> Array:
    try:
        values = np.asarray(inputs)
    except ValueError as error:
        raise ConvoltError("The samples differ in shape, and an array needs one shape.") from error
    if values.dtype.kind not in "biuf":
        raise ConvoltError(
            f"Expected a path, an array of numbers or (inputs, labels), got {type(inputs).__name__}"
            f" of {values.dtype}."
        )
    if not values.size:
        raise ConvoltError(f"The array is empty: its shape is {values.shape}.")
    return values


def _normalize_labels(labels: Array, count: int) -> Array:
    if labels.shape[:1] != (count,):
        raise ConvoltError(f"There are {count:,} samples, but labels of shape {labels.shape}.")
    if labels.size == count:
        labels = labels.reshape(count)
        return (
            Table.from_frame({"label": labels}).get_labels("label")
            if labels.dtype == object
            else labels
        )
    if labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all():
        return np.asarray(labels.argmax(axis=1))
    raise ConvoltError(f"Expected one label per sample, or one-hot rows, got shape {labels.shape}.")


def read_array_files(files: Sequence[DataFile]) -> RawDataset:
    """Pairs inputs with labels, and assigns the splits, by array name."""
    arrays: dict[str, Array] = {}
    transposed_splits = set()
    for file in files:
        if file.suffix in (".npz", ".npy"):
            arrays |= _read_numpy(file)
        # A directory often contains both a `.gz` download and its decompressed copy.
        elif (name := file.base_name.removesuffix(".gz").replace(".", "-")) not in arrays:
            arrays[name] = array = read_idx(file)
            # EMNIST stores each image in column-major order.
            if array.ndim == 3 and name.lower().startswith("emnist"):
                arrays[name] = np.ascontiguousarray(array.mT)
                transposed_splits.add(parse_split_name(name) or "train")
    by_split: dict[str, dict[str, Array]] = {}
    for name, array in arrays.items():
        by_split.setdefault(parse_split_name(name) or "train", {})[name] = array
    if not by_split:
        raise ConvoltError(f"{files[0].name} contains no arrays.")
    splits = {
        name: replace(
            _pair_inputs_with_labels(split_arrays), is_transposed=name in transposed_splits
        )
        for name, split_arrays in by_split.items()
    }
    return RawDataset(splits)


def _pair_inputs_with_labels(arrays: dict[str, Array]) -> RawSplit:
    def find_names(words: set[str]) -> list[str]:
        return [name for name in arrays if words & set(re.split(r"[^a-z0-9]+", name.lower()))]

    labels = find_names(_LABEL_WORDS) or [name for name in arrays if arrays[name].ndim == 1]
    inputs = [name for name in find_names(_INPUT_WORDS) or arrays if name not in labels]
    if len(inputs) != 1 or len(labels) > 1:
        raise ConvoltError(
            f"Cannot identify the inputs and the labels among {format_name_list(arrays)}. Expected "
            "one of each, named like x_train and y_train, or train-images and train-labels."
        )
    return build_array_split(arrays[inputs[0]], arrays[labels[0]] if labels else None)


def _read_numpy(file: DataFile) -> dict[str, Array]:
    with file.open() as stream:
        header = stream.read(512)
        stream.seek(0)
        try:
            check_array_size(file.name, file.get_signature()[0])
            loaded = np.load(stream, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return {file.base_name: loaded}
            check_array_size(file.name, sum(member.file_size for member in loaded.zip.infolist()))
            # In `test.npz` with arrays `x` and `y`, the file name determines the split.
            split_name = parse_split_name(file.base_name)
            return {
                f"{name}_{split_name}"
                if split_name and not parse_split_name(name)
                else name: np.asarray(array)
                for name, array in loaded.items()
            }
        except _READ_ERRORS as error:
            if "Object arrays" in str(error):
                raise ConvoltError(
                    f"{file.name} contains Python objects, and loading those could run code. "
                    "Save arrays of numbers or strings."
                ) from error
            raise build_format_error(file.name, "a NumPy file", header) from error
