"""Write access to a run directory. No failure can destroy a finished run or a user's file."""

import itertools
import json
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from convolt.errors import ConvoltError
from convolt.runs.locking import LOCK_FILE, lock_directory
from convolt.runs.metadata import RunMetadata
from convolt.runs.ownership import (
    DISCARDED_DIRECTORY,
    REQUEST_FILE,
    STAGING_DIRECTORY,
    check_ownership,
)
from convolt.runs.reader import (
    CHECKPOINT_DIRECTORY,
    LAYERS_FILE,
    METADATA_FILE,
    MODEL_FILE,
    REPORT_FILE,
    SAMPLES_FILE,
    SOURCE_FILE,
)
from convolt.utils.atomic_write import write_atomically


@dataclass(frozen=True)
class RunWriter:
    directory: Path
    is_finished: bool = False
    """Whether --resume found a finished run, which leaves nothing to write."""

    @property
    def checkpoint_directory(self) -> Path:
        return self.directory / CHECKPOINT_DIRECTORY

    def check_source(self, source: Path | None) -> None:
        """Refuse to copy `source` over a `model.py` that the user added to the run."""
        path = self.directory / SOURCE_FILE
        if source and self._has_user_source() and path.read_bytes() != source.read_bytes():
            raise ConvoltError(
                f"The new run would replace {path}, which is not a copy of an earlier --model. "
                "Move that file, or choose another --out."
            )

    def _has_user_source(self) -> bool:
        metadata_path = self.directory / METADATA_FILE
        is_copy = metadata_path.is_file() and RunMetadata.read_file(
            metadata_path
        ).model.lower().endswith(".py")
        return (self.directory / SOURCE_FILE).is_file() and not is_copy

    @contextmanager
    def open_checkpoints(
        self, request: dict[str, Any], resume: bool, defaults: Mapping[str, Any]
    ) -> Iterator[None]:
        """Provide the checkpoint directory. It is kept only if the training is interrupted."""
        request_path = self.checkpoint_directory / REQUEST_FILE
        if resume and request_path.is_file():
            check_same_request(json.loads(request_path.read_bytes()), request, defaults)
        else:
            shutil.rmtree(self.checkpoint_directory, ignore_errors=True)
            self.checkpoint_directory.mkdir(parents=True)
            with write_atomically(request_path) as temporary_path:
                temporary_path.write_text(json.dumps(request), encoding="utf-8")
        try:
            yield
        except ConvoltError:
            if not any(self.checkpoint_directory.glob("*.np[yz]")):
                self.discard_checkpoints()
            raise
        self.discard_checkpoints()

    def discard_checkpoints(self) -> None:
        # Renamed first, so that a crash during deletion leaves no incomplete checkpoint.
        discarded_directory = self.directory / DISCARDED_DIRECTORY
        shutil.rmtree(discarded_directory, ignore_errors=True)
        with suppress(FileNotFoundError):
            self.checkpoint_directory.rename(discarded_directory)
        shutil.rmtree(discarded_directory, ignore_errors=True)

    def publish_files(self, writers: Mapping[str, Callable[[Path], object]]) -> None:
        """Write the run's files to a staging directory, then rename them into the run directory.

        `run.json` marks a complete run and is renamed last, so a model is never paired with the
        metadata of another training.
        """
        staging_directory = self.checkpoint_directory / STAGING_DIRECTORY
        staging_directory.mkdir(exist_ok=True)
        for name, write in writers.items():
            with write_atomically(staging_directory / name) as temporary_path:
                write(temporary_path)
        copied_source = () if self._has_user_source() else (SOURCE_FILE,)
        for name in (
            METADATA_FILE,
            REPORT_FILE,
            LAYERS_FILE,
            SAMPLES_FILE,
            *copied_source,
            MODEL_FILE,
        ):
            (self.directory / name).unlink(missing_ok=True)
        for name in sorted(writers, key=lambda name: name == METADATA_FILE):
            (staging_directory / name).replace(self.directory / name)


def check_output_directory(out: str | Path | None, resume: bool, overwrite: bool) -> None:
    """Fail early if `acquire_run_directory` would fail. Nothing is created."""
    if resume and overwrite:
        raise ConvoltError("Give --resume or --overwrite, not both.")
    if out:
        directory = Path(out)
        with lock_directory(directory) if (directory / LOCK_FILE).exists() else nullcontext():
            _check_available(directory, resume or overwrite)


@contextmanager
def acquire_run_directory(
    out: str | Path | None, name: str, resume: bool, overwrite: bool
) -> Iterator[RunWriter]:
    """Lock the directory that a training writes to: `out`, or one that is named after its data."""
    directory = Path(out) if out else _find_resumable_directory(name) if resume else None
    if directory and resume and _is_finished(directory):
        # Not locked, because a finished run may be read-only.
        yield RunWriter(directory, is_finished=True)
        return
    is_new = not (directory and directory.exists())
    directory = directory or _create_default_directory(name)
    try:
        with lock_directory(directory):
            _check_available(directory, resume or overwrite)
            yield RunWriter(directory, is_finished=resume and _is_finished(directory))
    finally:
        if is_new:
            # Succeeds only if the training failed and left the directory empty.
            with suppress(OSError):
                directory.rmdir()


def _check_available(directory: Path, allow_existing_run: bool) -> None:
    check_ownership(directory)
    is_unfinished = (directory / CHECKPOINT_DIRECTORY / REQUEST_FILE).is_file()
    if not allow_existing_run and (is_unfinished or (directory / METADATA_FILE).is_file()):
        raise ConvoltError(
            f"{directory} already holds a run. Choose another --out, or give --overwrite."
            + " It is unfinished, and --resume would continue it." * is_unfinished
        )


def _is_finished(directory: Path) -> bool:
    return (directory / METADATA_FILE).is_file() and not (
        directory / CHECKPOINT_DIRECTORY / REQUEST_FILE
    ).exists()


def _generate_default_directories(name: str) -> Iterator[Path]:
    yield Path("runs", name)
    for number in itertools.count(2):
        yield Path("runs", f"{name}-{number}")


def _find_resumable_directory(name: str) -> Path | None:
    """The latest default directory with checkpoints, or else the latest that exists."""
    existing = list(itertools.takewhile(Path.exists, _generate_default_directories(name)))
    candidates = [path for path in existing if (path / CHECKPOINT_DIRECTORY).is_dir()] or existing
    return candidates[-1] if candidates else None


def _create_default_directory(name: str) -> Path:
    """`mkdir` is atomic, so trainings that start together get different directories."""
    Path("runs").mkdir(exist_ok=True)
    candidates = _generate_default_directories(name)
    while True:
        with suppress(FileExistsError):
            (directory := next(candidates)).mkdir()
            return directory


def check_same_request(
    stored_request: Mapping[str, Any], request: Mapping[str, Any], defaults: Mapping[str, Any]
) -> None:
    """Resuming with other data or options would give a model that no one command reproduces."""
    # An option that an earlier release did not have was at its default.
    stored_request = json.loads(json.dumps({**defaults, **stored_request}))
    for name, value in json.loads(json.dumps(request)).items():
        if name != "fingerprint" and stored_request.get(name) != value:
            old_value, new_value = (
                "not given" if v is None else v for v in (stored_request.get(name), value)
            )
            raise ConvoltError(
                f"Cannot resume: --{name.replace('_', '-')} was {old_value} "
                f"and is now {new_value}. "
                "Repeat the first command with --resume added, or restart with --overwrite."
            )
    if stored_request.get("fingerprint") != request["fingerprint"]:
        raise ConvoltError(
            "Cannot resume: the data or the model file has changed since the training began. "
            "Restore it, or restart with --overwrite."
        )
