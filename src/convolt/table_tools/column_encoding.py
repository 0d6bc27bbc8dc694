"""Encode a table's columns as numbers for a generative model, and format its outputs as cells."""

import re
from dataclasses import dataclass

import numpy as np

from convolt.data.dataset import Array
from convolt.data.io.table import Table
from convolt.data.raw_dataset import get_class_indices
from convolt.data.tabular.categories import is_code_column
from convolt.data.tabular.feature_selection import Feature

_MAX_DECIMALS = 12
_AFFIXES = re.compile(r"([$€£¥]?).*?( ?[%$€£¥])?", re.DOTALL)


@dataclass(frozen=True)
class EncodedColumn:
    """`values` holds numbers or indices into `categories`, with NaN for missing values."""

    name: str
    values: Array
    categories: tuple[str, ...] | None = None
    template: str = "{}"
    decimal_separator: str = "."

    @classmethod
    def from_table(cls, table: Table, name: str) -> EncodedColumn:
        text, missing = table.get_text(name), table.get_missing_mask(name)
        if not table.is_numeric(name) or is_code_column(table, name):
            feature = Feature.fit_categorical(table, name, np.arange(len(table)), is_code=False)
            categories = feature.categories or ()
            indices = get_class_indices(table.get_labels(name), categories)
            return cls(name, np.where(indices < 0, np.nan, indices), categories)
        values = table.get_numbers(name)
        distinct, first = np.unique(values[~missing], return_index=True)
        if len(distinct) <= 2:  # A binary column is categorical: it has no intermediate values.
            indices = np.where(missing, np.nan, np.searchsorted(distinct, values))
            return cls(name, indices, tuple(text[~missing][first]))
        affixes = _AFFIXES.fullmatch(text[~missing][0])
        assert affixes is not None
        template = affixes[1] + "{}" + (affixes[2] or "")
        return cls(name, values, None, template, table.decimal_separator or ".")

    @property
    def unit_type(self) -> str:
        return "gaussian" if self.categories is None else "categorical"

    def round_values(self, values: Array) -> Array:
        """Clip to the column's range, and round to its number of decimals."""
        observed = self.values[~np.isnan(self.values)]
        values = values.clip(observed.min(), observed.max())
        for decimals in range(_MAX_DECIMALS):
            if np.allclose(observed.round(decimals), observed, rtol=1e-13, atol=0):
                return np.asarray(values.round(decimals) + 0.0)
        return values

    def format_cells(self, values: Array) -> list[str]:
        if self.categories is not None:
            return [self.categories[int(value)] for value in values]
        digits = (
            np.format_float_positional(value, trim="-") for value in self.round_values(values)
        )
        return [self.template.format(text.replace(".", self.decimal_separator)) for text in digits]
