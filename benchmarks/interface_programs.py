"""The Python programs that `benchmarks.interfaces` times: Convolt's API, and the peers.

python benchmarks/interface_programs.py FUNCTION [ARGUMENT...]

Imports are part of what is timed, so each program makes its own.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np


def _load_arrays(path: str) -> tuple[np.ndarray, np.ndarray]:
    with np.load(path) as stored:
        return stored["x"], stored["y"]


def _build_network(shape: tuple[int, ...]) -> Any:
    import keras
    from keras import layers

    stack = [keras.Input(shape), layers.Rescaling(1 / 255)]
    for filters in (24, 40):
        stack += [layers.Conv2D(filters, 3, activation="relu"), layers.MaxPooling2D()]
    return keras.Sequential([*stack, layers.Flatten(), layers.Dense(10, activation="softmax")])


def _enable_convolt() -> Any:
    import convolt

    convolt.enable()
    return convolt


def fit_script(images: str) -> None:
    """A user's script that does not import Convolt."""
    inputs, labels = _load_arrays(images)
    model = _build_network(inputs.shape[1:])
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.fit(inputs, labels, batch_size=50, epochs=2, verbose=0)


def fit_with_convolt(images: str) -> None:
    _enable_convolt()
    fit_script(images)


def explain_model() -> None:
    print(_enable_convolt().explain(_build_network((26, 30, 1))))


def inspect_model(images: str, out: str) -> None:
    image = _load_arrays(images)[0][0]
    _enable_convolt().inspect(_build_network(image.shape), image).save(Path(out))


def compute_gradients(images: str, accelerated: str = "") -> None:
    """Two passes of gradients through a convolution and a pool in plain JAX."""
    import jax

    def compute_loss(weights: jax.Array, batch: jax.Array) -> jax.Array:
        axes = ("NHWC", "HWIO", "NHWC")
        maps = jax.lax.conv_general_dilated(batch, weights, (1, 1), "SAME", None, None, axes)
        window = (1, 2, 2, 1)
        pooled = jax.lax.reduce_window(maps, -np.inf, jax.lax.max, window, window, "VALID")
        return jax.nn.relu(pooled).mean()

    if accelerated:
        import convolt

        compute_loss = convolt.accelerate(compute_loss)
    step = jax.jit(
        lambda weights, batch: weights - 0.1 * jax.grad(compute_loss)(weights, batch / 255)
    )
    weights = np.random.default_rng(0).standard_normal((3, 3, 1, 24), np.float32)
    for batch in [*_load_arrays(images)[0].reshape(-1, 50, 26, 30, 1)] * 2:
        weights = step(weights, batch).block_until_ready()


def read_images(directory: str) -> None:
    import convolt

    batches = convolt.images(directory, size=64)
    for index in range(len(batches)):
        batches[index]


def train_and_predict(images: str, out: str) -> None:
    import convolt

    inputs, labels = _load_arrays(images)
    convolt.train((inputs, labels), epochs=1, out=out, overwrite=True)
    run = convolt.load(out)
    run.predict(inputs)
    run.evaluate((inputs, labels))


def fit_rbm(images: str, library: str) -> None:
    if library == "convolt":
        from convolt import RBM
    else:
        from sklearn.neural_network import BernoulliRBM as RBM

    inputs = _load_arrays(images)[0]
    rows = inputs.reshape(len(inputs), -1) / np.float32(255)
    RBM(256, batch_size=64, n_iter=2, random_state=0).fit(rows).transform(rows)


def _decode_directory(directory: str, size: tuple[int, int]) -> np.ndarray:
    from PIL import Image

    paths = sorted(Path(directory).rglob("*.jpg"))
    return np.stack([Image.open(path).resize(size, Image.Resampling.BILINEAR) for path in paths])


def decode_images(directory: str) -> None:
    import keras  # noqa: F401 (a program that feeds a model also imports Keras)

    _decode_directory(directory, (64, 64))


def _load_stock_model(run: str) -> Any:
    import keras

    return keras.saving.load_model(Path(run, "model.keras"))


def refit_run(run: str) -> None:
    """The steps of a run's training on stock Keras, with no reading, scoring or report."""
    record, model = json.loads(Path(run, "run.json").read_bytes()), _load_stock_model(run)
    size, random = record["settings"]["batch_size"], np.random.default_rng(0)
    count = -(-record["samples"]["train"] // size) * size
    inputs = random.random((count, *model.input_shape[1:]), np.float32)
    classes = len(record["classes"]) if record["task"] == "classify" else 0
    model.compile("adam", "sparse_categorical_crossentropy" if classes else "mse")
    targets = random.integers(classes, size=count) if classes else inputs
    model.fit(inputs, targets, size, record["settings"]["epochs"], verbose=0)


def predict_run(run: str, data: str) -> None:
    """A run's model on stock Keras, with only the preprocessing that its input shape needs."""
    model = _load_stock_model(run)
    if data.endswith(".csv"):
        import pandas as pd

        table = pd.get_dummies(pd.read_csv(data)).fillna(0)
        inputs = np.resize(table.to_numpy(np.float32), (len(table), *model.input_shape[1:]))
    elif data.endswith(".npz"):
        inputs = _load_arrays(data)[0]
    else:
        inputs = _decode_directory(data, model.input_shape[2:0:-1])
    model.predict(inputs, batch_size=min(128, len(inputs) // 10), verbose=0)


def impute_table(table: str, out: str) -> None:
    import pandas as pd
    from sklearn.experimental import enable_iterative_imputer  # noqa: F401
    from sklearn.impute import IterativeImputer

    numbers = pd.get_dummies(pd.read_csv(table), dtype=float)
    pd.DataFrame(IterativeImputer().fit_transform(numbers)).to_csv(out)


def oversample_table(table: str, out: str) -> None:
    import pandas as pd

    classes = pd.read_csv(table).groupby("label")
    classes.sample(classes.size().max(), replace=True, random_state=0).to_csv(out)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
