"""Streams prediction inputs in batches, so that a directory of any size fits in memory."""

import glob
import itertools
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from convolt.data.array_datasets import build_array_split, to_numeric_array
from convolt.data.builtin_datasets import SAMPLE_NAME
from convolt.data.dataset import Array, Preprocessor, SkippedInput
from convolt.data.discovery import build_table_dataset, discover_dataset, is_array_file
from convolt.data.images.decoding.decoder import is_image
from convolt.data.images.decoding.headers import find_ignored_frames
from convolt.data.images.detection import require_images
from convolt.data.images.preprocessing import ImagePreprocessor, read_images
from convolt.data.io.csv_reader import TABLE_SUFFIXES, read_table
from convolt.data.io.files import DataFile, is_archive, is_ignored_file, list_files
from convolt.data.io.table import Table
from convolt.data.raw_dataset import RawSplit
from convolt.data.tabular.input_drift import DriftCounter
from convolt.data.tabular.preprocessing import TabularPreprocessor
from convolt.data.tabular.targets import get_tabular_inputs
from convolt.errors import ConvoltError
from convolt.utils.text import get_natural_sort_key

_BATCH_BYTES = 32 * 2**20


@dataclass(frozen=True)
class InputBatch:
    """Preprocessed inputs, possibly none, and the inputs skipped since the previous batch."""

    names: Sequence[str]
    inputs: Array
    files: Sequence[DataFile | None]
    skipped: Sequence[SkippedInput] = ()
    notes: Sequence[str] = ()
    table: Table | None = None  # the source of the rows


def stream_inputs(
    inputs: Any, preprocessor: Preprocessor, batch_size: int = 256
) -> Iterator[InputBatch]:
    """Preprocesses files, directories, globs, zips, tables, arrays or Pillow images, in order."""
    batch_size = max(1, min(batch_size, _BATCH_BYTES // math.prod(preprocessor.shape)))
    is_list = isinstance(inputs, list | tuple) and all(map(_is_whole_input, inputs))
    items = list(inputs) if is_list else [inputs]
    if not items:
        raise ConvoltError("There is nothing to predict on: the list of inputs is empty.")
    entries = (
        entry
        for item_index, item in enumerate(items)
        for entry in _expand_input(item, item_index, preprocessor, qualify_names=len(items) > 1)
    )
    drift = DriftCounter()
    for is_split, group in itertools.groupby(
        entries, key=lambda entry: isinstance(entry, RawSplit)
    ):
        if is_split:
            for split in group:
                assert isinstance(split, RawSplit)
                yield from _preprocess_rows(split, preprocessor, batch_size)
                if isinstance(preprocessor, TabularPreprocessor):
                    drift.add_inputs(get_tabular_inputs(split), preprocessor)
        else:
            for chunk in itertools.batched(group, batch_size, strict=False):
                yield _preprocess_files(chunk, preprocessor)
    drift.log_warnings()


def _is_whole_input(item: Any) -> bool:
    return isinstance(item, str | os.PathLike | Image.Image) or getattr(item, "ndim", 0) > 1


def _expand_input(
    item: Any, item_index: int, preprocessor: Preprocessor, qualify_names: bool
) -> Iterator[DataFile | SkippedInput | RawSplit]:
    if isinstance(item, str | os.PathLike):
        yield from _expand_path(item, preprocessor, qualify_names)
        return
    if isinstance(item, Image.Image):
        if not isinstance(preprocessor, ImagePreprocessor):
            raise ConvoltError("Expected a table or an array, as in training, but got an image.")
        yield RawSplit(preprocessor.convert_pillow_image(item)[np.newaxis], None, [str(item_index)])
        return
    if not hasattr(item, "columns") and _is_one_sample(
        item := to_numeric_array(item), preprocessor
    ):
        yield RawSplit(item[np.newaxis], None, [str(item_index)])
    else:
        yield build_array_split(item, None)


def _is_one_sample(array: Array, preprocessor: Preprocessor) -> bool:
    shape = preprocessor.shape
    if preprocessor.kind != "images":
        return array.ndim == 1 or (preprocessor.kind == "series" and array.shape == shape)
    if array.ndim == 2:
        return bool(array.shape[1] != math.prod(shape))
    return array.ndim == 1 or (
        array.ndim == 3 and array.shape[2] in (1, 3, 4) and array.shape[1:] != shape[:2]
    )


def _expand_path(
    pattern: str | os.PathLike[str], preprocessor: Preprocessor, qualify_names: bool
) -> Iterator[DataFile | SkippedInput | RawSplit]:
    name = os.path.expanduser(pattern)  # noqa: PTH111 (Path's raises on a name like `~x.png`)
    path = Path(name)
    if name != SAMPLE_NAME and not path.exists():
        # Windows shells do not expand glob patterns.
        matches = sorted(glob.glob(name, recursive=True), key=get_natural_sort_key)  # noqa: PTH207
        for match in matches:
            if not ("**" in name and Path(match).is_dir()) and not is_ignored_file(
                Path(match).name
            ):
                yield from _expand_path(match, preprocessor, qualify_names or len(matches) > 1)
        if not matches:
            yield SkippedInput(name, "no such file")
        return
    file = DataFile.from_path(path)
    if preprocessor.kind == "images" and (path.is_dir() or is_archive(path)):
        prefix = path.as_posix() + "/" if path != Path() else ""
        image_files = filter(is_image, list_files(path))
        images = (replace(image, name=prefix + image.name) for image in image_files)
        if first := next(images, None):
            yield first
            yield from images
            return
    elif (
        preprocessor.kind == "images"
        and pattern != SAMPLE_NAME
        and not _is_table_or_array_file(file)
    ):
        yield file
        return
    # The ids may match adjacent image files, which a tabular run must not resolve.
    is_table = preprocessor.kind != "images" and file.suffix in TABLE_SUFFIXES and path.is_file()
    try:
        raw = (
            build_table_dataset({"test": read_table(file)})
            if is_table
            else discover_dataset(pattern, labelled=False)
        )
    except ConvoltError as error:
        if not qualify_names:
            raise
        yield SkippedInput(name, str(error))
        return
    split = raw.get_evaluation_split()
    if isinstance(preprocessor, ImagePreprocessor) and preprocessor.is_format_1:
        split = split.to_file_order()
    yield from raw.skipped
    if isinstance(split.inputs, Sequence):
        yield from split.inputs
    else:
        yield (
            replace(split, names=[f"{name}:{row}" for row in split.names])
            if qualify_names
            else split
        )


def _is_table_or_array_file(file: DataFile) -> bool:
    return is_array_file(file) or (file.suffix in TABLE_SUFFIXES and not is_image(file))


def _preprocess_files(
    chunk: Sequence[DataFile | SkippedInput | RawSplit], preprocessor: Preprocessor
) -> InputBatch:
    skipped = [entry for entry in chunk if isinstance(entry, SkippedInput)]
    files = [entry for entry in chunk if isinstance(entry, DataFile)]
    if not isinstance(preprocessor, ImagePreprocessor):
        skipped += [
            SkippedInput(file.name, "an image, but the run expects tabular data") for file in files
        ]
        return InputBatch([], np.empty((0, *preprocessor.shape), np.float32), [], skipped)
    images, failures = read_images(files, preprocessor.read_file, preprocessor.shape)
    skipped += [SkippedInput(files[row].name, reason) for row, reason in failures.items()]
    rows = [row for row in range(len(files)) if row not in failures]
    readable = [files[row] for row in rows]
    notes = find_ignored_frames(readable)
    return InputBatch([file.name for file in readable], images[rows], readable, skipped, notes)


def _preprocess_rows(
    split: RawSplit, preprocessor: Preprocessor, batch_size: int
) -> Iterator[InputBatch]:
    if isinstance(preprocessor, TabularPreprocessor):
        inputs = preprocessor.encode(get_tabular_inputs(split))
    else:
        assert isinstance(preprocessor, ImagePreprocessor)
        images = split.inputs
        if isinstance(images, np.ndarray) and images.shape[1:] == (math.prod(preprocessor.shape),):
            images = images.reshape(-1, *preprocessor.shape)
        else:
            images = require_images(split, None).inputs
        assert isinstance(images, np.ndarray)
        inputs = preprocessor.convert_to_bytes(images)
    table = split.inputs if isinstance(split.inputs, Table) else None
    for start in range(0, len(split), batch_size):
        names = split.names[start : start + batch_size]
        batch = inputs[start : start + batch_size]
        if isinstance(preprocessor, ImagePreprocessor):
            batch = replace(preprocessor, value_range=None).convert_array(batch)
        notes = table.notes if table and not start else ()
        yield InputBatch(names, batch, [None] * len(names), notes=notes, table=table)
