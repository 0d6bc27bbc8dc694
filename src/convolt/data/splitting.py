"""The validation split: stratified, stable as data grows, and group-aware.

Each sample gets a position in [0, 1) from its name alone, and is held out if the position is below
the fraction, so adding samples moves none. Hashed positions would stratify only in expectation.
But most names are numbered, and multiples of the golden ratio are a low-discrepancy sequence, so
consecutive numbers yield the fraction almost exactly.
"""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from convolt.data.dataset import Array
from convolt.errors import ConvoltError
from convolt.utils.text import format_name_list

_GOLDEN_STEP = 0x9E3779B97F4A7C15  # 2**64 divided by the golden ratio
_LAST_NUMBER = re.compile(r"(.*?)([0-9]{1,18})([^0-9]*)", re.DOTALL)


def hash_position(key: str) -> float:
    match = _LAST_NUMBER.fullmatch(key)
    pattern, number = (match[1] + match[3], int(match[2])) if match else (key, 0)
    start = hashlib.blake2b(pattern.encode(errors="replace"), digest_size=8).digest()
    return (int.from_bytes(start) + number * _GOLDEN_STEP) % 2**64 / 2**64


def compute_row_positions(strata: Array) -> Array:
    """Positions for rows, which have no names: they are numbered within their class."""
    positions = np.empty(len(strata))
    for stratum in np.unique(strata):
        rows = np.flatnonzero(strata == stratum)
        steps = np.arange(len(rows), dtype=np.uint64) * np.uint64(_GOLDEN_STEP)
        positions[rows] = (hash_position(f"{stratum} row") + steps / 2.0**64) % 1
    return positions


def extract_group_keys(names: Sequence[str], pattern: str) -> list[str | None]:
    """The match of `pattern` in each file name, or else in its path. None if neither matches."""
    expression = compile_pattern(pattern, "--group")
    keys = [extract_match(expression, name) for name in names]
    if not any(keys):
        raise ConvoltError(
            f"--group {pattern} matches no name. The names are {format_name_list(names, 3)}."
        )
    return keys


def compile_pattern(pattern: str, option: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise ConvoltError(f"{option} {pattern} is not a regular expression: {error}.") from error


def extract_match(expression: re.Pattern[str], name: str) -> str | None:
    match = expression.search(name.rpartition("/")[2]) or expression.search(name)
    if match is None:
        return None
    return "-".join(filter(None, match.groups())) or match[0] or None


def link_equal_keys(keys: Iterable[object]) -> Array:
    """Edges from each sample to the first with the same key. A key of None has no edges."""
    first: dict[object, int] = {}
    pairs = ((first.setdefault(key, row), row) for row, key in enumerate(keys) if key is not None)
    return np.array([pair for pair in pairs if pair[0] != pair[1]], np.int64).reshape(-1, 2)


def find_connected_components(count: int, links: Array) -> Array:
    """The component id of each of `count` samples, in the graph whose edges are `links`."""
    if not len(links):
        return np.arange(count)
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(len(links), bool), tuple(links.T)), shape=(count, count))
    return np.asarray(connected_components(graph, directed=False)[1])


def select_validation_samples(
    positions: Array, strata: Array, clusters: Array, fraction: float
) -> Array:
    """The validation mask. Each cluster is assigned by the position of its first sample.

    Every class keeps a cluster for training and, if it has two, gives one to validation.
    """
    if not 0 <= fraction < 1:
        raise ConvoltError(f"--validation is a fraction from 0 to below 1, not {fraction}.")
    if fraction == 0:
        return np.zeros(len(positions), bool)
    _, first, clusters = np.unique(clusters, return_index=True, return_inverse=True)
    cluster_positions = positions[first]
    is_held_out = cluster_positions < fraction
    by_class = [np.unique(clusters[strata == stratum]) for stratum in np.unique(strata)]
    for members in by_class:
        if len(members) > 1 and not is_held_out[members].any():
            is_held_out[members[cluster_positions[members].argmin()]] = True
    for members in by_class:
        if is_held_out[members].all():
            is_held_out[members[cluster_positions[members].argmax()]] = False
    if not is_held_out.any():
        raise ConvoltError(
            "Nothing can be held out for validation: within each class, all samples are "
            "duplicates or in one group. Add different samples, or check --group."
        )
    return np.asarray(is_held_out[clusters])


def check_classes(labels: Iterable[str], sample_kind: str, advice: str = "") -> None:
    """Raises unless there are at least two classes, each with at least two samples."""
    counts = Counter(labels)
    if len(counts) < 2:
        raise ConvoltError(
            f"There is only one class, {format_name_list(counts)}, and a classifier needs two."
        )
    if singletons := [name for name, count in counts.items() if count < 2]:
        raise ConvoltError(
            f"A class needs at least two {sample_kind}s, one to train on and one to validate, but "
            f"there is only one {sample_kind} of {format_name_list(singletons)}. Add more, or "
            f"remove the class.{advice}"
        )
