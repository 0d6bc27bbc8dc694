import base64
import json
import sys
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest

import convolt
from convolt.models.lambda_recompilation import is_native_bytecode
from tests.helpers.cli_runner import run_cli
from tests.helpers.stored_runs import STORED_RUNS

# `lambda x: x * 2`, marshalled by each version.
FOREIGN_LAMBDAS = json.loads((STORED_RUNS / "marshalled-lambdas.json").read_text())


def test_target_given_twice_names_the_unsupported_task():
    fixture = STORED_RUNS / "format-1-table"
    for command in (["train"], ["evaluate", fixture / "run"]):
        result = run_cli(*command, fixture / "input.csv", "--target", "a", "--target", "b")
        assert result.status == 2
        assert "(a, b). Multi-target regression" in result.err
    with pytest.raises(convolt.ConvoltError, match="Multi-target"):
        convolt.train(fixture / "input.csv", target=["a", "b"])
    with pytest.raises(convolt.ConvoltError, match="Multi-target"):
        convolt.load(fixture / "run").evaluate(fixture / "input.csv", target=("a", "b"))


def test_evaluate_with_reconstruction_run_scores_the_held_out_inputs(make_band_images, photos):
    train, test = make_band_images(30), make_band_images(9, seed=1)
    run = convolt.train(train, model="rbm", latent=4, epochs=1)
    assert run.evaluate(train) == run.evaluate(train[0]) == run.evaluate((train[0], train[0]))
    assert run.evaluate((train, test)) == run.evaluate(test[0])
    scores, expected = run.evaluate(photos), run.evaluate(photos / "test")
    assert (scores["count"], scores["mse"]) == (12, pytest.approx(expected["mse"]))


@pytest.mark.parametrize("version", sorted(FOREIGN_LAMBDAS))
def test_model_file_with_foreign_lambda_is_refused(version):
    encoded = FOREIGN_LAMBDAS[version]
    if version == "{}.{}".format(*sys.version_info):
        assert is_native_bytecode(base64.b64decode(encoded))
        return
    keras.Sequential([keras.Input((4,)), keras.layers.Lambda(lambda x: x * 2)]).save("own.keras")
    with zipfile.ZipFile("own.keras") as source, zipfile.ZipFile("foreign.keras", "w") as copy:
        config = json.loads(source.read("config.json"))
        config["config"]["layers"][1]["config"]["function"]["config"]["code"] = encoded
        for name in source.namelist():
            copy.writestr(name, json.dumps(config) if name == "config.json" else source.read(name))
    assert run_cli("inspect", "own.keras", "--trust").status == 0
    for command in (["inspect"], ["train", "sample", "--model"]):
        result = run_cli(*command, "foreign.keras", "--trust")
        assert result.status == 2
        assert "another version of Python" in result.err


@pytest.fixture
def configure_keras():
    def configure(data_format, floatx):
        keras.config.set_image_data_format(data_format)
        keras.config.set_floatx(floatx)
        keras.config.set_dtype_policy(floatx)

    yield configure
    configure("channels_last", "float32")


@pytest.mark.parametrize("kind", ["images", "regression"])
def test_run_with_other_keras_config_gives_the_default_results(
    configure_keras, make_band_images, kind
):
    Path("model.py").write_text(
        "import keras\n"
        "from keras.layers import Conv2D, Dense, Flatten\n"
        "def build(shape, classes):\n"
        "    first = Conv2D(2, 3) if len(shape) == 3 else Dense(2)\n"
        "    return keras.Sequential([keras.Input(shape), first, Flatten(), Dense(classes)])\n"
    )
    inputs, labels = make_band_images(30)
    if kind == "regression":
        inputs = np.random.default_rng(0).normal(size=(30, 3))
        labels = inputs.sum(axis=1)
    options = {"model": "model.py", "epochs": 1, "augment": "none"}
    expected = convolt.train((inputs, labels), **options)
    expected_outputs, expected_codes = expected.outputs(inputs), expected.embed(inputs)

    configure_keras("channels_first", "float16")
    run = convolt.load(convolt.train((inputs, labels), **options).folder)
    np.testing.assert_array_equal(run.outputs(inputs), expected_outputs)
    np.testing.assert_array_equal(run.embed(inputs), expected_codes)
    assert run.evaluate((inputs, labels)) == expected.evaluate((inputs, labels))
    sample = np.ones((2, *run.model.input_shape[1:]), np.float32)
    assert run.model(sample).shape == (2, expected_outputs.shape[1])
    assert convolt.inspect(run.model, sample[0]).parameters == run.record.parameters
    assert keras.config.image_data_format() == "channels_first"
    assert keras.config.floatx() == keras.config.dtype_policy().name == "float16"


def test_train_with_channels_first_model_transposes_the_images(configure_keras, make_band_images):
    configure_keras("channels_first", "float32")
    stack = [keras.layers.Rescaling(1 / 255), keras.layers.Conv2D(2, 3), keras.layers.Flatten()]
    head = keras.layers.Dense(3, activation="softmax")
    model = keras.Sequential([keras.Input((1, 12, 12)), *stack, head])
    images, labels = make_band_images(30)
    run = convolt.train((images, labels), model=model, epochs=1, augment="none")
    expected = np.asarray(model(np.float32(images[:, None])))
    np.testing.assert_allclose(convolt.load(run.folder).outputs(images), expected, atol=1e-5)
