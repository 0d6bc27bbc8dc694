"""Layer tracing, and the explorer's table of layers."""

import jax
import keras
import numpy as np
import pytest
from keras import layers

import convolt
from convolt.errors import ConvoltError
from convolt.models.architectures.reference import build_cnn_64_64
from convolt.report.explorer import layer_costs
from convolt.report.layer_tracing import trace_layer_calls


def test_layer_table_for_reference_model_matches_published_counts():
    inspection = convolt.inspect(build_cnn_64_64((28, 28, 1), 10))
    table = [
        (row.shape, row.parameters, row.multiplications, row.receptive_field)
        for row in inspection.layers[1:]
    ]
    assert table == [
        ("26 x 26 x 64", "3 x 3 x 1 x 64 + 64 = 640", 26 * 26 * 9 * 64, "3 x 3"),
        ("13 x 13 x 64", "0", 0, "4 x 4"),
        ("11 x 11 x 64", "3 x 3 x 64 x 64 + 64 = 36,928", 11 * 11 * 9 * 64 * 64, "8 x 8"),
        ("5 x 5 x 64", "0", 0, "10 x 10"),
        ("1600", "0", 0, "all"),
        ("128", "1600 x 128 + 128 = 204,928", 1600 * 128, "all"),
        ("10", "128 x 10 + 10 = 1,290", 1280, "all"),
    ]
    assert inspection.parameters == 243_786
    convolution, flatten = inspection.layers[1], inspection.layers[5]
    assert (convolution.accelerated, flatten.accelerated) == (True, False)
    settings = {setting.name: setting for setting in convolution.settings}
    assert settings["kernel_size"].value == "3, 3"
    assert settings["padding"].meaning.startswith("No padding")
    assert "dilation_rate" not in settings


def test_receptive_field_with_branches_matches_gradient_support():
    inputs = keras.Input((40, 40, 1))
    ones = {"kernel_initializer": "ones", "padding": "same"}
    x = layers.Conv2D(1, (3, 5), strides=2, **ones)(inputs)
    x = x + layers.Conv2D(1, 3, dilation_rate=2, **ones)(x)
    model = keras.Model(inputs, layers.Conv2D(1, 2, **ones)(layers.AveragePooling2D(2)(x)))
    image = np.ones((1, 40, 40, 1), "float32")
    support = np.nonzero(jax.jit(jax.grad(lambda x: model(x)[0, 4, 4, 0]))(image)[0, ..., 0])
    height, width = (np.ptp(indices) + 1 for indices in support)
    assert (
        layer_costs.compute_receptive_fields(trace_layer_calls(model, image), (40, 40))[-1]
        == f"{height} x {width}"
    )


class Residual(keras.Layer):
    def __init__(self):
        super().__init__(name="block")
        self.inner = layers.Dense(4, name="inner")

    def build(self, shape):
        self.inner.build(shape)

    def call(self, x):
        return x + keras.ops.relu(self.inner(x))


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        shared, inputs = layers.Dense(4, name="shared"), keras.Input((4,))
        self.twice = keras.Model(inputs, shared(shared(inputs)) * inputs, name="nested")
        self.dropout, self.block = layers.Dropout(0.5, name="dropout"), Residual()
        self.head = layers.Dense(2, name="head")

    def call(self, x):
        return self.head(self.block(self.dropout(self.twice(x))))


def test_tracing_with_nested_shared_layers_resolves_sources():
    model, sample = Subclassed(), np.arange(4.0)
    model(sample[None])
    state = [np.array(variable) for variable in model.variables]
    rows = convolt.inspect(model, sample).layers
    assert [(row.name.removeprefix(rows[2].name) or "product", row.sources) for row in rows] == [
        ("nested/shared", [-1]),
        ("nested/shared", [0]),
        ("product", [-1, 1]),
        ("dropout", [2]),
        ("block/inner", [3]),
        ("head", [3, 4]),
    ]
    assert rows[1].parameters == "shared"
    np.testing.assert_allclose(
        trace_layer_calls(model, sample[None])[-1].outputs, model(sample[None]), 1e-5
    )
    # The model's state is unchanged, including its dropout seed.
    np.testing.assert_equal([np.array(variable) for variable in model.variables], state)
    assert not any("call" in vars(layer) for layer in model._flatten_layers())


class ScanBlock(Residual):
    def call(self, x):
        return keras.ops.map(self.inner, x)


def test_tracing_with_layers_inside_scan_records_one_call():
    stack = [keras.Input((3, 4)), ScanBlock(), layers.TimeDistributed(layers.Dense(2))]
    rows = convolt.inspect(keras.Sequential(stack), np.ones((3, 4))).layers
    assert [(row.kind, row.sources, row.multiplications) for row in rows] == [
        ("ScanBlock", [-1], None),
        ("TimeDistributed", [0], 3 * 4 * 2),
    ]


def test_tracing_with_dropout_records_mask_and_unchanged_output():
    model = keras.Sequential([keras.Input((4000,)), layers.Dropout(0.25, seed=0)])
    (layer_call,) = trace_layer_calls(model, np.ones((1, 4000), "float32"))
    assert layer_call.auxiliary.mean() == pytest.approx(0.75, abs=0.03)
    assert (layer_call.outputs[0] == 1).all()


@pytest.mark.parametrize("stateful", [False, True])
def test_tracing_with_rnn_records_state_per_time_step(stateful):
    series = np.random.default_rng(0).normal(size=(1, 5, 2)).astype("float32")
    recurrent = layers.SimpleRNN(3, stateful=stateful)
    (layer_call,) = trace_layer_calls(
        keras.Sequential([keras.Input((5, 2), batch_size=1), recurrent]), series
    )
    kernel, recurrent_kernel, bias = recurrent.get_weights()
    states = [np.zeros(3)]
    for values in series[0]:
        states.append(np.tanh(values @ kernel + states[-1] @ recurrent_kernel + bias))
    np.testing.assert_allclose(layer_call.auxiliary, states[1:], atol=1e-5)
    np.testing.assert_allclose(layer_call.outputs[0], states[-1], atol=1e-5)
    assert layer_costs.count_multiplications(layer_call) == 5 * (2 * 3 + 3 * 3)
    assert not recurrent.return_sequences


@pytest.mark.filterwarnings("ignore:.*with a mask attached")
def test_inspect_with_attention_and_multiple_inputs_counts_multiplications(open_page):
    words, extra = keras.Input((6,), dtype="int32", name="words"), keras.Input((2,), name="extra")
    x = layers.Embedding(9, 4, mask_zero=True)(words)
    x = layers.MultiHeadAttention(2, 3)(x, x)
    x = layers.Concatenate()([layers.Bidirectional(layers.LSTM(3))(x), extra])
    model = keras.Model({"words": words, "extra": extra}, layers.Dense(1, "sigmoid")(x))
    sample = {"words": np.array([3, 1, 4, 0, 0, 0]), "extra": np.ones(2)}
    inspection = convolt.inspect(model, sample, ["no", "yes"])
    multiplications = {row.kind: row.multiplications for row in inspection.layers}
    assert multiplications["MultiHeadAttention"] == 6 * 4 * (4 * 2 * 3)
    assert multiplications["Bidirectional"] == 2 * 6 * (4 + 3) * 4 * 3
    expected = model.predict_on_batch({name: value[None] for name, value in sample.items()})
    actual = open_page(inspection.html).locator("#probabilities tr", has_text="yes").inner_text()
    assert actual.endswith(f"{expected[0, 0]:.1%}")
    with pytest.raises(ConvoltError, match="several inputs"):
        convolt.inspect(model, np.ones(6))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.ones((5, 5)),), "shape 4 x 4 x 1, but got 5 x 5"),
        ((np.ones((2, 4, 4, 1)),), "one input"),
        (([["a"]],), "array of numbers"),
        (("missing.png",), "Cannot read missing.png"),
        ((np.ones((4, 4)), ["one name"]), "2 classes, but got 1 names"),
    ],
)
def test_inspect_with_invalid_input_raises(arguments, message):
    model = keras.Sequential([keras.Input((4, 4, 1)), layers.Flatten(), layers.Dense(2)])
    with pytest.raises(ConvoltError, match=message):
        convolt.inspect(model, *arguments)
