"""A training writes only to a directory that it has locked, and deletes only Convolt's files."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

import convolt
from convolt.runs.writer import acquire_run_directory
from convolt.training.checkpoint import Checkpoint
from tests.helpers.cli_runner import run_cli
from tests.helpers.stored_runs import STORED_RUNS

pytestmark = pytest.mark.usefixtures("training_environment")

STORED_RUN = STORED_RUNS / "format-1-table/run"


def write_files(directory, contents):
    for name, text in contents.items():
        Path(directory, name).parent.mkdir(parents=True, exist_ok=True)
        Path(directory, name).write_text(text)


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


@pytest.mark.parametrize("flag", ["--resume", "--overwrite"])
@pytest.mark.parametrize(
    ("is_run", "contents"),
    [
        (False, {"run.json": '{"lr": 0.1}', "model.py": "x", "checkpoint/99.pt": "x"}),
        (False, {"run.json": '{"format": 1}', "model.keras": "x"}),
        (False, {"run.json": "[]"}),
        (False, {"checkpoint/request.json": '{"fingerprint": 1}', "checkpoint/a.npz": "x"}),
        (True, {"checkpoint/tuned.npz": "x"}),
        (True, {"checkpoint": "x"}),
        (True, {"draft-checkpoint/notes.txt": "x"}),
    ],
)
def test_train_with_foreign_files_changes_nothing(flag, is_run, contents):
    if is_run:
        shutil.copytree(STORED_RUN, "out")
    write_files("out", contents)
    expected = read_files("out")
    result = run_cli("train", "sample", "--out", "out", flag)
    assert result.status == 2
    assert "not a run" in result.err
    assert read_files("out") == expected


def test_resume_with_foreign_default_directory_is_refused(make_band_images):
    write_files("runs/data", {"run.json": "{}", "checkpoint/99.pt": "x"})
    expected = read_files("runs")
    with pytest.raises(convolt.ConvoltError, match=r"not a run|not Convolt's"):
        convolt.train(make_band_images(30), model="mlp", resume=True)
    assert read_files("runs") == expected


def test_train_during_another_training_is_refused(make_band_images, tiny_model, monkeypatch):
    save, errors = Checkpoint.save, []

    def save_and_train_again(checkpoint, path):
        save(checkpoint, path)
        for flags in ({}, {"resume": True}, {"overwrite": True}):
            with pytest.raises(convolt.ConvoltError) as error:
                convolt.train(make_band_images(30), model=tiny_model, epochs=1, out="out", **flags)
            errors.append(str(error.value))

    monkeypatch.setattr(Checkpoint, "save", save_and_train_again)
    convolt.train(make_band_images(30), model=tiny_model, epochs=1, out="out")
    assert ["Another training is running" in error for error in errors] == [True] * 3
    assert not Path("out/.convolt.lock").exists()


def test_acquire_run_directory_without_out_gives_distinct_directories():
    with ExitStack() as stack:
        contexts = [acquire_run_directory(None, "data", False, False) for _ in range(3)]
        names = [stack.enter_context(context).directory.name for context in contexts]
        assert names == ["data", "data-2", "data-3"]
        with ThreadPoolExecutor(1) as pool:
            resumed = pool.submit(acquire_run_directory(None, "data", True, False).__enter__)
        assert "Another training is running" in str(resumed.exception())
    assert not list(Path("runs").iterdir())


def test_overwrite_with_added_source_keeps_it(make_band_images, tiny_model):
    shutil.copytree(STORED_RUN, "out")
    write_files("out", {"model.py": "# mine"})
    opened = convolt.load("out")
    with pytest.raises(convolt.ConvoltError, match="would replace"):
        convolt.train(make_band_images(30), model=tiny_model, out="out", overwrite=True)
    convolt.train(make_band_images(30), model="mlp", epochs=1, out="out", overwrite=True)
    assert Path("out/model.py").read_text() == "# mine"
    with pytest.raises(convolt.ConvoltError, match="overwritten after it was opened"):
        _ = opened.model


def test_overwrite_from_own_model_keeps_its_source(make_band_images, tiny_model):
    convolt.train(make_band_images(30), model=tiny_model, epochs=1, out="out")
    convolt.train(
        make_band_images(30), model="out/model.keras", epochs=1, out="out", overwrite=True
    )
    assert Path("out/model.py").read_text() == tiny_model.read_text()


def test_load_with_unknown_task_is_refused():
    metadata = json.loads((STORED_RUN / "run.json").read_text()) | {"task": "segment"}
    Path("run.json").write_text(json.dumps(metadata))
    with pytest.raises(convolt.ConvoltError, match="task 'segment'"):
        convolt.load(".")
