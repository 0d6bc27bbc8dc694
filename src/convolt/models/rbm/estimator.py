"""`convolt.RBM`, the scikit-learn estimator."""

import math
from collections.abc import Callable, Iterator, Sequence
from numbers import Integral, Real
from typing import Any, Self

import jax
import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import expit
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import check_array, check_random_state, check_scalar
from sklearn.utils.validation import check_is_fitted, validate_data

from convolt.models.rbm import machine
from convolt.models.rbm.coding import Coding, Matrix
from convolt.models.rbm.learning import (
    SamplerConfig,
    build_decay_schedule,
    get_default_epochs,
    initialize_state,
    train_on_batches,
)
from convolt.models.rbm.missing_values import (
    compute_exemplars,
    impute_conditional_mean,
    impute_mean_field,
)

_EXEMPLAR_COUNT = 1024
_CHUNK_SIZE = 256


class RBM(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """A restricted Boltzmann machine with binary hidden units. NaN in the input means missing.

    Parameters
    ----------
    n_components : the number of hidden units.
    visible : "bernoulli" (values from 0 to 1), "gaussian" (in any units) or "categorical" (any
        numbers as codes), or a list with one of these for each column. "auto" is Bernoulli if all
        values lie from 0 to 1, and Gaussian otherwise.
    learning_rate : Adam's learning rate. `fit` decays it to zero in the second half of training.
    batch_size : rows per update, and the number of Gibbs chains.
    n_iter : the number of epochs. By default 10, or enough for 2,000 updates if that is more.
    k : Gibbs steps per update.
    persistent : whether chains persist between updates (PCD) or start at the data (CD-k).
    random_state : a seed, or a `numpy.random.RandomState`.
    """

    def __init__(
        self,
        n_components: int = 256,
        *,
        visible: str | Sequence[str] = "auto",
        learning_rate: float = 0.003,
        batch_size: int = 64,
        n_iter: int | None = None,
        k: int = 1,
        persistent: bool = True,
        random_state: Any = None,
    ) -> None:
        self.n_components = n_components
        self.visible = visible
        self.learning_rate = learning_rate
        self.batch_size = batch_size
        self.n_iter = n_iter
        self.k = k
        self.persistent = persistent
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: Any = None) -> Self:
        """Initialize the weights and train on `X`."""
        values = self._initialize(X)
        self.n_iter_ = self.n_iter or get_default_epochs(len(values), self.batch_size)
        random = np.random.default_rng(self._seed)
        order = np.concatenate([random.permutation(len(values)) for _ in range(self.n_iter_)])
        steps = math.ceil(len(order) / self.batch_size)
        learning_rates = build_decay_schedule(self.learning_rate, steps)
        return self._train(values, order, learning_rates, self._coding.find_missing_units(values))

    def partial_fit(self, X: ArrayLike, y: Any = None) -> Self:
        """Train for one epoch on `X`. The first call fixes the columns' scales and categories."""
        values = self._validate_fitted_input(X) if hasattr(self, "_state") else self._initialize(X)
        learning_rates = np.full(math.ceil(len(values) / self.batch_size), self.learning_rate)
        missing_units = self._all_units if self._coding.find_missing_units(values) else ()
        return self._train(values, np.arange(len(values)), learning_rates, missing_units)

    def transform(self, X: ArrayLike) -> Matrix:
        """The activation probability of each hidden unit."""
        values = self._validate_fitted_input(X)
        return np.asarray(
            expit(self._map_chunks(values, machine.compute_hidden_logits)), values.dtype
        )

    def inverse_transform(self, X: ArrayLike) -> Matrix:
        """Each column's mean given the hidden units `X`, or its mode if it is categorical."""
        check_is_fitted(self)
        hidden = check_array(X, dtype=np.float32)
        if hidden.shape[1] != self._n_features_out:
            raise ValueError(f"X has {hidden.shape[1]} columns for {self._n_features_out} units.")
        return self._coding.decode(machine.reconstruct_visible(*self._distribution, hidden))

    def score_samples(self, X: ArrayLike) -> Matrix:
        """Each row's unnormalized log-likelihood: the negative free energy."""
        return -self._map_chunks(
            self._validate_fitted_input(X), machine.compute_free_energy
        ).astype(float)

    def sample(
        self,
        n_samples: int = 1,
        *,
        steps: int = 200,
        start: ArrayLike | None = None,
        random_state: Any = None,
    ) -> Matrix:
        """Sample rows, each from its own chain of `steps` Gibbs steps.

        The chains start at the final states of training, or cyclically at the rows of `start`.
        """
        check_is_fitted(self)
        check_scalar(n_samples, "n_samples", Integral, min_val=1)
        check_scalar(steps, "steps", Integral, min_val=1)
        starts: Any = self._state.chains
        if start is not None:
            starts = impute_mean_field(
                *self._distribution,
                self._coding.encode(self._validate_fitted_input(start)),
                self._exemplars,
            )
        starts = np.resize(starts, (n_samples, self._coding.units.count))
        seed = _draw_seed(self.random_state if random_state is None else random_state)
        samples = machine.run_chains(*self._distribution, starts, jax.random.key(seed), steps)
        return self._coding.decode(samples)

    def impute(self, X: ArrayLike) -> Matrix:
        """A copy of `X` with each NaN replaced by its conditional mean, or mode if categorical."""
        values = self._validate_fitted_input(X).copy()
        incomplete = np.flatnonzero(np.isnan(values).any(axis=1))
        has_several_chunks = len(incomplete) > _CHUNK_SIZE
        missing_units = (
            self._coding.find_missing_units(values) if has_several_chunks else self._all_units
        )
        for index, (chunk, visible) in enumerate(self._iterate_chunks(values[incomplete])):
            rows = incomplete[chunk]
            key = jax.random.fold_in(jax.random.key(self._seed), index)
            means = impute_conditional_mean(
                *self._distribution, visible, self._exemplars, key, missing_units
            )
            estimates = self._coding.decode(means)[: len(rows)]
            values[rows] = np.where(np.isnan(values[rows]), estimates, values[rows])
        return values

    @property
    def components_(self) -> Matrix:
        """The weight matrix, of shape (hidden units, visible units)."""
        return np.asarray(self._state.weights.coupling).T

    @property
    def intercept_hidden_(self) -> Matrix:
        return np.asarray(self._state.weights.hidden_bias)

    @property
    def intercept_visible_(self) -> Matrix:
        return np.asarray(self._state.weights.visible_bias)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    @property
    def _distribution(self) -> tuple[machine.Units, machine.Weights]:
        return self._coding.units, self._state.weights

    @property
    def _exemplars(self) -> Matrix:
        return np.resize(self._recent, (_EXEMPLAR_COUNT, self._n_features_out))

    @property
    def _all_units(self) -> tuple[int, ...]:
        """The `missing_units` for small inputs, because each distinct value is recompiled."""
        return tuple(range(self._coding.units.count))

    def _initialize(self, X: ArrayLike) -> Matrix:
        for name in ("n_components", "batch_size", "k"):
            check_scalar(getattr(self, name), name, Integral, min_val=1)
        if self.n_iter is not None:
            check_scalar(self.n_iter, "n_iter", Integral, min_val=1)
        check_scalar(
            self.learning_rate, "learning_rate", Real, min_val=0, include_boundaries="neither"
        )
        values = self._validate_input(X, reset=True)
        self._coding, self._seed = Coding(values, self.visible), _draw_seed(self.random_state)
        self._coding.check_bernoulli_range(values)
        subsample = self._coding.encode(values[:: 1 + len(values) // 4096])
        sizes = self.n_components, self.batch_size
        self._state = initialize_state(self._coding.units, subsample, *sizes, self._seed)
        self._recent = np.empty((0, self.n_components), np.float32)
        self._n_features_out = self.n_components
        return values

    def _validate_fitted_input(self, X: ArrayLike) -> Matrix:
        check_is_fitted(self)
        return self._validate_input(X, reset=False)

    def _validate_input(self, X: ArrayLike, reset: bool) -> Matrix:
        types = [np.float64, np.float32]
        values: Matrix = validate_data(
            self, X, reset=reset, dtype=types, ensure_all_finite="allow-nan"
        )
        return values

    def _train(
        self,
        values: Matrix,
        order: NDArray[np.intp],
        learning_rates: Matrix,
        missing_units: tuple[int, ...],
    ) -> Self:
        coding = self._coding
        config = SamplerConfig(self.k, bool(self.persistent), missing_units)
        state = train_on_batches(
            coding.units,
            config,
            self._state,
            lambda rows: coding.encode(values[rows]),
            order,
            learning_rates,
            self._seed,
        )
        if not np.isfinite(np.asarray(state.weights.coupling)).all():
            raise ValueError("Training diverged. Try a lower learning_rate.")
        self._state = state
        self._update_exemplars(values, len(learning_rates))
        return self

    def _update_exemplars(self, values: Matrix, update_count: int) -> None:
        """Keep one row per update, so that a short `partial_fit` cannot evict other clusters."""
        random = np.random.default_rng((self._seed, int(self._state.step)))
        rows = np.resize(random.permutation(len(values)), min(update_count, _EXEMPLAR_COUNT))
        latest = [
            compute_exemplars(*self._distribution, visible)
            for _, visible in self._iterate_chunks(values[rows])
        ]
        self._recent = np.vstack([self._recent, np.vstack(latest)[: len(rows)]])[-_EXEMPLAR_COUNT:]

    def _map_chunks(self, values: Matrix, function: Callable[..., jax.Array]) -> Matrix:
        results, compiled = [], jax.jit(function, static_argnums=0)
        for _, visible in self._iterate_chunks(values):
            if np.isnan(visible).any():
                visible = impute_mean_field(*self._distribution, visible, self._exemplars)
            results.append(np.asarray(compiled(*self._distribution, visible)))
        return np.concatenate(results)[: len(values)]

    def _iterate_chunks(self, values: Matrix) -> Iterator[tuple[slice, Any]]:
        """Yield row slices with their visible units. The last chunk is padded with repeated rows.

        A fixed shape is compiled once, and makes a row's result independent of the row count.
        """
        shape = _CHUNK_SIZE, self._coding.units.count
        for start in range(0, len(values), _CHUNK_SIZE):
            chunk = slice(start, start + _CHUNK_SIZE)
            yield chunk, np.resize(self._coding.encode(values[chunk]), shape)


def _draw_seed(random_state: Any) -> int:
    return int(check_random_state(random_state).randint(2**31 - 1))
