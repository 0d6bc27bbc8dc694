"""Deterministic subsets of rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convolt.data import ArrayLike
from convolt.data.dataset import Array


@dataclass(frozen=True)
class RowSubset:
    """A lazy view of some rows of an array that may be too large to copy."""

    source: ArrayLike
    rows: NDArray[np.intp]

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.rows), *self.source.shape[1:]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, indices: Any) -> Array:
        return self.source[self.rows[indices]]


def sample_row_indices(row_count: int, max_count: int) -> NDArray[np.intp]:
    """Up to `max_count` sorted indices below `row_count`, drawn with a fixed seed."""
    return np.sort(np.random.default_rng(0).permutation(row_count)[:max_count])
