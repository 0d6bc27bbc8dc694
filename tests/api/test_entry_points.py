import inspect
import os
import subprocess
import sys
from unittest import mock

import pytest

import convolt
from convolt import keras_integration
from tests.helpers.stored_runs import STORED_RUNS

STORED_RUN = STORED_RUNS / "format-1-table/run"
IMPORT_SCRIPT = """
import builtins, sys
original_import = builtins.__import__
from convolt import Run, images, load, train
import keras

assert keras.backend.backend() == "jax"
assert builtins.__import__ is original_import
original_fit = keras.Model.fit
assert original_fit.__globals__["__name__"].startswith("keras.")
load(sys.argv[1])
assert keras.Model.fit is not original_fit
"""


def test_import_selects_jax_and_only_a_call_patches_keras():
    environment = os.environ | {"KERAS_BACKEND": "tensorflow"}
    subprocess.run([sys.executable, "-c", IMPORT_SCRIPT, STORED_RUN], env=environment, check=True)


@pytest.mark.parametrize("name", ["train", "images"])
def test_entry_point_call_enables_convolt(name, tmp_path):
    with (
        mock.patch.object(keras_integration, "enable_by_default") as enable,
        pytest.raises(convolt.ConvoltError, match="absent"),
    ):
        getattr(convolt, name)(tmp_path / "absent")
    enable.assert_called_once()


def test_train_signature_lists_keyword_options():
    data, *options = inspect.signature(convolt.train).parameters.values()
    assert (data.name, data.kind) == ("data", data.POSITIONAL_OR_KEYWORD)
    assert {option.kind for option in options} == {data.KEYWORD_ONLY}
    assert {"out", "model", "epochs", "quiet"} <= {option.name for option in options}
    with pytest.raises(TypeError, match="epoch"):
        convolt.train("sample", epoch=1)


def test_train_with_invalid_option_names_keyword_and_flag():
    with pytest.raises(convolt.ConvoltError, match=r"batch_size \(--batch-size\) must be"):
        convolt.train("sample", batch_size=0)
