import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest

import convolt
from convolt.models.registry import ARCHITECTURES
from tests.helpers.cli_runner import run_cli

pytestmark = pytest.mark.usefixtures("training_environment")


def test_help_option_imports_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "convolt", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "train" in result.stdout
    assert "convolt.cli" in loaded
    assert not loaded & {"jax", "keras", "numpy", "pandas", "PIL", "rich"}


@pytest.mark.parametrize(
    ("user_flags", "expected"),
    [
        ("", "--xla_gpu_deterministic_ops=true"),
        ("--xla_cpu_ftz=true", "--xla_gpu_deterministic_ops=true --xla_cpu_ftz=true"),
        ("flags.txt", "flags.txt"),
    ],
)
def test_command_with_xla_flags_prepends_deterministic_ops(monkeypatch, user_flags, expected):
    monkeypatch.setenv("XLA_FLAGS", user_flags)
    run_cli("compare", "--help")
    assert os.environ["XLA_FLAGS"] == expected


def test_run_command_leaves_xla_flags_unchanged(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "")
    assert run_cli("--", "run", "--help").status == 0
    assert os.environ["XLA_FLAGS"] == ""


def test_package_public_names_are_callable():
    assert all(callable(getattr(convolt, name)) for name in dir(convolt))


def test_models_without_name_lists_all_models():
    names = [line.split()[0] for line in run_cli("models").out.splitlines()]
    assert {*ARCHITECTURES, "rbm", "mobilenet-v3"} <= set(names)


@pytest.fixture
def run_script(monkeypatch):
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(source, *arguments):
        Path("script.py").write_text(source)
        return run_cli("run", "script.py", *arguments)

    return run


@pytest.mark.parametrize("source", ["open('absent')", "print("])
def test_run_with_failing_script_matches_python_traceback(run_script, source):
    result = run_script(source)
    expected = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
    assert result.status == expected.returncode
    assert result.err == expected.stderr.replace(f"{Path.cwd()}{os.sep}", "")


def test_run_with_other_backend_keeps_environment_variable(run_script, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    result = run_script("import os; print(os.getenv('KERAS_BACKEND') == 'torch')")
    assert result.out == "True\n"


def test_run_with_arguments_forwards_them_and_exit_status(run_script):
    result = run_script("import sys; print(sys.argv[1:]); sys.exit(7)", "--help", "-x", "1")
    assert (result.status, result.out) == (7, "['--help', '-x', '1']\n")


def test_demo_with_defaults_exceeds_80_percent_accuracy():
    result = run_cli("demo")
    assert result.status == 0
    assert "Epoch" in result.err
    assert "Epoch" not in result.out
    assert Path(result.out.split()[-1]).samefile("runs/sample/report.html")
    assert convolt.load("runs/sample").metrics["test"]["accuracy"] > 0.8


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train nowhere", "nowhere"),
        ("train sample --model cnn-65", "cnn-64-64"),
        ("train sample --model absent.py", "no model file"),
        ("train sample --effort most", "quick, normal or best"),
        ("train sample --epochs 0", "--epochs"),
        ("train sample --learning-rate nan", "--learning-rate"),
        ("train sample --validation 20", "fraction"),
        ("train sample --image-size big", "HEIGHTxWIDTH"),
        ("train sample --augment blur", "mirror"),
        ("train sample --model cnn-64-64 --image-size 6", "larger image_size (--image-size)"),
        ("train sample --model mobilenet-v3 --weights nowhere", "nowhere"),
        ("train sample --latent 8", "autoencoder"),
        ("train sample --test a --test b", "--test takes one value"),
        ("train sample --group a --group b", "--group takes one value"),
        ("predict . a.png", "not a run"),
        ("models cnn-65", "no model called"),
        ("run absent.py", "no script"),
    ],
)
def test_command_with_invalid_input_exits_2_and_writes_no_run(arguments, message):
    result = run_cli(*arguments.split())
    assert (result.status, result.out) == (2, "")
    assert message in result.err
    assert not list(Path().glob("runs/*"))


def test_train_with_failing_model_file_reports_line_number():
    Path("mine.py").write_text("def build(input_shape, classes):\n    return Dense(3)\n")
    assert "mine.py, line 2: NameError" in run_cli("train", "sample", "--model", "mine.py").err


def test_train_with_failed_download_suggests_offline_formats(monkeypatch):
    def fail_download():
        raise Exception("URL fetch failure")

    monkeypatch.setattr(keras.datasets.mnist, "load_data", fail_download)
    result = run_cli("train", "mnist")
    assert result.status == 2
    assert "IDX" in result.err


def test_train_with_reference_model_uses_its_hyperparameters(monkeypatch, make_band_images):
    splits = make_band_images(90), make_band_images(30, seed=1)
    monkeypatch.setattr(keras.datasets.fashion_mnist, "load_data", lambda: splits)
    assert run_cli("train", "fashion-mnist", "--model", "mlp", "--epochs", 2).status == 0
    run = convolt.load("runs/fashion-mnist")
    settings = run.record.settings
    assert run.classes == ["T-shirt/top", "Trouser", "Pullover"]
    assert (settings["batch_size"], settings["learning_rate"], settings["augment"]) == (
        32,
        1e-3,
        [],
    )
    assert run.evaluate("fashion-mnist")["accuracy"] == run.metrics["test"]["accuracy"]
    np.testing.assert_array_equal(run.outputs("fashion-mnist"), run.outputs(splits[1][0]))
