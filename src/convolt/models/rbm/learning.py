"""Contrastive divergence (CD-k) and its persistent variant (PCD), optimized with Adam."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from convolt.models.rbm.machine import Units, Weights, compute_free_energy, run_gibbs
from convolt.models.rbm.missing_values import sample_missing

_VALUES_PER_CALL = 2**21
_MAX_STEPS_PER_CALL = 256
# Without a bound, the std of a column with few distinct values collapses to zero.
_MIN_LOG_STD = -2.5


@dataclass(frozen=True)
class SamplerConfig:
    """`k` Gibbs steps per update, from the batch or, if `persistent`, from the previous chains."""

    k: int = 1
    persistent: bool = True
    missing_units: tuple[int, ...] = ()  # indices of the units that can be NaN


class State(NamedTuple):
    weights: Weights
    mean_gradient: Weights
    mean_square: Weights
    chains: Array
    step: Array


def initialize_state(
    units: Units, rows: NDArray[Any], hidden_count: int, chain_count: int, seed: int
) -> State:
    """Small random weights, and visible biases that reproduce the units' means in `rows`."""
    random = np.random.default_rng(seed)
    mean = (np.nansum(rows, axis=0) + 0.5) / (np.sum(~np.isnan(rows), axis=0) + 1)
    probability = mean.clip(1e-3, 1 - 1e-3)
    bias = np.where(units.is_gaussian, 0, np.log(probability / (1 - probability)))
    for category in units.categories:
        bias[category] = np.log(probability[category])
    coupling = random.normal(0, 0.01, (units.count, hidden_count))
    arrays = coupling, bias, np.zeros(hidden_count), np.zeros(units.count)
    weights = Weights(*(np.asarray(array, np.float32) for array in arrays))  # type: ignore[arg-type]
    zeros = jax.tree.map(np.zeros_like, weights)
    starts = np.nan_to_num(rows[random.integers(len(rows), size=chain_count)]).astype(np.float32)
    state: State = jax.device_put(State(weights, zeros, zeros, starts, np.int32(0)))  # type: ignore[arg-type]
    return state


def estimate_gradient(
    units: Units, config: SamplerConfig, weights: Weights, batch: Array, chains: Array, key: Array
) -> tuple[Weights, Array]:
    """Estimate the gradient of the mean -log p(batch). Also return the chains' new states.

    It is the free energy's gradient on the data minus its expectation under the model, which the
    chains approximate. Missing values are marginalized by sampling them given the rest of the row.
    """
    fill_key, chain_key = jax.random.split(key)
    if config.missing_units:
        batch = sample_missing(units, weights, batch, fill_key, config.missing_units)
    chains = run_gibbs(units, weights, chains if config.persistent else batch, chain_key, config.k)

    def compute_energy_difference(weights: Weights) -> Array:
        energy = partial(compute_free_energy, units, weights)
        return energy(batch).mean() - energy(chains).mean()

    return jax.grad(compute_energy_difference)(weights), chains


def train_on_batches(
    units: Units,
    config: SamplerConfig,
    state: State,
    fetch_rows: Callable[[NDArray[np.intp]], NDArray[Any]],
    order: NDArray[np.intp],
    learning_rates: NDArray[Any],
    seed: int,
) -> State:
    """Run one update per learning rate, on batches of the row indices in `order`."""
    batch_size = len(state.chains)
    steps = max(1, min(_MAX_STEPS_PER_CALL, _VALUES_PER_CALL // (batch_size * units.count)))
    # Every call has the same shapes, so that one compilation serves data of any length.
    batches = np.resize(order, (len(learning_rates), batch_size))
    for start in range(0, len(learning_rates), steps):
        rows = batches[start : start + steps]
        values = fetch_rows(rows.ravel()).reshape(len(rows), batch_size, units.count)
        if len(rows) < steps:
            values = np.pad(values, [(0, steps - len(rows)), (0, 0), (0, 0)])
        call_rates = np.resize(learning_rates[start : start + steps], steps).astype(np.float32)
        # Fetching overlaps with the previous call. Blocking here bounds the queued batches.
        state.step.block_until_ready()
        state = _run_updates(units, config, state, values, call_rates, len(rows), np.uint32(seed))
    return state


def get_default_epochs(row_count: int, batch_size: int) -> int:
    """Ten epochs, or enough for 2,000 updates if that is more."""
    return max(10, math.ceil(2000 * batch_size / row_count))


def build_decay_schedule(peak: float, steps: int) -> NDArray[np.float64]:
    """A constant rate, then linear decay to zero so that the chains reach equilibrium."""
    return peak * np.minimum(1, 2 * (1 - np.arange(steps) / steps))


@partial(jax.jit, static_argnames=("units", "config"))
def _run_updates(
    units: Units,
    config: SamplerConfig,
    state: State,
    batches: Array,
    learning_rates: Array,
    count: int,
    seed: int,
) -> State:
    def apply_update(index: int, state: State) -> State:
        key = jax.random.fold_in(jax.random.key(seed), state.step)
        batch = batches[index]
        gradient, chains = estimate_gradient(units, config, state.weights, batch, state.chains, key)
        step = state.step + 1
        mean = jax.tree.map(lambda old, new: 0.9 * old + 0.1 * new, state.mean_gradient, gradient)
        square = jax.tree.map(
            lambda old, new: 0.99 * old + 0.01 * new**2, state.mean_square, gradient
        )
        rate = learning_rates[index] * jnp.sqrt(1 - 0.99**step) / (1 - 0.9**step)
        weights = jax.tree.map(
            lambda weight, mean, square: weight - rate * mean * jax.lax.rsqrt(square + 1e-8),
            state.weights,
            mean,
            square,
        )
        log_std = jnp.maximum(weights.log_deviation, _MIN_LOG_STD)
        return State(weights._replace(log_deviation=log_std), mean, square, chains, step)

    learned: State = jax.lax.fori_loop(0, count, apply_update, state)
    return learned
