"""Train an RBM, and convert it to a Keras model from inputs to hidden units and back."""

import math
from dataclasses import replace
from typing import Any

import jax
import keras
import numpy as np
from keras import layers
from numpy.typing import NDArray

from convolt.data.dataset import Array
from convolt.errors import ConvoltError
from convolt.evaluation.metrics import Metrics
from convolt.evaluation.sampling import sample_row_indices
from convolt.models.rbm import machine
from convolt.models.rbm.learning import (
    SamplerConfig,
    build_decay_schedule,
    get_default_epochs,
    initialize_state,
    train_on_batches,
)
from convolt.training.context import TrainingContext, TrainingResult, get_input_scale
from convolt.training.hyperparameters import Hyperparameters
from convolt.training.loop import run_epochs
from convolt.utils.option_errors import format_option

_EPOCH_FACTORS = {"quick": 0.5, "normal": 1, "best": 4}
_GALLERY_SIZE, _GIBBS_STEP_COUNT, _MONITORED_ROW_COUNT = 64, 500, 512


class _VisibleEncoding:
    """The data as visible units: pixels and indicators are Bernoulli, other numbers Gaussian."""

    def __init__(self, context: TrainingContext) -> None:
        self.shape = context.dataset.preprocessor.shape
        scale, inputs = get_input_scale(context.dataset.preprocessor), context.dataset.train.inputs
        is_gaussian = np.zeros(math.prod(self.shape), bool)
        if not context.has_images:
            is_gaussian = ~np.isin(inputs[:], (0, 1)).all(axis=0).ravel()
        self.units = machine.Units(len(is_gaussian), tuple(np.flatnonzero(is_gaussian).tolist()))
        mean = np.broadcast_to(scale.mean, self.shape).ravel()
        std = np.broadcast_to(scale.std, self.shape).ravel()
        self.offset = np.where(is_gaussian, mean, 0).astype(np.float32)
        self.divisor = np.where(is_gaussian | context.has_images, std, 1).astype(np.float32)

    def encode_inputs(self, inputs: Array) -> NDArray[np.float32]:
        return np.asarray((inputs.reshape(len(inputs), -1) - self.offset) / self.divisor)

    def decode_units(self, visible: Any) -> NDArray[np.float32]:
        return np.reshape(np.asarray(visible) * self.divisor + self.offset, (-1, *self.shape))


def train_rbm(context: TrainingContext) -> TrainingResult:
    options, dataset, inputs = context.options, context.dataset, context.dataset.train.inputs
    if options.noise or options.parse_augmentations():
        raise ConvoltError(
            f"An RBM supports neither {format_option('noise')} nor {format_option('augment')}."
        )
    encoding, hyperparameters = _VisibleEncoding(context), _resolve_hyperparameters(context)
    units, hidden_count = encoding.units, options.latent or (256 if context.has_images else 32)
    monitored = {
        name: encoding.encode_inputs(
            samples.inputs[sample_row_indices(len(samples), _MONITORED_ROW_COUNT)]
        )
        for name, samples in (("loss", dataset.train), ("val_loss", dataset.validation))
        if samples
    }
    batch_size = hyperparameters.batch_size
    state = initialize_state(units, monitored["loss"], hidden_count, batch_size, options.seed)
    # Both the stage's name and the file name are stored formats.
    stage = replace(context.create_stage("rbm", hyperparameters), name="train")
    checkpoint = stage.load_checkpoint()
    if history := checkpoint.history:
        state = jax.device_put(jax.tree.unflatten(jax.tree.structure(state), checkpoint.state))
    step_count = hyperparameters.count_steps_per_epoch(len(inputs))
    rates = build_decay_schedule(hyperparameters.learning_rate, hyperparameters.epochs * step_count)

    def train_epoch(epoch: int) -> Metrics:
        nonlocal state
        state = train_on_batches(
            units,
            SamplerConfig(),
            state,
            lambda rows: encoding.encode_inputs(inputs[rows]),
            np.random.default_rng((options.seed, epoch)).permutation(len(inputs)),
            rates.reshape(-1, step_count)[epoch - 1],
            options.seed,
        )
        return {
            name: float(machine.compute_reconstruction_error(units, state.weights, rows))
            for name, rows in monitored.items()
        }

    def update_checkpoint() -> None:
        checkpoint.state = list(map(np.asarray, jax.tree.leaves(state)))

    run_epochs(stage, checkpoint, train_epoch, update_checkpoint, len(inputs))
    model = _convert_to_keras(encoding, state.weights)
    settings = {"latent": hidden_count, "noise": 0.0}
    galleries = _build_galleries(encoding, state.weights, state.chains, options.seed)
    # Reconstruction error is not an RBM's objective, so the last epoch is always kept.
    return TrainingResult(model, hyperparameters, history, len(history), settings, galleries)


def _resolve_hyperparameters(context: TrainingContext) -> Hyperparameters:
    options = context.options
    batch_size = options.batch_size or 64
    normal_epochs = get_default_epochs(max(len(context.dataset.train), batch_size), batch_size)
    epochs = options.epochs or math.ceil(normal_epochs * _EPOCH_FACTORS[options.effort])
    learning_rate = options.learning_rate or (0.003 if context.has_images else 0.01)
    return Hyperparameters(epochs, batch_size, learning_rate)


def _build_galleries(
    encoding: _VisibleEncoding, weights: machine.Weights, chains: Any, seed: int
) -> dict[str, Array]:
    """The filters with the largest norms, and samples from the model."""
    units, filters = encoding.units, np.asarray(weights.coupling).T
    largest = np.argsort(-np.linalg.norm(filters, axis=1))[:_GALLERY_SIZE]
    chain_key, hidden_key = jax.random.split(jax.random.key(seed))
    visible = machine.run_chains(
        units, weights, chains[:_GALLERY_SIZE], chain_key, _GIBBS_STEP_COUNT
    )
    hidden = machine.sample_hidden(units, weights, visible, hidden_key)
    return {
        "Filters": filters[largest].reshape(-1, *encoding.shape),
        "Samples": encoding.decode_units(machine.reconstruct_visible(units, weights, hidden)),
    }


def _convert_to_keras(encoding: _VisibleEncoding, weights: machine.Weights) -> keras.Model:
    """A model that computes the hidden probabilities, and the visible means given those."""
    coupling, visible_bias, hidden_bias = map(np.asarray, weights[:3])
    unit_std = np.asarray(machine.compute_std(encoding.units, weights))
    is_gaussian, offset, divisor = encoding.units.is_gaussian, encoding.offset, encoding.divisor
    encoder = layers.Dense(len(hidden_bias), "sigmoid", name="code", kernel_initializer="zeros")
    decoder = layers.Dense(len(visible_bias), name="visible", kernel_initializer="zeros")

    inputs = keras.Input(encoding.shape)
    normalization = _build_rescaling(1 / divisor, -offset / divisor)
    logits = decoder(encoder(normalization(layers.Flatten()(inputs))))
    means = layers.Activation("sigmoid")(logits)
    means = _build_rescaling(divisor * ~is_gaussian, offset)(means)
    if is_gaussian.any():
        means = layers.Add()([means, _build_rescaling(divisor * is_gaussian, np.zeros(1))(logits)])
    encoder.set_weights([coupling / unit_std[:, np.newaxis], hidden_bias])
    decoder.set_weights([coupling.T * unit_std, visible_bias])
    return keras.Model(inputs, layers.Reshape(encoding.shape)(means), name="rbm")


def _build_rescaling(scale: Array, offset: Array) -> keras.Layer:
    """A constant vector, as for pixels, is stored as a scalar."""
    return layers.Rescaling(
        *((values[0] if np.ptp(values) == 0 else values).tolist() for values in (scale, offset))
    )
