"""Compare the sampler and the gradient with exact sums over a small RBM's states."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from convolt.models.rbm import machine
from convolt.models.rbm.learning import SamplerConfig, estimate_gradient
from convolt.models.rbm.missing_values import impute_conditional_mean

# Two Bernoulli units, a category of three, and a Gaussian unit that is summed over a fine grid.
UNITS = machine.Units(6, gaussian=(5,), categories=(range(2, 5),))
GRID = np.linspace(-10, 10, 201)
VISIBLE = np.array(
    [
        [a, b, *one_hot, x]
        for a, b, one_hot, x in itertools.product((0, 1), (0, 1), np.eye(3), GRID)
    ],
    np.float32,
)
HIDDEN = np.array(list(itertools.product((0, 1), repeat=3)), np.float32)
RANDOM = np.random.default_rng(0)
WEIGHTS = machine.Weights(
    *(RANDOM.normal(0, 0.6, shape).astype("float32") for shape in [(6, 3), 6, 3, 6])
)
KEY, CHAINS = jax.random.key(0), 20_000


@jax.jit
def compute_log_probabilities(weights):
    """Computed from the definition of the energy, independently of the code under test."""
    coupling, bias, hidden_bias, log_deviation = weights
    std = jnp.exp(log_deviation[5])
    visible_energy = (VISIBLE[:, 5] - bias[5]) ** 2 / (2 * std**2) - VISIBLE[:, :5] @ bias[:5]
    pre_activation = VISIBLE[:, :5] @ coupling[:5] + VISIBLE[:, 5:] / std * coupling[5]
    energy = visible_energy[:, None] - (pre_activation + hidden_bias) @ HIDDEN.T
    return jax.nn.log_softmax(jax.nn.logsumexp(-energy, axis=1))


@pytest.fixture(scope="module")
def exact_probabilities():
    probabilities = np.exp(np.asarray(compute_log_probabilities(WEIGHTS), float))
    return probabilities / probabilities.sum()


def test_free_energy_equals_negative_log_likelihood_up_to_constant():
    energy = jax.jit(machine.compute_free_energy, static_argnums=0)(UNITS, WEIGHTS, VISIBLE)
    assert np.ptp(np.asarray(energy) + np.asarray(compute_log_probabilities(WEIGHTS))) < 1e-3


def test_gibbs_sampler_matches_exact_distribution(exact_probabilities):
    samples = np.asarray(
        machine.run_chains(UNITS, WEIGHTS, np.zeros((CHAINS, 6), "float32"), KEY, 30)
    )

    def get_bin_indices(rows):
        return (rows[:, :5] @ [6, 3, 0, 1, 2] * 3).astype(int) + np.digitize(
            rows[:, 5], [-0.55, 0.55]
        )

    expected = np.bincount(get_bin_indices(VISIBLE), exact_probabilities) * CHAINS
    assert (
        stats.chisquare(np.bincount(get_bin_indices(samples), minlength=36), expected).pvalue
        > 0.001
    )


@pytest.mark.parametrize(
    "config",
    [
        SamplerConfig(1),
        SamplerConfig(30, persistent=False),
        SamplerConfig(1, missing_units=(2, 3, 4, 5)),
    ],
    ids=["PCD", "CD-30", "missing"],
)
def test_estimated_gradient_matches_exact_gradient(exact_probabilities, config):
    row = np.array([1, 0, 0, 0, 1, 1.5], np.float32)
    if config.missing_units:
        row[2:] = np.nan
    matching = np.flatnonzero((np.isclose(VISIBLE, row) | np.isnan(row)).all(axis=1))
    expected = jax.jit(
        jax.grad(lambda w: -jax.nn.logsumexp(compute_log_probabilities(w)[matching]))
    )(WEIGHTS)
    chains = np.random.default_rng(1).choice(VISIBLE, CHAINS, p=exact_probabilities)
    estimate = jax.jit(estimate_gradient, static_argnums=(0, 1))
    gradient, _ = estimate(UNITS, config, WEIGHTS, np.tile(row, (CHAINS, 1)), chains, KEY)
    for actual_part, expected_part in zip(gradient, expected, strict=True):
        np.testing.assert_allclose(actual_part, expected_part, atol=0.06)


@pytest.mark.parametrize(
    ("missing", "missing_units"),
    [((2, 3, 4, 5), (0, 1, 2, 3, 4, 5)), ((2, 3, 4), (1, 2, 3, 4)), ((0, 5), (0, 5))],
)
def test_imputed_values_match_exact_conditional_mean(exact_probabilities, missing, missing_units):
    row = np.array([[1, 0, 0, 0, 1, 1.5]], np.float32)
    row[0, missing] = np.nan
    matching = (np.isclose(VISIBLE, row) | np.isnan(row)).all(axis=1)
    filled = impute_conditional_mean(UNITS, WEIGHTS, row, HIDDEN, KEY, missing_units, chains=2000)
    expected = np.average(VISIBLE[matching], axis=0, weights=exact_probabilities[matching])
    np.testing.assert_allclose(filled[0], expected, atol=0.02)


def test_categorical_groups_of_different_sizes_follow_their_softmax():
    spans = range(9), range(9, 11), range(11, 16), range(16, 19)
    bias = np.random.default_rng(2).normal(size=19).astype("float32")
    weights = machine.Weights(np.zeros((19, 1), "float32"), bias, np.zeros(1), np.zeros(19))
    reconstruct = jax.jit(machine.reconstruct_visible, static_argnums=0)
    arguments = machine.Units(19, categories=spans), weights, np.zeros((CHAINS, 1), "float32")
    expected = np.concatenate([special.softmax(bias[span]) for span in spans])
    np.testing.assert_allclose(reconstruct(*arguments)[0], expected, atol=1e-6)
    np.testing.assert_allclose(reconstruct(*arguments, KEY).mean(0), expected, atol=0.015)


def test_sample_uniform_is_uniform_and_independent():
    draw = jax.jit(machine.sample_uniform, static_argnums=1)
    first, second = (np.asarray(draw(jax.random.key(seed), (50_000,))) for seed in (0, 1))
    assert 0 < first.min() < first.max() < 1
    assert stats.kstest(first, "uniform").pvalue > 0.001
    for other in (second, np.roll(first, 1), np.roll(first, 256)):
        assert stats.chisquare(np.histogram2d(first, other, 16)[0].ravel()).pvalue > 0.001
