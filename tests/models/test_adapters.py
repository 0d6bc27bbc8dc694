import keras
import numpy as np
import pytest
from keras import layers

from convolt.models.adapters import has_input_scaling, wrap_model
from tests.helpers.subclassed_model import Subclassed


def build_model_with_division():
    image = keras.Input((12, 12, 1))
    return keras.Model(image, layers.Dense(2)(layers.Flatten()(image / 255)))


@pytest.mark.parametrize(
    ("build_layer", "expected"),
    [
        (lambda: layers.Lambda(lambda pixels: pixels / 127.5 - 1), True),
        (build_model_with_division, True),
        (lambda: layers.RandomFlip(), False),
        (lambda: layers.Conv2D(2, 1, activation="gelu"), False),
        (Subclassed, False),
    ],
)
def test_input_scaling_detection_recognizes_custom_scaling(build_layer, expected):
    assert (
        has_input_scaling(keras.Sequential([keras.Input((12, 12, 1)), build_layer()])) is expected
    )


def test_wrapped_model_with_duplicate_layer_name_applies_both_layers():
    added = layers.Rescaling(2)
    stored = keras.Sequential([keras.Input((4,)), layers.Rescaling(3, name=added.name)])
    assert wrap_model(stored, (4,), before=[added])(np.ones((1, 4)))[0, 0] == 6
