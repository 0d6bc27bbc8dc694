"""Read access to a finished run directory. Keras is imported only to load the model."""

import platform
import zipfile
import zlib
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from convolt.errors import ConvoltError
from convolt.runs.metadata import RunMetadata

if TYPE_CHECKING:
    import keras

METADATA_FILE = "run.json"
MODEL_FILE = "model.keras"
REPORT_FILE = "report.html"
LAYERS_FILE = "layers.html"
SAMPLES_FILE = "samples.npz"
SOURCE_FILE = "model.py"
CHECKPOINT_DIRECTORY = "checkpoint"


@dataclass(frozen=True)
class StoredRun:
    directory: Path
    metadata: RunMetadata
    trust: bool = False

    @cached_property
    def model(self) -> keras.Model:
        from convolt.models.keras_config import pin_rescaling_axis, use_default_config
        from convolt.models.loading import load_model

        saved_version = self.metadata.versions.get("python", "").split(".")[:2]
        rebuild_model = (
            None
            if saved_version == list(platform.python_version_tuple()[:2])
            else self._rebuild_model
        )
        with use_default_config():
            model = load_model(
                self.directory / MODEL_FILE, self.trust, self.directory / SOURCE_FILE, rebuild_model
            )
        # The metadata was read earlier, and its classes and preprocessing match only its own model.
        current = RunMetadata.read_file(self.directory / METADATA_FILE)
        if (current.request, current.seconds) != (self.metadata.request, self.metadata.seconds):
            raise ConvoltError(
                f"{self.directory} was overwritten after it was opened. Load it again."
            )
        return pin_rescaling_axis(model)

    def _rebuild_model(self) -> keras.Model | None:
        """Build an untrained model from the run's source file, with the arguments of training."""
        from convolt.data import deserialize_preprocessor
        from convolt.models.loading import load_builder

        if not (self.directory / SOURCE_FILE).is_file():
            return None
        shape = deserialize_preprocessor(self.metadata.preprocessing).shape
        output_count = self.metadata.settings.get("latent") or len(self.metadata.classes) or 1
        return load_builder(self.directory / SOURCE_FILE)(shape, output_count)

    @property
    def samples(self) -> tuple[NDArray[Any], NDArray[Any]] | None:
        """The stored held-out model inputs and their targets, or None if the run has none."""
        if not (self.directory / SAMPLES_FILE).is_file():
            return None
        try:
            with (self.directory / SAMPLES_FILE).open("rb") as file, np.load(file) as stored:
                return stored["inputs"], stored["labels"]
        except (EOFError, KeyError, ValueError, zipfile.BadZipFile, zlib.error) as error:
            raise ConvoltError(
                f"{self.directory / SAMPLES_FILE} is damaged. The run works without it, "
                "so delete it."
            ) from error


def open_model(path: Path, trust: bool = False) -> keras.Model:
    """Load a `.keras` file. The model of a run may need the other files in its directory."""
    from convolt.models.loading import load_model

    run = find_run(path, trust)
    return run.model if run else load_model(path, trust)


def find_run(model_file: Path, trust: bool = False) -> StoredRun | None:
    """The run whose model `model_file` is, if any."""
    if model_file.name == MODEL_FILE:
        # The directory may not be a run: other programs also write a run.json.
        with suppress(ConvoltError):
            return open_run(model_file.parent, trust)
    return None


def open_run(directory: str | Path, trust: bool = False) -> StoredRun:
    """Open a run. None of its author's code is executed unless `trust` is set."""
    directory = Path(directory)
    if (directory / METADATA_FILE).is_file():
        return StoredRun(directory, RunMetadata.read_file(directory / METADATA_FILE), trust)
    if (directory / CHECKPOINT_DIRECTORY).is_dir():
        raise ConvoltError(
            f"The training in {directory} has not finished. Repeat its command with --resume."
        )
    raise ConvoltError(
        f"{directory} is not a run: it has no {METADATA_FILE}. "
        "Give the directory that `convolt train` wrote."
    )
