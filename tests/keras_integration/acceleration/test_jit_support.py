"""Models with augmentation layers are compiled, and unrequested eager execution is logged."""

import keras
import numpy as np
import pytest
from keras import layers

from convolt import keras_integration
from convolt.utils.logging import log_warning_once

pytestmark = pytest.mark.usefixtures("quick_compilation")

IMAGES = np.random.default_rng(0).random((4, 8, 9, 3), np.float32)


class AlwaysTraining(keras.Model):
    def __init__(self, layer):
        super().__init__()
        self.layer = keras.Sequential([layer])

    def build(self, input_shape):
        self.layer.build(input_shape)

    def call(self, images):
        return self.layer(images, training=True)


class SmallRotation(layers.RandomRotation):
    def __init__(self):
        super().__init__(0.05, seed=1)


class EagerRotation(layers.RandomRotation):
    def call(self, images):
        return np.asarray(images)


@pytest.mark.parametrize(
    "create_layer",
    [
        lambda: layers.RandomRotation(0.2, seed=1),
        lambda: layers.RandomZoom(0.2, seed=1),
        lambda: layers.RandomTranslation(0.2, 0.2, seed=1),
        lambda: layers.RandomShear(0.2, 0.2, seed=1),
        lambda: layers.RandomPerspective(seed=1),
        lambda: layers.RandomCrop(4, 5, seed=1),
        lambda: layers.RandomCrop(4, 2, seed=1, data_format="channels_first"),
        lambda: layers.RandomCrop(10, 5, seed=1),
        SmallRotation,
    ],
)
def test_augmentation_layer_is_compiled_and_matches_eager_call(create_layer):
    model, reference = AlwaysTraining(create_layer()), create_layer()
    model.build(IMAGES.shape)
    assert model.jit_compile
    for _ in range(2):
        expected = reference(IMAGES, training=True)
        np.testing.assert_allclose(model.predict_on_batch(IMAGES), expected, atol=1e-3)


def save_and_load(path, layer, **compile_options):
    keras_integration.disable()
    model = keras.Sequential([keras.Input(IMAGES.shape[1:]), layer])
    model.compile("sgd", "mse", **compile_options)
    model.save(path / "model.keras")
    assert not model.jit_compile
    keras_integration.enable()
    return keras.saving.load_model(path / "model.keras")


def test_loaded_model_with_augmentation_is_compiled(tmp_path):
    assert save_and_load(tmp_path, layers.RandomZoom(0.1)).jit_compile


def test_builtin_model_saved_without_jit_is_compiled(tmp_path):
    assert save_and_load(tmp_path, layers.ReLU(), jit_compile=False).jit_compile


def test_custom_model_saved_without_jit_logs_warning(tmp_path, capsys):
    class CustomReLU(layers.ReLU):
        pass

    with keras.saving.custom_object_scope({"CustomReLU": CustomReLU}):
        save_and_load(tmp_path, CustomReLU(), jit_compile=False).predict_on_batch(IMAGES)
    assert "saved with jit_compile=False" in capsys.readouterr().err


@pytest.mark.parametrize("options", [{}, {"jit_compile": False}, {"run_eagerly": True}])
def test_eager_model_logs_warning_unless_requested(options, capsys):
    log_warning_once.cache_clear()
    model = keras.Sequential([keras.Input(IMAGES.shape[1:]), EagerRotation(0.1, name="custom")])
    model.compile(**options)
    np.testing.assert_array_equal(model.predict_on_batch(IMAGES), IMAGES)
    assert ("False for custom (EagerRotation)" in capsys.readouterr().err) == (not options)
