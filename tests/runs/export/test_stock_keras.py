import os
import subprocess
import sys

import numpy as np
import pytest

from tests.helpers.prerequisites import skip_outside_ci

KINDS = ("images", "backbone", "autoencoder", "regression", "sequences")

WITHOUT_CONVOLT = """
import sys
sys.modules["convolt"] = None
import keras, numpy as np
inputs = np.load("inputs.npz")
models = dict(zip(inputs, map(keras.saving.load_model, sys.argv[1:]), strict=True))
np.savez("outputs.npz", **{kind: model(inputs[kind]) for kind, model in models.items()})
"""


@pytest.fixture(scope="module")
def stock_outputs(cases, tmp_path_factory):
    directory = tmp_path_factory.mktemp("stock")
    np.savez(directory / "inputs.npz", **{kind: case.inputs for kind, case in cases.items()})
    files = [case.run.folder / "model.keras" for case in cases.values()]
    # Another backend than the one that trained them.
    environment = os.environ | {"KERAS_BACKEND": "numpy"}
    command = [sys.executable, "-c", WITHOUT_CONVOLT, *files]
    subprocess.run(command, cwd=directory, env=environment, check=True)
    with np.load(directory / "outputs.npz") as outputs:
        return dict(outputs)


@pytest.mark.parametrize("kind", KINDS)
def test_model_file_without_convolt_gives_same_outputs(cases, stock_outputs, kind):
    if kind == "backbone" and kind not in cases:
        skip_outside_ci("The Hugging Face hub is unreachable, and the weights are not cached.")
    expected = cases[kind].outputs
    np.testing.assert_allclose(stock_outputs[kind], expected, atol=1e-4 * np.abs(expected).max())
