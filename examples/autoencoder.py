"""A convolutional denoising autoencoder.

Plain Keras on Fashion-MNIST. To run it on Convolt's engine: convolt run examples/autoencoder.py
"""

import keras
import numpy as np
from keras import layers

(images, _), (test_images, _) = keras.datasets.fashion_mnist.load_data()
rng = np.random.default_rng(0)


def build_denoising_pairs(pixels):
    clean = pixels[..., None].astype("float32") / 255
    noise = 0.3 * rng.standard_normal(clean.shape, dtype="float32")
    return np.clip(clean + noise, 0, 1), clean


model = keras.Sequential(
    [
        keras.Input((28, 28, 1)),
        layers.Conv2D(32, 3, padding="same", activation="relu"),
        layers.MaxPooling2D(),
        layers.Conv2D(32, 3, padding="same", activation="relu"),
        layers.MaxPooling2D(),
        layers.Conv2DTranspose(32, 3, strides=2, padding="same", activation="relu"),
        layers.Conv2DTranspose(32, 3, strides=2, padding="same", activation="relu"),
        layers.Conv2D(1, 3, padding="same", activation="sigmoid"),
    ]
)
model.compile("adam", "binary_crossentropy", metrics=["mse"])
model.fit(*build_denoising_pairs(images[:12_800]), batch_size=128)
model.evaluate(*build_denoising_pairs(test_images), batch_size=100)
