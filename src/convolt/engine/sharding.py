"""Runs kernels on arrays that are sharded along the batch axis, as by Keras's `DataParallel`.

XLA cannot partition a custom call, so it would all-gather the batch on every device. Under
`shard_map` each device runs the kernel on its own shard, and JAX sums the weight gradients.
"""

from collections.abc import Callable, Mapping, Sequence

import jax
from jax.sharding import AbstractMesh, AxisType, PartitionSpec

from convolt.engine.runtime.custom_call import NamedArrays


def find_data_parallel_mesh(operands: NamedArrays) -> AbstractMesh | None:
    """The one-dimensional mesh of `operands`, if it has several devices and XLA partitions it."""
    for operand in operands.values():
        mesh: AbstractMesh = jax.typeof(operand).sharding.mesh
        if mesh.size > 1 and tuple(mesh.axis_types) == (AxisType.Auto,):
            return mesh
    return None


def map_over_shards(
    mesh: AbstractMesh,
    function: Callable[..., list[jax.Array]],
    operands: NamedArrays,
    batch_axes: Mapping[str, int],
    output_axes: int | Sequence[int] | None = 0,
) -> list[jax.Array]:
    """Applies `function(**operands)` to each device's shard of the batch.

    `batch_axes` and `output_axes` are the batch axes of the batched operands and of the outputs.
    If the device count does not divide the batch size, the computation is replicated.
    """
    if any(
        operands[name].shape[batch_axes[name]] % mesh.size for name in batch_axes.keys() & operands
    ):
        batch_axes, output_axes = {}, None

    def build_partition_spec(axis: int | None) -> PartitionSpec:
        return PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, *mesh.axis_names)

    # JAX would sort the keys of a dictionary, and operations keep their operands' order.
    outputs: list[jax.Array] = jax.shard_map(
        lambda *arrays: function(**dict(zip(operands, arrays, strict=True))),
        mesh=mesh,
        in_specs=tuple(build_partition_spec(batch_axes.get(name)) for name in operands),
        out_specs=list(map(build_partition_spec, output_axes))
        if isinstance(output_axes, Sequence)
        else build_partition_spec(output_axes),
        check_vma=False,
    )(*operands.values())
    return outputs
