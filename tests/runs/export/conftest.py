"""One small run of each kind, with inputs for it and its model's outputs under Convolt."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest

import convolt


@dataclass
class ExportCase:
    run: convolt.Run
    inputs: np.ndarray
    outputs: np.ndarray


def build_training_options():
    random, labels = np.random.default_rng(0), np.arange(24) % 2
    images = random.integers(0, 180, (24, 8, 8, 3), np.uint8)
    images[np.arange(24), ..., 2 * labels] += 70
    photos = images, np.array(["röd", "blue"])[labels]
    table = pd.DataFrame({"weight": random.normal(4000, 800, 24), "side": list("lr" * 12)})
    table["height"] = table["weight"] / 30
    return {
        "images": {"data": photos, "model": "cnn"},
        "backbone": {"data": photos, "model": "mobilenet-v3", "image_size": 32},
        "autoencoder": {"data": images, "model": "autoencoder"},
        "regression": {"data": table, "target": "height", "task": "regress"},
        "sequences": {"data": (random.normal(5, 2, (24, 6, 2)), labels), "model": "lstm"},
    }


@pytest.fixture(scope="module")
def cases(tmp_path_factory, quick_compilation):
    """By kind. The backbone is omitted if its weights are unavailable."""
    convolt.enable()
    cases_by_kind = {}
    for kind, request in build_training_options().items():
        out = tmp_path_factory.mktemp("portable") / kind
        try:
            run = convolt.train(**request, effort="quick", epochs=1, out=out, quiet=True)
        except convolt.ConvoltError as error:
            if "Hugging Face" in str(error):
                continue
            raise
        shape = (3, *run.model.input_shape[1:])
        inputs = np.random.default_rng(1).uniform(0, 255, shape).astype(np.float32)
        cases_by_kind[kind] = ExportCase(run, inputs, run.model.predict_on_batch(inputs))
    return cases_by_kind
