"""Detects class names that are really lists of tags."""

import re
from collections.abc import Sequence

_INTERVAL = re.compile(r"\([-+\w.]+, ?[-+\w.]+\]|\[[-+\w.]+, ?[-+\w.]+\)")
_ORDINAL_WORDS = {"low", "medium", "mid", "high", "very", "lower", "upper", "middle"}
_TAG_COLUMNS = ("tags", "genres", "keywords")
# Each separator, and how many labels must combine known tags with it. Spaces, slashes and plus
# signs also occur inside names, so they need more evidence.
_SEPARATORS = ((r"\s*[,;|]\s*", 1), (r"\s*[/+&]\s*", 2), (r"\s+", 2))


def find_multi_label_example(classes: Sequence[str], column: str) -> str | None:
    """A class name that combines several tags. `very good` beside `good` is not one."""
    if any(map(_INTERVAL.fullmatch, classes)):
        return None
    names = [re.sub(r"""[][(){}'"]""", "", name).strip().casefold() for name in classes]
    for separator, min_count in _SEPARATORS:
        lists = [[tag for tag in re.split(separator, name) if tag] for name in names]
        singles = {tags[0] for tags in lists if len(tags) == 1}
        multiples = [tags for tags in lists if len(tags) > 1]
        # A tag never repeats in a cell, unlike an allele in `A/A`, and `low medium` is a grade.
        if any(len(set(tags)) < len(tags) or set(tags) <= _ORDINAL_WORDS for tags in multiples):
            continue
        # In `city, country` or `light blue`, each word keeps its position.
        movable = {tags[0] for tags in multiples} & {tags[-1] for tags in multiples}
        known = singles | movable
        matches = [tags for tags in multiples if known.issuperset(tags)]
        has_chain = min_count == 1 and len(multiples) > 2 and movable
        words = [tag for tags in lists for tag in tags]
        is_tag_column = column.casefold() in _TAG_COLUMNS and len(set(words)) < len(words)
        if len(matches) >= min_count or has_chain or (is_tag_column and multiples):
            return classes[lists.index((matches or multiples)[0])]
    return None
