"""The subprocess of an export, which loads a run on TensorFlow and converts it with tf2onnx.

Keras selects its backend once per process. Its converter for JAX, jax2onnx, depends on Flax and
breaks on new JAX releases. This conversion is independent of the JAX version.
"""

import sys
from pathlib import Path
from typing import Any

import keras
import numpy as np
import onnx
import tensorflow as tf
from tf2onnx.convert import from_function
from tf2onnx.handler import tf_op
from tf2onnx.utils import make_name

from convolt.models.keras_config import use_default_config
from convolt.runs.onnx_export import INPUT_NAME, OPSET, OUTPUT_NAME
from convolt.runs.reader import open_run


def convert_model(model: keras.Model) -> onnx.ModelProto:
    """Convert `model` in inference mode, with one input, one output and a dynamic batch size."""
    signature = [tf.TensorSpec((None, *model.input_shape[1:]), tf.float32, name=INPUT_NAME)]
    function = tf.function(lambda inputs: {OUTPUT_NAME: model(inputs, training=False)})
    converted: onnx.ModelProto = from_function(function, signature, opset=OPSET)[0]
    for value_info in (*converted.graph.input, *converted.graph.output):
        value_info.type.tensor_type.shape.dim[0].dim_param = "batch"
    return converted


@tf_op("Erfc")
class _Erfc:
    """TensorFlow writes GELU with erfc, which ONNX lacks: erfc(x) = 1 - erf(x)."""

    @classmethod
    def version_9(cls, graph: Any, node: Any, **_: Any) -> None:
        one = graph.make_const(make_name("one"), np.array(1, np.float32))
        erf = graph.make_node("Erf", list(node.input))
        node.type = "Sub"
        graph.replace_inputs(node, [one.output[0], erf.output[0]])


if __name__ == "__main__":
    run_directory, destination, trust = sys.argv[1:]
    with use_default_config():
        graph = convert_model(open_run(run_directory, trust == "True").model)
    Path(destination).write_bytes(graph.SerializeToString())
