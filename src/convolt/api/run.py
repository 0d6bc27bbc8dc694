"""`Run`: prediction and evaluation with a trained run."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

from convolt import data, keras_integration
from convolt.api.builtin_datasets import get_dataset_name
from convolt.api.run_inputs import InputReader
from convolt.data.dataset import Array
from convolt.evaluation.inference import run_model
from convolt.evaluation.prediction_writers import generate_vector_rows, write_csv
from convolt.models.adapters import extract_encoder
from convolt.models.keras_config import pin_rescaling_axis, use_default_config
from convolt.report.page import embed_in_iframe
from convolt.runs import RunMetadata, StoredRun, open_run
from convolt.runs.reader import REPORT_FILE
from convolt.tasks.base import PredictionOptions
from convolt.tasks.registry import check_stored_task, check_task_options, get_task
from convolt.training.options import get_single_target
from convolt.utils.logging import logger


class Run:
    """The result of `convolt.train` and `convolt.load`."""

    def __init__(
        self,
        folder: Path,
        record: RunMetadata,
        trust: bool = False,
        model: keras.Model | None = None,
    ) -> None:
        keras_integration.enable_by_default()
        check_stored_task(record.task, folder)
        self.folder, self.record = folder, record
        self.classes, self.metrics = record.classes, record.metrics
        self._stored, self._model = StoredRun(folder, record, trust), model
        self._task = get_task(record.task)

    @property
    def model(self) -> keras.Model:
        """The Keras model, which takes preprocessed inputs: for images, pixels from 0 to 255."""
        return pin_rescaling_axis(self._stored.model if self._model is None else self._model)

    @cached_property
    def preprocessor(self) -> data.Preprocessor:
        return data.deserialize_preprocessor(self.record.preprocessing)

    def predict(self, inputs: Any, *, top: int = 1, min_confidence: float = 0.0) -> Any:
        """Predictions for files, directories, globs, arrays, PIL images or a data frame.

        A classifier returns a data frame of `input`, `label` and `probability`, with `top` rows for
        each input, and a regression one of `input` and `value`. An autoencoder returns the
        reconstructed inputs as an array.
        """
        options = PredictionOptions(top=top, min_confidence=min_confidence)
        check_task_options(self._task, options.get_task_options())
        batches = self._stream_outputs(self._create_reader(inputs))
        return self._task.collect_predictions(batches, self.classes, options)

    def outputs(self, inputs: Any) -> NDArray[np.float32]:
        """The model's outputs as an array; for a classifier, a column for each of `classes`."""
        batches = self._stream_outputs(self._create_reader(inputs))
        return np.concatenate([outputs for _, outputs in batches])

    def embed(self, inputs: Any) -> NDArray[np.float32]:
        """Embeddings: an autoencoder's latent code, or any other model's last hidden layer."""
        batches = _stream_model(self._encoder, self._create_reader(inputs))
        return np.concatenate([embeddings for _, embeddings in batches])

    @use_default_config()
    def evaluate(
        self, labelled: Any, *, target: str | None = None, label_from: str | None = None
    ) -> dict[str, Any]:
        """Metrics on labelled data; on its test split, if it has one."""
        record, target = self.record, get_single_target(target)
        # A table's target is stored in its preprocessor; that of a list of images is not.
        if target is None and self.preprocessor.kind == "images":
            target = record.request.get("target")
        label_from = label_from or record.request.get("label_from")
        reader = InputReader(labelled, self.preprocessor, self.classes, target, label_from)
        metrics = self._task.compute_metrics(self.model, self.preprocessor, record.settings, reader)
        train_count = record.samples.get("train", 0)
        seen_counts = (train_count, train_count + record.samples.get("validation", 0))
        if get_dataset_name(labelled) == record.data and reader.row_count in seen_counts:
            logger.warning(
                "This appears to be the data that the run was trained on, so the metrics are "
                "optimistic."
            )
        skipped = [item.to_json() for item in reader.skipped]
        return {**metrics, "count": reader.row_count, "skipped": skipped}

    def write_predictions(
        self, inputs: list[str], options: PredictionOptions
    ) -> list[data.SkippedInput]:
        """`convolt predict`. Returns the inputs that could not be read."""
        check_task_options(self._task, options.get_task_options())
        paths = (*inputs, options.like, *self.folder.iterdir())
        options = replace(options, protected_paths=[path for path in paths if path])
        reader = self._create_reader(inputs)
        batches = self._stream_outputs(reader)
        self._task.write_predictions(batches, self.classes, self.preprocessor, options)
        return reader.skipped

    def write_embeddings(self, inputs: list[str], out: Path | None) -> list[data.SkippedInput]:
        """`convolt embed`. Returns the inputs that could not be read."""
        reader = self._create_reader(inputs)
        rows = generate_vector_rows(_stream_model(self._encoder, reader), "code")
        write_csv(rows, out, [*filter(None, inputs), *self.folder.iterdir()])
        return reader.skipped

    def _create_reader(self, inputs: Any) -> InputReader:
        return InputReader(inputs, self.preprocessor, self.classes)

    def _stream_outputs(self, reader: InputReader) -> Iterator[tuple[data.InputBatch, Array]]:
        for batch, outputs in _stream_model(self.model, reader):
            yield batch, self._task.decode_outputs(outputs, self.preprocessor)

    @cached_property
    def _encoder(self) -> keras.Model:
        """Cached, because each new model is compiled."""
        with use_default_config():
            return extract_encoder(self.model)

    def __repr__(self) -> str:
        return f"<Run {self.folder}: {self.record.model} on {self.record.data}>"

    def _repr_html_(self) -> str | None:
        page = self.folder / REPORT_FILE
        return embed_in_iframe(page.read_text(encoding="utf-8")) if page.is_file() else None


def load(folder: str | Path, *, trust: bool = False) -> Run:
    """Open a run directory. None of its author's code is executed unless `trust` is set."""
    stored = open_run(folder, trust)
    return Run(stored.directory, stored.metadata, trust)


def _stream_model(
    model: keras.Model, reader: InputReader
) -> Iterator[tuple[data.InputBatch, Array]]:
    for batch in reader.iterate_batches():
        with use_default_config():
            outputs = run_model(model, batch.inputs)
        yield batch, outputs
