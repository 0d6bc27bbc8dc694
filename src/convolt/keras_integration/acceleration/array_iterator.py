"""Iterates in-memory arrays in groups of batches, where no user code can observe the grouping.

Keras spends longer in Python on a small model's step than the step takes. For dense arrays in
memory, with no `steps` argument and no callback that observes steps, an epoch is run in groups
instead: the same batches in the same order, in about twenty calls per second.
"""

import itertools
import math
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from keras.src.backend import config
from keras.src.trainers.data_adapters.array_data_adapter import ArrayDataAdapter

from convolt.keras_integration.acceleration.multi_step_loop import MultiStepLoop
from convolt.keras_integration.acceleration.step_function import (
    StackedBatches,
    StepFunction,
    accepts_numpy_inputs,
)
from convolt.keras_integration.array_utils import to_dense_arrays
from convolt.keras_integration.call_context import TrainerCallContext

Epoch = Iterator[tuple[int, int, Iterator[Any]]]
"""As Keras iterates an epoch: the first step's index, the last one's, and their data."""

_TARGET_SECONDS_PER_CALL = 0.05  # How long the progress bar and Ctrl-C may have to wait.
_LARGE_BATCH_BYTES = 1 << 20
_ALIGNMENT = 64  # XLA reads a NumPy array in place only if it starts on such a boundary.


def iterate_array_epoch(call: TrainerCallContext, epoch_iterator: Any) -> Epoch | None:
    """This epoch straight from the user's arrays, or None if Keras's own iterator must run."""
    adapter = epoch_iterator.data_adapter
    if (
        call.callbacks is None
        or not isinstance(call.step_function, StepFunction)
        or type(adapter) is not ArrayDataAdapter
        or not adapter.num_batches
        or epoch_iterator.steps_per_epoch
        or epoch_iterator.steps_per_execution != 1
        or not accepts_numpy_inputs()
    ):
        return None
    leaves, structure = jax.tree.flatten(adapter._inputs)
    arrays = to_dense_arrays(leaves)
    return _iterate_epoch(call, adapter, _BatchSource(arrays, structure)) if arrays else None


class _BatchSource:
    """The user's arrays, from which rows are copied in the types that a step takes."""

    def __init__(self, arrays: list[np.ndarray], structure: Any) -> None:
        self._arrays = arrays
        self.unflatten = structure.unflatten
        # Keras casts floats to its `floatx`, and JAX narrows 64-bit types.
        self._dtypes = [
            jax.dtypes.canonicalize_dtype(
                config.floatx() if array.dtype.kind == "f" else array.dtype.newbyteorder("=")
            )
            for array in arrays
        ]

    @property
    def row_bytes(self) -> int:
        return sum(each.nbytes for each in self.allocate_buffers())

    def get_batch(self, rows: Any) -> Any:
        pairs = zip(self._arrays, self._dtypes, strict=True)
        return self.unflatten([array[rows].astype(dtype, order="C") for array, dtype in pairs])

    def allocate_buffers(self, *leading: int) -> list[np.ndarray]:
        pairs = zip(self._arrays, self._dtypes, strict=True)
        return [_allocate_aligned((*leading, *array.shape[1:]), dtype) for array, dtype in pairs]

    def fill_buffers(self, stacks: list[np.ndarray], selections: list[Any]) -> None:
        for stack, array in zip(stacks, self._arrays, strict=True):
            if isinstance(selections[0], slice):
                rows = array[selections[0].start : selections[-1].stop]
                stack[: len(selections)] = rows.reshape(len(selections), *stack.shape[1:])
            elif array.dtype == stack.dtype and array.flags.c_contiguous:
                # One copy, not two. The default mode would go through a temporary.
                array.take(selections, axis=0, out=stack[: len(selections)], mode="clip")
            else:
                for index, rows in enumerate(selections):
                    stack[index] = array[rows]


class _BatchDoubleBuffer:
    """Two sets of stacked batches: one is filled while a step reads the other."""

    def __init__(
        self,
        call: TrainerCallContext,
        source: _BatchSource,
        selections: Iterator[Any],
        *leading: int,
    ) -> None:
        self._call, self._source, self._selections = call, source, selections
        self._buffer_sets = itertools.cycle([source.allocate_buffers(*leading) for _ in range(2)])

    def read_batches(self, count: int) -> list[np.ndarray]:
        """The next `count` batches, once the previous step has finished."""
        stacks = next(self._buffer_sets)
        self._source.fill_buffers(stacks, list(itertools.islice(self._selections, count)))
        # Queueing further ahead would leave work that Ctrl-C cannot stop.
        self._call.state.wait_for_step()
        return stacks


def _iterate_epoch(call: TrainerCallContext, adapter: Any, source: _BatchSource) -> Epoch:
    adapter.on_epoch_begin()
    # Keras's own iterator, used only for each batch's row indices, so that shuffling stays Keras's.
    selections = adapter._get_iterator(lambda _, indices: indices, 0)
    full_batch_count = adapter._num_samples // adapter.batch_size
    loop = None
    if full_batch_count >= 2 and not call.has_per_step_callback():
        batch = source.unflatten(source.allocate_buffers(adapter.batch_size))
        with call.state.use_detached_state() as state:
            loop = call.step_function.get_loop(state, batch, call.mode == "predict")
    if loop:
        stacks = _BatchDoubleBuffer(call, source, selections, loop.capacity, adapter.batch_size)
        yield from _iterate_stacked_batches(loop, source, stacks, full_batch_count)
    elif full_batch_count >= 2 and source.row_bytes * adapter.batch_size >= _LARGE_BATCH_BYTES:
        # One batch per call, in reused buffers: page faults on new memory cost more than the copy.
        stacks = _BatchDoubleBuffer(call, source, selections, 1, adapter.batch_size)
        for step in range(full_batch_count):
            yield (
                step,
                step,
                iter([source.unflatten([stack[0] for stack in stacks.read_batches(1)])]),
            )
    else:
        full_batch_count = 0
    for step, rows in enumerate(selections, full_batch_count):
        yield step, step, iter([source.get_batch(rows)])
    adapter.on_epoch_end()


def _iterate_stacked_batches(
    loop: MultiStepLoop, source: _BatchSource, stacks: _BatchDoubleBuffer, steps: int
) -> Epoch:
    # The progress bar excludes the first step from its time per step, so that step runs alone.
    step, count = 0, 1
    previous_count, started = 0, 0.0
    while step < steps:
        batches = stacks.read_batches(count)
        now = time.perf_counter()
        affordable_count = int(_TARGET_SECONDS_PER_CALL * previous_count / max(now - started, 1e-9))
        previous_count, started = count, now
        yield step, step + count - 1, iter([StackedBatches(loop, source.unflatten(batches), count)])
        step += count
        count = max(1, min(affordable_count, loop.capacity, steps - step))


def _allocate_aligned(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return np.ndarray(shape, dtype, memory, offset=start)
