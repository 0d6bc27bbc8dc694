"""Metrics see the logits and the mask of a model's output, as on TensorFlow."""

import keras
import numpy as np
import pytest
from keras import layers, losses, metrics

X = np.random.default_rng(0).normal(size=(8, 3)).astype("float32")
CLASSES = np.arange(8) % 3
ONE_HOT = np.eye(3, dtype="float32")[CLASSES]
CASES = {
    "sparse": ("softmax", CLASSES, "SparseCategoricalCrossentropy"),
    "categorical": ("softmax", ONE_HOT, "CategoricalCrossentropy"),
    "binary": ("sigmoid", ONE_HOT, "BinaryCrossentropy"),
}


def fit_and_evaluate(model, x, y):
    history = model.fit(x, y, 4, verbose=0, shuffle=False).history
    logs = model.evaluate(x, y, 4, verbose=0, return_dict=True)
    return {name: (history[name][0], value) for name, value in logs.items()}


def compute_logits_metrics(case, run_eagerly=False):
    activation, labels, name = CASES[case]
    model = keras.Sequential([keras.Input((3,)), layers.Dense(3, activation)])
    model.set_weights([3 * np.eye(3), np.zeros(3)])
    others = [getattr(losses, name)(from_logits=True, name="as_function")]
    if case != "sparse":
        focal_loss = getattr(losses, name.replace("Cross", "FocalCross"))
        others += [focal_loss(from_logits=True), metrics.AUC(from_logits=True, name="auc")]
    model.compile(
        "sgd",
        getattr(losses, name)(from_logits=True),
        metrics=[getattr(metrics, name)(from_logits=True, name="metric"), *others],
        run_eagerly=run_eagerly,
    )
    return fit_and_evaluate(model, X, labels)


def compute_masked_accuracy():
    """The prediction is right for every token, and wrong for all padding."""
    tokens = np.array([[1, 2, 0, 0]] * 8)
    model = keras.Sequential([keras.Input((4,)), layers.Embedding(3, 3, mask_zero=True)])
    model.set_weights([np.eye(3)[[1, 1, 2]]])
    model.compile("sgd", losses.SparseCategoricalCrossentropy(True), metrics=["accuracy"])
    return fit_and_evaluate(model, tokens, tokens)


def assert_same_logs(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], rtol=1e-4, err_msg=name)


@pytest.mark.parametrize(
    ("case", "run_eagerly"), [*((case, False) for case in CASES), ("sparse", True)]
)
def test_metric_from_logits_after_activation_equals_loss(case, run_eagerly):
    logs = compute_logits_metrics(case, run_eagerly)
    np.testing.assert_allclose([logs["metric"], logs["as_function"]], [logs["loss"]] * 2, rtol=1e-5)


@pytest.mark.parametrize("case", CASES)
def test_metric_from_logits_after_activation_equals_tensorflow(real_tensorflow, case):
    expected = real_tensorflow.run_function(compute_logits_metrics, case)
    assert_same_logs(compute_logits_metrics(case), expected)


def test_metric_with_masked_output_ignores_padding():
    assert compute_masked_accuracy()["accuracy"] == (1, 1)


def test_metric_with_masked_output_equals_tensorflow(real_tensorflow):
    expected = real_tensorflow.run_function(compute_masked_accuracy)
    assert_same_logs(compute_masked_accuracy(), expected)


@pytest.mark.parametrize(
    ("activation", "loss", "bias"),
    [
        ("softmax", "sparse_categorical_crossentropy", [40, 0]),
        ("sigmoid", "binary_crossentropy", [-40]),
    ],
)
def test_cross_entropy_saturated_output_keeps_loss_and_gradient(activation, loss, bias):
    """TensorFlow computes these from the logits, so it does not clip the probability at 1e-7."""
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(len(bias), activation)])
    model.weights[1].assign(np.float32(bias))
    model.compile(keras.optimizers.SGD(1.0), loss)
    assert model.train_on_batch(np.zeros((1, 1)), np.ones((1, 1))) == pytest.approx(40)
    assert model.get_weights()[1][-1] == pytest.approx(bias[-1] + 1)
