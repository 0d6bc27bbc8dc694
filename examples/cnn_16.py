"""One 5x5 convolution and max pooling.

Plain Keras on MNIST. To run it on Convolt's engine: convolt run examples/cnn_16.py
"""

import keras
from keras import layers

(images, labels), (test_images, test_labels) = keras.datasets.mnist.load_data()

model = keras.Sequential(
    [
        keras.Input((28, 28, 1)),
        layers.Rescaling(1 / 255),
        layers.Conv2D(16, 5, activation="relu"),
        layers.MaxPooling2D(),
        layers.Flatten(),
        layers.Dense(100, activation="relu"),
        layers.Dense(10, activation="softmax"),
    ]
)
model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(images[..., None], labels, batch_size=200, epochs=10, validation_split=0.1)
model.evaluate(test_images[..., None], test_labels)
