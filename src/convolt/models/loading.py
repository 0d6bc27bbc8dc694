"""Models from files: a saved `.keras` model, or a Python file with a `build` function."""

import runpy
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import keras

from convolt.errors import ConvoltError
from convolt.models.lambda_recompilation import (
    ModelRebuilder,
    check_lambda_bytecode,
    recompile_lambdas,
)
from convolt.models.registry import ModelBuilder

_TRUST_HINT = (
    "\nIf the model contains custom code (a Lambda or a custom layer) and you trust its author, "
    "add --trust (in Python: trust=True)."
)


def load_model(
    path: Path,
    trust: bool = False,
    source: Path | None = None,
    rebuild_model: ModelRebuilder | None = None,
) -> keras.Model:
    """Load a `.keras` file. Its embedded code and `source` are executed only with `trust`.

    `rebuild_model` recompiles the lambdas of a file that another version of Python saved.
    """
    if not path.is_file():
        raise ConvoltError(f"There is no model at {path}.")
    custom_objects = _execute_file(source) if trust and source and source.is_file() else None
    try:
        # Checking the ZIP signature, not the suffix, rejects HDF5 files, which have no safe mode.
        with path.open("rb") as file:
            if file.read(2) != b"PK":
                raise ConvoltError(f"{path} is not a model saved by Keras 3.")
        if rebuild_model is None:
            check_lambda_bytecode(path)
        with (
            recompile_lambdas(path, rebuild_model)
            if trust and rebuild_model
            else nullcontext(path) as model_path
        ):
            return keras.saving.load_model(
                model_path, custom_objects, compile=False, safe_mode=not trust
            )
    except ConvoltError:
        raise
    except Exception as error:
        reason = (str(error).strip() or repr(error)).splitlines()[-1][:300]
        hint = "" if trust else _TRUST_HINT
        raise ConvoltError(f"Cannot open {path}: {reason}{hint}") from error


def load_builder(path: Path) -> ModelBuilder:
    """Load the function `build(input_shape, classes)` from a user's Python file."""
    if not path.is_file():
        raise ConvoltError(f"There is no model file at {path}.")
    build = _execute_file(path).get("build")
    if not callable(build):
        raise ConvoltError(
            f"{path} has no function build(input_shape, classes). "
            "`convolt models cnn` prints a template."
        )

    def build_checked(input_shape: tuple[int, ...], classes: int) -> keras.Model:
        with _report_user_errors(path):
            model = build(input_shape, classes)
        if not isinstance(model, keras.Model):
            raise ConvoltError(f"build() in {path} returned {model!r}, not a Keras model.")
        return model

    return build_checked


def _execute_file(path: Path) -> dict[str, Any]:
    with _report_user_errors(path):
        return runpy.run_path(str(path), run_name="convolt_model_file")


@contextmanager
def _report_user_errors(path: Path) -> Iterator[None]:
    """Convert an exception in the user's file to a ConvoltError with its line number."""
    try:
        yield
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(path)]
        location = f"{path}{lines[-1] if lines else ''}"
        raise ConvoltError(f"{location}: {type(error).__name__}: {error}") from error
