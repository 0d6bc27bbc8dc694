import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from convolt.errors import ConvoltError
from convolt.models.backbones import BACKBONES
from convolt.models.registry import ARCHITECTURES
from convolt.runs import onnx_export, open_run
from tests.helpers.cli_runner import run_cli
from tests.helpers.prerequisites import skip_outside_ci

TEST_DIRECTORY = Path(__file__).parent

needs_extra = pytest.mark.skipif(
    not importlib.util.find_spec("tf2onnx"), reason="The extra `onnx` is not installed."
)


@pytest.fixture(scope="module")
def onnx_path(cases, tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "new directory" / "photos.onnx"
    assert run_cli("export", cases["images"].run.folder, path).status == 0
    return path


@pytest.fixture(scope="module")
def conversion_errors(tmp_path_factory):
    directory = tmp_path_factory.mktemp("networks")
    environment = os.environ | {"KERAS_BACKEND": "tensorflow"}
    command = [sys.executable, TEST_DIRECTORY / "convert_every_network.py"]
    subprocess.run(command, cwd=directory, env=environment, check=True)
    return json.loads((directory / "outcomes.json").read_text())


@needs_extra
@pytest.mark.parametrize("name", [*ARCHITECTURES, *BACKBONES])
def test_convert_model_with_each_network_matches_keras(conversion_errors, name):
    if name in BACKBONES and name not in conversion_errors:
        skip_outside_ci("The Hugging Face hub is unreachable, and the weights are not cached.")
    assert conversion_errors[name] == pytest.approx(0, abs=1e-4)


@needs_extra
def test_export_with_image_run_stores_metadata_and_matches_outputs(cases, onnx_path):
    import onnxruntime

    case, session = cases["images"], onnxruntime.InferenceSession(onnx_path)
    properties = session.get_modelmeta().custom_metadata_map
    assert json.loads(properties["classes"]) == ["blue", "röd"]
    assert json.loads(properties["preprocessing"]) == case.run.record.preprocessing
    assert session.get_inputs()[0].shape == ["batch", *case.inputs.shape[1:]]
    (outputs,) = session.run(["output"], {"input": case.inputs})
    np.testing.assert_allclose(outputs, case.outputs, atol=1e-4)
    assert list(onnx_path.parent.iterdir()) == [onnx_path]


@needs_extra
def test_documented_example_with_rotated_photo_matches_predict(cases, onnx_path, tmp_path):
    manual = (TEST_DIRECTORY.parents[2] / "docs/export.md").read_text(encoding="utf-8")
    (lines,) = [code for code in re.findall(r"(?s)```python\n(.*?)```", manual) if "onnx" in code]
    pixels = np.random.default_rng(0).integers(0, 255, (12, 15, 3), np.uint8)
    exif, photo = Image.Exif(), tmp_path / "photo.jpg"
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(pixels).save(photo, exif=exif)

    block_imports = "import sys; sys.modules.update(convolt=None, keras=None, jax=None)\n"
    command = [sys.executable, "-X", "utf8", "-c", block_imports + lines, onnx_path, photo]
    label, probability = subprocess.check_output(command, encoding="utf-8").split()
    expected = cases["images"].run.predict(photo).iloc[0]
    assert label == expected["label"]
    assert float(probability) == pytest.approx(expected["probability"], abs=1e-4)


@needs_extra
def test_export_with_mismatched_outputs_keeps_existing_file(
    cases, onnx_path, tmp_path, monkeypatch
):
    run = open_run(cases["images"].run.folder)
    bias = run.model.layers[-1].bias
    bias.assign(bias + np.array([0.5, -0.5]))
    monkeypatch.setattr(
        onnx_export, "_run_converter", lambda run, destination: shutil.copy(onnx_path, destination)
    )
    existing = tmp_path / "model.onnx"
    existing.write_text("existing")
    with pytest.raises(ConvoltError, match="differ from the Keras model"):
        onnx_export.export_onnx(run, existing)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["existing"]


def test_verification_inputs_for_table_match_data_range(cases):
    weights = onnx_export._create_verification_inputs(open_run(cases["regression"].run.folder))[
        :, 0
    ]
    assert weights.min() > 3000
    assert 100 < weights.std() < 800


def test_export_with_other_suffix_is_refused(cases):
    directory = cases["images"].run.folder
    result = run_cli("export", directory, directory / "model.keras")
    assert result.status == 2
    assert "ends in .onnx" in result.err


def test_export_without_tf2onnx_names_extra(cases, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "tf2onnx", None)
    result = run_cli("export", cases["images"].run.folder, tmp_path / "model.onnx")
    assert result.status == 2
    assert "[onnx]" in result.err
