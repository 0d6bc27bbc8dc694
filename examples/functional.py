"""A functional model: parallel branches with two kernel sizes, then a residual block.

Plain Keras on Fashion-MNIST. To run it on Convolt's engine: convolt run examples/functional.py
"""

import keras
from keras import layers

(images, labels), (test_images, test_labels) = keras.datasets.fashion_mnist.load_data()

inputs = keras.Input((28, 28, 1))
pixels = layers.Rescaling(1 / 255)(inputs)
branches = [
    layers.MaxPooling2D()(layers.Conv2D(16, size, padding="same", activation="relu")(pixels))
    for size in (3, 5)
]
concatenated = layers.Concatenate()(branches)
residual = layers.Conv2D(32, 3, padding="same", activation="relu")(concatenated)
features = layers.MaxPooling2D()(layers.Add()([concatenated, residual]))
features = layers.Dropout(0.25)(layers.Flatten()(features))
model = keras.Model(inputs, layers.Dense(10, activation="softmax")(features))

model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(images[..., None], labels, batch_size=64, validation_split=0.1)
model.evaluate(test_images[..., None], test_labels)
