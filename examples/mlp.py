"""One hidden dense layer: the baseline that a CNN should beat.

Plain Keras on Fashion-MNIST. To run it on Convolt's engine: convolt run examples/mlp.py
"""

import keras
from keras import layers

(images, labels), (test_images, test_labels) = keras.datasets.fashion_mnist.load_data()

model = keras.Sequential(
    [
        keras.Input((28, 28, 1)),
        layers.Rescaling(1 / 255),
        layers.Flatten(),
        layers.Dense(128, activation="relu"),
        layers.Dense(10, activation="softmax"),
    ]
)
model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(images[..., None], labels, batch_size=32, epochs=50, validation_split=0.1)
model.evaluate(test_images[..., None], test_labels)
