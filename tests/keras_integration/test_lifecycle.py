"""`enable`, `explain` and `run_script`."""

import sys

import keras
import numpy as np
import pytest
from IPython.lib.pretty import pretty
from keras import layers

from convolt import keras_integration
from convolt.errors import ConvoltError
from convolt.keras_integration import lifecycle
from convolt.keras_integration.launcher import script_runner
from convolt.keras_integration.patch_registry import PatchFeature, PatchGroup, Wrap
from convolt.keras_integration.state import integration


def test_enable_selects_backend_without_initializing_jax(python):
    result = python(
        "import sys, convolt.keras_integration\n"
        "assert not {'keras', 'jax'} & set(sys.modules)\n"
        "convolt.keras_integration.enable()\n"
        "import jax, keras\n"
        "from scipy.signal._ltisys import lti\n"
        "from scipy import signal\n"
        "from keras.src.utils import audio_dataset_utils\n"
        "assert signal is sys.modules['scipy.signal'] and signal.lti is lti\n"
        "assert audio_dataset_utils.signal.resample is signal.resample\n"
        "jax.config.update('jax_num_cpu_devices', 3)\n"
        "print(keras.backend.backend(), jax.device_count())",
        KERAS_BACKEND="torch",
    )
    assert result.stdout == "jax 3\n", result.stderr


def test_enable_wrong_backend_raises_with_remedy(monkeypatch):
    monkeypatch.setattr(keras.backend, "backend", lambda: "tensorflow")
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    with pytest.raises(ConvoltError, match=r"tensorflow backend.*above every import.*Flow\.$"):
        keras_integration.enable()
    monkeypatch.setitem(sys.modules, "ipykernel", sys)
    with pytest.raises(ConvoltError, match="restart the kernel"):
        keras_integration.enable()
    monkeypatch.undo()


def test_enable_by_default_keeps_explicit_setting(monkeypatch):
    keras_integration.disable()
    keras_integration.enable_by_default()
    assert not integration.is_enabled
    monkeypatch.setattr(integration, "is_configured", False)
    monkeypatch.setenv("CONVOLT_NOTES", "0")
    keras_integration.enable_by_default()
    assert integration.is_enabled
    assert not integration.has_diagnostics


def test_fit_64_bit_arrays_raise_no_warning(recwarn):
    keras_integration.enable()
    model = keras.Sequential([keras.Input((4,)), layers.Dense(3, activation="softmax")])
    model.compile("sgd", "sparse_categorical_crossentropy")
    model.fit(np.ones((6, 4)), np.arange(6) % 3, verbose=0)
    assert [str(warning.message) for warning in recwarn] == []


def test_enable_unsupported_keras_warns_once_and_stays_disabled(monkeypatch, capsys):
    keras_integration.disable()
    monkeypatch.setattr(keras, "__version__", "3.160.0")
    keras_integration.enable()
    keras_integration.enable()
    assert not integration.is_enabled
    assert capsys.readouterr().err.count("Keras 3.160.0 is not a version") == 1


def test_enable_missing_keras_attribute_patches_nothing(monkeypatch, capsys):
    keras_integration.disable()
    before = keras.Layer.stateless_call
    patches = [Wrap(keras.Layer, "stateless_call", staticmethod), Wrap(keras.Layer, "absent", id)]
    groups = [
        PatchGroup(PatchFeature.ACCELERATION, lambda patch=patch: [patch]) for patch in patches
    ]
    monkeypatch.setattr(lifecycle, "_list_patch_groups", lambda: groups)
    keras_integration.enable()
    assert not integration.is_enabled
    assert keras.Layer.stateless_call is before
    assert "cannot patch this Keras" in capsys.readouterr().err


def test_explain_reports_actual_rewrite(capsys):
    inner = keras.Sequential([layers.Conv2D(4, 3, name="wide", dtype="float16")], name="inner")
    convolution = layers.Conv2D(4, 3, activation="relu", name="first")
    model = keras.Sequential(
        [keras.Input((12, 12, 1)), convolution, layers.MaxPooling2D(name="pool"), inner]
    )
    rows = keras_integration.explain(model)
    assert [(row.layer, row.kind, row.accelerated) for row in rows] == [
        ("first", "Conv2D", True),
        ("pool", "MaxPooling2D", True),
        ("inner/wide", "Conv2D", False),
    ]
    assert pretty(rows).startswith("2 of 3 layers")
    assert "float16" in rows[2].reason
    assert "no kernel of its own" not in rows[2].reason
    printed = capsys.readouterr().out.splitlines()[1:]
    assert [line.split()[2] for line in printed] == ["Convolt", "Convolt", "XLA"]

    model.compile("sgd", "mse", run_eagerly=True)
    assert all(
        "eagerly" in row.reason and not row.accelerated for row in keras_integration.explain(model)
    )
    keras_integration.disable()
    model.compile("sgd", "mse")
    assert all(
        "enable()" in row.reason and not row.accelerated for row in keras_integration.explain(model)
    )


def test_explain_unknown_input_shape_asks_for_batch():
    class Own(keras.Model):
        def __init__(self):
            super().__init__()
            self.convolution = layers.Conv2D(4, 3, name="inside")

        def call(self, x):
            return self.convolution(x)

    any_size = keras.Sequential([keras.Input((None, None, 1)), layers.Conv2D(4, 3, name="inside")])
    for model in (Own(), any_size):
        with pytest.raises(ConvoltError, match="Pass one batch"):
            keras_integration.explain(model)
        (row,) = keras_integration.explain(model, np.zeros((2, 8, 8, 1)))
        assert (row.layer, row.accelerated) == ("inside", True)


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", sys.argv.copy())
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def run(source, *arguments):
        (tmp_path / "script.py").write_text(source, encoding="utf-8")
        keras_integration.disable()
        keras_integration.run_script(tmp_path / "script.py", arguments)

    return run


def test_run_script_matches_python_semantics(run, tmp_path, capsys):
    (tmp_path / "beside_script.py").write_text("WORD = 'hello'")
    with pytest.raises(SystemExit, match="3"):
        run(
            "import sys, beside_script as b\nprint(__name__, b.WORD, sys.argv[1:])\nsys.exit(3)",
            "-x",
        )
    assert capsys.readouterr().out == "__main__ hello ['-x']\n"
    assert integration.is_enabled


WITH_WORKERS = """
import collections, multiprocessing, pathlib
from tensorflow import keras

Facts = collections.namedtuple("Facts", "is_on backend file")

def facts():
    from convolt.keras_integration.state import integration
    return Facts(integration.is_enabled, keras.backend.backend(), pathlib.Path(__file__).name)

if __name__ == "__main__":
    for method in ("forkserver", "spawn"):
        if method in multiprocessing.get_all_start_methods():
            with multiprocessing.get_context(method).Pool(1) as pool:
                print(*pool.apply_async(facts).get(timeout=100))
"""


def test_run_script_worker_processes_are_enabled(python, tmp_path):
    result = python(WITH_WORKERS, "-m", "convolt", "run", CONVOLT_CACHE=str(tmp_path / "empty"))
    assert result.returncode == 0, result.stderr
    assert set(result.stdout.splitlines()) == {"True jax script.py"}
    assert "unexpected pid" not in result.stderr


def test_run_script_error_names_line(run, tmp_path):
    with pytest.raises(ConvoltError, match=r"script\.py, line 2: `lr=` is gone"):
        run("import keras\nkeras.optimizers.Adam(lr=0.1)")
    with pytest.raises(ConvoltError, match="no script"):
        keras_integration.run_script(tmp_path / "absent.py")


@pytest.mark.parametrize(
    "source",
    [
        "def unused():\n import tensorflow as tf\n tf.GradientTape()",
        "def unused():\n os.environ['KERAS_BACKEND'] = 'torch'",
    ],
)
def test_run_script_other_backend_is_kept(run, monkeypatch, capsys, source):
    monkeypatch.setattr(script_runner, "has_tensorflow", lambda: True)
    run(source)
    assert not integration.is_enabled
    assert "without the speed-up" in capsys.readouterr().err
