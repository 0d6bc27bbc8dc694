"""A classifier of 12x12 images that applies its softmax in a custom `call`."""

import keras
from keras import layers


class Subclassed(keras.Model):
    def __init__(self, **settings):
        super().__init__(**settings)
        self.dense = layers.Dense(2)

    def call(self, images):
        return keras.ops.softmax(self.dense(keras.ops.reshape(images, (-1, 144))))
