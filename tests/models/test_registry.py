import ast
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers

from convolt.models.registry import ARCHITECTURES
from tests.helpers.cli_runner import run_cli

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"
REFERENCE_MODELS = ["mlp", "cnn-16", "cnn-16-8", "cnn-32-64", "cnn-64-32", "cnn-64-64"]
IMAGE = [
    [25, 110, 65, 0, 34],
    [15, 14, 10, 54, 66],
    [65, 76, 54, 200, 210],
    [176, 5, 73, 67, 89],
    [63, 90, 95, 111, 175],
]


@pytest.fixture
def without_weights():
    """Skip weight initialization, which compiles a function for each shape."""
    with keras.StatelessScope(initialize_variables=False):
        yield


def get_layer_configs(model):
    return [
        (type(layer), {key: value for key, value in layer.get_config().items() if key != "name"})
        for layer in model.layers
    ]


def test_cnn_64_64_matches_published_shapes_and_parameter_counts(without_weights):
    model = ARCHITECTURES["cnn-64-64"].build((28, 28, 1), 10)
    assert [layer.output.shape[1:] for layer in model.layers[1:]] == [
        *[(26, 26, 64), (13, 13, 64), (11, 11, 64), (5, 5, 64)],
        *[(1600,), (128,), (10,)],
    ]
    counts = [layer.count_params() for layer in model.layers if layer.weights]
    assert counts == [640, 36_928, 204_928, 1_290]
    assert model.count_params() == 243_786


def test_edited_source_with_ten_filters_matches_published_parameter_count(without_weights):
    edited = {}
    exec(ARCHITECTURES["cnn-64-64"].source.replace("Conv2D(64", "Conv2D(10", 1), edited)
    assert edited["build"]((28, 28, 1), 10).layers[3].count_params() == 5_824


@pytest.mark.parametrize(
    ("pooling", "expected"),
    [
        (None, [[124, 75, 54, 100], [90, 64, 254, 276], [81, 127, 267, 299], [95, 168, 178, 264]]),
        (layers.MaxPooling2D, [[124, 276], [168, 299]]),
        (layers.AveragePooling2D, [[88.25, 171], [117.75, 252]]),
    ],
)
def test_convolution_and_pooling_match_worked_example(pooling, expected):
    convolution = layers.Conv2D(1, 2, use_bias=False)
    model = keras.Sequential(
        [keras.Input((5, 5, 1)), convolution, *([pooling(2)] if pooling else [])]
    )
    convolution.set_weights([np.reshape([0, 1, 0, 1], (2, 2, 1, 1))])
    result = model.predict(np.reshape(IMAGE, (1, 5, 5, 1)).astype("float32"), verbose=0)
    np.testing.assert_array_equal(result[0, ..., 0], expected)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_printed_source_is_self_contained_and_uses_builtin_layers(name, without_weights):
    printed = {}
    exec(run_cli("models", name).out, printed)
    shape = {"photo": (46, 46, 3), "rnn": (5, 3), "lstm": (5, 3), "gru": (5, 3)}.get(name)
    model = printed["build"](shape or (28, 28, 1), 10)
    assert get_layer_configs(model) == get_layer_configs(
        ARCHITECTURES[name].build(shape or (28, 28, 1), 10)
    )
    assert all(type(layer).__module__.startswith("keras.") for layer in model.layers)


@pytest.mark.parametrize("name", REFERENCE_MODELS)
def test_example_script_matches_registry_model_and_hyperparameters(name, without_weights):
    source = (EXAMPLES_DIRECTORY / f"{name.replace('-', '_')}.py").read_text()
    statements = [ast.unparse(node) for node in ast.parse(source).body]
    script = {"keras": keras, "layers": layers}
    exec(next(line for line in statements if line.startswith("model =")), script)
    entry = ARCHITECTURES[name]
    assert get_layer_configs(script["model"]) == get_layer_configs(entry.build((28, 28, 1), 10))
    hyperparameters = entry.reference_hyperparameters
    assert f"batch_size={hyperparameters.batch_size}, epochs={hyperparameters.epochs}," in source


@pytest.mark.parametrize("name", ["autoencoder", "denoiser"])
def test_autoencoder_with_odd_image_size_preserves_shape(name, without_weights):
    assert ARCHITECTURES[name].build((21, 38, 3), 4).output_shape == (None, 21, 38, 3)
