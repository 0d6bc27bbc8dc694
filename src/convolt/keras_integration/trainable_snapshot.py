"""The `trainable` flags that a step was traced with, by which its state is partitioned."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

type TrainableSnapshot = list[tuple[Any, bool]]
"""Each layer and variable with its flag. It is empty until the step is traced."""

# Stored on the step function, which `compile` replaces.
SNAPSHOT_ATTRIBUTE = "trainable_when_traced"


def is_untraced(function: Any) -> bool:
    return getattr(function, SNAPSHOT_ATTRIBUTE, None) == []


def use_traced_trainable(function: Any) -> AbstractContextManager[bool]:
    """Applies the snapshot of a step function while Keras partitions the variables.

    Callbacks run outside such a block, and see the user's own flags.
    """
    return apply_trainable_snapshot(getattr(function, SNAPSHOT_ATTRIBUTE, []))


@contextmanager
def apply_trainable_snapshot(snapshot: TrainableSnapshot) -> Iterator[bool]:
    """Yields whether any flag differs from the snapshot."""
    changed = [(part, traced) for part, traced in snapshot if part._trainable != traced]
    for part, traced in changed:
        part._trainable = traced
    try:
        yield bool(changed)
    finally:
        for part, traced in changed:
            part._trainable = not traced
