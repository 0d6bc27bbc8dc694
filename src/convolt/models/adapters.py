"""Wrap a model in built-in Keras layers to adapt its inputs and outputs to a dataset."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import jax
import keras
import numpy as np
from jax.extend.core import Jaxpr, jaxprs_in_params
from keras import layers
from numpy.typing import NDArray

from convolt.errors import ConvoltError

_SCALING_PRIMITIVES, _WEIGHT_PRIMITIVES = (
    {"mul", "div"},
    {"dot_general", "conv_general_dilated", "scan", "gather"},
)


@dataclass(frozen=True)
class FeatureScale:
    """The per-feature statistics of the standardization (x - mean) / std."""

    mean: NDArray[np.float64]
    std: NDArray[np.float64]

    def build_standardization_layer(self) -> keras.Layer:
        return layers.Rescaling((1 / self.std).tolist(), (-self.mean / self.std).tolist())

    def build_inverse_layer(self) -> keras.Layer:
        return layers.Rescaling(self.std.tolist(), self.mean.tolist())


PIXEL_SCALE = FeatureScale(np.array(0.0), np.array(255.0))


def list_all_layers(model: keras.Model) -> list[keras.Layer]:
    # Keras has no public traversal that enters both custom layers and nested models.
    return list(model._flatten_layers())


def get_input_shape(model: keras.Model) -> tuple[int | None, ...] | None:
    """The input shape without the batch axis, or None if the model declares none."""
    shape = getattr(model, "input_shape", None)
    if isinstance(shape, list | dict):
        raise ConvoltError("The model has several inputs, but `train` supports only one.")
    return None if shape is None else tuple(shape[1:])


def has_input_scaling(model: keras.Model) -> bool:
    """Whether a built model scales its input before its first weighted operation."""
    for layer in _list_leaf_layers(model):
        if isinstance(layer, layers.Rescaling | layers.Normalization):
            return True
        if layer.weights:
            break
    # Scaling by a Lambda, an operation or a custom `call` is visible only in the jaxpr.
    example = jax.ShapeDtypeStruct((1, *model.input_shape[1:]), np.float32)
    with keras.StatelessScope():
        jaxpr = jax.make_jaxpr(lambda inputs: model(inputs, training=False))(example).jaxpr
    relevant_names = (
        name
        for name in _iterate_primitive_names(jaxpr)
        if name in _SCALING_PRIMITIVES | _WEIGHT_PRIMITIVES
    )
    return next(relevant_names, None) in _SCALING_PRIMITIVES


def _iterate_primitive_names(jaxpr: Jaxpr) -> Iterator[str]:
    for equation in jaxpr.eqns:
        yield equation.primitive.name
        for inner in jaxprs_in_params(equation.params):
            yield from _iterate_primitive_names(inner)


def wrap_model(
    model: keras.Model,
    input_shape: tuple[int, ...],
    before: Sequence[keras.Layer] = (),
    after: Sequence[keras.Layer] = (),
) -> keras.Model:
    """A model of `input_shape` that runs `before`, a reshape if needed, `model` and `after`."""
    expected_shape = get_input_shape(model)
    if expected_shape == input_shape and not before and not after:
        return model
    before = list(before)
    if expected_shape and None not in expected_shape and expected_shape != input_shape:
        if math.prod(size or 1 for size in expected_shape) != math.prod(input_shape):
            raise ConvoltError(
                f"The model takes inputs of shape {expected_shape}, not {input_shape}."
            )
        before.append(layers.Reshape(expected_shape))
    inner_layers = model.layers if isinstance(model, keras.Sequential) else [model]
    # Automatic layer names restart in each process, so they can collide with a stored model's.
    used_names = {layer.name for layer in inner_layers}
    for layer in (*before, *after):
        while layer.name in used_names:
            layer.name += "_added"
    return keras.Sequential(
        [keras.Input(input_shape), *before, *inner_layers, *after], name=model.name
    )


def has_channels_first_layer(model: keras.Model) -> bool:
    formats = (getattr(layer, "data_format", None) for layer in list_all_layers(model))
    return "channels_first" in formats


def convert_to_channels_last(model: keras.Model) -> keras.Model:
    """Adapt a `channels_first` image model to channels-last inputs. Return others unchanged."""
    shape = get_input_shape(model) or ()
    has_leading_channels = len(shape) == 3 and shape[0] in (1, 3) and shape[2] not in (1, 3)
    if not has_leading_channels or not has_channels_first_layer(model):
        return model
    inputs = keras.Input((*shape[1:], shape[0]))
    chain = [layers.Permute((3, 1, 2), name="to_channels_first")]
    chain += model.layers if isinstance(model, keras.Sequential) else [model]
    if len(model.outputs[0].shape) == 4:
        chain.append(layers.Permute((2, 3, 1), name="to_channels_last"))
    return keras.Sequential([inputs, *chain], name=model.name)


def convert_to_classifier(model: keras.Model, class_count: int) -> keras.Model:
    """Make the model output one probability per class, also from logits or a single sigmoid."""
    shape = model.outputs[0].shape[1:]
    if len(model.outputs) > 1 or (shape != (class_count,) and (shape, class_count) != ((1,), 2)):
        raise ConvoltError(
            f"The model's output has shape {shape}, and the data has {class_count} classes. "
            f'End it with Dense({class_count}, activation="softmax").'
        )
    last = _list_leaf_layers(model)[-1]
    activation = getattr(last, "activation", None)
    ends_in_softmax = isinstance(last, layers.Softmax) or activation is keras.activations.softmax
    if shape != (1,) and ends_in_softmax:
        return model
    # A custom `call` can apply the activation, so probe the output range with random inputs.
    noise = np.random.default_rng(0).uniform(-2550, 2550, (16, *model.input_shape[1:]))
    outputs = model.predict_on_batch(noise.astype(np.float32))
    is_in_unit_range = bool(((outputs >= 0) & (outputs <= 1)).all())
    if shape != (1,) and not is_in_unit_range:
        return wrap_model(model, model.input_shape[1:], after=[layers.Softmax()])
    inputs = keras.Input(model.input_shape[1:])
    probabilities = (
        model(inputs) if is_in_unit_range else layers.Activation("sigmoid")(model(inputs))
    )
    if shape == (1,):
        probabilities = layers.Concatenate()([1 - probabilities, probabilities])
    total = keras.ops.sum(probabilities, axis=-1, keepdims=True)
    return keras.Model(inputs, probabilities / keras.ops.maximum(total, 1e-30), name=model.name)


def extract_encoder(model: keras.Model) -> keras.Model:
    """Truncate the model at the layer named "code", or else at its last hidden layer."""
    names = [layer.name for layer in model.layers]
    if "code" in names:
        end, inclusive = names.index("code"), True
    else:
        end, inclusive = max(i for i, layer in enumerate(model.layers) if layer.weights), False
    layer = model.layers[end]
    # A nested model prevents name collisions between the stored layers and the new ones.
    if isinstance(model, keras.Sequential):
        # A layer shared by several models has no unique `output`, so the layers are called again.
        chain = model.layers[: end + inclusive] or [layers.Identity()]
        body = keras.Sequential([keras.Input(model.input_shape[1:]), *chain])
    elif isinstance(layer, keras.Model):
        # A nested model's `input` and `output` belong to its inner graph, not to the outer one.
        nodes = (node for level in model._nodes_by_depth.values() for node in level)
        node = next(node for node in nodes if node.operation is layer)
        body = keras.Model(model.inputs[0], (node.outputs if inclusive else node.input_tensors)[0])
    else:
        body = keras.Model(model.inputs[0], layer.output if inclusive else layer.input)
    inputs = keras.Input(model.input_shape[1:])
    code = body(inputs)
    if isinstance(layer, keras.Model) and not inclusive:
        if not isinstance(layer, keras.Sequential | keras.Function):
            raise ConvoltError("Cannot identify the last hidden layer of a subclassed model.")
        code = extract_encoder(layer)(code)
    if len(code.shape) == 4:
        code = layers.GlobalAveragePooling2D()(code)
    return keras.Model(inputs, layers.Flatten()(code))


def _list_leaf_layers(layer: keras.Layer) -> list[keras.Layer]:
    """The layers in order, with nested models flattened."""
    if not isinstance(layer, keras.Model):
        return [layer]
    return [leaf for inner in layer.layers for leaf in _list_leaf_layers(inner)]
