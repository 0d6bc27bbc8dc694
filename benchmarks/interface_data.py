"""Seeded files for `benchmarks.interfaces`, in shapes that nothing was tuned to.

python -m benchmarks.interface_data NAME PATH SCALE
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.loading import write_photos
from benchmarks.workloads.data import make_data
from benchmarks.workloads.model_sets import REFERENCE


def _make_samples(shape: tuple[int, ...], count: int) -> tuple[np.ndarray, np.ndarray]:
    return make_data(replace(REFERENCE[0], input_shape=shape), count)


def _write_images(path: Path, scale: int) -> None:
    inputs, labels = _make_samples((26, 30, 1), 2500 * scale)
    np.savez(path, x=(255 * inputs).astype(np.uint8), y=labels)


def _write_series(path: Path, scale: int) -> None:
    inputs, labels = _make_samples((40, 3), 2500 * scale)
    np.savez(path, x=inputs, y=labels)


def _write_table(path: Path, scale: int) -> None:
    """Twelve numeric columns (three with missing values), a category, and a 10% minority class."""
    inputs, labels = _make_samples((13,), 5000 * scale)
    inputs[:, :3][np.random.default_rng(0).random((len(inputs), 3)) < 0.1] = np.nan
    table = pd.DataFrame(inputs[:, :12]).add_prefix("sensor_")
    table["site"] = np.array(list("abcde"))[(5 * inputs[:, 12]).astype(int)]
    table["label"] = np.where(labels == 0, "fault", "sound")
    table.to_csv(path, index=False, float_format="%.4f")


WRITERS = {
    "images.npz": _write_images,
    "series.npz": _write_series,
    "table.csv": _write_table,
    "photos": lambda path, scale: write_photos(path, range(50 * scale)),
    "files": lambda path, scale: write_photos(path, range(1000 * scale)),
}


if __name__ == "__main__":
    name, path, scale = sys.argv[1:]
    WRITERS[name](Path(path), int(scale))
