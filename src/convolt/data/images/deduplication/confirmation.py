"""Sort candidate pairs into confirmed duplicates and images that are only similar."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from convolt.data import splitting
from convolt.data.dataset import Array
from convolt.data.images.deduplication.candidates import find_identical_pairs, find_similar_pairs
from convolt.data.images.deduplication.pixel_comparison import COMPARISON_SIZE, is_copy
from convolt.data.images.store import ImageStore

# A larger set of similar images is a type of object, and grouping it would unbalance the split.
_MAX_GROUP_SIZE = 16
_MAX_GROUP_FRACTION = 0.25
# Past this many comparisons, the ones that are unlikely to affect the split are skipped.
_EXHAUSTIVE_COMPARISON_COUNT = 1000


@dataclass(frozen=True)
class ImageMatches:
    """Pairs of rows. `similar` pairs share a split, and are never dropped."""

    confirmed: Array
    similar: Array


def find_matches(store: ImageStore, strata: Array) -> ImageMatches:
    pairs, orientations = find_similar_pairs(store.digests, store.thumbnails, store.grid, strata)
    same_label = np.equal(*store.labels[pairs.T])
    # Orientation can define the class (b and d, 6 and 9), so such a pair is no label conflict.
    is_candidate = same_label | (orientations == 0)
    pairs, orientations = pairs[is_candidate], orientations[is_candidate]
    same_split = np.equal(*store.split_ids[pairs.T])
    is_grouped = same_split & _is_in_small_group(pairs[same_split], strata)[pairs[:, 0]]
    is_optional = is_grouped & same_label[is_candidate]
    confirmed = _confirm_pairs(store, pairs, orientations, is_optional)
    identical = find_identical_pairs(store.digests)
    return ImageMatches(np.concatenate([identical, confirmed]), pairs[is_grouped])


def _is_in_small_group(pairs: Array, strata: Array) -> Array:
    group = splitting.find_connected_components(len(strata), pairs)
    _, class_index, class_sizes = np.unique(strata, return_inverse=True, return_counts=True)
    limits = np.minimum(_MAX_GROUP_SIZE, _MAX_GROUP_FRACTION * class_sizes[class_index])
    return ~np.isin(group, group[np.bincount(group)[group] > limits])


def _confirm_pairs(
    store: ImageStore, pairs: Array, orientations: Array, is_optional: Array
) -> Array:
    """The `pairs` that are copies. They arrive in order of increasing distance."""
    read_image = lru_cache(64)(lambda row: store.read_original(row, COMPARISON_SIZE))
    confirmed: set[tuple[int, int]] = set()
    has_mismatch = np.zeros(len(store.names), bool)
    for rank, index in enumerate(np.argsort(is_optional, kind="stable")):
        first, second = pairs[index].tolist()
        is_skippable = is_optional[index] or (has_mismatch[first] and has_mismatch[second])
        pair = min(first, second), max(first, second)
        if pair in confirmed or (is_skippable and rank >= _EXHAUSTIVE_COMPARISON_COUNT):
            continue
        if is_copy(read_image(first), read_image(second), orientations[index]):
            confirmed.add(pair)
        else:
            has_mismatch[[first, second]] = True
    return np.array(sorted(confirmed), np.int64).reshape(-1, 2)
