"""Each warning is logged for its mistake, and for no correct script."""

import time

import keras
import numpy as np
import pytest
from keras import layers, losses

from convolt import keras_integration

random = np.random.default_rng(0)
PIXELS = random.integers(0, 256, (60, 8, 8, 1)).astype("uint8")
SCALED = PIXELS / 255
CLASSES = random.permutation(np.arange(60) % 3)
ONE_HOT = np.eye(3)[CLASSES]
YES_NO = CLASSES % 2
HOLED = SCALED.copy()
HOLED[41, 2, 3] = np.nan
SPARSE, BINARY = "sparse_categorical_crossentropy", "binary_crossentropy"
FROM_LOGITS = losses.SparseCategoricalCrossentropy(from_logits=True)


class Own(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = layers.Dense(3, "softmax")

    def call(self, x):
        return self.dense(keras.ops.cast(x[:, 0, 0], "float32") / 255)


@pytest.fixture
def notes(capsys):
    """The warnings of `fit`. Arrays are checked before the first epoch, so none is run."""

    def fit(x=SCALED, y=CLASSES, first=(), last=(3, "softmax"), loss=SPARSE, model=None, **options):
        model = model or keras.Sequential([*first, layers.Flatten(), layers.Dense(*last)])
        model.compile("sgd", loss)
        model.fit(x, y, **{"epochs": 0, "verbose": 0, "shuffle": False} | options)
        return capsys.readouterr().err.splitlines()

    return fit


MISTAKES = {
    "pixels run from 0 to 255": [
        {"x": PIXELS},
        {"x": PIXELS * 1.0, "first": [keras.Sequential([layers.RandomFlip()])]},
    ],
    "different scales": [{"validation_data": (PIXELS, CLASSES)}],
    "sorted by class": [
        {"y": np.sort(CLASSES), "validation_split": 0.2},
        {
            "y": np.eye(3)[np.sort(CLASSES)],
            "loss": "categorical_crossentropy",
            "validation_split": 0.2,
        },
    ],
    "softmax over one unit": [{"y": YES_NO, "last": (1, "softmax"), "loss": BINARY}],
    "is always 0": [{"y": YES_NO, "last": (1, "sigmoid"), "loss": "categorical_crossentropy"}],
    "are not logits": [{"loss": FROM_LOGITS}],
    "expects probabilities": [{"last": (3,)}],
    "separate yes/no questions": [{"y": ONE_HOT, "loss": BINARY}],
    "range is 0 to 2": [{"y": CLASSES + 1}, {"y": CLASSES - 1}, {"y": CLASSES + 1, "model": Own()}],
    "range of 0 to 1": [{"last": (1, "sigmoid"), "loss": BINARY}],
    "input holds NaN": [{"x": HOLED}, {"x": HOLED[:, 2:, 3:], "model": Own(), "epochs": 1}],
    "labels hold NaN": [{"y": HOLED[:, 2, 3], "last": (1,), "loss": "mse"}],
}
CORRECT = {
    "plain": {"validation_data": (SCALED[:20] * 1.5, CLASSES[:20])},
    "rescaling": {"x": PIXELS, "first": [layers.RandomFlip(), layers.Rescaling(1 / 255)]},
    "lambda": {"x": PIXELS, "first": [layers.Lambda(lambda x: x / 255)]},
    "batch norm": {"x": PIXELS, "first": [layers.BatchNormalization()]},
    "own code": {"x": PIXELS, "model": Own()},
    "tokens": {
        "x": PIXELS[..., 0].reshape(60, -1).repeat(4, 1),
        "first": [layers.Embedding(256, 2)],
    },
    "table": {"x": PIXELS[:, 0, :, 0]},
    "shuffled split": {"validation_split": 0.2},
    "sorted, no split": {"y": np.sort(CLASSES)},
    "rising series": {"y": np.arange(60), "last": (1,), "loss": "mse", "validation_split": 0.2},
    "logits": {"last": (3,), "loss": FROM_LOGITS},
    "multi-label": {"y": 1 - ONE_HOT, "last": (3, "sigmoid"), "loss": BINARY},
    "two units": {"y": np.eye(2)[YES_NO], "last": (2, "softmax"), "loss": BINARY},
    "ignored class": {
        "y": CLASSES - 1,
        "loss": losses.SparseCategoricalCrossentropy(ignore_class=-1),
    },
    "zero weights": {"y": CLASSES - 1, "sample_weight": CLASSES.clip(0, 1)},
    "filled NaN": {"x": HOLED, "first": [layers.Lambda(keras.ops.nan_to_num)]},
}


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::SyntaxWarning")
@pytest.mark.parametrize(
    ("phrase", "script"), [(phrase, each) for phrase in MISTAKES for each in MISTAKES[phrase]]
)
def test_diagnostics_mistake_warns_once(notes, phrase, script):
    (note,) = notes(**script)
    assert note.startswith("convolt: ")
    assert phrase in note


@pytest.mark.parametrize("name", CORRECT)
def test_diagnostics_correct_script_does_not_warn(notes, name):
    assert notes(**CORRECT[name]) == []


def test_diagnostics_multiple_outputs_are_each_checked(notes):
    x = keras.Input((8, 8, 1))
    flat = layers.Flatten()(x)
    outputs = [layers.Dense(1, name="size")(flat), layers.Dense(2, "softmax", name="kind")(flat)]
    y = {"kind": CLASSES, "size": CLASSES * 9.0}
    (note,) = notes(y=y, model=keras.Model(x, outputs), loss={"size": "mse", "kind": SPARSE})
    assert "range is 0 to 1" in note


def test_diagnostics_warnings_are_deduplicated_and_optional(notes):
    model = keras.Sequential([layers.Flatten(), layers.Dense(3, "softmax")])
    keras_integration.enable(notes=False)
    assert notes(PIXELS, model=model) == []
    keras_integration.enable()
    assert len(notes(PIXELS, model=model)) == 1
    assert notes(PIXELS, model=model) == []


def test_diagnostics_generator_is_checked_without_losing_batch(notes):
    model = keras.Sequential([layers.Flatten(), layers.Dense(3, "softmax")])
    training, validation = (iterate_batches(x, 3) for x in (SCALED, PIXELS))
    (note,) = notes(training, None, model=model, epochs=1, validation_data=validation)
    assert "different scales" in note
    assert model.optimizer.iterations.numpy() == 3


def test_pipeline_monitor_warns_only_for_slow_pipeline(notes):
    (note,) = notes(iterate_batches(SCALED, 14, seconds=0.05), None, epochs=1)
    assert "input pipeline" in note
    assert notes(iterate_batches(SCALED, 14), None, epochs=1) == []


def iterate_batches(x, count, seconds=0):
    for _ in range(count):
        time.sleep(seconds)
        yield x, CLASSES
