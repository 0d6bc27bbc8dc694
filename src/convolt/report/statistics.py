"""Confidence intervals and principal component analysis (PCA)."""

import math

import numpy as np

from convolt.report.page import Array

_Z = 1.959964  # 95% of a normal distribution lies within this many standard deviations.


def compute_wilson_interval(proportion: float, count: int) -> tuple[float, float]:
    """The 95% Wilson score interval of a proportion of `count` trials, valid near 0 and 1."""
    centre = proportion + _Z**2 / (2 * count)
    margin = _Z * math.sqrt(proportion * (1 - proportion) / count + _Z**2 / (4 * count**2))
    scale = 1 + _Z**2 / count
    return max(0.0, (centre - margin) / scale), min(1.0, (centre + margin) / scale)


def compute_mean_interval(values: Array) -> tuple[float, float]:
    """The 95% confidence interval of the mean of non-negative values."""
    margin = _Z * float(values.std()) / math.sqrt(max(1, len(values) - 1))
    return max(0.0, float(values.mean()) - margin), float(values.mean()) + margin


def compute_principal_axes(rows: Array, count: int) -> tuple[Array, Array]:
    """The mean of `rows`, and up to `count` principal axes as the rows of a matrix."""
    mean = rows.mean(axis=0)
    return mean, np.linalg.svd(rows - mean, full_matrices=False).Vh[:count]
