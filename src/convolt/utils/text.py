"""Sorting and formatting of names."""

import re
from collections.abc import Iterable


def get_natural_sort_key(name: str) -> tuple[list[str | int], str]:
    """A case-insensitive sort key that orders `2` before `10`."""
    tokens = re.split(r"([0-9]{1,18})", name.casefold())
    return [int(token) if index % 2 else token for index, token in enumerate(tokens)], name


def sort_unique_names(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(set(map(str, names)), key=get_natural_sort_key))


def format_name_list(names: Iterable[object], max_count: int = 8) -> str:
    """The first `max_count` names in quotes, and the count of the others."""
    quoted = [repr(str(name)) for name in names]
    omitted_count = len(quoted) - max_count
    return ", ".join(quoted[:max_count]) + f" and {omitted_count} more" * (omitted_count > 0)
