import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
from jax import lax
from keras import layers

from convolt import engine
from convolt.codegen.target import VECTOR_ISAS
from tests.helpers.parity import (
    assert_close,
    assert_parity,
    compute_output_and_gradients,
    sample_normal,
)

# (layer factory, whether the layer gets a mask)
LAYERS = {
    "rnn": (lambda: layers.SimpleRNN(21), False),
    "relu rnn": (lambda: layers.SimpleRNN(1, "relu", return_sequences=True), True),
    "lstm": (lambda: layers.LSTM(37, return_sequences=True, return_state=True), False),
    "lstm dropout": (lambda: layers.LSTM(6, dropout=0.2, recurrent_dropout=0.3), True),
    "lstm no bias": (lambda: layers.LSTM(8, use_bias=False, go_backwards=True), False),
    "gru": (lambda: layers.GRU(19, return_sequences=True), False),
    "gru masked": (lambda: layers.GRU(5, return_sequences=True, zero_output_for_mask=True), True),
    "gru reset first": (
        lambda: layers.GRU(9, reset_after=False, recurrent_activation="hard_sigmoid"),
        True,
    ),
    "bidirectional": (lambda: layers.Bidirectional(layers.LSTM(10, return_sequences=True)), True),
    "stacked cells": (lambda: layers.RNN([layers.GRUCell(6), layers.SimpleRNNCell(6)]), False),
}


@pytest.mark.parametrize("name", LAYERS)
def test_rnn_each_keras_layer_matches_xla(name, use_isa):
    use_isa(VECTOR_ISAS[list(LAYERS).index(name) % len(VECTOR_ISAS)])
    keras.utils.set_random_seed(0)
    build_layer, is_masked = LAYERS[name]
    random = np.random.default_rng(0)
    x, layer = sample_normal(random, 11, 7, 3), build_layer()
    mask = random.random((11, 7)) < 0.7 if is_masked else None
    layer.build(x.shape)
    seeds = [each.value for each in layer.non_trainable_variables]
    weights = [sample_normal(random, *each.shape) / 3 for each in layer.trainable_variables]

    def function(x, weights):
        outputs = layer.stateless_call(weights, seeds, x, mask=mask, training=True)[0]
        return jnp.concatenate([each.reshape(-1) for each in jax.tree.leaves(outputs)])

    assert_parity(function, x, weights, expected_kernels="RnnSequenceKernel MatmulKernel")
    assert_close(jax.jit(engine.accelerate(function))(x, weights), function(x, weights))


def run_leaky_rnn(xs, state, weights, leak):
    def step(state, x):
        state = state * leak + jnp.tanh(x + state @ weights)
        return state, (state * 2, x)

    state, outputs = lax.scan(step, state, xs, reverse=True)
    return state + sum(outputs)


def build_leaky_rnn_arguments():
    random = np.random.default_rng(0)
    return (
        sample_normal(random, 5, 9, 20),
        sample_normal(random, 9, 20),
        sample_normal(random, 20, 20) / 5,
        sample_normal(random, 20) / 2,
    )


def test_rnn_custom_cell_matches_xla(every_isa):
    assert_parity(run_leaky_rnn, *build_leaky_rnn_arguments(), expected_kernels="RnnSequenceKernel")


def test_rnn_under_vmap_and_jvp_matches_xla():
    xs, *rest = build_leaky_rnn_arguments()

    def apply_transforms(function):
        mapped = jax.vmap(lambda xs: function(xs, *rest))(np.stack([xs, -xs]))
        return mapped, jax.jvp(lambda xs: function(xs, *rest), (xs,), (xs,))

    assert_close(
        apply_transforms(engine.accelerate(run_leaky_rnn)), apply_transforms(run_leaky_rnn)
    )


def test_rnn_cell_with_softmax_stays_on_xla():
    def function(xs, state, weights):
        def step(state, x):
            return jax.nn.softmax(x + state @ weights), None

        return lax.scan(step, state, xs)[0]

    arguments = build_leaky_rnn_arguments()[:3]
    assert "recurrent cell" not in [
        each.operation for each in engine.list_decisions(function, *arguments)
    ]
    assert_close(
        compute_output_and_gradients(engine.accelerate(function), *arguments),
        compute_output_and_gradients(function, *arguments),
    )
