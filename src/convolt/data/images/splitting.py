"""Assigns images to splits without data leakage through duplicates or groups."""

from collections.abc import Sequence

import numpy as np

from convolt.data import splitting
from convolt.data.dataset import Array
from convolt.data.images.deduplication.confirmation import ImageMatches
from convolt.data.images.deduplication.variant_names import link_variants
from convolt.data.images.store import ImageStore
from convolt.data.raw_dataset import TEST, TRAIN, VALIDATION
from convolt.errors import ConvoltError
from convolt.utils.text import format_name_list

EXCLUDED = -1


def assign_splits(
    store: ImageStore, strata: Array, matches: ImageMatches, fraction: float, group: str | None
) -> tuple[Array, list[str]]:
    """Each image's split id or `EXCLUDED`, and notes for the user."""
    keys = splitting.extract_group_keys(store.names, group) if group else [None] * len(strata)
    variants = link_variants(store.names if store.is_file_based else (), store.labels)
    links = np.concatenate([matches.confirmed, variants, splitting.link_equal_keys(keys)])
    clusters = splitting.find_connected_components(len(strata), links)
    relation = "copies of or in a group with" if group else "copies of"
    split_ids, notes = _exclude_leaked_images(store.split_ids, strata, clusters, relation)
    if (split_ids == VALIDATION).any():
        return split_ids, notes

    clusters = splitting.find_connected_components(
        len(strata), np.concatenate([links, matches.similar])
    )
    rows = np.flatnonzero(split_ids == TRAIN)
    if store.is_file_based:
        rows, positions = _compute_name_positions(store, rows, keys)
    else:
        positions = splitting.compute_row_positions(store.labels[store.split_ids == TRAIN])[rows]
    validation_rows = rows[
        splitting.select_validation_samples(positions, strata[rows], clusters[rows], fraction)
    ]
    split_ids[validation_rows] = VALIDATION
    if fraction and len(absent := np.setdiff1d(store.labels[rows], store.labels[validation_rows])):
        notes.append(
            f"Validation has no image of {format_name_list(absent)}: all are copies or one group."
        )
    return split_ids, notes


def _exclude_leaked_images(
    original_ids: Array, strata: Array, clusters: Array, relation: str
) -> tuple[Array, list[str]]:
    split_ids, notes = original_ids.copy(), []
    is_leaked = (split_ids == TRAIN) & np.isin(clusters, clusters[split_ids != TRAIN])
    if is_leaked.any():
        finding = f"{is_leaked.sum():,} training images are {relation} validation or test images"
        split_ids[is_leaked] = EXCLUDED
        if not np.isin(strata[is_leaked], strata[split_ids == TRAIN]).all():
            raise ConvoltError(
                f"{finding}, which leaves a class with nothing to train on. Held-out images must "
                "differ from the training images."
            )
        notes.append(f"{finding}, and are excluded from training.")
    # Validation selects the epoch and the temperature, which the test images must not influence.
    leaks_test = (split_ids == VALIDATION) & np.isin(clusters, clusters[split_ids == TEST])
    if leaks_test.any():
        split_ids[leaks_test] = EXCLUDED
        finding = f"{leaks_test.sum():,} validation images are {relation} test images"
        notes.append(f"{finding}, and are excluded.")
    return split_ids, notes


def _compute_name_positions(
    store: ImageStore, rows: Array, keys: Sequence[str | None]
) -> tuple[Array, Array]:
    """The rows with the shortest names first, and the position of each in the split.

    A copy's name is usually its original's with something added, and must not move the original.
    """
    lengths, positions = np.empty(len(rows), int), np.empty(len(rows))
    for index, row in enumerate(rows):
        name = f"{store.labels[row]}/{store.names[row].rpartition('/')[2]}"
        lengths[index], positions[index] = len(name), splitting.hash_position(keys[row] or name)
    order = np.argsort(lengths, kind="stable")
    return rows[order], positions[order]
