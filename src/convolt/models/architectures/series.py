"""Networks for table rows and sequences. Training prepends the standardization layer.

With `classes` equal to 1, each is a regression model.
"""

import keras
from keras import layers


def build_dense(input_shape: tuple[int, ...], classes: int) -> keras.Model:
    """Two hidden dense layers, for the rows of a table."""
    return keras.Sequential(
        [
            keras.Input(input_shape),
            layers.Flatten(),
            layers.Dense(128, activation="relu"),
            layers.Dropout(0.1),
            layers.Dense(128, activation="relu"),
            layers.Dense(classes, activation="softmax" if classes > 1 else None),
        ]
    )


def build_rnn(input_shape: tuple[int, ...], classes: int) -> keras.Model:
    """A simple recurrent layer, for short sequences."""
    return keras.Sequential(
        [
            keras.Input(input_shape),
            layers.SimpleRNN(128),
            layers.Dense(classes, activation="softmax" if classes > 1 else None),
        ]
    )


def build_lstm(input_shape: tuple[int, ...], classes: int) -> keras.Model:
    """A long short-term memory layer."""
    return keras.Sequential(
        [
            keras.Input(input_shape),
            layers.LSTM(128),
            layers.Dense(classes, activation="softmax" if classes > 1 else None),
        ]
    )


def build_gru(input_shape: tuple[int, ...], classes: int) -> keras.Model:
    """A gated recurrent unit layer, with fewer parameters than an LSTM."""
    return keras.Sequential(
        [
            keras.Input(input_shape),
            layers.GRU(128),
            layers.Dense(classes, activation="softmax" if classes > 1 else None),
        ]
    )
