"""`inspect` and `compare` through the real entry point, on real runs."""

import dataclasses
import shutil

import keras
import numpy as np
import pytest
from keras import layers
from PIL import Image

import convolt
from convolt.runs import open_run
from tests.helpers.cli_runner import run_cli


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    labels = np.arange(120) % 2
    images = np.random.default_rng(0).integers(0, 150, (120, 8, 8)) + 100 * labels[:, None, None]
    directory = tmp_path_factory.mktemp("runs") / "first"
    data = images.astype("uint8"), labels
    return convolt.train(data, model="mlp", epochs=2, out=directory, quiet=True)


def test_train_report_shows_accuracy_and_no_path(run, open_page):
    html = (run.folder / "report.html").read_text(encoding="utf-8")
    actual = open_page(html).locator("#summary dd span").first.inner_text()
    assert actual == f"{run.record.metrics['validation']['accuracy']:.1%}"
    assert run.folder.parent.name not in html


def test_inspect_without_image_uses_stored_sample(run, open_page):
    status, table, _ = run_cli("inspect", run.folder)
    assert status == 0
    assert "64 x 128 + 128 = 8,320" in table
    assert table.splitlines()[-1].split()[:2] == ["Total", f"{run.model.count_params():,}"]
    html = (run.folder / "layers.html").read_text(encoding="utf-8")
    best = run.model.predict_on_batch(open_run(run.folder).samples[0][:1]).max()
    page = open_page(html)
    assert page.locator("#probabilities tr").first.inner_text().endswith(f"{best:.1%}")
    assert "labelled “0”" in page.inner_text("#overview")
    assert run.folder.parent.name not in html


def test_inspect_with_no_images_omits_stored_samples(run, tmp_path):
    assert run_cli("inspect", run.folder, "--no-images", "--out", "bare.html")[0] == 0
    assert "data:image" not in (tmp_path / "bare.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("scaling_layers", "weight", "options", "expected"),
    [
        ([], 0.5, [], "0.4"),
        ([], 0.5, ["--pixel-max", 255], "102"),
        ([], 1, [], "204"),
        ([layers.Rescaling(1 / 255)], 0.5, [], "0.4"),
    ],
)
def test_inspect_with_model_file_infers_pixel_range(
    open_page, tmp_path, scaling_layers, weight, options, expected
):
    last = layers.Conv2D(1, 1, kernel_initializer=keras.initializers.Constant(weight))
    keras.Sequential([keras.Input((4, 4, 1)), *scaling_layers, last]).save("model.keras")
    Image.new("RGB", (20, 10), (204, 204, 204)).save("grey.png")
    status, _, notes = run_cli("inspect", "model.keras", "--image", "grey.png", *options)
    assert (status, notes[:23]) == (0, "The pixel range is 0 to")
    page = open_page((tmp_path / "model.layers.html").read_text(encoding="utf-8"))
    assert page.locator(".value").last.inner_text() == expected


def test_page_commands_with_invalid_input_exit_2(run, tmp_path):
    (tmp_path / "empty.png").touch()
    truncated = shutil.copytree(run.folder, tmp_path / "truncated") / "samples.npz"
    truncated.write_bytes(truncated.read_bytes()[:100])
    for arguments, message in [
        (["inspect", "nowhere"], "does not exist"),
        (["inspect", tmp_path], "is not a run"),
        (["inspect", "empty.png"], "empty.png"),
        (["inspect", "truncated"], "samples.npz is damaged"),
        (["inspect", run.folder, "--image", "empty.png"], "empty file"),
        (["inspect", run.folder, "--out", run.folder / "model.keras"], "must end in .html"),
        (["inspect", run.folder, "--out", run.folder / "report.html"], "run's own report"),
        (["compare", run.folder, "--out", "no/page.html"], "does not exist"),
        (["compare", run.folder, "nowhere"], "is not a run"),
    ]:
        status, _, error = run_cli(*arguments)
        assert (status, message in error) == (2, True), error


def write_modified_run(run, directory, **changes):
    directory.mkdir()
    dataclasses.replace(run.record, **changes).write_file(directory / "run.json")
    return directory


def test_compare_with_two_runs_writes_table_and_page(run, open_page, tmp_path):
    mlp = write_modified_run(run, tmp_path / "a&b", metrics={"validation": {"accuracy": 0.75}})
    changes = {"model": "<script>", "parameters": 1234, "seconds": 150, "settings": {"seed": 5}}
    cnn = write_modified_run(
        run, tmp_path / "cnn", metrics={"validation": {"accuracy": 0.8}}, **changes
    )
    status, table, notes = run_cli("compare", mlp, cnn)
    assert status == 0
    assert table.splitlines()[2].split()[-5:] == ["1,234", "2", "2.5", "min", "80.0%"]
    assert "cnn has the best validation accuracy: 80.0%, against 75.0% for a&b" in notes
    assert "may be chance" in notes
    page = open_page((tmp_path / "comparison.html").read_text(encoding="utf-8"), width=360)
    rows = [row.split("\t") for row in page.locator("#runs tr").all_inner_texts()]
    assert ["Model", "mlp", "<script>"] in rows
    assert ["Validation accuracy", "75.0%", "80.0%"] in rows
    assert ["seed", "0", "5"] in rows
    assert page.locator(".chart .line").count() == 3 * 2


def test_compare_with_imbalanced_classes_ranks_by_balanced_accuracy(run, tmp_path):
    scores = {"majority": (0.98, 0.5), "balanced": (0.95, 0.9)}
    for name, (accuracy, recall) in scores.items():
        metrics = {"test": {"accuracy": accuracy, "balanced_accuracy": recall}}
        write_modified_run(run, tmp_path / name, metrics=metrics)
    assert "balanced has the best test balanced accuracy: 90.0%" in run_cli("compare", *scores)[2]


def test_compare_with_different_data_or_task_does_not_rank(run, tmp_path):
    other = write_modified_run(run, tmp_path / "other", data="letters")
    assert "do not rank" in run_cli("compare", run.folder, other)[2]
    regression = write_modified_run(run, tmp_path / "regression", task="regress")
    assert "different tasks" in run_cli("compare", run.folder, regression)[2]
