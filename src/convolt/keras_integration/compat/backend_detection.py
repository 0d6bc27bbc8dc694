"""Detects from a script's source whether it needs Keras's TensorFlow backend.

TensorFlow's operations work beside JAX on plain data: at the top level of a script, and in a
`tf.data` pipeline. They fail in code that Keras traces. Where that cannot be decided from the
source, the answer is that TensorFlow is needed: a slow script is better than a broken one.
"""

import ast
from collections.abc import Iterator
from pathlib import Path

from convolt.keras_integration.compat.static_analysis import (
    SourceIndex,
    get_last_name,
    parse_local_modules,
    parse_source,
)
from convolt.keras_integration.compat.tensorflow_activations import ACTIVATIONS


def _qualify_names(prefix: str, names: str) -> tuple[str, ...]:
    """Dotted names with a closing dot, so that `startswith` matches whole parts."""
    return tuple(f"{prefix}{name}." for name in names.split())


_SHIM_NAMES = _qualify_names("tensorflow.", "keras __version__")
_SHIM_NAMES += _qualify_names("tensorflow.nn.", " ".join(ACTIVATIONS))
_BACKEND_INDEPENDENT_NAMES = _SHIM_NAMES + _qualify_names(
    "tensorflow.",
    "data config test version get_logger autograph compat.v1.logging random.set_seed newaxis "
    "TensorSpec bool string uint8 int32 int64 float16 float32 float64 "
    "initializers losses metrics optimizers",
)
_BACKEND_DEPENDENT_NAMES = (
    *_qualify_names(
        "tensorflow.", "GradientTape Module Variable compat custom_gradient distribute"
    ),
    *_qualify_names(
        "tensorflow.", "experimental function gradients lite python ragged saved_model train"
    ),
    *_qualify_names(
        "keras.layers.", "TextVectorization StringLookup IntegerLookup Hashing HashedCrossing"
    ),
    *_qualify_names("keras.", "utils.FeatureSpace layers.TFSMLayer export"),
    # A step on JAX can read a variable that belongs to no layer, but not change it.
    "keras.Variable.",
    *_qualify_names(
        "", "tf_keras tensorflow_hub tensorflow_probability tensorflow_addons tensorflow_text"
    ),
    *_qualify_names("", "tensorflow_model_optimization tensorflowjs tf2onnx shap"),
)
# The rest of `tensorflow.keras.backend` is written in TensorFlow's operations.
_BACKEND_SETTINGS = _qualify_names(
    "keras.backend.",
    "backend clear_session epsilon floatx image_data_format set_epsilon set_floatx "
    "set_image_data_format",
)
_RANDOM_FUNCTIONS = _qualify_names(
    "keras.random.",
    "beta binomial categorical dropout gamma normal randint shuffle truncated_normal uniform",
)
_PIPELINE_LAYERS = (
    *("Rand", "Rescaling", "Resizing", "CenterCrop", "Normalization", "CategoryEncoding"),
    *("Discretization", "MelSpectrogram", "AugMix", "CutMix", "MixUp", "AutoContrast"),
    *("Equalization", "Solarization"),
)
"""Name prefixes of the layers that use TensorFlow inside `tf.data`, on any backend."""
_STEP_METHODS = {"train_step", "test_step", "predict_step"}


def find_tensorflow_requirement(script: Path) -> str | None:
    """What in the script, or in the modules beside it that it imports, needs that backend."""
    source = SourceIndex(parse_local_modules(script))
    return next(_find_requirements(source), None)


def has_tensorflow_fallback(text: str, line: int) -> bool:
    """Whether the import on this line is in a `try`, in code that uses more than the shim has.

    Such code has its own fallback for a missing TensorFlow, which the shim would bypass.
    """
    source = SourceIndex([parse_source(text)])
    is_guarded = any(
        node.handlers and node.lineno <= line < node.handlers[0].lineno
        for node in source.nodes
        if isinstance(node, ast.Try)
    )
    names = {name for name, _ in source.resolve_names(source.nodes)} - {"tensorflow."}
    used = [name for name in names if name.startswith("tensorflow.")]
    return is_guarded and not (used and all(name.startswith(_SHIM_NAMES) for name in used))


def _find_requirements(source: SourceIndex) -> Iterator[str]:
    traced = source.find_traced_nodes()
    for name, node in source.resolve_names(source.nodes):
        short = name.replace("tensorflow.keras.", "keras.")
        if short.startswith("keras.backend."):
            is_operation = not short.startswith(_BACKEND_SETTINGS)
        else:
            is_operation = name.startswith("tensorflow.") and not name.startswith(
                _BACKEND_INDEPENDENT_NAMES
            )
        is_backend_dependent = short.startswith(_BACKEND_DEPENDENT_NAMES) and (
            is_operation or "tensorflow." not in short
        )
        is_eager = node not in traced and (
            source.is_called(node) or source.is_pipeline_argument(node)
        )
        if is_backend_dependent or (is_operation and not is_eager):
            yield name.rstrip(".")
        if (
            short.startswith(_RANDOM_FUNCTIONS)
            and node in traced
            and not source.has_keyword(node, "seed")
        ):
            yield f"{name.rstrip('.')} with no seed generator"
    for function in source.list_functions():
        if function.name in _STEP_METHODS and len(function.args.args) == 2:
            yield f"a {function.name}(self, data)"
        if function.name == "call" and "update_state" in map(get_last_name, ast.walk(function)):
            yield "a metric inside call()"
    for node in source.nodes:
        if isinstance(node, ast.Attribute) and node.attr in ("as_list", "get_shape"):
            yield f"a tensor's {node.attr}()"
    if "tensorflow.*" in source.imports.values():
        yield "from tensorflow import *"
    yield from _find_keras_in_pipelines(source)


def _find_keras_in_pipelines(source: SourceIndex) -> Iterator[str]:
    """On JAX, only Keras's preprocessing layers can run inside `tf.data`, and one by one."""
    pipeline_nodes = source.find_reachable_nodes(
        node
        for node in source.nodes
        if source.is_pipeline_argument(node) and not source.is_called(node)
    )
    unsupported = {
        node: name
        for name, node in source.resolve_names(source.nodes)
        if _is_unsupported_in_pipeline(name)
    }
    constructors = {"Sequential", "Model", "load_model"} | {
        node.name
        for node in source.nodes
        if isinstance(node, ast.ClassDef) and any(base in unsupported for base in node.bases)
    }
    instances = {
        get_last_name(target)
        for node in source.nodes
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Call)
        for target in node.targets
        if get_last_name(node.value.func) in constructors
        or _is_layer_constructor(unsupported.get(node.value.func, ""))
    }
    for name in sorted(
        filter(None, (instances | constructors) & set(map(get_last_name, pipeline_nodes)))
    ):
        yield f"`{name}` inside tf.data"
    for node in pipeline_nodes & unsupported.keys():
        yield f"{unsupported[node].rstrip('.')} inside tf.data"


def _is_unsupported_in_pipeline(name: str) -> bool:
    return "keras." in name and not name.split(".")[-2].startswith(_PIPELINE_LAYERS)


def _is_layer_constructor(name: str) -> bool:
    """Unlike `layers.add` or `layers.Input`, which make tensors."""
    last = name.rstrip(".").rpartition(".")[2]
    return (
        (".layers." in name or ".applications." in name) and last[0].isupper() and last != "Input"
    )
