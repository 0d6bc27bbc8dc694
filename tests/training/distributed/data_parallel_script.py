"""A plain Keras script that sets `DataParallel`, on two CPU devices of one process.

It trains array model as stock Keras on one device and under Convolt on both, and prints as JSON
the largest weight difference and properties of the compiled step.
"""

import json
import re

import jax

import convolt
from convolt import engine
from convolt.engine import workspace

jax.config.update("jax_num_cpu_devices", 2)
convolt.enable()

import keras  # noqa: E402
import numpy as np  # noqa: E402
from keras import layers  # noqa: E402

BATCH_SIZE = 10
# So that these small models get a workspace on array device too.
workspace._MIN_ARRAY_BYTES = workspace._MIN_TOTAL_BYTES = 1


def build_image_layers():
    stack = [layers.Conv2D(8, 3), layers.BatchNormalization(), layers.ReLU(), layers.MaxPool2D()]
    return [keras.Input((9, 9, 2)), *stack, layers.Dropout(0.3), layers.Flatten(), layers.Dense(3)]


def build_sequence_layers():
    return [keras.Input((4, 2)), layers.LSTM(8), layers.Dense(3)]


def train_model(build_layers):
    keras.utils.set_random_seed(0)
    model = keras.Sequential(build_layers())
    model.compile("sgd", "mse")
    random = np.random.default_rng(0)
    x, y = (random.random((3 * BATCH_SIZE, *shape[1:])) for shape in (model.input_shape, (None, 3)))
    model.fit(x, y, BATCH_SIZE, shuffle=False, verbose=0)
    return model


def compile_forward_pass(model, distribution):
    shape = (BATCH_SIZE, *model.input_shape[1:])
    x = jax.device_put(np.ones(shape, "f"), distribution.get_data_layout(shape).backend_layout)
    state = jax.tree.map(
        lambda v: v.value, (model.trainable_variables, model.non_trainable_variables)
    )
    forward = convolt.accelerate(lambda state, x: model.stateless_call(*state, x, training=True)[0])
    return jax.jit(forward).lower(state, x).compile().as_text()


results = {}
for build_layers in (build_image_layers, build_sequence_layers):
    convolt.disable()
    stock = train_model(build_layers)
    convolt.enable()
    distribution = keras.distribution.DataParallel()
    with distribution.scope(), engine.record_kernels() as kernels:
        accelerated = train_model(build_layers)
    devices = {
        len(array.devices()) for buffers in workspace._cached_workspaces for array in buffers
    }
    pairs = zip(stock.get_weights(), accelerated.get_weights(), strict=True)
    program = compile_forward_pass(accelerated, distribution)
    results[build_layers.__name__] = {
        "difference": max(float(np.abs(a - b).max()) for a, b in pairs),
        "kernels": len(kernels),
        "workspace_devices": list(devices),
        "unsharded_arrays": re.findall(rf"\w+\[(?:\d+,)?{BATCH_SIZE},[\d,]*\]", program),
    }
print(json.dumps(results))
