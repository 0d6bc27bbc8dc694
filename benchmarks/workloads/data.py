"""Seeded synthetic data for a workload."""

import numpy as np

from benchmarks.workloads.layers import CLASSES, Embedding, Workload

LABEL_NOISE_FRACTION = 0.2


def make_data(workload: Workload, rows: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Inputs and targets.

    The data must not favour a kernel that skips zeros. So the inputs are dense, with no flat
    background; each is its class's pattern under noise, because a network with nothing to learn
    lets its ReLUs die; and some labels are wrong, so that the gradient never vanishes.
    """
    random = np.random.default_rng(seed)
    patterns = random.random((CLASSES, *workload.input_shape), dtype=np.float32)
    labels = random.integers(CLASSES, size=rows, dtype=np.int32)
    inputs = random.random((rows, *workload.input_shape), dtype=np.float32)
    inputs += patterns[labels]
    inputs /= 2
    if workload.reconstructs:
        return inputs, inputs
    first = workload.layers[0]
    if isinstance(first, Embedding):
        inputs = 1 + (inputs * (first.vocabulary - 2)).astype(np.int32)
        if first.masked:
            (steps,) = workload.input_shape
            inputs[np.arange(steps) >= random.integers(steps // 2, steps + 1, (rows, 1))] = 0
    wrong = random.random(rows) < LABEL_NOISE_FRACTION
    labels[wrong] = random.integers(CLASSES, size=wrong.sum())
    return inputs, labels
