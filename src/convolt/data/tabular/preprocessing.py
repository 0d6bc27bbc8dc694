"""The preprocessors of tables and series, shared by training and prediction."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, ClassVar, Self

import numpy as np

from convolt.data.dataset import Array
from convolt.data.io.table import SYNTHETIC_COLUMN, Table
from convolt.data.tabular.feature_selection import Feature, omit_unset
from convolt.data.tabular.numeric_transform import NumericTransform
from convolt.errors import ConvoltError
from convolt.utils.text import format_name_list


@dataclass(frozen=True, kw_only=True)
class TabularPreprocessor:
    """Inputs keep their units: the model standardizes them with `mean` and `std`.

    `header` is all columns of the training table, by which a table with no header is matched.
    A regression model outputs the target minus `target_offset`. A target among `target_sentinels`
    is missing. `ranges` has the minimum and maximum of each numeric column or channel, as read.
    """

    kind: ClassVar[str]

    header: tuple[str, ...] = ()
    target: str | None = None
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    target_offset: float = 0.0
    target_sentinels: tuple[float, ...] = ()
    ranges: tuple[tuple[float, float] | None, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    def encode(self, inputs: Table | Array) -> Array:
        """The inputs as float32, a row for each sample."""
        raise NotImplementedError

    def decode(self, encoded: Array) -> Array:
        """Reconstructed inputs in the data's units: float64 if there is a transform to invert."""
        if not (transforms := self._get_transforms()):
            return encoded
        decoded = encoded.astype(np.float64)
        for index, transform in transforms.items():
            decoded[..., index] = transform.invert(decoded[..., index])
        return decoded

    def _get_transforms(self) -> dict[int, NumericTransform]:
        """By index along the last axis of the encoded inputs."""
        raise NotImplementedError

    def fit_statistics(self, inputs: Array) -> Self:
        """A copy with the per-feature `mean` and `std` of the encoded training `inputs`."""
        values = inputs.reshape(-1, inputs.shape[-1])
        mean, std = values.mean(axis=0, dtype=float), values.std(axis=0, dtype=float)
        # Standardising a rare indicator would inflate it.
        binary = ((values == 0) | (values == 1)).all(axis=0)
        std = np.where(std > 1e-7 * np.abs(mean), std, np.abs(mean))
        std[binary | (std == 0)] = 1
        return replace(self, mean=tuple(mean.tolist()), std=tuple(std.tolist()))

    def to_json(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "header": list(self.header),
            "target": self.target,
            "mean": list(self.mean),
            "spread": list(self.std),
            **omit_unset(
                target_offset=self.target_offset,
                target_sentinels=list(self.target_sentinels),
                ranges=[bounds and list(bounds) for bounds in self.ranges],
            ),
        }

    def _with_shared_fields(self, record: dict[str, Any]) -> Self:
        return replace(
            self,
            header=tuple(record["header"]),
            target=record["target"],
            mean=tuple(record["mean"]),
            std=tuple(record["spread"]),
            target_offset=record.get("target_offset", 0.0),
            target_sentinels=tuple(record.get("target_sentinels", ())),
            ranges=tuple(bounds and tuple(bounds) for bounds in record.get("ranges", ())),
        )

    def match_columns(self, table: Table, names: Sequence[str]) -> list[str]:
        """The table's columns for the training columns `names`: by name, or else by position."""
        has_names = table.has_header and not all(name.isdecimal() for name in self.header)
        if has_names:
            if missing_names := [name for name in names if not table.find_column(name)]:
                raise ConvoltError(
                    f"{table.name} lacks columns that the model was trained on: "
                    f"{format_name_list(missing_names)}. "
                    f"It has {format_name_list(table.columns, 20)}."
                )
            return [str(table.find_column(name)) for name in names]
        present = [name for name in table.columns if name != SYNTHETIC_COLUMN]
        without_target = [name for name in self.header if name != self.target]
        for order in (self.header, without_target, names):
            if len(order) == len(present) and set(names) <= set(order):
                indices = dict(zip(order, present, strict=True))
                return [indices[name] for name in names]
        raise ConvoltError(
            f"{table.name} has {len(table.columns)} columns and no names to match them by. "
            f"Expected {len(without_target)} as in training, not counting a target."
        )


@dataclass(frozen=True, kw_only=True)
class TablePreprocessor(TabularPreprocessor):
    kind: ClassVar[str] = "table"

    features: tuple[Feature, ...]

    @property
    def shape(self) -> tuple[int]:
        return (sum(feature.width for feature in self.features),)

    @property
    def column_slices(self) -> dict[str, slice]:
        """The slice of the encoded input that each column occupies."""
        ends = accumulate(feature.width for feature in self.features)
        pairs = zip(self.features, ends, strict=True)
        return {feature.name: slice(end - feature.width, end) for feature, end in pairs}

    def encode(self, inputs: Table | Array) -> Array:
        table = as_table(inputs)
        columns = self.match_columns(table, [feature.name for feature in self.features])
        binary = self.find_binary_columns()
        pairs = zip(self.features, columns, strict=True)
        blocks = [feature.encode(table, name, feature.name in binary) for feature, name in pairs]
        return np.hstack(blocks, dtype=np.float32)

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {"features": [feature.to_json() for feature in self.features]}

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Self:
        features = tuple(map(Feature.from_json, record["features"]))
        return cls(features=features)._with_shared_fields(record)

    def find_binary_columns(self) -> set[str]:
        """The columns with only 0 and 1 in training, for which `fit_statistics` set `std` to 1."""
        starts = {name: span.start for name, span in self.column_slices.items() if self.mean}
        return {
            name
            for name, start in starts.items()
            if self.std[start] == 1 and 0 <= self.mean[start] <= 1
        }

    def _get_transforms(self) -> dict[int, NumericTransform]:
        pairs = zip(self.features, self.column_slices.values(), strict=True)
        return {span.start: feature.transform for feature, span in pairs if feature.transform}


@dataclass(frozen=True, kw_only=True)
class SeriesPreprocessor(TabularPreprocessor):
    """Series of `steps` by `channels`; from a table, one step in each of `columns`."""

    kind: ClassVar[str] = "series"

    steps: int
    channels: int
    columns: tuple[str, ...] = ()
    transforms: tuple[NumericTransform | None, ...] = ()  # by channel

    @property
    def shape(self) -> tuple[int, int]:
        return self.steps, self.channels

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {
            "steps": self.steps,
            "channels": self.channels,
            "columns": list(self.columns),
            **omit_unset(transforms=[entry and entry.to_json() for entry in self.transforms]),
        }

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Self:
        transforms = record.get("transforms", ())
        return cls(
            steps=record["steps"],
            channels=record["channels"],
            columns=tuple(record["columns"]),
            transforms=tuple(entry and NumericTransform.from_json(entry) for entry in transforms),
        )._with_shared_fields(record)

    def read_series(self, inputs: Table | Array) -> Array:
        """The values as given, with shape (samples, steps, channels)."""
        if isinstance(inputs, Table):
            columns = self.match_columns(inputs, self.columns) if self.columns else inputs.columns
            inputs = np.stack([inputs.get_numbers(name) for name in columns], axis=1)
        if inputs.ndim == 2:
            inputs = inputs[..., np.newaxis]
        if inputs.shape[1:] != self.shape:
            raise ConvoltError(
                f"Expected series of shape (samples, {self.steps}, {self.channels}), as in "
                f"training, but got {inputs.shape}."
            )
        return inputs

    def encode(self, inputs: Table | Array) -> Array:
        """Missing steps are filled by linear interpolation."""
        values = self.read_series(inputs)
        series = values.astype(np.float32)
        for index, transform in self._get_transforms().items():
            series[..., index] = transform.apply(values[..., index].astype(np.float64))
        is_finite, steps = np.isfinite(series), np.arange(self.steps)
        for row, channel in np.argwhere(~is_finite.all(axis=1)):
            present, values = is_finite[row, :, channel], series[row, :, channel]
            if not present.any():
                raise ConvoltError(f"Series {row + 1} of {len(series)} has no values.")
            values[:] = np.interp(steps, steps[present], values[present])
        return series

    def _get_transforms(self) -> dict[int, NumericTransform]:
        return {index: transform for index, transform in enumerate(self.transforms) if transform}


def as_table(inputs: Table | Array) -> Table:
    if isinstance(inputs, Table):
        return inputs
    if inputs.ndim != 2:
        raise ConvoltError(f"Expected a table of rows and columns, got shape {inputs.shape}.")
    return Table.from_frame(inputs)
