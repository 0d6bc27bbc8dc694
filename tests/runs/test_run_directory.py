import errno
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import keras
import numpy as np
import pytest

import convolt
from convolt.training import checkpoint
from tests.helpers.cli_runner import run_cli
from tests.helpers.stored_runs import STORED_RUNS

pytestmark = pytest.mark.usefixtures("training_environment")

EPOCHS = 30


@pytest.fixture(scope="module")
def command(tiny_model, photos):
    return ["train", photos, "--model", tiny_model, "--epochs", EPOCHS, "--augment", "shift,turn"]


@pytest.fixture(scope="module")
def uninterrupted_run(tmp_path_factory, tiny_model, photos):
    out = tmp_path_factory.mktemp("uninterrupted_run")
    return convolt.train(photos, model=tiny_model, epochs=EPOCHS, augment="shift,turn", out=out)


def inject_checkpoint_failure(monkeypatch, call_number, error):
    """Fail in the middle of writing a checkpoint."""
    save, calls = np.savez, iter(range(1, 1000))

    def save_or_fail(path, **arrays):
        if next(calls) == call_number:
            path.write_bytes(b"PK half")
            raise error
        save(path, **arrays)

    monkeypatch.setattr(checkpoint.np, "savez", save_or_fail)


def assert_same_run(directory, expected):
    resumed = convolt.load(directory)
    np.testing.assert_equal(resumed.model.get_weights(), expected.model.get_weights())
    assert resumed.record.history["loss"] == expected.record.history["loss"]


def test_resume_after_full_disk_and_interrupt_matches_uninterrupted_run(
    command, uninterrupted_run, monkeypatch
):
    inject_checkpoint_failure(monkeypatch, 3, OSError(errno.ENOSPC, "No space left on device"))
    result = run_cli(*command)
    assert result.status == 2
    assert "No space left" in result.err
    assert "--resume" in run_cli("evaluate", "runs/photos", "data").err
    assert "--resume" in run_cli(*command, "--out", "runs/photos").err
    assert "--seed was 0 and is now 1" in run_cli(*command, "--resume", "--seed", 1).err

    monkeypatch.setattr(checkpoint.np, "savez", np.lib._npyio_impl.savez)
    inject_checkpoint_failure(monkeypatch, 5, KeyboardInterrupt())
    assert run_cli(*command, "--resume").status == 130
    assert "Resuming after epoch 6" in run_cli(*command, "--resume").err
    assert_same_run("runs/photos", uninterrupted_run)
    assert "finished already" in run_cli(*command, "--resume").err


def test_resume_after_kill_matches_uninterrupted_run(command, uninterrupted_run):
    with subprocess.Popen([sys.executable, "-m", "convolt", *map(str, command)]) as process:
        while not Path("runs/photos/checkpoint/train.npz").exists() and process.poll() is None:
            time.sleep(0.005)
        process.kill()
    assert "Resuming after epoch" in run_cli(*command, "--resume").err
    assert_same_run("runs/photos", uninterrupted_run)


def test_interrupted_overwrite_keeps_old_run_and_rejects_changed_data(
    uninterrupted_run, tiny_model, make_band_images, monkeypatch
):
    shutil.copytree(uninterrupted_run.folder, "run")
    images, labels = make_band_images(30)
    options = {"model": tiny_model, "epochs": 2, "out": "run"}
    with pytest.raises(convolt.ConvoltError, match="--overwrite"):
        convolt.train((images, labels), **options)
    inject_checkpoint_failure(monkeypatch, 2, KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        convolt.train((images, labels), overwrite=True, **options)
    assert_same_run("run", uninterrupted_run)

    changed = images.copy()
    changed[3, 0, 0] += 1
    with pytest.raises(convolt.ConvoltError, match="has changed"):
        convolt.train((changed, labels), resume=True, **options)
    run = convolt.train((images, labels), resume=True, images=False, **options)
    assert run.classes == ["0", "1", "2"]
    assert not Path("run/samples.npz").exists()


def test_train_with_failing_report_saves_run(make_band_images, monkeypatch):
    monkeypatch.setattr(
        "convolt.api.run_artifacts.render_training_report", lambda *arguments: 1 / 0
    )
    messages = []
    monkeypatch.setattr("convolt.api.run_artifacts.logger.warning", messages.append)
    convolt.train(make_band_images(30), model="mlp", epochs=1, out="run")
    assert "ZeroDivisionError" in messages[0]
    assert convolt.load("run").model.output_shape == (None, 3)


def test_overwrite_with_foreign_directory_changes_nothing():
    Path("mine").mkdir()
    Path("mine/model.keras").write_text("original")
    assert "not a run" in run_cli("train", "sample", "--out", "mine", "--overwrite").err
    assert [path.read_text() for path in Path("mine").iterdir()] == ["original"]


def test_predict_with_custom_layer_requires_trust(photos, tmp_path):
    Path("mine.py").write_text(
        "import keras, pathlib\n"
        "pathlib.Path('executed').touch()\n"
        "class Halve(keras.Layer):\n"
        "    def call(self, x): return x / 2\n"
        "def build(shape, classes):\n"
        "    return keras.Sequential([Halve(), keras.layers.Flatten(), keras.layers.Dense(3)])\n"
    )
    assert run_cli("train", photos, "--model", "mine.py", "--epochs", 1, "--out", "run").status == 0
    Path("executed").unlink()
    result = run_cli("predict", "run", photos / "test")
    assert result.status == 2
    assert "--trust" in result.err
    assert not Path("executed").exists()
    assert len(run_cli("predict", "run", photos / "test", "--trust").rows) == 13


def test_load_with_lambda_layer_requires_trust(run):
    shutil.copytree(run.folder, "run")
    stack = [keras.Input((12, 12, 1)), keras.layers.Lambda(lambda x: x + 1)]
    keras.Sequential(stack).save("run/model.keras")
    with pytest.raises(convolt.ConvoltError, match="--trust"):
        _ = convolt.load("run").model


def test_predict_with_other_python_lambda_requires_source():
    stored = STORED_RUNS / "format-1-lambda"
    shutil.copytree(stored / "run", "run", ignore=shutil.ignore_patterns("model.py"))
    result = run_cli("predict", "run", stored / "input.png", "--trust")
    assert result.status == 2
    assert "put a model.py beside it" in result.err


def test_open_model_inside_run_uses_its_source(photos):
    model = STORED_RUNS / "format-1-lambda/run/model.keras"
    assert run_cli("inspect", model, "--trust", "--out", "page.html").status == 0
    assert run_cli("train", photos, "--model", model, "--trust", "--epochs", 1).status == 0


def test_open_model_beside_foreign_run_json_succeeds(run):
    shutil.copy(run.folder / "model.keras", "model.keras")
    Path("run.json").write_text('{"status": "COMPLETED"}')
    assert run_cli("inspect", "model.keras").status == 0


@pytest.mark.parametrize(
    ("change", "message"), [({"format": 99}, "Upgrade"), ({"format": "one"}, "damaged")]
)
def test_load_with_unreadable_metadata_raises(run, change, message):
    Path("run.json").write_text(json.dumps(run.record.to_json() | change))
    with pytest.raises(convolt.ConvoltError, match=message):
        convolt.load(".")


@pytest.mark.parametrize(
    "directory", sorted(STORED_RUNS.glob("format-*")), ids=lambda path: path.name
)
def test_predict_with_stored_run_matches_stored_outputs(directory):
    """These directories are never written again. A new format adds directories beside them."""
    (input_file,) = directory.glob("input.*")
    header, *expected = (
        line.split(",") for line in (directory / "expected.csv").read_text().split()
    )
    trust = ["--trust"] if (directory / "run/model.py").exists() else []
    rows = run_cli("predict", directory / "run", input_file, *trust).rows
    assert rows[0] == header
    assert [row[1:-1] for row in rows[1:]] == [row[1:-1] for row in expected]
    numbers = [[float(row[-1]) for row in table] for table in (rows[1:], expected)]
    np.testing.assert_allclose(*numbers, rtol=1e-3)
    stored = json.loads((directory / "run/run.json").read_text())
    assert stored.items() <= convolt.load(directory / "run").record.to_json().items()
