from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import convolt
from tests.helpers.cli_runner import run_cli


def generate_people(count=300, seed=0):
    random = np.random.default_rng(seed)
    height, weight = random.normal(1.7, 0.1, count), random.normal(70, 12, count)
    build = np.where(weight / height**2 > 24, "stout", "slim")
    town = random.choice(["Oslo", "Lima", "Pune"], count)
    columns = {"id": np.arange(count), "height": height, "weight": weight, "town": town}
    return pd.DataFrame(columns | {"build": build})


@pytest.fixture(scope="module")
def table_run(tmp_path_factory):
    out = tmp_path_factory.mktemp("table")
    return convolt.train(
        generate_people(), test=generate_people(seed=1), target="build", effort="quick", out=out
    )


def test_train_with_rescaled_columns_gives_same_outputs(table_run):
    def rescale_columns(frame):
        return frame.assign(height=frame["height"] / 1e3, weight=frame["weight"] * 1e6)

    run = convolt.train(rescale_columns(generate_people()), target="build", effort="quick")
    expected = table_run.outputs(generate_people(seed=1))
    assert table_run.metrics["test"]["accuracy"] > 0.93
    np.testing.assert_allclose(
        run.outputs(rescale_columns(generate_people(seed=1))), expected, atol=0.03
    )


def test_evaluate_recall_uses_stored_positive_class(table_run):
    frame, positive = (
        generate_people(seed=2),
        table_run.classes[table_run.record.settings["sought_class"]],
    )
    frame.loc[:250, "build"] = positive
    is_detected = table_run.predict(frame)["label"][frame["build"] == positive] == positive
    assert table_run.evaluate(frame)["recall"] == pytest.approx(is_detected.mean())


def test_train_table_records_notes_and_importance(table_run):
    importance = table_run.record.importance
    assert list(importance) == ["weight", "height", "town"]
    assert importance["town"] < 0.05 < importance["height"]
    notes = "\n".join(table_run.record.notes)
    assert "town: category" in notes
    assert "it is an id" in notes


def test_predict_with_reordered_columns_and_unseen_category_succeeds(table_run):
    Path("new.csv").write_text("town,weight,extra,height\nKyiv,110,a,1.6\nOslo,50,b,\n")
    rows = run_cli("predict", table_run.folder, "new.csv").rows
    assert [row[:2] for row in rows[1:]] == [["1", "stout"], ["2", "slim"]]


@pytest.mark.parametrize("sample", ["id,stout\n7,0.5\n8,0.5\n", "ID;stout\n7.0;0,5\n8.0;5E-1\n"])
def test_predict_like_matches_ids_and_writes_probabilities(table_run, sample):
    Path("new.csv").write_text("id,town,weight,height\n8,Oslo,110,1.6\n7,Oslo,50,1.8\n")
    Path("sample.csv").write_text(sample)
    _, slim, stout = run_cli("predict", table_run.folder, "new.*", "--like", "sample.csv").rows
    assert (slim[0], stout[0]) == ("7", "8")
    assert float(slim[1]) < 0.1 < 0.9 < float(stout[1])


@pytest.mark.parametrize("input_pattern", ["in", "in/*.csv"])
def test_predict_out_matching_directory_or_glob_is_refused(table_run, input_pattern):
    Path("in").mkdir()
    Path("in/new.csv").write_text(text := "town,weight,height\nOslo,110,1.6\n")
    assert run_cli("predict", table_run.folder, input_pattern, "--out", "in/new.csv").status == 2
    assert Path("in/new.csv").read_text() == text


def test_train_continuous_target_predicts_in_original_units():
    frame = generate_people()
    frame.assign(price=1e6 + 3e3 * frame["weight"]).to_csv("people.csv", index=False)
    result = run_cli("train", "people.csv", "--target", "last", "--ignore", "build", "--epochs", 20)
    assert result.status == 0
    run = convolt.load("runs/people")
    assert (run.record.task, run.classes) == ("regress", [])
    assert run.metrics["validation"]["r2"] > 0.97
    assert "build" not in run.record.importance
    values = run.predict(frame)["value"]
    assert np.median(abs(values - 1e6 - 3e3 * frame["weight"])) < 4e3
    assert run.evaluate("people.csv")["r2"] > 0.97
    assert "trained on" in run_cli("evaluate", run.folder, "people.csv").err


def test_train_table_with_image_model_is_refused():
    with pytest.raises(convolt.ConvoltError, match="model for images"):
        convolt.train(generate_people(), target="build", model="cnn")


def generate_series(count, seed):
    """Increasing or decreasing series with a large offset."""
    random, labels = np.random.default_rng(seed), np.arange(count) % 2
    trend = np.outer(2 * labels - 1, np.linspace(-1, 1, 8))
    return 500 + 10 * (trend + random.normal(0, 0.3, trend.shape)), labels


def test_train_gru_on_arrays_learns_sequences():
    series, labels = generate_series(80, 0)
    two_features = np.stack([series, series / 1e4], axis=-1)
    run = convolt.train((two_features, labels), model="gru", epochs=5)
    assert run.model.input_shape == (None, 8, 2)
    assert run.metrics["train"]["accuracy"] == 1


def test_train_rnn_on_table_rows_learns_sequences():
    for name, seed in (("train.csv", 0), ("test.csv", 1)):
        series, labels = generate_series(80, seed)
        np.savetxt(name, np.column_stack([labels, series]), "%g", ",")
    options = "--target 1 --test test.csv --model rnn --epochs 5 --out run"
    assert run_cli("train", "train.csv", *options.split()).status == 0
    assert convolt.load("run").metrics["test"]["accuracy"] > 0.95


def test_train_lstm_on_images_reads_rows_as_timesteps(make_band_images):
    run = convolt.train(make_band_images(90), model="lstm", epochs=8)
    assert run.model.input_shape == (None, 12, 12, 1)
    assert run.metrics["train"]["accuracy"] > 0.9
