"""Two 3x3 convolutions, max pooling and dropout.

Plain Keras on MNIST. To run it on Convolt's engine: convolt run examples/cnn_32_64.py
"""

import keras
from keras import layers

(images, labels), (test_images, test_labels) = keras.datasets.mnist.load_data()

model = keras.Sequential(
    [
        keras.Input((28, 28, 1)),
        layers.Rescaling(1 / 255),
        layers.Conv2D(32, 3, activation="relu"),
        layers.Conv2D(64, 3, activation="relu"),
        layers.MaxPooling2D(),
        layers.Dropout(0.25),
        layers.Flatten(),
        layers.Dense(128, activation="relu"),
        layers.Dropout(0.5),
        layers.Dense(10, activation="softmax"),
    ]
)
model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(images[..., None], labels, batch_size=128, epochs=12, validation_split=0.1)
model.evaluate(test_images[..., None], test_labels)
