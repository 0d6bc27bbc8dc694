"""Prevents data leakage by duplicate rows, as distinct from rows that are equal by chance.

With few distinct values, independent records are often equal. Such rows belong in every split:
removing them would change the distribution that is learned or evaluated.
"""

from collections.abc import Iterable

import numpy as np

from convolt.data.dataset import Array, Samples
from convolt.data.tabular.preprocessing import TablePreprocessor, TabularPreprocessor
from convolt.errors import ConvoltError
from convolt.utils.text import format_name_list

# A repeat is natural if independent columns would give at least this fraction of its count.
_MIN_CHANCE_RATIO = 0.01
# The mode of a table, such as all zeros, is natural however the columns are correlated.
_MIN_MODE_FRACTION = 0.2
_MAX_SATURATED_FRACTION = 0.2
_MIN_EXCESS_RATE = 0.2


def get_frequent_threshold(row_count: int) -> float:
    """The number of repeats above which a row may be a frequent case rather than a copy."""
    return max(3, row_count / 100)


def find_natural_repeats(
    inputs: Array, group_ids: Array, preprocessor: TabularPreprocessor
) -> Array:
    """A mask of the rows that can recur without being copied. Equal rows share a group id."""
    row_count, group_count = len(inputs), len(np.unique(group_ids))
    counts = np.bincount(group_ids)[group_ids]
    log_expected, max_cardinality = np.full(row_count, np.log(row_count)), 0
    for column in _iterate_columns(inputs, preprocessor):
        _, inverse, frequencies = np.unique(column, return_inverse=True, return_counts=True)
        log_expected += np.log(frequencies / row_count)[inverse]
        max_cardinality = max(max_cardinality, len(frequencies))
    # Correlated columns have fewer combinations than independence predicts.
    is_saturated = group_count <= _MAX_SATURATED_FRACTION * row_count
    if is_saturated and max_cardinality <= max(20, group_count / 2):
        return np.ones(row_count, bool)
    is_mode = counts > max(get_frequent_threshold(row_count), _MIN_MODE_FRACTION * row_count)
    return np.asarray(is_mode | (log_expected >= np.log(_MIN_CHANCE_RATIO * counts)))


def _assign_group_ids(keys: Iterable[object]) -> Array:
    ids: dict[object, int] = {}
    return np.array([ids.setdefault(key, len(ids)) for key in keys], np.int64)


def remove_leaked_rows(
    splits: dict[str, Samples],
    held_out: str,
    preprocessor: TabularPreprocessor,
    has_synthetic_rows: bool,
    notes: list[str],
) -> dict[str, Samples]:
    """The splits with no copy of a `held_out` row in one that precedes it.

    The held-out split stays whole, unless synthetic rows may have been made from its copies.
    """
    names = ["train"] + ["validation"] * (held_out == "test" and "validation" in splits)
    earlier, evaluated = [splits[name] for name in names], splits[held_out]
    use_labels = evaluated.labels is not None
    keys = (key for split in (*earlier, evaluated) for key in _iterate_keys(split, use_labels))
    ids = _assign_group_ids(keys)
    earlier_ids, evaluated_ids = ids[: -len(evaluated)], ids[-len(evaluated) :]
    is_repeat = np.isin(evaluated_ids, earlier_ids)
    if not is_repeat.any():
        return splits
    inputs = np.concatenate([split.inputs[:] for split in earlier])
    is_natural = find_natural_repeats(inputs, earlier_ids, preprocessor)
    counts = np.bincount(earlier_ids)[earlier_ids]
    # An independent sample repeats the training rows as often as those repeat each other.
    if is_repeat.mean() - np.mean(counts > 1) > max(_MIN_EXCESS_RATE, 1.5 / len(evaluated) ** 0.5):
        is_natural &= counts > get_frequent_threshold(len(counts))
    is_leaked = np.isin(earlier_ids, evaluated_ids) & ~is_natural
    is_copy = np.isin(evaluated_ids, earlier_ids[is_leaked])
    if natural_count := np.count_nonzero(is_repeat & ~is_copy):
        notes.append(
            f"{natural_count:,} {held_out} rows equal training rows, as is expected of columns "
            "with so few distinct values. They are kept."
        )
    if not is_copy.any():
        return splits

    if has_synthetic_rows:
        kept, removed = {held_out: ~is_copy}, "They are not evaluated."
    else:
        boundaries = np.cumsum([len(split) for split in earlier])[:-1]
        kept = dict(zip(names, np.split(~is_leaked, boundaries), strict=True))
        removed = f"Their {is_leaked.sum():,} copies are excluded from {' and '.join(names)}."
    finding = f"{is_copy.sum():,} of {len(evaluated):,} {held_out} rows repeat training rows."
    result = splits | {name: _select_rows(splits[name], mask) for name, mask in kept.items()}
    if not result[held_out] or _loses_class(splits["train"], result["train"]):
        examples = format_name_list(np.array(evaluated.names)[is_copy], 3)
        raise ConvoltError(
            f"{finding} Without them, a split or a class has no rows. Give {held_out} rows that "
            f"are not in the training data. The repeated rows: {examples}."
        )
    notes.append(f"{finding} {removed}")
    return {name: split for name, split in result.items() if split}


def _iterate_columns(inputs: Array, preprocessor: TabularPreprocessor) -> Iterable[Array]:
    """One value for each row and column: the indicators of a category are not independent."""
    if isinstance(preprocessor, TablePreprocessor):
        blocks = (inputs[:, span] for span in preprocessor.column_slices.values())
        return (block @ np.sqrt(np.arange(block.shape[1]) + 1.0) for block in blocks)
    return inputs.reshape(len(inputs), -1).T


def _iterate_keys(split: Samples, use_labels: bool) -> Iterable[tuple[bytes, object]]:
    """Equal inputs with another target are another record, and leak nothing."""
    labels = (
        split.labels.tolist() if use_labels and split.labels is not None else [None] * len(split)
    )
    # Adding 0 turns -0.0 into 0.0.
    return zip(((row + 0).tobytes() for row in split.inputs[:]), labels, strict=True)


def _select_rows(split: Samples, mask: Array) -> Samples:
    rows = np.flatnonzero(mask)
    labels = None if split.labels is None else split.labels[rows]
    return Samples(split.inputs[rows], labels, [split.names[row] for row in rows.tolist()])


def _loses_class(before: Samples, after: Samples) -> bool:
    if before.labels is None or after.labels is None or before.labels.dtype.kind == "f":
        return len(after) < min(2, len(before))
    return len(np.unique(after.labels)) < len(np.unique(before.labels))
