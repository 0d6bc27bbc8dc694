"""Offset removal and outlier compression, which preserve a column's variance in float32."""

import re
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from convolt.data.dataset import Array

# At this ratio of mean to standard deviation, float32 resolves about 1e-3 standard deviations.
_MAX_OFFSET_RATIO = 1e4
# In median absolute deviations: 13 standard deviations of a normal distribution.
_OUTLIER_DISTANCE = 20
# Outliers are left as they are unless they multiply the standard deviation by more than this.
_MAX_STD_INFLATION = 4
_MAX_OUTLIER_FRACTION = 0.25
_MIN_VALUE_COUNT = 10
_MIN_SENTINEL_FRACTION = 0.005
_MAX_SENTINEL_COUNT = 5
_MIN_POSITIVE_CODE = 9_999_999
_MAX_EXPONENT = 80


@dataclass(frozen=True)
class NumericTransform:
    """An invertible float64 map: compress the tails beyond `limits`, then subtract `offset`.

    A value at distance d beyond a limit moves to `tail_scale * log1p(d / tail_scale)` beyond it.
    """

    offset: float = 0.0
    limits: tuple[float, float] | None = None
    tail_scale: float = 1.0

    @classmethod
    def fit(cls, values: Array, targets: Array | None = None) -> Self | None:
        """The transform that these finite values need, if any. `targets` are a regression's."""
        is_outlier = find_outliers(values)
        if (
            0 < is_outlier.sum() <= _MAX_OUTLIER_FRACTION * len(values)
            and _inflates_std(values, is_outlier)
            and not _has_extreme_targets(targets, is_outlier)
        ):
            inliers = values[~is_outlier]
            limits = float(inliers.min()), float(inliers.max())
            return cls(choose_offset(inliers), limits, float(inliers.std()))
        offset = choose_offset(values)
        return cls(offset) if offset else None

    def to_json(self) -> dict[str, Any]:
        limits = self.limits and list(self.limits)
        return {"offset": self.offset, "limits": limits, "tail_scale": self.tail_scale}

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Self:
        limits = record["limits"]
        return cls(record["offset"], limits and tuple(limits), record["tail_scale"])

    def apply(self, values: Array) -> Array:
        if self.limits is not None:
            clipped = values.clip(*self.limits)
            excess = (values - clipped) / self.tail_scale
            values = clipped + np.sign(excess) * np.log1p(np.abs(excess)) * self.tail_scale
        return values - self.offset

    def invert(self, encoded: Array) -> Array:
        values = encoded.astype(np.float64) + self.offset
        if self.limits is None:
            return values
        clipped = values.clip(*self.limits)
        excess = ((values - clipped) / self.tail_scale).clip(-_MAX_EXPONENT, _MAX_EXPONENT)
        return np.asarray(clipped + np.sign(excess) * np.expm1(np.abs(excess)) * self.tail_scale)

    def describe(self) -> str:
        clauses = [f"offset {self.offset:.15g} is subtracted"] if self.offset else []
        if self.limits is not None:
            low, high = self.limits
            clauses.append(f"outliers beyond [{low:.12g}, {high:.12g}] are log-compressed")
        return "; ".join(clauses)


def choose_offset(values: Array) -> float:
    """The median if float32 would round the variation of `values` away, and otherwise 0."""
    if len(values) and np.ptp(values) and abs(values.mean()) > _MAX_OFFSET_RATIO * values.std():
        return float(np.median(values))
    return 0.0


def find_outliers(values: Array) -> Array:
    """A mask. The scale comes from the distinct values, so no frequent value can distort it."""
    distinct = np.unique(values)
    if len(values) < _MIN_VALUE_COUNT or len(distinct) < 3:
        return np.zeros(len(values), bool)
    median = np.median(distinct)
    deviation = np.median(np.abs(distinct - median))
    return np.asarray(np.abs(values - median) > _OUTLIER_DISTANCE * deviation)


def find_sentinels(values: Array) -> tuple[float, ...]:
    """Repeated values, such as -999, that lie far from all ordinary values."""
    is_outlier = find_outliers(values)
    if not is_outlier.any() or not _inflates_std(values, is_outlier):
        return ()
    inliers = values[~is_outlier]
    candidates, counts = np.unique(values[is_outlier], return_counts=True)
    distances = np.abs(candidates - candidates.clip(inliers.min(), inliers.max()))
    is_frequent = counts >= max(2, _MIN_SENTINEL_FRACTION * len(values))
    sentinels = candidates[is_frequent & (distances > 2 * np.ptp(inliers))]
    return tuple(sentinels.tolist()) if len(sentinels) <= _MAX_SENTINEL_COUNT else ()


def find_missing_value_codes(values: Array) -> tuple[float, ...]:
    """The runs of nines that cannot be measurements, unlike a price of 999 or 9999.99."""
    return tuple(value for value in find_nine_runs(values) if not 0 < value < _MIN_POSITIVE_CODE)


def find_nine_runs(values: Array) -> tuple[float, ...]:
    """Values such as -999 or 9999 that are far from all other values."""
    outliers = np.unique(values[find_outliers(values)]).tolist()
    codes = [value for value in outliers if re.fullmatch(r"-?9{3,}\.(0|9+)", str(value))]
    if not codes:
        return ()
    others = values[~np.isin(values, codes)]
    margin = 2 * np.ptp(others)
    return tuple(
        code for code in codes if not others.min() - margin <= code <= others.max() + margin
    )


def _inflates_std(values: Array, is_outlier: Array) -> bool:
    return bool(0 < _MAX_STD_INFLATION * values[~is_outlier].std() < values.std())


def _has_extreme_targets(targets: Array | None, is_outlier: Array) -> bool:
    """Outliers with extreme targets are measurements, which a regression needs on their scale."""
    if targets is None:
        return False
    ordinary = targets[~is_outlier]
    return bool(np.mean((targets[is_outlier] - ordinary.mean()) ** 2) > 9 * ordinary.var())
