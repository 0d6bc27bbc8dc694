"""Detects input drift: unseen categories and values outside the training range."""

from collections import Counter, defaultdict

import numpy as np

from convolt.data.dataset import Array
from convolt.data.io.number_parsing import is_missing
from convolt.data.io.table import Table
from convolt.data.tabular.categories import match_categories
from convolt.data.tabular.feature_selection import read_numeric_column
from convolt.data.tabular.preprocessing import (
    SeriesPreprocessor,
    TablePreprocessor,
    TabularPreprocessor,
    as_table,
)
from convolt.utils.logging import logger

_MAX_LISTED_CATEGORIES = 5


class DriftCounter:
    """Accumulates over all inputs of one call, so that each column is reported once."""

    def __init__(self) -> None:
        self._unseen: dict[str, Counter[str]] = defaultdict(Counter)
        self._out_of_range: dict[tuple[str, float, float], list[Array]] = defaultdict(list)

    def add_inputs(self, inputs: Table | Array, preprocessor: TabularPreprocessor) -> None:
        if isinstance(preprocessor, TablePreprocessor):
            self._add_table(as_table(inputs), preprocessor)
        elif isinstance(preprocessor, SeriesPreprocessor):
            series = preprocessor.read_series(inputs)
            for channel, bounds in enumerate(preprocessor.ranges):
                self._add_values(f"Channel {channel + 1}", series[..., channel], bounds)

    def get_messages(self) -> list[str]:
        messages = []
        for name, counts in self._unseen.items():
            common = counts.most_common(_MAX_LISTED_CATEGORIES)
            examples = ", ".join(f"{value!r} ({count:,})" for value, count in common)
            others = f" and {len(counts) - len(common):,} more" * (len(counts) > len(common))
            messages.append(
                f"Column {name!r} has unseen or rare categories in {counts.total():,} of its "
                f"cells, which are encoded as missing: {examples}{others}."
            )
        for (subject, low, high), chunks in self._out_of_range.items():
            values = np.concatenate(chunks)
            messages.append(
                f"{subject} is far outside the training range [{low:.12g}, {high:.12g}] in "
                f"{len(values):,} of its values (minimum {values.min():.12g}, maximum "
                f"{values.max():.12g}). Check the unit: predictions for them are unreliable."
            )
        return messages

    def log_warnings(self) -> None:
        for message in self.get_messages():
            logger.warning(message)

    def _add_table(self, table: Table, preprocessor: TablePreprocessor) -> None:
        features, binary = preprocessor.features, preprocessor.find_binary_columns()
        columns = preprocessor.match_columns(table, [feature.name for feature in features])
        ranges = preprocessor.ranges or (None,) * len(features)
        for feature, column, bounds in zip(features, columns, ranges, strict=True):
            if feature.categories is None:
                values = read_numeric_column(table, column, feature.name in binary)
                ordinary = values[~np.isin(values, feature.sentinels)]
                self._add_values(f"Column {feature.name!r}", ordinary, bounds)
                continue
            distinct = table.get_distinct_values(column)
            unmatched = distinct[match_categories(distinct, feature.categories) < 0]
            if unseen := {cell for cell in unmatched if not is_missing(cell)}:
                self._unseen[feature.name].update(
                    filter(unseen.__contains__, table.get_text(column))
                )

    def _add_values(self, subject: str, values: Array, bounds: tuple[float, float] | None) -> None:
        if bounds is None:
            return
        low, high = bounds
        width = high - low
        is_far = (values < low - width / 2) | (values > high + width / 2)
        # A larger unit moves values towards 0, which may be near a wide range.
        if min(abs(low), abs(high)) > width / 50 and low * high > 0:
            is_far |= np.abs(values) < min(abs(low), abs(high)) / 10
        if is_far.any():
            self._out_of_range[subject, low, high].append(values[is_far])


def measure_range(values: Array) -> tuple[float, float] | None:
    finite = values[np.isfinite(values)]
    return (float(finite.min()), float(finite.max())) if len(finite) else None
