import keras
import numpy as np
from keras import layers

from convolt.training.batch_norm_recalibration import build_batch_norm_recalibrator


def test_recalibrator_after_few_steps_assigns_batch_statistics():
    norm = layers.BatchNormalization()
    model = keras.Sequential([keras.Input((2,)), keras.Sequential([norm])])
    batches = np.random.default_rng(0).normal((5, -3), (2, 0.5), (4, 64, 2)).astype("float32")
    build_batch_norm_recalibrator(model, step_count=10)(batches)
    np.testing.assert_allclose(norm.moving_mean, batches.mean((0, 1)), rtol=1e-4)
    np.testing.assert_allclose(norm.moving_variance, batches.var(1).mean(0), rtol=1e-3)
    assert build_batch_norm_recalibrator(model, step_count=5000) is None


def test_recalibrator_with_shared_and_frozen_layers_measures_decay():
    once, twice, never = (layers.BatchNormalization() for _ in range(3))
    inputs = keras.Input((2,))
    batch = np.random.default_rng(0).normal(50, 9, (32, 2)).astype(np.float32)

    class Frozen(keras.Layer):
        def __init__(self):
            super().__init__()
            self.norm = never

        def call(self, x):
            return self.norm(x, training=False)

    total = once(inputs) + twice(inputs) + twice(inputs)
    build_batch_norm_recalibrator(keras.Model(inputs, Frozen()(total)), step_count=1)([batch])
    for norm in (once, twice):
        np.testing.assert_allclose(norm.get_weights()[2:], [batch.mean(0), batch.var(0)], rtol=1e-3)
    np.testing.assert_equal(never.get_weights()[2:], [[0, 0], [1, 1]])
