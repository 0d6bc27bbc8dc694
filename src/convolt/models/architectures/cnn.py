"""Convolutional networks that are trained from scratch on images.

Each function is self-contained, because `convolt models NAME` prints it for editing.
"""

import keras
from keras import layers


def build_cnn(
    input_shape: tuple[int, ...], classes: int, width: int = 32, stem: int = 0
) -> keras.Model:
    """A batch-normalized CNN whose depth depends on the image size."""
    model = keras.Sequential([keras.Input(input_shape), layers.Rescaling(1 / 255)])
    size, filters = min(input_shape[:2]), width
    if stem:
        # A full-resolution layer resolves finer textures, but is slow to train.
        model.add(layers.Conv2D(stem, 3, padding="same", use_bias=False))
        model.add(layers.BatchNormalization(momentum=0.9))
        model.add(layers.ReLU())
    while True:
        # Pooling before normalization makes three quarters of the convolution's output gradient
        # zero, which the engine's sparse kernels skip.
        model.add(layers.Conv2D(filters, 3, padding="same", use_bias=False))
        if size > 4:
            model.add(layers.MaxPooling2D())
            size //= 2
        model.add(layers.BatchNormalization(momentum=0.9))
        model.add(layers.ReLU())
        model.add(layers.Conv2D(filters, 3, padding="same", use_bias=False))
        model.add(layers.BatchNormalization(momentum=0.9))
        model.add(layers.ReLU())
        if size <= 8:
            break
        filters = min(2 * filters, 4 * width)
    model.add(layers.Flatten())
    model.add(layers.Dense(128, use_bias=False))
    model.add(layers.BatchNormalization(momentum=0.9))
    model.add(layers.ReLU())
    model.add(layers.Dropout(0.2))
    model.add(layers.Dense(classes, activation="softmax"))
    return model


def build_photo_cnn(input_shape: tuple[int, ...], classes: int) -> keras.Model:
    """The classic RGB CNN: four convolutions with pooling, and a wide dense layer."""
    model = keras.Sequential([keras.Input(input_shape), layers.Rescaling(1 / 255)])
    for filters in (16, 32, 64, 64):
        model.add(layers.Conv2D(filters, 3, activation="relu"))
        model.add(layers.MaxPooling2D())
    model.add(layers.Flatten())
    model.add(layers.Dense(512, activation="relu"))
    model.add(layers.Dense(classes, activation="softmax"))
    return model
