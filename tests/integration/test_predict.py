import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import convolt
from tests.helpers.cli_runner import run_cli


@pytest.fixture
def unlabelled(photos):
    """Unlabelled files: 0.png is a `=top`, 1.png an `NA`, and 2.png a `底`."""
    Path("unlabelled").mkdir()
    for path in photos.glob("test/*/[012].png"):
        shutil.copy(path, "unlabelled")
    return Path("unlabelled")


def test_evaluate_test_split_reproduces_stored_metrics(run, photos):
    metrics = json.loads(run_cli("evaluate", run.folder, photos / "test", "--json").out)
    assert (metrics["accuracy"], metrics["count"]) == (1, 12)
    assert metrics["loss"] == pytest.approx(run.metrics["test"]["loss"], rel=1e-3)


def test_evaluate_with_empty_class_directory_reports_it(run, photos):
    shutil.copytree(photos / "test", "copy")
    Path("copy/unsorted").mkdir()
    assert "unsorted" in run_cli("evaluate", run.folder, "copy").err


def test_predict_writes_class_names_and_escapes_formulas(run, unlabelled):
    result = run_cli("predict", run.folder, "unlabelled/*.png")
    assert result.status == 0
    assert result.rows[0] == ["input", "label", "probability"]
    expected = [
        ["unlabelled/0.png", "'=top"],
        ["unlabelled/1.png", "NA"],
        ["unlabelled/2.png", "底"],
    ]
    assert [row[:2] for row in result.rows[1:]] == expected


def test_predict_with_unreadable_file_skips_and_reports_it(run, unlabelled):
    Path("unlabelled/empty.png").touch()
    result = run_cli("predict", run.folder, unlabelled, "--out", "predictions.csv")
    assert result.status == 1
    assert "empty.png" in result.err
    assert len(Path("predictions.csv").read_text("utf-8").splitlines()) == 4
    assert run_cli("predict", run.folder, "unlabelled/empty.png").status == 2


def test_predict_out_matching_input_is_refused(run, unlabelled):
    before = Path("unlabelled/0.png").read_bytes()
    for source in ("unlabelled/0.png", "unlabelled/*.png", "unlabelled"):
        assert run_cli("predict", run.folder, source, "--out", "unlabelled/0.png").status == 2
    assert Path("unlabelled/0.png").read_bytes() == before


def test_predict_on_file_array_and_pillow_image_agrees(run, unlabelled):
    with Image.open("unlabelled/1.png") as image:
        predictions = [
            run.predict(source) for source in ("unlabelled/1.png", image, np.asarray(image))
        ]
    assert [list(prediction["label"]) for prediction in predictions] == [["NA"]] * 3
    assert len({prediction["probability"][0] for prediction in predictions}) == 1


def test_predict_with_top_and_min_confidence_ranks_and_thresholds(run, unlabelled):
    ranked = run.predict(unlabelled, top=5).groupby("input")["probability"]
    np.testing.assert_allclose(ranked.sum(), 1, atol=1e-5)
    assert ranked.is_monotonic_decreasing.all()
    probabilities = run.predict(unlabelled)["probability"]
    labels = run.predict(unlabelled, min_confidence=probabilities.median())["label"]
    assert list(labels == "unsure") == list(probabilities == probabilities.min())


def test_predict_sort_into_copies_without_overwriting(run, unlabelled):
    shutil.copytree(run.folder, "run")
    record = run.record.to_json()
    record["classes"][record["classes"].index("=top")] = "../T-shirt/top"
    Path("run/run.json").write_text(json.dumps(record))
    Path("sorted/NA").mkdir(parents=True)
    Path("sorted/NA/1.png").write_text("older")
    for _ in range(2):
        assert (
            run_cli("predict", "run", unlabelled, "--sort-into", "sorted", "--top", 2).status == 0
        )
    actual = {path.as_posix() for path in Path("sorted").glob("*/*")}
    names = {"_T-shirt_top/0.png", "NA/1.png", "NA/1-2.png", "底/2.png"}
    assert actual == {f"sorted/{name}" for name in names}
    assert Path("sorted/NA/1.png").read_text() == "older"
    assert Path("sorted/NA/1-2.png").read_bytes() == Path("unlabelled/1.png").read_bytes()


def test_predict_like_follows_sample_ids_and_columns(run, unlabelled):
    Path("labels.csv").write_text("id,label\n2,x\n1,x\n")
    rows = run_cli("predict", run.folder, unlabelled, "--like", "labels.csv").rows
    assert rows == [["id", "label"], ["2", "底"], ["1", "NA"]]

    Path("probabilities.csv").write_text("image,底,NA,=top\n1.png,0.3,0.3,0.3\n", "utf-8")
    name, *probabilities = run_cli(
        "predict", run.folder, unlabelled, "--like", "probabilities.csv"
    ).rows[1]
    assert (name, np.argmax(np.float32(probabilities))) == ("1.png", 1)

    Path("other.csv").write_text("id,label\n9,x\n")
    assert "'9'" in run_cli("predict", run.folder, unlabelled, "--like", "other.csv").err


def test_predict_like_with_pixel_table_matches_rows_by_position(run, make_band_images):
    header = ",".join(f"pixel{i}" for i in range(144))
    pixels = make_band_images(3, seed=4)[0].reshape(3, -1)
    np.savetxt("test.csv", pixels, "%d", ",", header=header, comments="")
    Path("sample.csv").write_text("ImageId,Label\n1,0\n2,0\n3,0\n")
    rows = run_cli("predict", run.folder, "test.csv", "--like", "sample.csv").rows
    assert rows[2:] == [["2", "NA"], ["3", "底"]]


def test_embed_classifier_returns_last_hidden_layer(run, unlabelled):
    header, *rows = run_cli("embed", run.folder, unlabelled).rows
    assert header[:2] == ["input", "code_1"]
    embeddings = np.float32([row[1:] for row in rows])
    output_layer = convolt.load(run.folder).model.layers[-1]
    np.testing.assert_allclose(output_layer(embeddings), run.outputs(unlabelled), atol=1e-5)
