import contextlib
import importlib.util
import os
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest

from convolt import engine, keras_integration
from tests.helpers.reference_process import ReferenceProcess


@pytest.fixture(autouse=True)
def enabled():
    keras_integration.enable()
    yield
    keras_integration.enable()


@pytest.fixture(scope="session")
def stock_keras():
    with contextlib.closing(ReferenceProcess("jax")) as process:
        yield process


@pytest.fixture(scope="session")
def real_tensorflow():
    if importlib.util.find_spec("tensorflow") is None:
        pytest.skip("TensorFlow is not installed")
    with contextlib.closing(ReferenceProcess("tensorflow")) as process:
        yield process


@pytest.fixture
def both_ways(stock_keras):
    """Run a function from one seed as stock Keras and under Convolt, and compare its results.

    If it makes a step, the engine must rewrite a forward pass, unless the test has turned
    `CONVOLT_STRICT` off. The stock run is in another process, so its side effects are not visible.
    """
    import keras

    def compare(scenario, tolerance=1e-4):
        stock = stock_keras.run_function(scenario)
        keras_integration.enable()
        keras.utils.set_random_seed(0)
        accelerate, completed_rewrites = engine.accelerate, []

        def record_rewrite(function):
            def run_rewritten(*arguments, **options):
                result = accelerate(function)(*arguments, **options)
                completed_rewrites.append(function)
                return result

            return run_rewritten

        make_function = keras.Model._make_function
        with (
            mock.patch.object(engine, "accelerate", record_rewrite),
            mock.patch.object(
                keras.Model, "_make_function", autospec=True, side_effect=make_function
            ) as make_step,
        ):
            ours = scenario()
        if make_step.called and os.environ.get("CONVOLT_STRICT") == "1":
            assert completed_rewrites, "No forward pass was rewritten."
        results = stock, ours
        keras.tree.assert_same_structure(stock, ours)
        for expected, actual in zip(*map(keras.tree.flatten, results), strict=True):
            np.testing.assert_allclose(
                actual, expected, rtol=tolerance, atol=tolerance, strict=True
            )
        return ours

    return compare


@pytest.fixture
def python(tmp_path):
    """Run a script in a process of its own."""

    def run(source, *arguments, **environment):
        script = tmp_path / "script.py"
        script.write_text(source, encoding="utf-8")
        inherited = {name: value for name, value in os.environ.items() if name != "KERAS_BACKEND"}
        return subprocess.run(
            [sys.executable, *arguments, str(script)],
            env=inherited | environment,
            cwd=tmp_path,
            capture_output=True,
            encoding="utf-8",
        )

    return run
