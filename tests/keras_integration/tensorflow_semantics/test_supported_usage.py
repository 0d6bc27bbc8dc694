"""What works on TensorFlow keeps working, although stock Keras on JAX rejects it."""

import keras
import numpy as np
import pandas as pd
import pytest

from convolt.errors import ConvoltError

X = np.random.default_rng(0).normal(size=(4, 3)).astype("float32")
Y = X[:, 0]


def build_linear_model(optimizer="sgd"):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    model.compile(optimizer, "mse")
    return model


def test_batch_methods_data_frames_are_accepted():
    model, x, y = build_linear_model(), pd.DataFrame(X), pd.Series(Y)
    np.testing.assert_array_equal(model.predict_on_batch(x), model.predict_on_batch(X))
    loss = model.test_on_batch(X, Y)
    assert model.test_on_batch(x, y=y) == loss
    np.testing.assert_allclose(model.train_on_batch(x, y), loss, rtol=1e-6)


def test_assign_variable_to_variable_survives_donation():
    model, target = build_linear_model(), build_linear_model()
    before = model.get_weights()
    for copy, weight in zip(target.weights, model.weights, strict=True):
        copy.assign(weight)
    model.train_on_batch(X, Y)
    np.testing.assert_equal(target.get_weights(), before)


def test_fit_with_ema_can_be_repeated():
    model = build_linear_model(keras.optimizers.SGD(use_ema=True))
    for _ in range(2):
        model.fit(X, Y, verbose=0)
    assert model.optimizer.iterations.numpy() == 2


def test_train_frozen_model_warns_once(capsys):
    discriminator = build_linear_model()
    discriminator.trainable = False
    for _ in range(2):
        discriminator.train_on_batch(X, Y)
    assert capsys.readouterr().err.count("is frozen") == 1


def test_trainable_cleared_after_first_step_keeps_training(capsys):
    def trained(is_frozen):
        keras.utils.set_random_seed(0)
        layers = [keras.Input((3,)), keras.layers.BatchNormalization(), keras.layers.Dense(1)]
        model = keras.Sequential(layers)
        model.compile("adam", "mse")
        model.train_on_batch(X, Y)
        model.trainable = not is_frozen
        model.train_on_batch(X[:3], Y[:3])
        model.fit(X, Y, shuffle=False, verbose=0)
        assert bool(model.trainable_weights) is not is_frozen
        return model.get_weights()

    np.testing.assert_equal(trained(is_frozen=True), trained(is_frozen=False))
    assert capsys.readouterr().err.count("until you compile it again") == 1


def test_trainable_changed_leaves_predictions_unchanged():
    first, second = keras.layers.Dense(3, trainable=False), keras.layers.Dense(3)
    model = keras.Sequential([keras.Input((3,)), first, second])
    for predict in (model.predict, model.predict_on_batch) * 2:
        np.testing.assert_allclose(predict(X), model(X), atol=1e-5)
        first.trainable, second.trainable = second.trainable, first.trainable


def test_trainable_cleared_then_compiled_freezes_and_rejects_stale_optimizer():
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3), keras.layers.Dense(3)])
    model.layers[1].trainable = False
    model.compile("sgd", "mse")
    model.train_on_batch(X, X)
    model.layers[0].trainable, model.layers[1].trainable = False, True
    before = model.get_weights()
    model.compile(model.optimizer, "mse")
    with pytest.raises(ConvoltError, match="with a new optimizer"):
        model.fit(X, X, verbose=0)
    model.compile("sgd", "mse")
    model.train_on_batch(X, X)
    assert list(map(np.array_equal, model.get_weights(), before, strict=True)) == [
        True,
        True,
        False,
        False,
    ]


@pytest.mark.parametrize("method", ["fit", "evaluate", "train_on_batch"])
def test_failed_call_keeps_weights_set_since_previous_call(method):
    model = build_linear_model()
    model.train_on_batch(X, Y)
    ones = [np.ones_like(weight) for weight in model.get_weights()]
    model.set_weights(ones)
    with pytest.raises(ValueError, match="shape"):
        getattr(model, method)(X[:, :2], Y)
    np.testing.assert_equal(model.get_weights(), ones)
