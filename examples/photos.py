"""A basic photo classifier, trained on a directory with one subdirectory per class.

To run it on Convolt's engine: convolt run examples/photos.py DIRECTORY
"""

import sys

import keras
from keras import layers

import convolt

directory = sys.argv[1]
training = convolt.images(directory, size=150, channels=3, subset="train")
validation = convolt.images(directory, size=150, channels=3, subset="validation")

model = keras.Sequential(
    [
        keras.Input((150, 150, 3)),
        layers.Rescaling(1 / 255),
        layers.Conv2D(16, 3, activation="relu"),
        layers.MaxPooling2D(),
        layers.Conv2D(32, 3, activation="relu"),
        layers.MaxPooling2D(),
        layers.Conv2D(64, 3, activation="relu"),
        layers.MaxPooling2D(),
        layers.Conv2D(64, 3, activation="relu"),
        layers.MaxPooling2D(),
        layers.Flatten(),
        layers.Dense(512, activation="relu"),
        layers.Dense(len(training.classes), activation="softmax"),
    ]
)
model.compile("rmsprop", "sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(training, validation_data=validation, epochs=3)
