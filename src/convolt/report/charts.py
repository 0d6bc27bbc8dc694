"""Line and scatter charts, laid out for the SVG in templates/chart.html."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from convolt.report.formatting import format_number
from convolt.report.page import Array

# The bounds of the plot area in a 400 by 240 viewBox.
LEFT, RIGHT, TOP, BOTTOM = 48, 386, 10, 202
_MAX_LINE_MARKERS = 30


@dataclass(frozen=True)
class ChartSeries:
    name: str
    x: Any
    y: Any
    color: int = 0
    line: bool = True
    dashed: bool = False


class SeriesPaths(NamedTuple):
    series: ChartSeries
    path: str
    markers: str


@dataclass(frozen=True)
class Chart:
    title: str
    x_label: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    series_paths: list[SeriesPaths]
    # A labelled vertical line.
    annotation: tuple[float, str] | None


def build_chart(
    title: str,
    x_label: str,
    series: Sequence[ChartSeries],
    *,
    percent_axes: str = "",
    integer_x: bool = False,
    annotation: tuple[float, str] | None = None,
) -> Chart | None:
    """None if no point is finite. `percent_axes` lists the axes, "x" or "y", shown in percent."""
    finite_series = [(item, points) for item in series if len(points := _get_finite_points(item))]
    if not finite_series:
        return None
    all_points = np.concatenate([points for _, points in finite_series])
    scale_x, x_ticks = _build_axis(all_points[:, 0], LEFT, RIGHT, "x" in percent_axes, integer_x)
    scale_y, y_ticks = _build_axis(all_points[:, 1], BOTTOM, TOP, "y" in percent_axes, False)
    series_paths = []
    for item, points in finite_series:
        coordinates = [f"{scale_x(x):.1f} {scale_y(y):.1f}" for x, y in points]
        has_markers = not item.line or len(coordinates) <= (1 if item.dashed else _MAX_LINE_MARKERS)
        markers = "".join(f"M{point}h0" for point in coordinates) if has_markers else ""
        series_paths.append(
            SeriesPaths(item, "M" + "L".join(coordinates) if item.line else "", markers)
        )
    return Chart(
        title,
        x_label,
        x_ticks,
        y_ticks,
        series_paths,
        annotation and (scale_x(annotation[0]), annotation[1]),
    )


def build_epoch_series(
    name: str, values: Sequence[float | None], color: int, dashed: bool = False
) -> ChartSeries:
    return ChartSeries(name, range(1, len(values) + 1), values, color, dashed=dashed)


def _get_finite_points(series: ChartSeries) -> Array:
    points = np.array([series.x, series.y], float).T
    return np.asarray(points[np.isfinite(points).all(axis=1)])


def _build_axis(
    values: Array, start: int, end: int, is_percent: bool, is_integer: bool
) -> tuple[Callable[[float], float], list[tuple[float, str]]]:
    """A linear scale from the range of `values` to `start`..`end`, and ticks at round numbers."""
    low, high = float(values.min()), float(values.max())
    if math.isclose(low, high, rel_tol=1e-6, abs_tol=1e-12):
        if is_percent:
            low, high = max(low - 0.1, 0), min(high + 0.1, 1)
        else:
            margin = 1 if is_integer else 0.1 * abs(high) or 1
            low, high = low - margin, high + margin
    power = 10 ** math.floor(math.log10((high - low) / 5))
    step = next(power * n for n in (1, 2, 5, 10) if power * n * 5 >= high - low)
    if is_integer:
        step = max(step, 1)
    else:
        low, high = math.floor(low / step + 1e-6) * step, math.ceil(high / step - 1e-6) * step

    def scale_value(value: float) -> float:
        return round(start + (end - start) * (value - low) / (high - low), 1)

    first, last = math.ceil(low / step - 1e-6), math.floor(high / step + 1e-6)
    ticks = [n * step for n in range(first, last + 1)]
    return scale_value, [(scale_value(tick), _format_tick(tick, is_percent)) for tick in ticks]


def _format_tick(value: float, is_percent: bool) -> str:
    if is_percent:
        return f"{100 * value:.4g}%"
    for start, unit, suffix in ((1e9, 1e9, "G"), (1e6, 1e6, "M"), (1e4, 1e3, "k")):
        if abs(value) >= start:
            return f"{value / unit:.4g}{suffix}"
    return format_number(value)
