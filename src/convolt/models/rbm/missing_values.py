"""Infer a row's missing values (NaN) from its observed values.

Gibbs chains mix slowly between modes, and from the column means they would converge to the largest.
So each chain starts at one of the `exemplars`, the hidden probabilities of some training rows,
sampled in proportion to the likelihood of the observed values. Exact marginalization is less
accurate, because training leaves spurious modes where its chains never went. `missing_units` lists
the indices of the units that can be missing.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from convolt.models.rbm import machine
from convolt.models.rbm.machine import Units, Weights

_MAX_BATCH_EXEMPLARS = 256
_SAMPLING_STEPS = 8


@partial(jax.jit, static_argnames="units")
def compute_exemplars(units: Units, weights: Weights, visible: Array) -> Array:
    return machine.compute_hidden_probabilities(units, weights, jnp.nan_to_num(visible))


@partial(jax.jit, static_argnames=("units", "steps"))
def impute_mean_field(
    units: Units, weights: Weights, visible: Array, exemplars: Array, steps: int = 20
) -> Array:
    """`visible` with each NaN replaced by its deterministic mean-field estimate."""
    missing = jnp.isnan(visible)

    def update_estimate(_: int, current: Array) -> Array:
        hidden = machine.compute_hidden_probabilities(units, weights, current)
        return jnp.where(missing, machine.reconstruct_visible(units, weights, hidden), current)

    means, probabilities = _compute_responsibilities(units, weights, visible, exemplars)
    start = jnp.where(missing, probabilities @ means, visible)
    imputed: Array = jax.lax.fori_loop(0, steps, update_estimate, start)
    return imputed


def sample_missing(
    units: Units, weights: Weights, batch: Array, key: Array, missing_units: tuple[int, ...]
) -> Array:
    """A training batch with each NaN replaced by a sample. Its own rows are the exemplars."""
    exemplars = compute_exemplars(units, weights, batch[:_MAX_BATCH_EXEMPLARS])
    conditional = _ConditionalRbm(units, weights, batch, exemplars, missing_units)
    return conditional.fill_rows(conditional.run_chains(key, 1, _SAMPLING_STEPS)[0])


@partial(jax.jit, static_argnames=("units", "missing_units", "chains", "steps"))
def impute_conditional_mean(
    units: Units,
    weights: Weights,
    visible: Array,
    exemplars: Array,
    key: Array,
    missing_units: tuple[int, ...],
    chains: int = 16,
    steps: int = 15,
) -> Array:
    """`visible` with each NaN replaced by a Monte Carlo estimate of its conditional mean."""
    conditional = _ConditionalRbm(units, weights, visible, exemplars, missing_units)

    def run_step(carry: tuple[Array, Array], keys: Array) -> tuple[tuple[Array, Array], None]:
        current, total = carry
        hidden = machine.sample_hidden(*conditional.distribution, current, keys[0])
        samples = machine.reconstruct_visible(*conditional.distribution, hidden, keys[1])
        # Rao-Blackwellization: averaging the means given h has less variance than the samples.
        total += machine.reconstruct_visible(*conditional.distribution, hidden).mean(0)
        return (jnp.where(conditional.missing, samples, current), total), None

    burn_in_key, steps_key = jax.random.split(key)
    carry = conditional.run_chains(burn_in_key, chains, steps), jnp.zeros(conditional.missing.shape)
    (_, total), _ = jax.lax.scan(run_step, carry, jax.random.split(steps_key, (steps, 2)))
    return conditional.fill_rows(total / steps)


class _ConditionalRbm:
    """The RBM over `missing_units`. The other units only offset each row's hidden biases."""

    def __init__(
        self,
        units: Units,
        weights: Weights,
        visible: Array,
        exemplars: Array,
        missing_units: tuple[int, ...],
    ) -> None:
        indices = np.array(missing_units)
        coupling, visible_bias, _, log_deviation = weights
        bias = machine.compute_hidden_logits(units, weights, visible.at[:, indices].set(0))
        reduced_weights = Weights(
            coupling[indices], visible_bias[indices], bias, log_deviation[indices]
        )
        self.distribution = units.select_subset(missing_units), reduced_weights
        self.missing = jnp.isnan(visible[:, indices])
        self._visible, self._indices = visible, indices
        self._means, self._responsibilities = _compute_responsibilities(
            units, weights, visible, exemplars
        )

    def run_chains(self, key: Array, chains: int, steps: int) -> Array:
        """The chains' final states, of shape (chains, rows, missing units)."""
        start_key, steps_key = jax.random.split(key)
        uniform = machine.sample_uniform(start_key, (chains, len(self._visible), 1))
        choices = machine.sample_categorical(self._responsibilities, uniform)
        start = self._merge_observed(self._means[:, self._indices][choices])
        return machine.run_gibbs(*self.distribution, start, steps_key, steps, self.missing)

    def fill_rows(self, estimates: Array) -> Array:
        return self._visible.at[:, self._indices].set(self._merge_observed(estimates))

    def _merge_observed(self, estimates: Array) -> Array:
        return jnp.where(self.missing, estimates, self._visible[:, self._indices])


def _compute_responsibilities(
    units: Units, weights: Weights, visible: Array, exemplars: Array
) -> tuple[Array, Array]:
    """Each exemplar's reconstruction, and its posterior probability for each observed row.

    The likelihood treats the one-hot units of a categorical column as independent.
    """
    means = machine.reconstruct_visible(units, weights, exemplars)
    probability, precision = means.clip(1e-6, 1 - 1e-6), machine.compute_std(units, weights) ** -2
    slope = jnp.where(units.is_gaussian, means * precision, jax.scipy.special.logit(probability))
    offset = jnp.where(units.is_gaussian, -(means**2) * precision / 2, jnp.log1p(-probability))
    log_likelihood = jnp.nan_to_num(visible) @ slope.T + ~jnp.isnan(visible) @ offset.T
    return means, jax.nn.softmax(jnp.nan_to_num(log_likelihood))  # An outlier can overflow.
