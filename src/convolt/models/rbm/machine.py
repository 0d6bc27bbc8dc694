"""The distribution that a restricted Boltzmann machine defines, and Gibbs sampling from it.

With binary hidden units h, visible units v, and s = 1 except at Gaussian units, p(v, h) is
proportional to exp(-E), where

    E(v, h) = sum over Gaussian i of (v_i - b_i)^2 / 2 s_i^2  -  sum over other i of b_i v_i
              -  c . h  -  (v / s) W h

Given v the hidden units are independent, with log-odds c + (v / s) W. Given h, and with
a = b + s W h, a Gaussian unit is normal with mean a and standard deviation s, a Bernoulli unit has
log-odds a, and the one-hot units of a categorical column take the softmax of a.
"""

import itertools
import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


@dataclass(frozen=True)
class Units:
    """The types of the visible units. Those that are not listed are Bernoulli."""

    count: int
    gaussian: tuple[int, ...] = ()
    categories: tuple[range, ...] = ()

    @property
    def is_gaussian(self) -> np.ndarray:
        return np.isin(np.arange(self.count), self.gaussian)

    def select_subset(self, indices: tuple[int, ...]) -> Units:
        """The units at ascending `indices`, which include all or none of a one-hot group."""
        new_index = {unit: index for index, unit in enumerate(indices)}
        gaussian = tuple(new_index[unit] for unit in self.gaussian if unit in new_index)
        kept = [category for category in self.categories if category[0] in new_index]
        categories = tuple(range(new_index[span[0]], new_index[span[-1]] + 1) for span in kept)
        return Units(len(indices), gaussian, categories)


class Weights(NamedTuple):
    coupling: Array  # W: (visible, hidden)
    visible_bias: Array  # b
    hidden_bias: Array  # c
    log_deviation: Array  # log s, read only at Gaussian units


def compute_std(units: Units, weights: Weights) -> Array:
    if not units.gaussian:
        return jnp.ones(units.count, weights.coupling.dtype)
    return jnp.exp(weights.log_deviation * units.is_gaussian)


def compute_hidden_logits(units: Units, weights: Weights, visible: Array) -> Array:
    return (visible / compute_std(units, weights)) @ weights.coupling + weights.hidden_bias


def compute_hidden_probabilities(units: Units, weights: Weights, visible: Array) -> Array:
    return jax.nn.sigmoid(compute_hidden_logits(units, weights, visible))


def compute_free_energy(units: Units, weights: Weights, visible: Array) -> Array:
    """-log of the sum of exp(-E) over the hidden units: -log p(v) up to a constant."""
    visible_energy = -weights.visible_bias * visible
    if units.gaussian:
        distance = (visible - weights.visible_bias) / compute_std(units, weights)
        visible_energy = jnp.where(units.is_gaussian, distance**2 / 2, visible_energy)
    return visible_energy.sum(-1) - jax.nn.softplus(
        compute_hidden_logits(units, weights, visible)
    ).sum(-1)


def sample_hidden(units: Units, weights: Weights, visible: Array, key: Array) -> Array:
    probability = compute_hidden_probabilities(units, weights, visible)
    return (sample_uniform(key, probability.shape) < probability).astype(visible.dtype)


def reconstruct_visible(
    units: Units, weights: Weights, hidden: Array, key: Array | None = None
) -> Array:
    """A sample of the visible units given `hidden`, or their mean if `key` is None."""
    std = compute_std(units, weights)
    pre_activation = weights.visible_bias + std * (hidden @ weights.coupling.T)
    visible, normal = jax.nn.sigmoid(pre_activation), pre_activation
    uniform = None
    if key is not None:
        # Inverse transform sampling needs one uniform number per unit, whatever its type.
        uniform = sample_uniform(key, pre_activation.shape)
        visible = (uniform < visible).astype(pre_activation.dtype)
        normal = pre_activation + std * math.sqrt(2) * jax.lax.erf_inv(2 * uniform - 1)
    if units.gaussian:
        visible = jnp.where(units.is_gaussian, normal, visible)
    # Bucket the one-hot groups by size, so that a large one does not pad all the others.
    by_size = sorted(units.categories, key=len)
    for _, group in itertools.groupby(by_size, lambda category: len(category).bit_length()):
        visible = _set_categorical_units(list(group), visible, pre_activation, uniform)
    return visible


def _set_categorical_units(
    categories: list[range], visible: Array, pre_activation: Array, uniform: Array | None
) -> Array:
    """Set several one-hot groups at once, as rows of a matrix padded to the largest group."""
    sizes = np.array([len(category) for category in categories])
    is_valid = np.arange(sizes.max()) < sizes[:, np.newaxis]
    unit_indices = np.zeros(is_valid.shape, int)
    unit_indices[is_valid] = np.concatenate(categories)
    probabilities = jax.nn.softmax(jnp.where(is_valid, pre_activation[..., unit_indices], -jnp.inf))
    if uniform is not None:
        sampled_indices = sample_categorical(probabilities, uniform[..., unit_indices[:, :1]])
        probabilities = jax.nn.one_hot(
            sampled_indices, is_valid.shape[1], dtype=pre_activation.dtype
        )
    return visible.at[..., unit_indices[is_valid]].set(probabilities[(..., *np.nonzero(is_valid))])


def run_gibbs(
    units: Units,
    weights: Weights,
    visible: Array,
    key: Array,
    steps: int,
    update_mask: Array | None = None,
) -> Array:
    """Run a Gibbs chain from each row. Units where `update_mask` is false stay clamped."""

    def run_step(current: Array, keys: Array) -> tuple[Array, None]:
        hidden = sample_hidden(units, weights, current, keys[0])
        samples = reconstruct_visible(units, weights, hidden, keys[1])
        return samples if update_mask is None else jnp.where(update_mask, samples, current), None

    keys = jax.random.split(key, (steps, 2))
    # Without a loop, XLA reuses a single step's matrix products for the gradient.
    return run_step(visible, keys[0])[0] if steps == 1 else jax.lax.scan(run_step, visible, keys)[0]


run_chains = jax.jit(run_gibbs, static_argnames=("units", "steps"))


@partial(jax.jit, static_argnames="units")
def compute_reconstruction_error(units: Units, weights: Weights, visible: Array) -> Array:
    hidden = compute_hidden_probabilities(units, weights, visible)
    return jnp.mean((reconstruct_visible(units, weights, hidden) - visible) ** 2)


def sample_categorical(probabilities: Array, uniform: Array) -> Array:
    """Sample an index along the last axis by inverse transform sampling of `uniform`."""
    cumulative = jnp.cumsum(probabilities, axis=-1)
    # Scale by the total, because rounding can make it smaller than `uniform`.
    return jnp.sum(cumulative < uniform * cumulative[..., -1:], axis=-1)


def sample_uniform(key: Array, shape: tuple[int, ...]) -> Array:
    """Uniform numbers in (0, 1) from a counter that is hashed with each word of the key.

    On a CPU, `jax.random` takes as long as all the matrix products of an update. The hash is
    MurmurHash3's finalizer, which XLA vectorizes and fuses with its consumers.
    """
    bits = jax.lax.iota(jnp.uint32, math.prod(shape)).reshape(shape)
    for word in jax.random.key_data(key)[-2:]:
        bits ^= word
        bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B)
        bits = (bits ^ bits >> 13) * np.uint32(0xC2B2AE35)
        bits ^= bits >> 16
    return ((bits >> 9).astype(jnp.float32) + 0.5) / 2**23
