"""The built-in data sets that Keras downloads."""

import contextlib
import os
import sys
from pathlib import Path
from typing import Any

import keras

from convolt.data.builtin_datasets import DOWNLOADED_DATASETS
from convolt.errors import ConvoltError


def fetch_builtin_dataset(data: Any) -> tuple[Any, tuple[str, ...] | None]:
    """The arrays and class names of a built-in data set. Any other `data` is returned unchanged.

    A path of that name in the working directory takes precedence.
    """
    if not isinstance(data, str) or data not in DOWNLOADED_DATASETS or Path(data).exists():
        return data, None
    dataset = getattr(keras.datasets, data.replace("-", "_"))
    try:
        with contextlib.redirect_stdout(sys.stderr):
            return dataset.load_data(), DOWNLOADED_DATASETS[data]
    except Exception as error:  # Keras raises a bare Exception for a failed download
        raise ConvoltError(
            f"Cannot download {data}: {error}\n"
            "With no network, give a directory of its IDX files, or `sample` for the subset of "
            "Fashion-MNIST that comes with Convolt."
        ) from error


def get_dataset_name(data: Any) -> str:
    """The data's name in run.json: only the base name, because runs are shared."""
    if not isinstance(data, str | os.PathLike):
        return "data"
    return Path(os.path.normpath(Path(data).absolute())).name or "data"
