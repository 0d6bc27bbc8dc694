"""The Bernoulli mask of dropout, bit-identical to that of `jax.random.bernoulli`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh

from convolt.engine.primitives import OperandNames, Operation
from convolt.engine.runtime.custom_call import NamedArrays, call_kernel
from convolt.engine.sharding import map_over_shards
from convolt.kernels.dropout import BernoulliKernel


@dataclass(frozen=True)
class DropoutMaskOperation(Operation):
    """Takes a threefry "key" as two words, the keep "rate" and, on a shard, its counter offset."""

    shape: tuple[int, ...]

    def apply_sharded(self, mesh: AbstractMesh, operands: NamedArrays) -> list[jax.Array]:
        if not self.shape or self.shape[0] % mesh.size:
            return super().apply_sharded(mesh, operands)
        shard_operation = DropoutMaskOperation((self.shape[0] // mesh.size, *self.shape[1:]))
        offsets = jnp.arange(mesh.size, dtype=jnp.uint32) * math.prod(shard_operation.shape)
        return map_over_shards(mesh, shard_operation, operands | {"first": offsets}, {"first": 0})

    def reference(self, operands: NamedArrays) -> list[jax.Array]:
        key = jax.random.wrap_key_data(operands["key"], impl="threefry2x32")
        if "first" not in operands:
            return [jax.random.bernoulli(key, operands["rate"], self.shape)]
        shard_count, size = jax.sharding.get_abstract_mesh().size, math.prod(self.shape)
        full_mask = jax.random.bernoulli(key, operands["rate"], (shard_count, *self.shape))
        return [full_mask[operands["first"][0] // size]]

    def forward(
        self, operands: NamedArrays, differentiated: OperandNames
    ) -> tuple[list[jax.Array], NamedArrays]:
        operands = {"first": jnp.zeros(1, jnp.uint32)} | operands
        return [
            call_kernel(BernoulliKernel(), math.prod(self.shape), operands)["keep"].reshape(
                self.shape
            )
        ], {}

    def backward(
        self,
        operands: NamedArrays,
        residuals: NamedArrays,
        cotangents: Sequence[jax.Array],
        differentiated: OperandNames,
    ) -> NamedArrays:
        return {"rate": jnp.zeros_like(operands["rate"])}
