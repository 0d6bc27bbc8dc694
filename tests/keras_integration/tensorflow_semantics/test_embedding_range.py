"""An Embedding index outside [0, input_dim) raises, as on TensorFlow."""

import keras
import numpy as np
import pytest
from keras import layers

from convolt.errors import ConvoltError

pytestmark = pytest.mark.usefixtures("quick_compilation")

TOKENS = np.random.default_rng(0).integers(0, 10, (32, 3))
TARGETS = np.ones((32, 1), np.float32)


def create_model(*first_layers, **compile_options):
    first_layers = first_layers or [layers.Embedding(10, 2)]
    model = keras.Sequential([keras.Input((3,)), *first_layers, layers.Flatten(), layers.Dense(1)])
    model.compile("sgd", "mse", **compile_options)
    return model


def insert_index(index, row=13):
    tokens = TOKENS.copy()
    tokens[row, 1] = index
    return tokens


def expect_error(index):
    return pytest.raises(ConvoltError, match=rf"index {index}, .* input_dim=10")


class Batches(keras.utils.PyDataset):
    def __init__(self, tokens):
        super().__init__()
        self.tokens = tokens

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.tokens[4 * index : 4 * index + 4], TARGETS[:4]


CALLS = {
    "fit": lambda model, x: model.fit(x, TARGETS, 4, verbose=0),
    "validation": lambda model, x: model.fit(
        TARGETS @ [[1, 2, 3]], TARGETS, 4, validation_data=(x, TARGETS), verbose=0
    ),
    "generator": lambda model, x: model.fit(
        (Batches(x)[i] for i in range(8)), shuffle=False, verbose=0
    ),
    "dataset": lambda model, x: model.evaluate(Batches(x), verbose=0),
    "evaluate": lambda model, x: model.evaluate(x, TARGETS, 4, verbose=0),
    "predict": lambda model, x: model.predict(x, 4, verbose=0),
    "train_on_batch": lambda model, x: model.train_on_batch(x, TARGETS),
    "test_on_batch": lambda model, x: model.test_on_batch(x, TARGETS),
    "predict_on_batch": lambda model, x: model.predict_on_batch(x),
    "direct": lambda model, x: model(x),
}


@pytest.fixture(scope="module")
def models():
    return {}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    ("option", "value"),
    [("steps_per_execution", 1), ("steps_per_execution", 3), ("run_eagerly", True)],
)
def test_call_with_invalid_index_raises_and_model_stays_usable(models, call, option, value):
    if (option, value) not in models:
        models[option, value] = create_model(**{option: value})
    model = models[option, value]
    for index, row in [(10, 13), (-1, 31)]:
        with expect_error(index):
            CALLS[call](model, insert_index(index, row))
    CALLS[call](model, TOKENS)
    assert all(np.isfinite(weight).all() for weight in model.get_weights())


def test_fit_with_invalid_index_stops_at_that_step():
    model = create_model()
    with expect_error(99):
        model.fit(insert_index(99), TARGETS, 4, shuffle=False, verbose=0)
    assert int(model.optimizer.iterations) == 13 // 4 + 1


class LookupCell(layers.Layer):
    state_size = 2

    def __init__(self):
        super().__init__()
        self.embedding = layers.Embedding(10, 2)

    def build(self, input_shape):
        self.embedding.build()

    def call(self, inputs, states):
        output = self.embedding(inputs[:, 0]) + states[0]
        return output, [output]


def create_quantized_embedding():
    embedding = layers.Embedding(10, 2)
    embedding.build()
    embedding.quantize("int8")
    return embedding


def create_rematerialized_embedding():
    with keras.RematScope():
        return layers.Embedding(10, 2)


@pytest.mark.parametrize(
    "create_layers",
    [
        lambda: [layers.Embedding(10, 2)],
        lambda: [layers.Reshape((3, 1)), layers.TimeDistributed(layers.Embedding(10, 2))],
        lambda: [layers.Reshape((3, 1)), layers.RNN(LookupCell())],
        lambda: [layers.Embedding(10, 2), layers.LSTM(2)],
        lambda: [layers.ReversibleEmbedding(10, 2)],
        lambda: [create_quantized_embedding()],
        lambda: [create_rematerialized_embedding()],
    ],
    ids=["plain", "vmap", "scan", "recurrent", "reversible", "quantized", "remat"],
)
def test_index_computed_in_model_is_checked(create_layers):
    model = create_model(layers.Rescaling(1, offset=1), *create_layers())
    model.train_on_batch(TOKENS % 9, TARGETS)
    with expect_error(10):
        model.train_on_batch(TOKENS, TARGETS)


def test_direct_call_under_vmap_raises():
    with expect_error(10):
        layers.TimeDistributed(layers.Embedding(10, 2))(insert_index(10)[..., None])


def test_step_that_reads_outside_variable_is_checked():
    scale = keras.Variable(1.0)
    model = create_model()
    model.compile("sgd", lambda expected, actual: scale * (expected - actual) ** 2)
    with expect_error(10):
        model.fit(insert_index(10), TARGETS, 4, verbose=0)


def test_data_parallel_fit_with_invalid_index_raises(python):
    script = """
import convolt
convolt.enable()
import keras, numpy as np
keras.distribution.set_distribution(keras.distribution.DataParallel())
dense_layers = [keras.layers.Dense(1) for _ in range(16)]
model = keras.Sequential([keras.layers.Embedding(10, 2), *dense_layers])
model.compile("sgd", "mse")
model.fit(np.arange(12), np.ones((12, 1)), 4, shuffle=False, verbose=0)
"""
    result = python(script, XLA_FLAGS="--xla_force_host_platform_device_count=2")
    assert "received index 11" in result.stderr.splitlines()[-1]


def test_valid_indices_give_results_of_stock_keras(both_ways):
    def train_model():
        model = create_model()
        history = model.fit(TOKENS, TARGETS, 4, verbose=0).history
        return history, model.get_weights(), model.predict(TOKENS, 4, verbose=0)

    both_ways(train_model)


def test_untracked_embedding_invalid_index_raises():
    embedding = layers.Embedding(10, 4)
    embedding.build()
    lookup = layers.Lambda(lambda indices: keras.ops.mean(embedding(indices), 1), output_shape=(4,))
    model = keras.Sequential([keras.Input((2,), dtype="int32"), lookup, layers.Dense(1)])
    model.compile("sgd", "mse")
    with pytest.raises(ConvoltError, match=r"index 12.*input_dim=10"):
        model.fit(np.array([[1, 12]]), np.ones(1), verbose=0)


def test_embedding_in_loss_invalid_index_raises():
    embedding = layers.Embedding(10, 1)
    embedding.build()
    model = keras.Sequential([keras.Input((2,)), layers.Dense(1)])
    model.compile("sgd", lambda labels, outputs: keras.ops.mean(embedding(labels) * outputs))
    with pytest.raises(ConvoltError, match=r"index 12.*input_dim=10"):
        model.fit(np.ones((1, 2)), np.array([12]), verbose=0)
