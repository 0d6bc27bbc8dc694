"""The batches of one epoch, and the fastest way to pass them to `model.fit`."""

import math
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import keras
import numpy as np
from numpy.typing import NDArray

from convolt.data import ArrayLike
from convolt.evaluation.metrics import Metrics
from convolt.training.augmentation import augment_images
from convolt.training.distributed import collectives
from convolt.training.hyperparameters import Hyperparameters

TrainingBatch = tuple[Any, ...]
"""(inputs, targets) or (inputs, targets, sample weights)."""
BatchBuilder = Callable[[Any, NDArray[np.intp], np.random.Generator], TrainingBatch]
"""Builds a batch from its inputs, their row indices and a random generator."""
StepCallback = Callable[[int], None]

_BLOCK_BYTES = 16 << 20
# The Python overhead of a `fit` call is about that of ten single steps.
_MIN_STEPS_PER_BLOCK = 32


class EpochBatches:
    """A batch depends only on the seed and its index, so resumed training is deterministic."""

    def __init__(
        self,
        inputs: ArrayLike,
        batch_builder: BatchBuilder,
        hyperparameters: Hyperparameters,
        seed: tuple[int, ...],
    ) -> None:
        self._inputs, self._batch_builder = inputs, batch_builder
        self._augmentations, self._seed = hyperparameters.augmentations, seed
        self.batch_size = min(hyperparameters.batch_size, len(inputs))
        step_count = hyperparameters.count_steps_per_epoch(len(inputs))
        permutation = np.random.default_rng(seed).permutation(len(inputs))
        # The last batch is padded with rows of the first: one shape to compile, and no batch too
        # small for batch normalization.
        self._row_indices = np.resize(permutation, (step_count, self.batch_size))

    def __len__(self) -> int:
        return len(self._row_indices)

    def build_batch(self, index: int) -> TrainingBatch:
        rows, random = self._row_indices[index], np.random.default_rng((*self._seed, index + 1))
        inputs: Any = self._inputs[rows]
        if self._augmentations:
            inputs = augment_images(inputs, self._augmentations, random)
        return self._batch_builder(inputs, rows, random)

    def build_unaugmented_inputs(self, batch_count: int) -> list[Any]:
        """The inputs of the first `batch_count` batches, distributed as they are at inference."""
        random = np.random.default_rng(self._seed)
        return [
            self._batch_builder(self._inputs[rows].astype(np.float32), rows, random)[0]
            for rows in self._row_indices[:batch_count]
        ]


def train_on_batches(trainer: keras.Model, batches: EpochBatches, on_step: StepCallback) -> Metrics:
    """Take one step on each batch. Return the mean loss, and the accuracy if it is tracked.

    On one CPU, small batches are concatenated into blocks. `fit` runs many steps per call on
    arrays, whereas Python's work between single steps would take a core from the kernels.
    """
    max_block_steps = _BLOCK_BYTES // sum(array.nbytes for array in batches.build_batch(0))
    is_single_cpu = jax.process_count() == 1 and _get_loader_thread_count() == 1
    if is_single_cpu and max_block_steps >= _MIN_STEPS_PER_BLOCK:
        # Nearly equal lengths, because a block of one step would be compiled separately.
        blocks = np.array_split(np.arange(len(batches)), math.ceil(len(batches) / max_block_steps))
        histories = [_fit_block(trainer, batches, block.tolist(), on_step) for block in blocks]
        step_counts = list(map(len, blocks))
    else:
        histories = [collectives.fit_epoch(trainer, _PrefetchingDataset(batches, on_step))]
        step_counts = [len(batches)]
    return {
        name: float(np.average([history[name][0] for history in histories], weights=step_counts))
        for name in ("loss", "accuracy")
        if name in histories[0]
    }


def _fit_block(
    trainer: keras.Model, batches: EpochBatches, indices: list[int], on_step: StepCallback
) -> dict[str, list[float]]:
    arrays = map(np.concatenate, zip(*map(batches.build_batch, indices), strict=True))
    arguments = dict(zip(("x", "y", "sample_weight"), arrays, strict=False))
    callback = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda step, logs: on_step(indices[step]), needs_every_step=False
    )
    result = trainer.fit(
        **arguments, batch_size=batches.batch_size, shuffle=False, verbose=0, callbacks=[callback]
    )
    return dict(result.history)


def _get_loader_thread_count() -> int:
    """A CPU is saturated by the steps. A GPU would be starved by a single loader thread."""
    return 1 if jax.default_backend() == "cpu" else min(8, os.process_cpu_count() or 1)


class _PrefetchingDataset(keras.utils.PyDataset):  # type: ignore[misc]
    def __init__(self, batches: EpochBatches, on_step: StepCallback) -> None:
        super().__init__()
        self._batches, self._on_step = batches, on_step
        # Keras's own `workers` change an epoch's batches when `fit` peeks at the first.
        self._thread_count = _get_loader_thread_count()
        self._executor = ThreadPoolExecutor(self._thread_count)
        self._futures: dict[int, Future[TrainingBatch]] = {}

    def __len__(self) -> int:
        return len(self._batches)

    def __getitem__(self, index: int) -> TrainingBatch:
        self._on_step(index)
        if self._thread_count == 1:
            return self._batches.build_batch(index)
        for pending in range(len(self))[index : index + 2 * self._thread_count]:
            if pending not in self._futures:
                self._futures[pending] = self._executor.submit(self._batches.build_batch, pending)
        return self._futures.pop(index).result()
