"""Writers for a stream of predictions: CSV rows, image files, and copies sorted by class."""

import glob
import io
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any, TextIO

import numpy as np
import pandas as pd
from PIL import Image

from convolt.data import CsvWriter, DataFile, InputBatch
from convolt.data.dataset import Array
from convolt.errors import ConvoltError
from convolt.evaluation.file_names import DirectoryWriter, assign_directory_names
from convolt.runs.reader import METADATA_FILE, MODEL_FILE, REPORT_FILE, SOURCE_FILE
from convolt.utils.atomic_write import write_atomically
from convolt.utils.logging import logger

OutputBatches = Iterable[tuple[InputBatch, Array]]
"""Batches of inputs, each with the model's outputs for it."""
CsvRow = Sequence[Any]

LOW_CONFIDENCE_LABEL = "unsure"
_PREDICTION_HEADER = re.compile(rb"input,(label,probability\r?\n|value\r?\n|(code|value)_1\b)")
_HEADER_BYTES = 1024


def generate_frame_rows(frames: Iterable[pd.DataFrame]) -> Iterator[CsvRow]:
    """A header and the rows of `frames`, whose last column is numeric."""
    for index, frame in enumerate(frames):
        if index == 0:
            yield list(frame.columns)
        # `itertuples` would widen float32 values.
        values = frame.iloc[:, -1].to_numpy()
        for (*texts, _), value in zip(frame.itertuples(index=False), values, strict=True):
            yield [*texts, round_to_dtype_precision(value)]


def generate_vector_rows(
    batches: OutputBatches, prefix: str, column_names: Sequence[str] | None = None
) -> Iterator[CsvRow]:
    """A header and each input's flattened output. Columns default to `prefix` and a number."""
    for index, (batch, outputs) in enumerate(batches):
        vectors = outputs.reshape(len(outputs), -1)
        if index == 0:
            numbered = [f"{prefix}_{number}" for number in range(1, vectors.shape[1] + 1)]
            yield ["input", *(column_names or numbered)]
        for name, vector in zip(batch.names, vectors, strict=True):
            yield [name, *map(round_to_dtype_precision, vector)]


def round_to_dtype_precision(value: float | np.float32) -> float:
    """A NumPy float with the digits of its own dtype, and none from widening it."""
    return float(str(value))


def write_csv(
    rows: Iterable[CsvRow], out: Path | None, protected_paths: Iterable[str | Path]
) -> None:
    """Write to stdout, or atomically to `out`, which must not match any of `protected_paths`."""
    if out is None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape", newline="")
        _write_rows(rows, sys.stdout)
        return
    if out.exists():
        _check_replaceable(out, protected_paths)
    out.parent.mkdir(parents=True, exist_ok=True)
    with (
        write_atomically(out) as temporary_path,
        temporary_path.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
    ):
        _write_rows(rows, file)


def write_images(batches: OutputBatches, directory: Path) -> None:
    get_writer = cache(DirectoryWriter)
    for batch, outputs in batches:
        pixels = outputs.round().clip(0, 255).astype(np.uint8)
        for name, image in zip(batch.names, pixels, strict=True):
            encoded = io.BytesIO()
            Image.fromarray(image[..., 0] if image.shape[-1] == 1 else image).save(encoded, "PNG")
            get_writer(directory).add_file(f"{PurePosixPath(name).stem}.png", encoded.getvalue())


class FileSorter:
    """Copies each input file to the directory of its predicted class."""

    def __init__(self, root: Path, classes: Sequence[str], min_confidence: float) -> None:
        labels = [*classes, LOW_CONFIDENCE_LABEL] if min_confidence else classes
        names = assign_directory_names(labels)
        for index, (label, name) in enumerate(zip(labels, names, strict=True)):
            if name != label:
                subject = f"class {label!r}" if index < len(classes) else "low confidence"
                logger.info(f"--sort-into uses the directory {name!r} for {subject}.")
        self._get_writer = cache(lambda index: DirectoryWriter(root / names[index]))
        self._min_confidence = min_confidence

    def copy_files(self, files: Sequence[DataFile | None], probabilities: Array) -> None:
        # By index, because a class may itself be named `unsure`.
        is_low_confidence = probabilities.max(axis=1) < self._min_confidence
        indices = np.where(is_low_confidence, probabilities.shape[1], probabilities.argmax(axis=1))
        for file, index in zip(files, indices, strict=True):
            if file is None:
                raise ConvoltError(
                    "--sort-into copies image files, and these inputs are not files."
                )
            self._get_writer(index).add_file(file.base_name, file.read_bytes())


def _check_replaceable(out: Path, protected_paths: Iterable[str | Path]) -> None:
    if not out.is_file():
        raise ConvoltError(f"--out names a CSV file to write, and {out} is not a file.")
    is_image = out.suffix.lower() in Image.registered_extensions()
    if is_image or any(_is_matched_input(out, path) for path in protected_paths):
        raise ConvoltError(
            f"{out} is an input or an image, and is not overwritten. Choose another --out."
        )
    if _is_binary_or_run_file(out):
        raise ConvoltError(
            f"{out} is a binary file or part of a run, and is not replaced by a CSV file. "
            "Choose another --out."
        )


def _is_matched_input(file: Path, path_or_glob: str | Path) -> bool:
    """Whether `path_or_glob` matches `file`, or its directory unless it holds predictions."""
    pattern = os.path.expanduser(path_or_glob)  # noqa: PTH111 (Path's raises on `~x.png`)
    matches = map(Path, (pattern, *glob.glob(pattern, recursive=True)))  # noqa: PTH207
    # Compared by identity, because a case-insensitive file system has many names for one file.
    paths = [path for path in matches if path.exists()]
    if any(map(file.samefile, paths)):
        return True
    if _PREDICTION_HEADER.match(_read_header(file)):
        return False
    parents = file.resolve().parents
    return any(path.samefile(parent) for path in paths if path.is_dir() for parent in parents)


def _is_binary_or_run_file(file: Path) -> bool:
    if (
        file.name.lower() in (MODEL_FILE, METADATA_FILE, REPORT_FILE, SOURCE_FILE)
        and file.with_name(METADATA_FILE).exists()
    ):
        return True
    # A spreadsheet may have saved an earlier output as UTF-16, which has zero bytes.
    return file.suffix.lower() != ".csv" and b"\0" in _read_header(file)


def _read_header(file: Path) -> bytes:
    with file.open("rb") as stream:
        return stream.read(_HEADER_BYTES)


def _write_rows(rows: Iterable[CsvRow], stream: TextIO) -> None:
    writer = CsvWriter(stream)
    for row in rows:
        writer.write(row)
