"""Converts and checks each catalogue network and backbone; run on Keras's TensorFlow backend.

One process does them all, because each start of TensorFlow takes seconds.
"""

import json
from pathlib import Path

import keras
import numpy as np

from convolt.errors import ConvoltError
from convolt.models.backbones import BACKBONES, load_backbone
from convolt.models.registry import ARCHITECTURES
from convolt.runs.onnx_converter import convert_model
from convolt.runs.onnx_export import verify_outputs


def build_networks():
    for name, entry in ARCHITECTURES.items():
        is_series = entry.family in ("table", "recurrent")
        # Odd sizes make the autoencoders crop.
        yield name, entry.build((7, 4) if is_series else (47, 46, 3), 5)
    for name in BACKBONES:
        try:
            yield name, load_backbone(name, 45)
        except ConvoltError:
            continue


if __name__ == "__main__":
    keras.utils.set_random_seed(0)
    errors, path = {}, Path("network.onnx")
    for name, model in build_networks():
        inputs = np.random.default_rng(0).random((3, *model.input_shape[1:]), np.float32)
        path.write_bytes(convert_model(model).SerializeToString())
        try:
            errors[name] = verify_outputs(path, model, inputs * (255 if inputs.ndim == 4 else 1))
        except ConvoltError as error:
            errors[name] = str(error)
    Path("outcomes.json").write_text(json.dumps(errors))
