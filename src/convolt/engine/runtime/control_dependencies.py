"""No-op custom calls that order XLA's schedule. XLA removes its own barriers before scheduling."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax

from convolt.engine.runtime.custom_call import encode_schedule
from convolt.engine.runtime.kernel_loader import load_kernel
from convolt.kernels.common.base import BufferSpec, Kernel, TaskBuilder
from convolt.kernels.common.schedule import Schedule


@dataclass(frozen=True)
class NoOpKernel(Kernel):
    """Reads and writes nothing, whatever buffers it is given."""

    def describe_operands(self, batch: int) -> dict[str, BufferSpec]:
        return {}

    def describe_results(self, batch: int) -> dict[str, BufferSpec]:
        return {}

    def build_schedule(self, batch: int) -> Schedule:
        return Schedule((0,), 0, 0, 0)

    def emit_task(self, builder: TaskBuilder) -> None:
        pass


def allocate_uninitialized(
    shapes: Sequence[jax.ShapeDtypeStruct],
    dependencies: Sequence[jax.Array],
    aliases: dict[int, int] | None = None,
) -> list[jax.Array]:
    """Returns uninitialized arrays that become available after all `dependencies`."""
    handler = jax.ffi.ffi_call(load_kernel(NoOpKernel()).name, shapes, input_output_aliases=aliases)
    return list(
        handler(encode_schedule(NoOpKernel().build_schedule(0), worker_count=1), *dependencies)
    )


def add_control_dependency(array: jax.Array, dependency: jax.Array) -> jax.Array:
    """Returns an alias of `array` that becomes available after `dependency`."""
    return allocate_uninitialized(
        [jax.ShapeDtypeStruct(array.shape, array.dtype)], [array, dependency], {1: 0}
    )[0]
