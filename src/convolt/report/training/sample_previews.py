"""Previews of samples: a name, with an image or a line plot unless samples are omitted."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from convolt.data.dataset import format_sample_name
from convolt.evaluation.metrics import SplitPredictions
from convolt.report import image_encoding
from convolt.report.formatting import redact_paths
from convolt.report.page import Array

PREVIEW_SIZE = 112
_MAX_SERIES_POINTS = 200
_MAX_SERIES_LINES = 4


@dataclass(frozen=True)
class SamplePreview:
    name: str
    image: str | None = None
    # A sequence's first features, as SVG paths in a box of 100 by 100.
    lines: tuple[str, ...] = ()


@dataclass(frozen=True)
class EvaluationResults:
    """A run's predictions by split, and whether the page may show samples."""

    splits: Mapping[str, SplitPredictions]
    show_samples: bool

    @property
    def reported_split(self) -> str:
        """The split whose metrics the summary reports."""
        return next(name for name in ("test", "validation", "train") if name in self.splits)

    def get_inputs(self, split: str, rows: Any) -> Array:
        return np.asarray(self.splits[split].inputs[np.asarray(rows, np.intp)])

    def build_preview(self, split: str, row: int) -> SamplePreview:
        name = format_sample_name(redact_paths(self.splits[split].names[row]), split)
        return (
            build_sample_preview(name, self.get_inputs(split, [row])[0])
            if self.show_samples
            else SamplePreview(name)
        )


def build_sample_preview(name: str, sample: Array) -> SamplePreview:
    if image_encoding.is_image_shape(sample.shape):
        return SamplePreview(name, image_encoding.encode_image(sample, PREVIEW_SIZE))
    return (
        SamplePreview(name, lines=_build_series_paths(sample))
        if sample.ndim == 2
        else SamplePreview(name)
    )


def _build_series_paths(series: Array) -> tuple[str, ...]:
    stride = -(-len(series) // _MAX_SERIES_POINTS)
    values = np.nan_to_num(series[::stride, :_MAX_SERIES_LINES])
    heights = 95 - 90 * (values - values.min()) / (np.ptp(values) or 1)
    x_values = np.linspace(0, 100, len(values))
    return tuple(
        "M" + "L".join(f"{x:.1f} {y:.0f}" for x, y in zip(x_values, line, strict=True))
        for line in heights.T
    )
