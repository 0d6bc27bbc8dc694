"""Queries on a model's layer graph. Nothing is assumed about user-defined layers."""

from typing import Any

import keras

_WEIGHTED_LAYER_PREFIXES = (
    *("Dense", "Conv", "SeparableConv", "DepthwiseConv"),
    *("SimpleRNN", "LSTM", "GRU", "Bidirectional"),
)


def get_functional_graph(model: Any) -> Any:
    """The functional graph of a Sequential or functional model, else None."""
    graph = getattr(model, "_functional", None) or model
    is_plain = type(model).call.__module__.startswith("keras.")
    return graph if is_plain and hasattr(graph, "_nodes_by_depth") else None


def has_path_to_weights(model: Any, index: int, allowed_prefixes: tuple[str, ...]) -> bool:
    """Whether an input reaches weights through only built-in layers with `allowed_prefixes`."""
    graph = get_functional_graph(model)
    if graph is None:
        return False
    nodes = [node for level in graph._nodes_by_depth.values() for node in level]
    pending = [graph.inputs[index]]
    while pending:
        tensor = pending.pop()
        for node in nodes:
            if any(tensor is each for each in node.input_tensors):
                layer = node.operation
                if _get_builtin_class_name(layer).startswith(
                    _WEIGHTED_LAYER_PREFIXES
                ) or has_path_to_weights(layer, 0, allowed_prefixes):
                    return True
                if _has_class_prefix(layer, allowed_prefixes):
                    pending += node.outputs
    return False


def get_output_activation(model: Any, index: int) -> str | None:
    """The name of the built-in activation that produces output `index`, where that is certain."""
    graph = get_functional_graph(model)
    if graph is None:
        return None
    layer = graph.outputs[index]._keras_history.operation
    if _get_builtin_class_name(layer) == "TimeDistributed":
        layer = layer.layer
    if isinstance(layer, keras.Model):
        return get_output_activation(layer, graph.outputs[index]._keras_history.tensor_index)
    if _get_builtin_class_name(layer) == "Softmax":
        return "softmax" if layer.axis in (-1, [-1]) else None
    if _get_builtin_class_name(layer).startswith(("Dense", "Conv")) or isinstance(
        layer, keras.layers.Activation
    ):
        activation = getattr(layer, "activation", None)
        if getattr(activation, "__module__", "").startswith("keras."):
            name = str(activation.__name__)  # type: ignore[union-attr]
            # An identity layer may well follow a softmax, as mixed precision's float32 cast does.
            return (
                None if (name, _get_builtin_class_name(layer)) == ("linear", "Activation") else name
            )
    return None


def is_builtin_layer(layer: Any) -> bool:
    """Whether the layer's own `call` runs no user code."""
    return _get_builtin_class_name(layer) not in ("", "Lambda")


def _get_builtin_class_name(layer: Any) -> str:
    """The class name of a built-in layer, or the empty string for a user-defined one."""
    return type(layer).__name__ if type(layer).__module__.startswith("keras.") else ""


def _has_class_prefix(layer: Any, prefixes: tuple[str, ...]) -> bool:
    if _get_builtin_class_name(layer) == "Sequential":
        return all(_has_class_prefix(inner, prefixes) for inner in layer.layers)
    return _get_builtin_class_name(layer).startswith(prefixes)
