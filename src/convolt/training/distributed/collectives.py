"""Collective operations for data-parallel training. With one process they are no-ops.

Every process runs the same program on the same data, and only the steps of `fit` are sharded.
Values that affect control flow are broadcast from rank 0, the leader: CPUs round differently, and a
process that took another branch would deadlock the others.
"""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import keras
import numpy as np
from jax.experimental import multihost_utils

from convolt.errors import ConvoltError

_COMPLETION_SENTINEL = -1


class LeaderFinished(Exception):
    """The leader's run is complete, so this process can exit."""


def check_requests_match(request: Mapping[str, Any]) -> None:
    """Raise in every process unless all were given the same data and options."""
    if jax.process_count() == 1:
        return
    expected, actual = broadcast_from_leader(dict(request)), json.loads(json.dumps(request))
    is_different = np.array([actual.get(name) != value for name, value in expected.items()])
    ranks, option_indices = np.nonzero(multihost_utils.process_allgather(is_different))
    if len(ranks):
        name = list(expected)[option_indices[0]]
        subject = "data or model file" if name == "fingerprint" else f"--{name.replace('_', '-')}"
        raise ConvoltError(
            f"Rank {ranks[0]} and rank 0 differ in their {subject}. Give every process the same "
            "command, apart from --rank, and its own copy of the same data."
        )


def broadcast_from_leader[Value](value: Value) -> Value:
    """The leader's `value`. It is sent as JSON, so that nothing received can execute code."""
    if jax.process_count() == 1:
        return value
    received: Value = json.loads(_broadcast_bytes(json.dumps(value).encode()))
    return received


def broadcast_file(path: Path) -> None:
    """Copy the leader's file at `path`, if it exists, to the `path` of every other process."""
    if jax.process_count() > 1:
        is_leader = jax.process_index() == 0
        content = _broadcast_bytes(path.read_bytes() if is_leader and path.exists() else b"")
        if content and not is_leader:
            path.write_bytes(content)


def broadcast_completion() -> None:
    """The final broadcast. The other processes receive it in whichever broadcast they wait in,
    because the leader returns early when it resumes a finished run."""
    multihost_utils.broadcast_one_to_all(np.int32(_COMPLETION_SENTINEL))


def _broadcast_bytes(content: bytes) -> bytes:
    length = int(multihost_utils.broadcast_one_to_all(np.int32(len(content))))
    if length == _COMPLETION_SENTINEL:
        raise LeaderFinished
    # Padded to a power of two, because each size is compiled.
    padded_length = max(1024, 1 << length.bit_length())
    words = np.frombuffer(content[:length].ljust(padded_length), np.int32)
    return bytes(multihost_utils.broadcast_one_to_all(words).tobytes()[:length])


@contextlib.contextmanager
def enter_distribution_scope() -> Iterator[None]:
    """Variables created in the block, such as the optimizer's, are replicated across processes."""
    with _create_distribution().scope() if jax.process_count() > 1 else contextlib.nullcontext():
        yield


def _create_distribution() -> keras.distribution.DataParallel:
    # Keras would assign whole batches to processes. Sharding each batch keeps the steps equal to
    # those of a single process.
    mesh = keras.distribution.DeviceMesh([jax.device_count()], ["batch"], np.array(jax.devices()))
    return keras.distribution.DataParallel(mesh, auto_shard_dataset=False)


def fit_epoch(trainer: keras.Model, batches: keras.utils.PyDataset) -> dict[str, list[float]]:
    """Train for one epoch and return the history. Outside this call the weights are process-local
    arrays, so that validation and saving need no collectives."""
    if jax.process_count() == 1:
        return dict(trainer.fit(batches, shuffle=False, verbose=0).history)
    mesh = _create_distribution().device_mesh.backend_mesh
    replicated = jax.NamedSharding(mesh, jax.sharding.PartitionSpec())
    variables = [variable for layer in trainer.layers for variable in layer.variables]
    values = multihost_utils.broadcast_one_to_all([variable.numpy() for variable in variables])
    for variable, value in zip(variables, values, strict=True):
        variable.assign(jax.make_array_from_process_local_data(replicated, value))
    with enter_distribution_scope():
        history = trainer.fit(_LocalShardDataset(batches), shuffle=False, verbose=0).history
    for variable in variables:
        variable.assign(variable.numpy())
    return dict(history)


class _LocalShardDataset(keras.utils.PyDataset):  # type: ignore[misc]
    """This process's shard of each batch. An indivisible batch is padded with its first rows."""

    def __init__(self, batches: keras.utils.PyDataset) -> None:
        super().__init__()
        self._batches = batches

    def __len__(self) -> int:
        return len(self._batches)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        batch = self._batches[index]
        batch_size = len(batch[0])
        shard_size = -(-batch_size // jax.device_count()) * jax.local_device_count()
        rows = (jax.process_index() * shard_size + np.arange(shard_size)) % batch_size
        return tuple(array[rows] for array in batch)
