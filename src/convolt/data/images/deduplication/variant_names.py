"""Link the files whose names mark them as exported or augmented variants of one source file."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from convolt.data import splitting
from convolt.data.dataset import Array

_OPERATION = (
    r"(?P<operation>aug(?:ment(?:ed|ation)?)?|copy|(?:[hv]|horizontal|vertical)?flip(?:ped)?"
    r"|mirror(?:ed)?|rot(?:ated?|ation)?|crop(?:ped)?|blur(?:red)?|nois[ey]|zoom(?:ed)?"
    r"|bright(?:ness|er|ened)?|dark(?:er|ened)|contrast|shear(?:ed)?|shift(?:ed)?|scaled|resized)"
)
_DIRECTION = r"[hvxy]|lr|ud|tb|c?cw|left|right|horizontal|vertical"
_ARGUMENT = rf"(?:[-_ ]*(?:\d{{1,3}}(?:\.\d+)?(?:deg)?|\(\d+\)|{_DIRECTION}))"
_EXTENSION = r"(?:jpe?g|png|bmp|gif|tiff?|webp)"
_VARIANT_PATTERNS = [
    re.compile(pattern)
    for pattern in (
        rf"(?P<source>.+?)(?:_{_EXTENSION})?\.rf\.[0-9a-z]{{6,}}",  # Roboflow
        rf".+_original_(?P<source>.+)\.{_EXTENSION}_[-0-9a-f]{{36}}",  # Augmentor
        rf"(?P<source>.*?[^-_ .])(?:\.{_EXTENSION})?[-_ .]+{_OPERATION}{_ARGUMENT}?",
        r"(?P<source>.+?) ?\((?:another |\d+\w\w )?copy(?: \d+)?\)",
        r"copy (?:\(\d+\) )?of (?P<source>.+)",
        rf"{_OPERATION}(?:[-_]?\d{{1,3}})?[-_ ](?P<source>[a-z].*)",
        # In `aug_12` and `crop_12`, the number is a counter and identifies no source file.
        r"(?P<operation>flipped|mirrored|rotated)[-_ ](?P<source>\d+)",
    )
]
_MAX_VARIANTS_WITHOUT_SOURCE = 64


def link_variants(names: Sequence[str], labels: Array) -> Array:
    """Pairs of rows that connect the variants of each source file, within one class."""
    source_stems: dict[int, str] = {}
    for row, name in enumerate(names):
        stem = _get_stem(name)
        if (source := _get_source_stem(stem, str(labels[row]).casefold())) != stem:
            source_stems[row] = source
    groups = defaultdict[tuple[str, str], list[int]](list)
    known_stems = set(source_stems.values())
    for row, name in enumerate(names):
        if (source := source_stems.get(row) or _get_stem(name)) in known_stems:
            groups[labels[row], source].append(row)

    class_sizes = Counter(labels)
    keys: list[object] = [None] * len(names)
    for (label, source), rows in groups.items():
        variant_count = sum(row in source_stems for row in rows)
        # In `cat_aug1` to `cat_aug500`, `cat` is a common prefix and not a source file.
        limit = min(_MAX_VARIANTS_WITHOUT_SOURCE, class_sizes[label] / 2)
        if not variant_count or variant_count == len(rows) > limit:
            continue
        # A stem that recurs, as in train/1.jpg and test/1.jpg, is unique only in its directory.
        is_ambiguous = len({_get_stem(names[row]) for row in rows}) < len(rows)
        for row in rows:
            keys[row] = label, source, names[row].rpartition("/")[0] if is_ambiguous else ""
    return splitting.link_equal_keys(keys)


def _get_stem(name: str) -> str:
    return name.rpartition("/")[2].rsplit(".", 1)[0].casefold()


def _get_source_stem(stem: str, label: str) -> str:
    for pattern in _VARIANT_PATTERNS:
        if match := pattern.fullmatch(stem):
            # In the class `rot`, `apple_rot_1` contains the label and no operation.
            operation = match.groupdict().get("operation")
            if not operation or operation not in re.split(r"[\W_]+", label):
                return _get_source_stem(match["source"], label)
    return stem
