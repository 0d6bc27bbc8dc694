"""Under Convolt, Keras does what stock Keras does."""

import pickle

import jax
import keras
import numpy as np
import pytest
from keras import layers

from convolt import engine, keras_integration

random = np.random.default_rng(0)
IMAGES = random.normal(size=(32, 8, 8, 2)).astype("float32")
LABELS = random.integers(0, 3, 32).astype("int32")
LOSS = "sparse_categorical_crossentropy"


def build_cnn(*middle, **options):
    convolution = layers.Conv2D(4, 3, activation="relu", **options)
    head = [layers.MaxPooling2D(), layers.Flatten(), layers.Dense(3, "softmax")]
    return keras.Sequential([keras.Input((8, 8, 2)), convolution, *middle, *head])


def train_model(model, x=IMAGES, y=LABELS, loss=LOSS, run_eagerly=False, **options):
    model.compile(keras.optimizers.SGD(0.1), loss, run_eagerly=run_eagerly)
    history = model.fit(x, y, batch_size=16, epochs=2, verbose=0, **options)
    return history.history, model.get_weights()


@pytest.fixture
def rewrites(monkeypatch):
    """The functions that reach the engine."""
    seen, accelerate = [], engine.accelerate
    monkeypatch.setattr(engine, "accelerate", lambda f: seen.append(f) or accelerate(f))
    return seen


def test_trainer_methods_cnn_run_on_kernels():
    model = build_cnn()
    model.compile("sgd", LOSS)
    for call in (model.fit, model.evaluate, lambda x, y, verbose: model.predict(x, verbose=0)):
        with engine.record_kernels() as names:
            call(IMAGES, LABELS, verbose=0)
        assert names


def test_fit_regularizers_batch_norm_dropout_class_weights_match_stock(both_ways):
    def scenario():
        penalties = {"kernel_regularizer": "l2", "activity_regularizer": "l1"}
        model = build_cnn(layers.BatchNormalization(), layers.Dropout(0.3), **penalties)
        return train_model(model, class_weight={0: 2.0, 1: 0.5, 2: 1.0})

    both_ways(scenario)


def test_fit_dict_inputs_nested_frozen_layers_sample_weights_match_stock(both_ways):
    def scenario():
        frozen = build_cnn()
        frozen.trainable = False
        before = frozen.get_weights()
        inputs = {
            "image": keras.Input((8, 8, 2), name="image"),
            "extra": keras.Input((2,), name="extra"),
        }
        joined = layers.Concatenate()([frozen(inputs["image"]), inputs["extra"]])
        model = keras.Model(inputs, layers.Dense(3, "softmax")(joined))
        x = {"image": IMAGES, "extra": IMAGES[:, 0, 0]}
        result = train_model(model, x, sample_weight=np.linspace(0, 2, 32))
        np.testing.assert_equal(frozen.get_weights(), before)
        return result

    both_ways(scenario)


class Remembering(keras.Model):
    """Passes a tensor from `call` to `compute_loss` on `self`."""

    def __init__(self):
        super().__init__()
        self.body = build_cnn()

    def call(self, x):
        self.kept = self.body(x)
        return self.kept

    def compute_loss(self, *arguments, **options):
        return super().compute_loss(*arguments, **options) + keras.ops.mean(self.kept**2)


def test_fit_subclassed_model_storing_tensor_matches_stock(both_ways, rewrites, capsys):
    both_ways(lambda: train_model(Remembering()))
    assert rewrites
    assert not capsys.readouterr().err


class OwnStep(keras.Sequential):
    def train_step(self, state, data):
        weights, others, optimizer, metrics = state

        def loss_of(weights):
            predicted, updated = self.stateless_call(weights, others, data[0], training=True)
            return keras.losses.SparseCategoricalCrossentropy()(data[1], predicted), updated

        (loss, others), gradients = jax.value_and_grad(loss_of, has_aux=True)(weights)
        weights, optimizer = self.optimizer.stateless_apply(optimizer, gradients, weights)
        return {"own": loss}, (weights, others, optimizer, metrics)


@pytest.mark.parametrize("kind", [keras.Sequential, OwnStep])
def test_fit_masks_reach_loss(both_ways, rewrites, kind):
    tokens = np.random.default_rng(0).integers(0, 3, (32, 5)).astype("int32")

    def scenario():
        model = kind([layers.Embedding(3, 4, mask_zero=True), layers.Dense(3, "softmax")])
        return train_model(model, tokens, tokens)

    both_ways(scenario)
    assert rewrites


def test_rewrite_failure_raises_if_strict_else_runs_as_stock(both_ways, monkeypatch, capsys):
    def failing(function):
        raise NotImplementedError

    monkeypatch.setattr(engine, "accelerate", failing)
    with pytest.raises(NotImplementedError):
        build_cnn().predict_on_batch(IMAGES)
    monkeypatch.delenv("CONVOLT_STRICT")
    both_ways(lambda: build_cnn().predict_on_batch(IMAGES))
    assert "cannot be rewritten (NotImplementedError)" in capsys.readouterr().err


def test_fit_user_error_propagates_unchanged(capsys):
    with pytest.raises(ValueError, match=r"Invalid input shape|incompatible") as caught:
        build_cnn().predict(IMAGES[:, 0], verbose=0)
    assert "NotImplemented" not in str(caught.value)
    assert not capsys.readouterr().err


def test_generators_and_batch_methods_match_stock(both_ways):
    def scenario():
        model = build_cnn()
        model.compile("sgd", LOSS)
        batches = ((IMAGES * scale, LABELS) for scale in (1, 2, 3))
        history = model.fit(batches, steps_per_epoch=2, shuffle=False, verbose=0).history
        single = model.train_on_batch(IMAGES, LABELS), model.test_on_batch(IMAGES, LABELS)
        return history, single, len(list(batches)), model.get_weights()

    both_ways(scenario)


def test_stateful_rnn_carries_state_across_batches():
    whole = keras.Sequential([keras.Input((4, 2)), layers.LSTM(3, return_sequences=True)])
    piecewise = keras.Sequential([keras.Input((1, 2), 1), layers.LSTM(3, stateful=True)])
    piecewise.set_weights(whole.get_weights())
    series = IMAGES[0, :4, :1]
    expected = np.asarray(whole(series.reshape(1, 4, 2)))[0]

    np.testing.assert_allclose(piecewise.predict(series, 1, verbose=0), expected, atol=1e-5)
    piecewise.layers[0].reset_state()
    singly = [piecewise.predict_on_batch(row[None])[0] for row in series]
    np.testing.assert_allclose(singly, expected, atol=1e-5)
    piecewise.layers[0].reset_state()
    piecewise.compile(keras.optimizers.SGD(0.0), "mse")
    history = piecewise.fit(series, expected, batch_size=1, shuffle=False, verbose=0).history
    assert history["loss"][0] < 1e-9


def test_predict_on_batch_unchanged_variables_keep_their_arrays():
    model = build_cnn(layers.BatchNormalization())
    before = [variable.value for variable in model.variables]
    np.testing.assert_allclose(model.predict_on_batch(IMAGES), model(IMAGES), atol=1e-5)
    assert all(v.value is value for v, value in zip(model.variables, before, strict=True))


def test_run_eagerly_passes_concrete_values(rewrites):
    seen = []

    def spy(x):
        seen.append(float(x.sum()))
        return x

    model = keras.Sequential([keras.Input((2,)), layers.Lambda(spy, output_shape=(2,))])
    model.compile("sgd", "mse", run_eagerly=True)
    model.predict(np.ones((4, 2)), batch_size=2, verbose=0)
    assert seen == [4, 4]
    assert not rewrites


def test_compiled_model_keeps_enabled_setting(rewrites):
    ours, stock = (keras.Sequential([keras.Input((1,)), layers.Dense(1)]) for _ in range(2))
    ours.compile("sgd", "mse")
    keras_integration.disable()
    stock.compile("sgd", "mse")
    ours.predict_on_batch(np.ones((1, 1)))
    assert len(rewrites) == 1
    keras_integration.enable()
    stock.predict_on_batch(np.ones((1, 1)))
    assert len(rewrites) == 1


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("glorot_uniform", (3, 3, 1, 5)),
        ("he_normal", (7, 19)),
        ("orthogonal", (4, 12)),
        ("random_normal", (12, 4)),
        ("random_uniform", (515, 513)),
    ],
)
def test_initializers_match_stock_bit_for_bit(both_ways, name, shape):
    both_ways(lambda: keras.initializers.get(name)(shape), tolerance=0)


def test_fit_same_seed_is_bit_identical_and_model_is_portable(python, tmp_path, recwarn):
    weights = []
    for _ in range(2):
        keras.utils.set_random_seed(7)
        model = build_cnn(layers.Dropout(0.3))
        weights.append(train_model(model)[1])
    np.testing.assert_equal(*weights)

    model.save(tmp_path / "model.keras")
    for copy in (
        pickle.loads(pickle.dumps(model)),
        keras.saving.load_model(tmp_path / "model.keras"),
    ):
        np.testing.assert_equal(copy.get_weights(), weights[0])
        assert int(copy.optimizer.iterations.numpy()) == 4
    assert not [warning for warning in recwarn if "compile" in str(warning.message)]

    np.save(tmp_path / "x.npy", IMAGES)
    result = python(
        "import sys; sys.modules['convolt'] = None\n"
        "import keras, numpy as np\n"
        "np.save('y.npy', keras.saving.load_model('model.keras').predict(np.load('x.npy')))",
        KERAS_BACKEND="jax",
    )
    assert result.returncode == 0, result.stderr
    expected = model.predict(IMAGES, verbose=0)
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), expected, atol=1e-5)


def test_fit_data_parallel_matches_stock(python):
    result = python(
        """
import convolt.keras_integration as hook; hook.enable()
import keras, numpy as np
from keras import layers
keras.distribution.set_distribution(keras.distribution.DataParallel())
assert len(keras.distribution.list_devices()) == 2
x = np.random.default_rng(0).normal(size=(16, 8, 8, 2)); y = x[:, 0, 0, :1]
results = []
for switch in (hook.disable, hook.enable):
    switch(); keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((8, 8, 2)), layers.Conv2D(4, 3, activation="relu"),
        layers.MaxPooling2D(), layers.BatchNormalization(), layers.Flatten(), layers.Dense(1)])
    model.compile("sgd", "mse")
    model.fit(x, y, batch_size=8, verbose=0)
    results.append(np.concatenate([each.ravel() for each in model.get_weights()]))
np.testing.assert_allclose(*results, atol=1e-5)
""",
        JAX_NUM_CPU_DEVICES="2",
    )
    assert result.returncode == 0, result.stderr
