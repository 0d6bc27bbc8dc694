"""Six classic tutorial models.

`convolt models NAME` prints these functions for the user to edit, so each is self-contained and
uses only `keras` and `layers`.
"""

import keras
from keras import layers


def build_mlp(input_shape: tuple[int, ...], classes: int) -> keras.Model:
    """One hidden dense layer: the baseline that a CNN should beat."""
    return keras.Sequential(
        [
            keras.Input(input_shape),
            layers.Rescaling(1 / 255),
            layers.Flatten(),
            layers.Dense(128, activation="relu"),
            layers.Dense(classes, activation="softmax"),
        ]
    )


def build_cnn_16(input_shape: tuple[int, ...], classes: int) -> keras.Model:
    """One 5x5 convolution with pooling."""
    return keras.Sequential(
        [
            keras.Input(input_shape),
            layers.Rescaling(1 / 255),
            layers.Conv2D(16, 5, activation="relu"),
            layers.MaxPooling2D(),
            layers.Flatten(),
            layers.Dense(100, activation="relu"),
            layers.Dense(classes, activation="softmax"),
        ]
    )


def build_cnn_16_8(input_shape: tuple[int, ...], classes: int) -> keras.Model:
    """Two 5x5 convolutions, each pooled."""
    return keras.Sequential(
        [
            keras.Input(input_shape),
            layers.Rescaling(1 / 255),
            layers.Conv2D(16, 5, activation="relu"),
            layers.MaxPooling2D(),
            layers.Conv2D(8, 5, activation="relu"),
            layers.MaxPooling2D(),
            layers.Flatten(),
            layers.Dense(100, activation="relu"),
            layers.Dense(classes, activation="softmax"),
        ]
    )


def build_cnn_32_64(input_shape: tuple[int, ...], classes: int) -> keras.Model:
    """Two 3x3 convolutions, one pooling layer and dropout."""
    return keras.Sequential(
        [
            keras.Input(input_shape),
            layers.Rescaling(1 / 255),
            layers.Conv2D(32, 3, activation="relu"),
            layers.Conv2D(64, 3, activation="relu"),
            layers.MaxPooling2D(),
            layers.Dropout(0.25),
            layers.Flatten(),
            layers.Dense(128, activation="relu"),
            layers.Dropout(0.5),
            layers.Dense(classes, activation="softmax"),
        ]
    )


def build_cnn_64_32(input_shape: tuple[int, ...], classes: int) -> keras.Model:
    """Two padded 3x3 convolutions, each pooled, with dropout throughout."""
    return keras.Sequential(
        [
            keras.Input(input_shape),
            layers.Rescaling(1 / 255),
            layers.Conv2D(64, 3, padding="same", activation="relu"),
            layers.MaxPooling2D(),
            layers.Dropout(0.25),
            layers.Conv2D(32, 3, padding="same", activation="relu"),
            layers.MaxPooling2D(),
            layers.Dropout(0.25),
            layers.Flatten(),
            layers.Dense(128, activation="relu"),
            layers.Dropout(0.25),
            layers.Dense(classes, activation="softmax"),
        ]
    )


def build_cnn_64_64(input_shape: tuple[int, ...], classes: int) -> keras.Model:
    """Two 3x3 convolutions, each pooled."""
    return keras.Sequential(
        [
            keras.Input(input_shape),
            layers.Rescaling(1 / 255),
            layers.Conv2D(64, 3, activation="relu"),
            layers.MaxPooling2D(),
            layers.Conv2D(64, 3, activation="relu"),
            layers.MaxPooling2D(),
            layers.Flatten(),
            layers.Dense(128, activation="relu"),
            layers.Dense(classes, activation="softmax"),
        ]
    )
