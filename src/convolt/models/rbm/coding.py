"""Encode the columns of a matrix as visible units, and decode them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convolt.models.rbm.machine import Units

UNIT_TYPES = ("bernoulli", "gaussian", "categorical")
Matrix = NDArray[np.floating[Any]]


class Coding:
    """One unit per Bernoulli or Gaussian column, then the one-hot categorical columns.

    Gaussian columns are standardized. NaN and unknown categories are encoded as NaN.
    """

    def __init__(self, values: Matrix, visible: str | Sequence[str]) -> None:
        self.kinds = np.array(_resolve_unit_types(values, visible))
        self._plain = np.flatnonzero(self.kinds != "categorical")
        self.categories = {
            int(column): np.unique(values[~np.isnan(values[:, column]), column])
            for column in np.flatnonzero(self.kinds == "categorical")
        }
        ends = len(self._plain) + np.cumsum([0, *map(len, self.categories.values())])
        gaussian = np.flatnonzero(self.kinds[self._plain] == "gaussian")
        spans = tuple(map(range, ends[:-1].tolist(), ends[1:].tolist(), strict=True))
        self.units = Units(int(ends[-1]), tuple(gaussian.tolist()), spans)

        self._mean, self._spread = np.zeros(len(self._plain)), np.ones(len(self._plain))
        gaussian_values = values[:, self._plain[gaussian]].astype(float)
        self._mean[gaussian] = np.nanmean(gaussian_values, axis=0)
        std = np.nanstd(gaussian_values, axis=0)
        self._spread[gaussian] = np.where(std > 1e-12 * np.abs(self._mean[gaussian]), std, 1)

    def check_bernoulli_range(self, values: Matrix) -> None:
        outside = (np.fmin.reduce(values) < -1e-6) | (np.fmax.reduce(values) > 1 + 1e-6)
        for column in np.flatnonzero(outside & (self.kinds == "bernoulli")):
            raise ValueError(
                f"Column {column} has Bernoulli units, but values outside 0 to 1. Scale it, or "
                "fit with visible='gaussian'."
            )

    def find_missing_units(self, values: Matrix) -> tuple[int, ...]:
        """The indices of the units that are missing in any row."""
        has_missing = np.isnan(values.min(axis=0))
        for column, categories in self.categories.items():
            has_missing[column] = not np.isin(values[:, column], categories).all()
        sizes = [len(span) for span in self.units.categories]
        columns = [*self._plain, *np.repeat(list(self.categories), sizes)]
        return tuple(np.flatnonzero(has_missing[columns]).tolist())

    def encode(self, values: Matrix) -> NDArray[np.float32]:
        if not self.units.gaussian and not self.categories:
            return values.astype(np.float32, copy=False)
        blocks = [(values[:, self._plain] - self._mean) / self._spread]
        for column, categories in self.categories.items():
            one_hot = values[:, [column]] == categories
            blocks.append(np.where(one_hot.any(axis=1, keepdims=True), one_hot, np.nan))
        return np.hstack(blocks, dtype=np.float32)

    def decode(self, visible: Any) -> NDArray[np.float64]:
        """The columns in their original scale. A categorical column gets its argmax category."""
        visible = np.asarray(visible)
        values = np.empty((len(visible), len(self.kinds)))
        values[:, self._plain] = visible[:, : len(self._plain)] * self._spread + self._mean
        for column, span in zip(self.categories, self.units.categories, strict=True):
            values[:, column] = self.categories[column][visible[:, span].argmax(axis=1)]
        return values


def _resolve_unit_types(values: Matrix, visible: str | Sequence[str]) -> list[str]:
    low, high = np.fmin.reduce(values), np.fmax.reduce(values)
    for column in np.flatnonzero(np.isnan(low)):
        raise ValueError(f"Column {column} has no observed values: all are NaN.")
    if isinstance(visible, str) and visible == "auto":
        visible = "bernoulli" if low.min() >= -1e-6 and high.max() <= 1 + 1e-6 else "gaussian"
    kinds = [visible] * len(low) if isinstance(visible, str) else list(visible)
    if len(kinds) != len(low) or not set(kinds) <= set(UNIT_TYPES):
        raise ValueError(
            f"visible must be 'auto', one of {UNIT_TYPES}, or one of those for each of the "
            f"{len(low)} columns, not {visible!r}."
        )
    return kinds
