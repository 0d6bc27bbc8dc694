"""Running a user's script, unedited, as `python script.py` would."""

import os
import re
import runpy
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

from convolt.errors import ConvoltError
from convolt.keras_integration.compat.backend_detection import find_tensorflow_requirement
from convolt.keras_integration.compat.import_hook import has_tensorflow
from convolt.keras_integration.launcher.worker_bootstrap import redirect_worker_imports
from convolt.keras_integration.lifecycle import enable
from convolt.utils.logging import logger

_BACKEND_ASSIGNMENT = re.compile(
    rb"""^[^#\n]*KERAS_BACKEND["'\]\s]*[=,]\s*["'](\w+)""", re.MULTILINE
)


def run_script(path: str | Path, arguments: Sequence[str] = ()) -> None:
    """Run the script as `__main__` with Convolt enabled. Its exceptions and exits pass through.

    A script that needs another backend than JAX runs without Convolt, with a warning.
    """
    script = Path(path)
    if not script.is_file():
        raise ConvoltError(f"There is no script at {script}.")
    if script.suffix == ".ipynb":
        raise ConvoltError(
            f"{script} is a notebook. Put `import convolt; convolt.enable()` in its first cell."
        )
    if reason := _find_backend_requirement(script.resolve()):
        logger.warning(f"{script.name} {reason}, so it runs as it is, without the speed-up.")
    else:
        enable()
    sys.argv = [str(path), *arguments]
    sys.path.insert(0, str(script.resolve().parent))
    try:
        with redirect_worker_imports(enabled=not reason):
            runpy.run_path(str(path), run_name="__main__")
    except ConvoltError as error:
        # The command shows these without a traceback, so the message must include the line.
        frames = traceback.extract_tb(error.__traceback__)
        line = [frame.lineno for frame in frames if frame.filename == str(path)][-1]
        raise ConvoltError(f"{script.name}, line {line}: {error}") from error


def _find_backend_requirement(script: Path) -> str | None:
    text = script.read_bytes()
    assigned_backends = _BACKEND_ASSIGNMENT.findall(text)
    if b"torch" in assigned_backends or (
        os.environ.get("KERAS_BACKEND") == "torch" and b"torch" in text
    ):
        return "is written for Keras's PyTorch backend"
    if not has_tensorflow() or b"jax" in assigned_backends:
        return None
    if b"TF_USE_LEGACY_KERAS" in text or os.environ.get("TF_USE_LEGACY_KERAS") == "1":
        return "needs TensorFlow's Keras 2"
    reason = find_tensorflow_requirement(script)
    return reason and f"needs Keras on TensorFlow (it uses {reason})"
