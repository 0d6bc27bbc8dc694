"""Where stock Keras on JAX gives another result than on TensorFlow, Convolt gives TensorFlow's.

A test with `@on_both_backends` runs under Convolt and on real TensorFlow, in another process, and
both must give the same expected values. The others cover what exists only on JAX.
"""

import functools
import inspect

import jax
import keras
import numpy as np
import pytest
from keras import layers, losses, ops
from keras.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint

from convolt.errors import ConvoltError

pytestmark = pytest.mark.filterwarnings("ignore:A layer's `trainable` state")

X, Y = np.random.default_rng(0).normal(size=(2, 4, 2)).astype("float32")
START = list(np.random.default_rng(1).normal(size=(2, 2, 2)).astype("float32"))
FIRST, SECOND, BOTH = (True, False), (False, True), (True, True)


@pytest.fixture(params=["convolt", "tensorflow"])
def run_on_backend(request):
    if request.param == "tensorflow":
        return request.getfixturevalue("real_tensorflow").run_function
    return lambda function, **options: function(**options)


def on_both_backends(test):
    @functools.wraps(test)
    def run_test(run_on_backend, **options):
        run_on_backend(test, **options)

    signature = inspect.signature(test)
    fixture = inspect.Parameter("run_on_backend", inspect.Parameter.KEYWORD_ONLY)
    run_test.__signature__ = signature.replace(parameters=[*signature.parameters.values(), fixture])
    return run_test


def build_two_layer_model(trainable=BOTH, optimizer="sgd", loss="mse", **options):
    """Kernels of one shape, so that nothing but their values shows a mix-up."""
    dense = [layers.Dense(2, use_bias=False, kernel_initializer="zeros") for _ in START]
    model = keras.Sequential([keras.Input((2,)), *dense])
    model.set_weights(START)
    set_trainable(model, trainable)
    model.compile(optimizer, loss, **options)
    return model


def set_trainable(model, settings):
    for layer, setting in zip(model.layers, settings, strict=True):
        layer.trainable = setting


def fit(model, *callbacks, **options):
    """Two epochs of two steps."""
    return model.fit(X, Y, 2, 2, 0, list(callbacks), shuffle=False, **options).history


def assert_descended(model, rates):
    """`rates` has, for each step, each kernel's fraction of the learning rate."""
    first, second = START
    for step, (first_rate, second_rate) in enumerate(rates):
        x, y = (each.reshape(2, 2, 2)[step % 2] for each in (X, Y))
        error = 0.01 * 2 * (x @ first @ second - y) / y.size
        first, second = (
            first - first_rate * x.T @ error @ second.T,
            second - second_rate * (x @ first).T @ error,
        )
    np.testing.assert_allclose(model.get_weights(), [first, second], atol=1e-6)


def keep_step(model):
    pass


def retrace(model):
    model.make_train_function(force=True)


def drop_step(model):
    model.train_function = None
    model.make_train_function()


def recompile(model):
    model.compile("sgd", "mse", metrics=["mae"])
    model.make_train_function()


@pytest.mark.parametrize(
    ("hook", "before", "after", "then", "steps_before"),
    [
        ("on_train_begin", FIRST, BOTH, keep_step, 0),
        ("on_epoch_end", BOTH, SECOND, keep_step, 4),
        ("on_train_batch_end", FIRST, SECOND, keep_step, 4),
        ("on_epoch_end", BOTH, SECOND, retrace, 2),
        ("on_train_batch_end", BOTH, SECOND, drop_step, 1),
        ("on_train_batch_end", FIRST, SECOND, recompile, 1),
    ],
)
@on_both_backends
def test_trainable_changed_in_callback_matches_tensorflow(hook, before, after, then, steps_before):
    model = build_two_layer_model(before)

    def change(*_, logs=None):
        if tuple(layer.trainable for layer in model.layers) != after:
            set_trainable(model, after)
            then(model)

    fit(model, LambdaCallback(**{hook: change}))
    assert_descended(model, [before] * steps_before + [after] * (4 - steps_before))
    assert tuple(layer.trainable for layer in model.layers) == after


@on_both_backends
def test_trainable_changed_keeps_validation_checkpoints_and_best_weights(tmp_path):
    model, path = build_two_layer_model(FIRST), tmp_path / "last.keras"
    history = fit(
        model,
        LambdaCallback(on_epoch_end=lambda *_: set_trainable(model, SECOND)),
        ModelCheckpoint(path),
        EarlyStopping(mode="max", patience=2, restore_best_weights=True),
        validation_data=(X, Y),
    )
    saved = keras.saving.load_model(path, compile=False)
    assert_descended(model, [FIRST] * 2)
    assert_descended(saved, [FIRST] * 4)
    expected = [np.mean((X @ np.matmul(*each.get_weights()) - Y) ** 2) for each in (model, saved)]
    np.testing.assert_allclose(history["val_loss"], expected, rtol=1e-5)


def test_ema_after_freezing_updates_trained_weights():
    """Keras on TensorFlow overwrites the second kernel with the average of the first."""
    model = build_two_layer_model(FIRST, keras.optimizers.SGD(use_ema=True, ema_momentum=0.0))
    fit(model, LambdaCallback(on_epoch_end=lambda *_: set_trainable(model, SECOND)))
    assert_descended(model, [FIRST] * 4)


def test_optimizer_reused_for_identical_model_trains():
    """Stock Keras allows this on JAX, and raises `ValueError` on TensorFlow."""
    optimizer = keras.optimizers.SGD(use_ema=True, ema_momentum=0.0)
    twins = [build_two_layer_model(optimizer=optimizer) for _ in range(2)]
    fit(twins[0])
    twins[0].set_weights(START)
    fit(twins[1])
    assert_descended(twins[0], [])
    assert_descended(twins[1], [BOTH] * 4)


@on_both_backends
def test_callback_copies_ema_to_other_model():
    optimizer = keras.optimizers.SGD(use_ema=True, ema_momentum=0.0)
    model, copy = build_two_layer_model(optimizer=optimizer), build_two_layer_model()
    fit(
        model,
        LambdaCallback(on_epoch_end=lambda *_: optimizer.finalize_variable_values(copy.weights)),
    )
    assert_descended(copy, [BOTH] * 4)


def test_optimizer_built_for_weight_subset_is_kept():
    class Partly(keras.Model):
        def build(self, shape):
            self.optimizer.build(self.inner.weights[:1])

        def call(self, x):
            return self.inner(x)

        def train_step(self, state, data):
            (first, second), others, slots, metrics = state
            x, y = data
            gradient = jax.grad(lambda first: ops.mean((x @ first @ second - y) ** 2))(first)
            (first,), slots = self.optimizer.stateless_apply(slots, [gradient], [first])
            return {}, ([first, second], others, slots, metrics)

    model = Partly()
    model.inner = build_two_layer_model()
    model.compile("sgd")
    fit(model)
    assert_descended(model, [FIRST] * 4)


@on_both_backends
def test_unbuilt_layer_with_early_step_function_trains():
    model = keras.Model(x := keras.Input((2,)), build_two_layer_model()(x))
    model.spare = layers.Dense(1)
    model.compile("sgd", "mse")
    model.make_train_function()
    fit(model)
    assert_descended(model, [BOTH] * 4)


def test_unused_optimizer_is_rebuilt_for_all_weights():
    model, fresh = build_two_layer_model(FIRST, "adam"), keras.optimizers.Adam()
    model.test_on_batch(X, Y)
    set_trainable(model, BOTH)
    model.train_on_batch(X, Y)
    fresh.build(model.weights)
    assert len(model.optimizer.variables) == len(fresh.variables)


@pytest.mark.parametrize(
    ("hook", "weights", "options"),
    [
        ("on_train_batch_end", [1, 2, 4, 8], {}),
        ("on_epoch_end", [1, 1, 2, 2], {}),
        ("on_epoch_end", [1, 1, 2, 2], {"steps_per_execution": 2}),
    ],
)
@on_both_backends
def test_captured_variable_in_loss_updates_without_retracing(hook, weights, options):
    weight, traces = keras.Variable(1.0, trainable=False), []

    def loss(y, predicted):
        if keras.backend.backend() == "jax":
            traces.append(float(weight._value))
        return weight * losses.mean_squared_error(y, predicted)

    model = build_two_layer_model(loss=loss, **options)
    fit(model, LambdaCallback(**{hook: lambda *_, logs=None: weight.assign(weight * 2)}))
    assert_descended(model, [(each, each) for each in weights])
    assert set(traces) <= {1}


@pytest.mark.parametrize("hook", ["on_train_batch_begin", "on_train_batch_end"])
@pytest.mark.parametrize("reads", [False, True])
@on_both_backends
def test_callback_holding_model_variable_reads_and_assigns(hook, reads):
    optimizer, shares = keras.optimizers.SGD(0.01), [1, 2, 4, 8, 16]
    model, coming = build_two_layer_model(optimizer=optimizer), iter(shares[1:])

    def change(*_, logs=None):
        optimizer.learning_rate = optimizer.learning_rate * 2 if reads else 0.01 * next(coming)

    fit(model, LambdaCallback(**{hook: change}))
    used = shares[1:] if hook.endswith("begin") else shares[:-1]
    assert_descended(model, [(each, each) for each in used])


@on_both_backends
def test_captured_model_weights_follow_its_training():
    teacher = build_two_layer_model()
    model = keras.Sequential([keras.Input((2,)), layers.Lambda(lambda x: teacher(x))])
    for _ in range(2):
        expected = X @ np.matmul(*teacher.get_weights())
        np.testing.assert_allclose(model.predict_on_batch(X), expected, atol=1e-5)
        teacher.train_on_batch(X, Y)


def test_step_without_captured_variables_is_traced_once():
    traces = []
    model = keras.Sequential([keras.Input((2,)), layers.Lambda(lambda x: traces.append(1) or x)])
    traces.clear()
    model.predict_on_batch(X)
    assert traces == [1]


@pytest.mark.parametrize("how", ["assign", "assign_add"])
def test_captured_variable_read_and_assigned_raises(how):
    change = getattr(keras.Variable(0.0, trainable=False, name="count"), how)
    model = build_two_layer_model(loss=lambda y, predicted: change(1) * ops.abs(y - predicted))
    with pytest.raises(ConvoltError, match="changes count, which the model does not own"):
        fit(model)
    assert_descended(model, [])


@on_both_backends
def test_captured_metric_as_scratch_space_works():
    metric = keras.metrics.MeanSquaredError()

    def afresh(y, predicted):
        metric.reset_state()
        return metric(y, predicted)

    history = fit(build_two_layer_model(metrics=[afresh]))
    np.testing.assert_allclose(history["afresh"], history["loss"], rtol=1e-5)


def test_captured_variable_converted_to_number_works():
    weight = keras.Variable(2, dtype="int32", trainable=False)

    def loss(y, predicted):
        return float(weight) * int(weight) * weight.numpy() * ops.square(y - predicted)

    model = build_two_layer_model(loss=loss)
    fit(model)
    assert_descended(model, [(8, 8)] * 4)


@pytest.mark.parametrize(
    ("hook", "weights"), [("on_train_batch_end", [1, 2, 4, 8]), ("on_epoch_end", [1, 1, 2, 2])]
)
@pytest.mark.parametrize("convert", [float, np.asarray])
def test_captured_variable_converted_in_step_follows_changes(hook, weights, convert):
    weight = keras.Variable(1.0, trainable=False)
    model = build_two_layer_model(
        FIRST, loss=lambda y, predicted: convert(weight) * (y - predicted) ** 2
    )

    def double_weight(*_, logs=None):
        set_trainable(model, SECOND)
        weight.assign(weight * 2)

    fit(model, LambdaCallback(**{hook: double_weight}))
    assert_descended(model, [(each, 0) for each in weights])


@pytest.mark.parametrize("role", ["loss", "metric"])
@on_both_backends
def test_captured_variable_assigned_in_step_keeps_last_value(role):
    latest, values = keras.Variable(0.0, trainable=False), []

    def compute_error(y, predicted):
        latest.assign(ops.mean(ops.abs(predicted)))
        return ops.square(y - predicted) + 0 * latest

    def record_and_reset(*_):
        values.append(float(latest))
        latest.assign(0.0)

    options = {"loss": compute_error} if role == "loss" else {"metrics": [compute_error]}
    model = build_two_layer_model(optimizer=keras.optimizers.SGD(0.0), **options)
    fit(model, LambdaCallback(on_epoch_end=record_and_reset))
    model.evaluate(X[::-1], Y, batch_size=1, verbose=0)
    outputs = np.abs(X @ np.matmul(*START))
    expected = [outputs[2:].mean(), outputs[2:].mean(), outputs[0].mean()]
    np.testing.assert_allclose([*values, latest.numpy()], expected, rtol=1e-5)


@on_both_backends
def test_callback_running_submodel_sees_current_weights():
    model, seen = build_two_layer_model(), []
    part = keras.Sequential([keras.Input((2,)), model.layers[0]])

    def look(*_, logs=None):
        seen.append(part.predict(X, verbose=0))

    fit(model, LambdaCallback(on_train_batch_end=look))
    assert_descended(model, [BOTH] * 4)
    np.testing.assert_allclose(seen[-1], X @ model.get_weights()[0], atol=1e-6)


@on_both_backends
def test_batch_methods_with_steps_per_execution_run_one_step():
    model, expected = build_two_layer_model(steps_per_execution=2), X @ np.matmul(*START)
    np.testing.assert_allclose(model.predict_on_batch(X), expected, atol=1e-6)
    np.testing.assert_allclose(model.test_on_batch(X, Y), np.mean((expected - Y) ** 2), rtol=1e-5)
    model.train_on_batch(X[:2], Y[:2])
    assert_descended(model, [BOTH])


@pytest.mark.parametrize(
    ("activation", "loss", "labels", "expected"),
    [
        ("softmax", losses.SparseCategoricalCrossentropy, np.zeros(4), X[:, 1] - X[:, 0]),
        ("softmax", losses.CategoricalCrossentropy, np.eye(2)[[0] * 4], X[:, 1] - X[:, 0]),
        ("sigmoid", losses.BinaryCrossentropy, np.zeros((4, 2)), X),
    ],
)
@on_both_backends
def test_from_logits_after_activation_uses_logits(activation, loss, labels, expected):
    model = keras.Sequential([keras.Input((2,)), layers.Dense(2, activation)])
    model.set_weights([np.eye(2), np.zeros(2)])
    model.compile("sgd", loss(from_logits=True))
    expected = np.logaddexp(0, expected).mean()
    np.testing.assert_allclose(model.train_on_batch(X, labels), expected, rtol=1e-5)
