"""DINOv2's small vision transformer (Oquab et al., 2023).

Its 768 features are the class token concatenated with the mean patch token, as in the linear
classifier of the reference implementation.
"""

import math
from functools import partial

import keras
import numpy as np
from keras import KerasTensor, layers

from convolt.models.backbones.weights import (
    ZERO_INIT,
    Array,
    Checkpoint,
    build_imagenet_normalization,
    get_layer_tensor,
)

PATCH_SIZE, WIDTH, HEAD_COUNT, DEPTH = 14, 384, 6, 12
EPSILON = 1e-6


def build_model(image_size: int) -> keras.Model:
    pixels = keras.Input((image_size, image_size, 3), name="pixels")
    tokens = _embed_patches(build_imagenet_normalization()(pixels))
    for index in range(DEPTH):
        tokens = _apply_encoder_block(tokens, f"encoder-layer-{index}")
    tokens = layers.LayerNormalization(epsilon=EPSILON, name="layernorm")(tokens)
    class_token = layers.Cropping1D((0, tokens.shape[1] - 1), name="first_token")(tokens)
    patch_tokens = layers.Cropping1D((1, 0), name="patch_tokens")(tokens)
    features = layers.Concatenate(name="features")(
        [
            layers.Flatten(name="class_token")(class_token),
            layers.GlobalAveragePooling1D(name="patch_mean")(patch_tokens),
        ]
    )
    return keras.Model(pixels, features, name="dinov2_small")


def _embed_patches(image: KerasTensor) -> KerasTensor:
    """The class token and the patch embeddings, plus their position embeddings.

    Keras has no layer for a learned constant, but a projection can have a bias per token. Those
    biases hold the position embeddings, and a prepended zero patch yields the class token.
    """
    grid_size, remainder = divmod(image.shape[1], PATCH_SIZE)
    if remainder:
        image = layers.Cropping2D(((0, remainder), (0, remainder)), name="whole_patches")(image)
    x = layers.Reshape((grid_size, PATCH_SIZE, grid_size, PATCH_SIZE * 3), name="grid")(image)
    x = layers.Permute((1, 3, 2, 4), name="by_patch")(x)
    x = layers.Reshape((grid_size * grid_size, PATCH_SIZE * PATCH_SIZE * 3), name="patches")(x)
    x = layers.ZeroPadding1D((1, 0), name="blank_patch")(x)
    shape = (1 + grid_size * grid_size, WIDTH)
    return layers.EinsumDense("btp,pd->btd", shape, bias_axes="td", name="embeddings", **ZERO_INIT)(
        x
    )


def _apply_encoder_block(tokens: KerasTensor, name: str) -> KerasTensor:
    x = layers.LayerNormalization(epsilon=EPSILON, name=f"{name}-norm1")(tokens)
    x = layers.MultiHeadAttention(
        HEAD_COUNT, WIDTH // HEAD_COUNT, name=f"{name}-attention", **ZERO_INIT
    )(x, x)
    tokens = layers.Add(name=f"{name}-add1")(
        [tokens, _apply_layer_scale(x, f"{name}-layer_scale1")]
    )
    x = layers.LayerNormalization(epsilon=EPSILON, name=f"{name}-norm2")(tokens)
    x = layers.Dense(4 * WIDTH, "gelu", name=f"{name}-mlp-fc1", **ZERO_INIT)(x)
    x = layers.Dense(WIDTH, name=f"{name}-mlp-fc2", **ZERO_INIT)(x)
    return layers.Add(name=f"{name}-add2")([tokens, _apply_layer_scale(x, f"{name}-layer_scale2")])


def _apply_layer_scale(x: KerasTensor, name: str) -> KerasTensor:
    """LayerScale: a learned factor per channel.

    Folding it into the previous layer would make some weights far smaller than one Adam step.
    """
    return layers.EinsumDense("btd,d->btd", x.shape[1:], name=name, **ZERO_INIT)(x)


def convert_weights(layer: keras.Layer, checkpoint: Checkpoint) -> list[Array]:
    get_tensor = partial(get_layer_tensor, checkpoint, layer)
    # PyTorch's matrices are (output, input).
    match layer:
        case layers.LayerNormalization() | layers.Dense():
            return [get_tensor("weight").T, get_tensor("bias")]
        case layers.MultiHeadAttention():
            parts = ("attention.query", "attention.key", "attention.value", "output.dense")
            flat = [get_tensor(f"{part}.{name}").T for part in parts for name in ("weight", "bias")]
            return [
                array.reshape(weight.shape)
                for array, weight in zip(flat, layer.weights, strict=True)
            ]
        case layers.EinsumDense(name="embeddings"):
            kernel = get_tensor("patch_embeddings.projection.weight").transpose(2, 3, 1, 0)
            positions = get_tensor("position_embeddings")[0]
            class_token = get_tensor("cls_token")[0] + positions[:1]
            patches = _interpolate_positions(
                positions[1:], grid_size=math.isqrt(layer.bias.shape[0] - 1)
            )
            patches += get_tensor("patch_embeddings.projection.bias")
            return [kernel.reshape(-1, WIDTH), np.concatenate([class_token, patches])]
        case _:
            return [get_tensor("lambda1")]


def _interpolate_positions(positions: Array, grid_size: int) -> Array:
    """Resize the grid of position embeddings with PyTorch's bicubic interpolation.

    That is the Keys kernel with a = -0.75 and replicated edges. JAX and Pillow use a = -0.5.
    """
    stored_size, a = math.isqrt(len(positions)), -0.75
    centers = (np.arange(grid_size)[:, None] + 0.5) * stored_size / grid_size - 0.5
    taps = np.floor(centers).astype(int) + np.arange(-1, 3)
    distance = np.abs(centers - taps)
    near = np.polyval([a + 2, -(a + 3), 0, 1], distance)
    far = np.polyval([a, -5 * a, 8 * a, -4 * a], distance)
    weights, taps = np.where(distance <= 1, near, far), taps.clip(0, stored_size - 1)
    grid = positions.reshape(stored_size, stored_size, WIDTH)
    for _ in ("rows", "columns"):
        grid = np.einsum("rt,rtcd->crd", weights, grid[taps])
    return grid.reshape(grid_size * grid_size, WIDTH)
