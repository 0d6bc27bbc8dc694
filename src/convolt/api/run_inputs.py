"""The data that a stored run is applied to, preprocessed as its training data was."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from convolt import data
from convolt.api.builtin_datasets import fetch_builtin_dataset
from convolt.api.skipped_inputs import log_skipped_inputs
from convolt.data.dataset import Array
from convolt.data.io.files import is_archive, list_files
from convolt.data.raw_dataset import parse_split_name
from convolt.errors import ConvoltError
from convolt.utils.logging import logger

_EVALUATION_BATCH_SIZE = 256


@dataclass
class InputReader:
    """Reads `inputs`, counts them, and collects in `skipped` those that are unreadable."""

    inputs: Any
    preprocessor: data.Preprocessor
    classes: list[str]
    target: str | None = None
    label_from: str | None = None
    skipped: list[data.SkippedInput] = field(default_factory=list)
    row_count: int = 0

    def iterate_batches(self) -> Iterator[data.InputBatch]:
        """Every input, in the given order."""
        return self._stream_batches(self.inputs)

    def read_labelled_samples(self) -> data.Samples:
        """The test split if there is one, or else all samples."""
        source = self._fetch_builtin_test_split(self.inputs) or self.inputs
        return self._load_samples(
            source, self.classes, target=self.target, label_from=self.label_from
        )

    def iterate_inputs(self) -> Iterator[Array]:
        """Batches of the test split if there is one, or else of all inputs. Labels are ignored."""
        inputs = self.inputs
        if _is_labelled_pair(inputs):
            # As in training: (inputs, labels), or a training pair and a test pair.
            inputs = inputs[1][0] if all(map(_is_labelled_pair, inputs)) else inputs[0]
        if not _has_test_split(inputs):
            yield from (batch.inputs for batch in self._stream_batches(inputs))
            return
        samples = self._load_samples(inputs, [], labelled=False)
        for start in range(0, len(samples), _EVALUATION_BATCH_SIZE):
            yield np.asarray(samples.inputs[start : start + _EVALUATION_BATCH_SIZE])

    def _stream_batches(self, inputs: Any) -> Iterator[data.InputBatch]:
        is_single_item = isinstance(inputs, list) and len(inputs) == 1
        if test_split := self._fetch_builtin_test_split(inputs[0] if is_single_item else inputs):
            inputs = test_split[0]
        for batch in data.stream_inputs(inputs, self.preprocessor):
            log_skipped_inputs(batch.skipped)
            self.skipped += batch.skipped
            self.row_count += len(batch.names)
            for note in batch.notes:
                logger.info(note)
            if batch.names:
                yield batch
        if not self.row_count:
            raise ConvoltError("None of the inputs could be read.")

    def _load_samples(self, source: Any, classes: list[str], **options: Any) -> data.Samples:
        samples, skipped = data.load_evaluation_samples(
            source, self.preprocessor, classes, on_note=logger.info, **options
        )
        log_skipped_inputs(skipped)
        self.skipped += skipped
        self.row_count += len(samples)
        return samples

    def _fetch_builtin_test_split(self, name: Any) -> tuple[Array, Array] | None:
        """The test arrays of a built-in data set, labelled by name or by index as the run is."""
        arrays, class_names = fetch_builtin_dataset(name)
        if arrays is name:
            return None
        images, labels = arrays[1]
        uses_names = class_names and set(class_names) & set(self.classes)
        return images, np.array(class_names)[labels] if uses_names else labels


def _is_labelled_pair(inputs: Any) -> bool:
    """Whether `inputs` is (inputs, labels), and not two paths or two Pillow images."""
    has_two_items = isinstance(inputs, tuple) and len(inputs) == 2
    return has_two_items and not isinstance(inputs[0], str | os.PathLike | Image.Image)


def _has_test_split(inputs: Any) -> bool:
    """Whether `inputs` is a directory or a zip file with training and test directories."""
    if not isinstance(inputs, str | os.PathLike) or not (path := Path(inputs)).exists():
        return False
    if not (path.is_dir() or is_archive(path)):
        return False
    parents = {parent.name for file in list_files(path) for parent in Path(file.name).parents}
    return {"train", "test"} <= set(map(parse_split_name, parents))
