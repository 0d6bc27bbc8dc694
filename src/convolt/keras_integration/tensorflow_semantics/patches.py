"""The patches that give TensorFlow's results. Each passes through while Convolt is disabled."""

from collections.abc import Iterator
from functools import partial

import keras
from keras.src.backend import Variable
from keras.src.backend.jax.ops import nn
from keras.src.backend.jax.trainer import Trainer
from keras.src.optimizers.base_optimizer import BaseOptimizer
from keras.src.trainers.trainer import BaseTrainer

from convolt.keras_integration.patch_registry import Patch, PatchFeature, Wrap, declare_patches
from convolt.keras_integration.tensorflow_semantics import (
    batch_methods,
    cached_logits,
    captured_variables,
    embedding_range,
    optimizer_rebuild,
    stateful_rnn,
    trainable_changes,
)


@declare_patches(PatchFeature.TENSORFLOW_SEMANTICS)
def patches() -> Iterator[Patch]:
    for name in ("train_on_batch", "test_on_batch", "predict_on_batch"):
        yield Wrap(Trainer, name, batch_methods.wrap_batch_method)
    yield Wrap(Trainer, "make_train_function", trainable_changes.wrap_make_train_function)

    yield Wrap(BaseTrainer, "_symbolic_build", optimizer_rebuild.wrap_symbolic_build)
    yield Wrap(BaseOptimizer, "stateless_apply", optimizer_rebuild.wrap_stateless_apply)
    yield Wrap(
        BaseOptimizer, "finalize_variable_values", optimizer_rebuild.wrap_finalize_variable_values
    )

    yield Wrap(Variable, "value", captured_variables.wrap_variable_value)
    yield Wrap(Variable, "assign", captured_variables.wrap_variable_assign)
    yield Wrap(Variable, "assign", batch_methods.wrap_assign_with_copy)
    yield Wrap(Variable, "_direct_assign", captured_variables.wrap_direct_assign)
    for name in ("__array__", "__float__", "__int__"):
        yield Wrap(Variable, name, captured_variables.wrap_variable_conversion)

    for name in ("softmax", "sigmoid"):
        yield Wrap(nn, name, partial(cached_logits.wrap_activation, name))
    activations = {"binary": "sigmoid", "categorical": "softmax", "sparse_categorical": "softmax"}
    for kind, name in activations.items():
        yield Wrap(nn, f"{kind}_crossentropy", partial(cached_logits.wrap_cross_entropy, name))

    yield Wrap(keras.layers.Embedding, "build", embedding_range.wrap_embedding_build)
    for name in ("call", "quantized_call"):
        yield Wrap(keras.layers.Embedding, name, embedding_range.wrap_embedding_call)

    yield Wrap(
        keras.layers.RNN, "_create_state_variables", stateful_rnn.wrap_create_state_variables
    )
    yield Wrap(keras.layers.RNN, "variables", stateful_rnn.wrap_rnn_variables)
