"""Formatting of values for the pages."""

import re
from pathlib import PureWindowsPath

_ABSOLUTE_DIRECTORY_PATTERN = re.compile(
    r"""(?<![^\s'"(=])(?:[A-Za-z]:|~|\\)?[\\/](?:[^\s\\/'"][^\\/'"\n]*[\\/])+"""
)


def redact_paths(text: object) -> str:
    """Reduce each absolute path in `text` to its last component, which identifies no user."""
    path = PureWindowsPath(str(text))
    return path.name if path.root and path.name else _ABSOLUTE_DIRECTORY_PATTERN.sub("", str(text))


def format_setting(name: str, value: object) -> str:
    # A pattern or a column's name can look like a path, and must be shown as it was typed.
    format_value = redact_paths if name in ("model", "weights") else str
    parts = value if isinstance(value, list | tuple) else [value]
    return ", ".join(format_value(part) for part in parts if part is not None) or "none"


def format_percent(fraction: float) -> str:
    """A percentage with one decimal, which is never rounded to 0% or 100%."""
    if 0.9995 <= fraction < 1:
        return ">99.9%"
    return "<0.1%" if 0 < fraction < 0.0005 else f"{fraction:.1%}"


def format_number(value: float) -> str:
    """Four significant digits, with no exponent for large values."""
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def format_duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def format_shape(shape: tuple[object, ...]) -> str:
    return " x ".join(map(str, shape)) or "1"
