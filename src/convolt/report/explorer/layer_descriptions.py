"""Descriptions of a layer and its settings, from glossary.toml."""

import re
import tomllib
from importlib import resources
from typing import Any, NamedTuple

_GLOSSARY = tomllib.loads(
    resources.files(__package__).joinpath("glossary.toml").read_text(encoding="utf-8")
)
_MAX_LISTED_VALUES = 4


class LayerSetting(NamedTuple):
    name: str
    value: str
    meaning: str


def describe_layer(layer: Any) -> str:
    return next(
        str(text)
        for layer_class in type(layer).__mro__
        for pattern, text in _GLOSSARY["layers"].items()
        if re.fullmatch(pattern, layer_class.__name__)
    )


def describe_settings(layer: Any) -> list[LayerSetting]:
    try:
        config = layer.get_config()
    except NotImplementedError:
        # A custom layer need not be serialisable.
        return []
    if hasattr(layer, "forward_layer"):
        config = layer.forward_layer.get_config() | config
    settings = []
    for name, meaning in _GLOSSARY["settings"].items():
        value = config.get(name)
        parts = value if isinstance(value, tuple | list) else [value]
        default = _format_value(_GLOSSARY["defaults"].get(name))
        if all(part is None or _format_value(part) == default for part in parts):
            continue
        text = ", ".join(map(_format_value, parts[:_MAX_LISTED_VALUES])) + ", ..." * (
            len(parts) > _MAX_LISTED_VALUES
        )
        settings.append(
            LayerSetting(name, text, _GLOSSARY["choices"].get(name, {}).get(text, meaning))
        )
    return settings


def _format_value(value: Any) -> str:
    if isinstance(value, dict):
        # A serialised function keeps its name under "config", an object under "class_name".
        name = value.get("config")
        return name if isinstance(name, str) else str(value.get("class_name"))
    return f"{value:z.4g}" if isinstance(value, float) else str(value)
