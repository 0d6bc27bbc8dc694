"""The per-channel statistics of batch normalization."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh

from convolt.engine.primitives import OperandNames, Operation
from convolt.engine.runtime.custom_call import NamedArrays, call_kernel
from convolt.engine.sharding import map_over_shards
from convolt.kernels.batch_norm import MomentsKernel


def _merge_moments(means: jax.Array, m2s: jax.Array, sizes: np.ndarray) -> list[jax.Array]:
    """Merges the means and the sums of squared deviations (M2) of groups of `sizes` elements."""
    counts = sizes.astype(np.float32)[:, None]
    mean = (means * (counts / int(sizes.sum()))).sum(axis=0)
    return [mean, (m2s + counts * jnp.square(means - mean)).sum(axis=0)]


@dataclass(frozen=True)
class BatchStatisticsOperation(Operation):
    """Takes "x" as [pixel, channel]. Returns each channel's mean and Σ (x - mean)²."""

    def apply_sharded(self, mesh: AbstractMesh, operands: NamedArrays) -> list[jax.Array]:
        def compute_shard_moments(x: jax.Array) -> list[jax.Array]:
            return [jnp.stack(self(x=x))[None]]

        means, m2s = map_over_shards(mesh, compute_shard_moments, operands, {"x": 0})[0].swapaxes(
            0, 1
        )
        return _merge_moments(means, m2s, np.full(len(means), len(operands["x"]) // len(means)))

    def reference(self, operands: NamedArrays) -> list[jax.Array]:
        mean = operands["x"].mean(axis=0)
        return [mean, jnp.square(operands["x"] - mean).sum(axis=0)]

    def forward(
        self, operands: NamedArrays, differentiated: OperandNames
    ) -> tuple[list[jax.Array], NamedArrays]:
        pixel_count, channel_count = operands["x"].shape
        kernel = MomentsKernel(channel_count)
        means, m2s = call_kernel(kernel, pixel_count, operands)["moments"].swapaxes(0, 1)
        step = kernel.build_schedule(pixel_count).units_per_task
        mean, m2 = _merge_moments(means, m2s, np.minimum(step, np.arange(pixel_count, 0, -step)))
        return [mean, m2], {"mean": mean} if differentiated else {}

    def backward(
        self,
        operands: NamedArrays,
        residuals: NamedArrays,
        cotangents: Sequence[jax.Array],
        differentiated: OperandNames,
    ) -> NamedArrays:
        x, (dmean, dm2) = operands["x"], cotangents
        return {"x": dmean / len(x) + (x - residuals["mean"]) * (2 * dm2)}
