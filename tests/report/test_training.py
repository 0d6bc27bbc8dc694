"""`report.html`, from synthetic predictions whose metrics are known."""

import keras
import numpy as np
import pytest
from keras import layers
from scipy.stats import binomtest

from convolt.data import DuplicatePair
from convolt.evaluation.metrics import SplitPredictions
from convolt.report.formatting import redact_paths
from convolt.report.statistics import compute_wilson_interval
from convolt.report.training import render_training_report
from convolt.report.training.classification import _find_label_errors
from convolt.report.training.findings import summarize_classification
from convolt.report.training.sample_previews import EvaluationResults
from convolt.runs import RunMetadata

SCRIPT_INJECTION = "<script>alert(1)</script>"


def create_predictions(confusion, shape=(8, 8, 1), directory="photos"):
    """Rows with this confusion matrix, and confidences that rise from 0.6 to 1 within each cell."""
    confusion = np.array(confusion)
    labels, predicted = (
        np.repeat(i.ravel(), confusion.ravel()) for i in np.indices(confusion.shape)
    )
    confidence = np.concatenate([np.linspace(0.6, 1, count) for count in confusion.ravel()])
    outputs = np.repeat((1 - confidence[:, None]) / (len(confusion) - 1), len(confusion), axis=1)
    outputs[np.arange(len(labels)), predicted] = confidence
    inputs = np.random.default_rng(0).integers(0, 256, (len(labels), *shape), np.uint8)
    names = [f"{directory}/<b>{row}.png" for row in range(len(labels))]
    return SplitPredictions(inputs, names, labels, outputs)


def create_metadata(splits, **fields):
    defaults = {
        "task": "classify",
        "model": "cnn",
        "data": "photos",
        "preprocessing": {"kind": "images"},
        "classes": ["cat", "dog"],
        "metrics": {},
        "samples": {name: len(split.names) for name, split in splits.items()},
    }
    return RunMetadata(**defaults | fields)


def get_table_cells(page, selector):
    return [row.split() for row in page.locator(selector).all_inner_texts()]


@pytest.fixture(scope="module")
def report():
    splits = {
        "train": create_predictions([[98, 2, 0], [0, 90, 0], [0, 0, 90]], directory="train"),
        "test": create_predictions([[40, 10, 0], [5, 25, 0], [0, 0, 20]]),
    }
    run = create_metadata(
        splits,
        classes=["cat", SCRIPT_INJECTION, "猫"],
        history={"loss": [0.9, 0.4], "accuracy": [0.6, 0.9]},
        best_epoch=2,
        settings={"seed": 7, "group": r"\d+/(\w+)", "weights": "/home/ada/my models/weights.bin"},
        versions={"keras": "3.16.0"},
        skipped=[{"path": "C:\\Users\\ada\\<i>.png", "reason": "no file '/home/ada/b.png'"}],
    )
    copies = tuple(splits["train"].inputs[[0, 0]])
    duplicates = [
        DuplicatePair("train/<b>0.png", "left/<b>out.png", "cat", SCRIPT_INJECTION, True, copies)
    ]
    model = keras.Sequential(
        [keras.Input((8, 8, 1)), layers.Conv2D(3, 3), layers.GlobalAvgPool2D()]
    )
    return lambda images: render_training_report(run, model, splits, images, duplicates)


def test_report_with_known_predictions_shows_their_metrics(open_page, report):
    page = open_page(report(images=True))
    assert page.locator("#summary dd span").all_inner_texts() == ["85.0%", "50.0%"]
    assert "76.7% to 90.7%" in page.inner_text("#summary")
    assert get_table_cells(page, "#classes tbody tr") == [
        ["cat", "50", "88.9%", "80.0%"],
        [SCRIPT_INJECTION, "30", "71.4%", "83.3%"],
        ["猫", "20", "100.0%", "100.0%"],
    ]
    assert page.locator(".matrix button").all_inner_texts() == ["40", "10", "5", "25", "20"]
    assert get_table_cells(page, "#confidence tbody tr")[0] == ["none", "100.0%", "85.0%"]
    assert get_table_cells(page, "#confidence tbody tr")[-1] == ["0.99", "5.0%", "60.0%"]
    assert page.locator("#misclassifications img").count() == 2 * 12
    assert "100.0%" in page.locator("#misclassifications figure").first.inner_text()
    assert "train/<b>99.png" in page.locator("#label-errors figure").first.inner_text()
    assert f"cat or {SCRIPT_INJECTION}?" in page.inner_text("#duplicates")
    assert page.locator("#duplicates img").count() == 2
    assert get_table_cells(page, "#settings tr") == [
        ["seed", "7"],
        ["group", r"\d+/(\w+)"],
        ["weights", "weights.bin"],
        ["keras", "3.16.0"],
    ]
    assert get_table_cells(page, "#skipped tr") == [["<i>.png", "no", "file", "'b.png'"]]


def test_confusion_matrix_cell_on_enter_shows_its_samples(open_page, report):
    page = open_page(report(images=True), width=360)
    assert f"cat misclassified as {SCRIPT_INJECTION}: 10" in page.inner_text(".cell-details")
    page.locator(".matrix button").nth(2).press("Enter")
    names = page.locator(".cell-details small:visible").all_inner_texts()
    assert names == [f"photos/<b>{row}.png" for row in (54, 53, 52, 51, 50)]
    assert page.locator(".cell-details img:visible").count() == 5


def test_report_without_images_embeds_no_image(open_page, report):
    html = report(images=False)
    assert "data:image" not in html
    assert "no samples of the data" in open_page(html).inner_text("footer")


@pytest.mark.parametrize(
    ("train", "validation", "test", "headings"),
    [
        (960, 950, 950, ["A good fit"]),
        (1000, 800, 800, ["Overfitting"]),
        (710, 700, 700, ["Underfitting"]),
        (500, 500, 500, ["No better than the baseline", "Underfitting"]),
        (990, 990, 800, ["A good fit", "Harder test data"]),
        (990, None, None, ["No held-out data"]),
    ],
)
def test_summary_with_split_accuracies_gives_expected_findings(train, validation, test, headings):
    correct_counts = {"train": train, "validation": validation, "test": test}
    splits = {
        s: create_predictions([[n, 1000 - n], [1000 - n, n]], (1,))
        for s, n in correct_counts.items()
        if n
    }
    _, findings = summarize_classification(create_metadata(splits), EvaluationResults(splits, True))
    assert [finding.heading for finding in findings] == headings


def test_summary_with_small_imbalanced_data_leads_with_recall_and_warns():
    splits = {
        "train": create_predictions([[90, 0], [0, 10]]),
        "validation": create_predictions([[36, 0], [3, 1]]),
    }
    summary_metrics, findings = summarize_classification(
        create_metadata(splits), EvaluationResults(splits, True)
    )
    assert [figure.name for figure in summary_metrics[:2]] == [
        "Validation recall of “dog”",
        "Average precision",
    ]
    assert [summary_metrics[index].value for index in (0, 2, 3)] == ["25.0%", "92.5%", "90.0%"]
    assert [finding.heading for finding in findings[-2:]] == [
        "Too little evaluation data",
        "Too little training data",
    ]


def test_summary_with_oversampled_training_data_detects_minority_class():
    splits = {
        "train": create_predictions([[90, 0], [0, 90]]),
        "validation": create_predictions([[1, 3], [0, 36]]),
    }
    summary_metrics, _ = summarize_classification(
        create_metadata(splits), EvaluationResults(splits, True)
    )
    assert summary_metrics[0][:2] == ("Validation recall of “cat”", "25.0%")
    assert summary_metrics[-1] == ("Majority baseline", "90.0%", "always predicting “dog”")


@pytest.mark.parametrize(
    ("train", "validation", "heading"),
    [
        ([[100, 0], [0, 100]], [[9, 1], [1, 9]], "Possible overfitting"),
        ([[100, 0], [0, 100]], [[90, 10], [10, 90]], "Overfitting"),
        ([[9000, 0], [120, 120]], [[1000, 0], [16, 9]], "Underfitting"),
    ],
)
def test_summary_with_insignificant_gap_does_not_report_overfitting(train, validation, heading):
    splits = {
        "train": create_predictions(train, (1,)),
        "validation": create_predictions(validation, (1,)),
    }
    _, findings = summarize_classification(create_metadata(splits), EvaluationResults(splits, True))
    assert [f.heading for f in findings if f.heading.endswith("fitting")] == [heading]


@pytest.mark.parametrize(("missed", "expected_count"), [(2, 1), (16, 0)])
def test_find_label_errors_with_unlearned_class_skips_it(missed, expected_count):
    splits = {"train": create_predictions([[200, 0], [missed, 20 - missed]], (1,))}
    assert (
        len(_find_label_errors(EvaluationResults(splits, False), ["cat", "dog"])) == expected_count
    )


@pytest.mark.parametrize(("correct_count", "count"), [(0, 10), (85, 100), (256, 256)])
def test_wilson_interval_matches_scipy(correct_count, count):
    expected = binomtest(correct_count, count).proportion_ci(method="wilson")
    assert compute_wilson_interval(correct_count / count, count) == pytest.approx(
        expected, abs=1e-6
    )


def test_report_with_many_classes_is_under_10_megabytes():
    splits = {
        "test": create_predictions(np.ones((25, 25), int) + np.eye(25, dtype=int), (112, 112, 3))
    }
    run = create_metadata(splits, classes=list(map(str, range(25))))
    model = keras.Sequential(
        [keras.Input((112, 112, 3)), layers.GlobalAvgPool2D(), layers.Dense(25)]
    )
    html = render_training_report(run, model, splits)
    assert "the 20 of 25 classes" in html
    assert len(html.encode()) < 10_000_000


@pytest.mark.parametrize("text", ["cat/1.jpg", "T-shirt/top", "1 / 2 / 3", "https://a.example/b/c"])
def test_redact_paths_without_absolute_path_changes_nothing(text):
    assert redact_paths(text) == text


def test_regression_report_with_dominant_column_warns_of_leakage(open_page):
    true = np.arange(200.0)
    split = SplitPredictions(
        np.zeros((200, 3)), list(map(str, range(200))), true, true[:, None] + 3
    )
    splits = {"train": split, "validation": split}
    run = create_metadata(
        splits,
        task="regress",
        metrics={name: {"mse": 9} for name in splits},
        importance={"age": 0.01, SCRIPT_INJECTION: 0.9, "height": -0.01},
    )
    page = open_page(render_training_report(run, None, splits), width=360)
    assert page.locator("#summary dd span").all_inner_texts() == ["3", f"{true.std():.4g}", "3"]
    assert f"depends almost only on “{SCRIPT_INJECTION}”" in page.inner_text("#summary")
    assert page.locator("#importance th").all_inner_texts() == [SCRIPT_INJECTION, "age", "height"]


@pytest.mark.parametrize("shape", [(4, 4, 1), (8, 2), (16,)])
def test_reconstruction_report_with_low_rank_data_compares_with_pca(open_page, shape):
    random = np.random.default_rng(0)
    # The samples have rank 2, so PCA with two components is lossless.
    clean = 100 * (random.random((60, 2)) @ random.random((2, 16))).reshape(60, *shape)
    split = SplitPredictions(clean, [""] * 60, clean, clean + 5, np.arange(60) % 2)
    splits = {"train": split, "test": split}
    run = create_metadata(
        splits,
        task="reconstruct",
        preprocessing={"kind": "images" if len(shape) == 3 else "table"},
        metrics={name: {"mse": 0.25} for name in splits},
        settings={"latent": 2},
    )
    model = keras.Sequential([keras.Input(shape), layers.Flatten(), layers.Dense(2, name="code")])
    page = open_page(render_training_report(run, model, splits, galleries={"Filters": clean - 50}))
    assert float(page.locator("#summary dd span").nth(1).inner_text()) < 1e-9
    assert "No better than PCA" in page.inner_text("#summary")
    assert page.locator("#reconstructions th").all_inner_texts()[:3] == ["Original", "Model", "PCA"]
    assert [dots.get_attribute("d").count("M") for dots in page.locator(".scatter").all()] == [
        30,
        30,
    ]
    assert page.locator(".tiles img").count() == (60 if len(shape) == 3 else 1)
