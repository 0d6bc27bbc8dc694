"""Class activation maps: the image regions that contributed to a classifier's prediction.

This is Grad-CAM, with each activation weighted by its own gradient instead of the mean gradient of
its feature map. After global average pooling the two are equal. After Flatten, the mean would lose
the positions that the dense layer reads. Activations are relative to those of a blank baseline
image; otherwise the constant that a bias adds to an empty background would be highlighted.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np

from convolt import engine
from convolt.report.layer_tracing import LayerCall, get_variable_values, run_with_hook
from convolt.report.page import Array

# Smaller feature maps have too little spatial resolution.
_MIN_FEATURE_MAP_SIZE = 4
_PROBABILITY_ACTIVATIONS = keras.activations.softmax, keras.activations.sigmoid


def compute_grad_cam(model: Any, images: Array, classes: Array) -> Array | None:
    """A heatmap in [0, 1] for output image and class, or None if the model has no feature maps."""
    images, weights = np.asarray(images, np.float32), get_variable_values(model)
    baseline = np.broadcast_to(np.median(images[:, 0], axis=(0, 1)), images[:1].shape)
    images, classes = np.concatenate([images, baseline]), np.append(classes, 0).astype(np.int32)
    calls = _trace_output_shapes(model, weights, images)
    targets = _find_last_token_layers(calls) or _find_last_feature_map(calls)
    if not targets:
        return None
    logits_index = max(
        (
            index
            for index, layer_call in enumerate(calls)
            if _is_probability_layer(layer_call.layer)
        ),
        default=-1,
    )
    # A sigmoid gate inside the network is not the output activation.
    logits_index = (
        logits_index
        if logits_index > max(targets) and calls[logits_index].outputs[0].ndim == 2
        else -1
    )

    def compute_class_score(
        perturbations: dict[int, Any], weights: Any, images: Any, classes: Any
    ) -> tuple[Any, Any]:
        activations: list[Any] = []

        def hook(layer_call: LayerCall, call: partial[Any]) -> Any:
            result = (
                _compute_logits(layer_call, call) if len(activations) == logits_index else call()
            )
            activations.append(
                result + perturbations[len(activations)]
                if len(activations) in perturbations
                else result
            )
            return activations[-1]

        outputs = jax.tree.leaves(run_with_hook(model, weights, images, hook))[0]
        logits = activations[logits_index] if logits_index >= 0 else outputs
        if logits.shape[-1] == 1:
            logits = jnp.concatenate([-logits, logits], axis=-1)
        # Softmax is invariant to a common offset, so the offset is no evidence for any class.
        logits -= logits.mean(axis=-1, keepdims=True)
        class_logits = jnp.take_along_axis(logits, classes[:, None], axis=1)
        return class_logits.sum(), {index: activations[index] for index in targets}

    @jax.jit
    def compute_attribution(*arguments: Any) -> Any:
        shapes = {index: calls[index].outputs[0] for index in targets}
        perturbations = {
            index: jnp.zeros(output.shape, output.dtype) for index, output in shapes.items()
        }
        gradients, values = jax.grad(engine.accelerate(compute_class_score), has_aux=True)(
            perturbations, *arguments
        )
        return sum(
            _sum_channels(calls[i], gradients[i] * (values[i] - values[i][-1]))[:-1]
            for i in targets
        )

    heatmaps = np.nan_to_num(
        np.asarray(compute_attribution(weights, images, classes), np.float32)
    ).clip(0)
    return np.asarray(heatmaps / np.maximum(heatmaps.max(axis=(1, 2), keepdims=True), 1e-30))


def _trace_output_shapes(model: Any, weights: list[Any], images: Array) -> list[LayerCall]:
    """The model's layer calls, with abstract outputs that have only a shape and a dtype."""
    calls = []

    def hook(layer_call: LayerCall, call: partial[Any]) -> Any:
        result = call()
        is_floating = isinstance(result, jax.Array) and jnp.issubdtype(result.dtype, jnp.floating)
        shape = jax.typeof(result) if is_floating else np.zeros(())
        calls.append(LayerCall(layer_call.layer, layer_call.path, [], [shape]))
        return result

    jax.eval_shape(partial(run_with_hook, model, hook=hook), weights, images)
    return calls


def _find_last_feature_map(calls: list[LayerCall]) -> list[int]:
    def get_spatial_size(layer_call: LayerCall) -> int:
        shape = layer_call.outputs[0].shape
        return (
            min(shape[2:] if layer_call.is_channels_first else shape[1:3]) if len(shape) == 4 else 0
        )

    sizes = [get_spatial_size(layer_call) for layer_call in calls]
    min_size = max(2, min(_MIN_FEATURE_MAP_SIZE, max(sizes, default=0)))
    return [index for index, size in enumerate(sizes) if size >= min_size][-1:]


def _find_last_token_layers(calls: list[LayerCall]) -> list[int]:
    """For a vision transformer, its last tokens and those that its last attention reads.

    A head on the mean of the patches is explained by the first, and one on a class token by the
    second.
    """
    attention = keras.layers.MultiHeadAttention
    attention_indices = [
        index for index, layer_call in enumerate(calls) if isinstance(layer_call.layer, attention)
    ]
    if not attention_indices or len(shape := calls[attention_indices[-1]].outputs[0].shape) != 3:
        return []
    # One token for output patch of a square grid, and perhaps a class token in front.
    if shape[1] < 4 or shape[1] - math.isqrt(shape[1]) ** 2 > 1:
        return []
    tokens = [
        index for index, layer_call in enumerate(calls) if layer_call.outputs[0].shape == shape
    ]
    return [*[index for index in tokens if index < attention_indices[-1]][-1:], tokens[-1]]


def _sum_channels(layer_call: LayerCall, values: Any) -> Any:
    if values.ndim == 4:
        return values.sum(axis=1 if layer_call.is_channels_first else -1)
    grid_size = math.isqrt(values.shape[1])
    return values.sum(axis=-1)[:, -grid_size * grid_size :].reshape(-1, grid_size, grid_size)


def _is_probability_layer(layer: Any) -> bool:
    return type(layer).__name__ in ("Softmax", "Sigmoid") or (
        getattr(layer, "activation", None) in _PROBABILITY_ACTIVATIONS
    )


def _compute_logits(layer_call: LayerCall, call: partial[Any]) -> Any:
    """The layer's output before its activation, because a saturated probability has no gradient."""
    activation = getattr(layer_call.layer, "activation", None)
    if activation is None:
        return layer_call.inputs[0]
    vars(layer_call.layer)["activation"] = keras.activations.linear
    try:
        return call()
    finally:
        vars(layer_call.layer)["activation"] = activation
