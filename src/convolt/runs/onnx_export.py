"""ONNX export. The file is written only after ONNX Runtime reproduces the model's outputs."""

import importlib.util
import json
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import jax
import keras
import numpy as np
from numpy.typing import NDArray

from convolt.errors import ConvoltError
from convolt.models.keras_config import use_default_config
from convolt.runs.metadata import RunMetadata
from convolt.runs.reader import StoredRun
from convolt.utils.atomic_write import write_atomically

INPUT_NAME, OUTPUT_NAME = "input", "output"
OPSET = 17
TOLERANCE = 1e-4

_REQUIRED_PACKAGES = ("onnx", "onnxruntime", "tensorflow", "tf2onnx")
_VERIFICATION_BATCH_SIZE = 8


@use_default_config()
def export_onnx(run: StoredRun, path: Path) -> float:
    """Write the ONNX file, and return the relative error that `verify_outputs` measured."""
    if path.suffix.lower() != ".onnx" or path.is_dir():
        raise ConvoltError(f"Name a file that ends in .onnx to export to, not {path}.")
    if missing := [name for name in _REQUIRED_PACKAGES if not importlib.util.find_spec(name)]:
        raise ConvoltError(
            f"Exporting needs {', '.join(missing)}. Install Convolt's extra `onnx`: "
            'in its checkout, pip install ".[onnx]"'
        )
    # Loading the model in this process reports a damaged or untrusted run with its usual message.
    model = run.model
    path.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(path) as temporary_path:
        _run_converter(run, temporary_path)
        _write_model_properties(temporary_path, run.metadata)
        return verify_outputs(temporary_path, model, _create_verification_inputs(run))


def verify_outputs(path: Path, model: keras.Model, inputs: NDArray[np.float32]) -> float:
    """The maximum absolute difference between file and model, relative to the largest output.

    `inputs` run as one batch and the first row again alone, to verify the dynamic batch size.
    """
    import onnxruntime

    # A GPU multiplies in TF32 by default, whose rounding error alone exceeds `TOLERANCE`.
    with jax.default_matmul_precision("highest"):
        expected = model.predict_on_batch(inputs)
    try:
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        outputs = [session.run(None, {INPUT_NAME: batch})[0] for batch in (inputs, inputs[:1])]
        errors = np.concatenate(outputs) - np.concatenate([expected, expected[:1]])
    except Exception as error:
        # ONNX Runtime's errors share no base class.
        raise _create_export_error(
            f"ONNX Runtime cannot run the converted model: {error}"
        ) from error
    difference = float(np.abs(errors).max() / (np.abs(expected).max() or 1))
    if not difference <= TOLERANCE:
        raise _create_export_error(
            f"The converted model's outputs differ from the Keras model's by {difference:.1e}, "
            f"and the limit is {TOLERANCE:.0e}."
        )
    return difference


def _run_converter(run: StoredRun, destination: Path) -> None:
    # -P keeps the working directory, which may be an untrusted run, off the import path.
    command = [sys.executable, "-P", "-m", "convolt.runs.onnx_converter"]
    process = subprocess.run(
        [*command, run.directory, destination, str(run.trust)],
        # On a GPU, TensorFlow would trace recurrent layers as cuDNN calls, which do not convert.
        env=os.environ | {"KERAS_BACKEND": "tensorflow", "CUDA_VISIBLE_DEVICES": "-1"},
        capture_output=True,
        errors="replace",
    )
    if process.returncode:
        last_lines = "\n".join(process.stderr.strip().splitlines()[-8:])
        raise _create_export_error(
            "The model could not be converted. A custom layer must be written with "
            f"keras.ops, not JAX. Converter output:\n{last_lines}"
        )


def _write_model_properties(path: Path, metadata: RunMetadata) -> None:
    """Store the task, classes and preprocessing as JSON values in the ONNX metadata."""
    import onnx

    graph = onnx.load_model_from_string(path.read_bytes())
    graph.producer_name, graph.producer_version = "convolt", version("convolt")
    properties = {
        "task": metadata.task,
        "classes": metadata.classes,
        "preprocessing": metadata.preprocessing,
    }
    onnx.helper.set_model_props(
        graph, {name: json.dumps(value) for name, value in properties.items()}
    )
    path.write_bytes(graph.SerializeToString())


def _create_verification_inputs(run: StoredRun) -> NDArray[np.float32]:
    """The run's stored held-out inputs, or else uniform noise in the model's input range."""
    if samples := run.samples:
        return samples[0][:_VERIFICATION_BATCH_SIZE].astype(np.float32)
    noise = np.random.default_rng(0).random((_VERIFICATION_BATCH_SIZE, *run.model.input_shape[1:]))
    # Outside that range the probabilities saturate at 0 or 1, which would hide differences.
    first = run.model.layers[0]
    if isinstance(first, keras.layers.Rescaling):
        noise = (noise - first.offset) / first.scale
    return noise.astype(np.float32)


def _create_export_error(reason: str) -> ConvoltError:
    return ConvoltError(f"{reason}\nNothing was written.")
