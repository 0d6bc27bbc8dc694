"""A workspace: buffers for a step's temporary arrays that are reused from one call to the next.

XLA allocates a program's temporaries on every call. At tens of megabytes the allocator maps fresh
pages, and the page faults take as long as the kernels do. But XLA also assigns temporaries to a
donated argument that nothing reads, if the result that aliases it is produced last. So a step
takes such arguments, and returns them for its next call. Pages that XLA does not assign are never
touched, and use no physical memory.
"""

import collections
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.extend
import numpy as np
from jax.sharding import Sharding

from convolt.engine.primitives import is_forward_equation
from convolt.engine.runtime.control_dependencies import allocate_uninitialized

WorkspaceBuffers = list[jax.Array]
CompiledStep = Callable[..., tuple[Any, ...]]

# The allocator already reuses blocks below these sizes.
_MIN_ARRAY_BYTES, _MIN_TOTAL_BYTES = 1 << 19, 8 << 20
# The gradients that are live together in the backward pass, before any residual is freed.
_GRADIENT_BUFFER_COUNT = 3

# Only one workspace is cached, so that a second step's evicts the first's.
_cached_workspaces: collections.deque[WorkspaceBuffers] = collections.deque(maxlen=1)


def _get_buffer_sizes(buffers: WorkspaceBuffers) -> tuple[int, ...]:
    return tuple(map(len, buffers))


def _create_buffers(
    sizes: tuple[int, ...], dependencies: Sequence[jax.Array] = ()
) -> WorkspaceBuffers:
    return (
        allocate_uninitialized(
            [jax.ShapeDtypeStruct((size,), np.uint8) for size in sizes], dependencies
        )
        if sizes
        else []
    )


def _allocate_workspace(sizes: tuple[int, ...], sharding: Sharding | None) -> WorkspaceBuffers:
    buffers: WorkspaceBuffers = jax.jit(_create_buffers, static_argnums=0, out_shardings=sharding)(
        sizes
    )
    return buffers


def _iterate_result_sizes(jaxpr: Any) -> Iterator[int]:
    for equation in jaxpr.eqns:
        if is_forward_equation(equation):
            yield from (each.aval.size * each.aval.dtype.itemsize for each in equation.outvars)
    for subjaxpr in jax.extend.core.subjaxprs(jaxpr):
        yield from _iterate_result_sizes(subjaxpr)


def compute_buffer_sizes(jaxpr: Any) -> tuple[int, ...]:
    """The byte size of each workspace buffer for a rewritten `jaxpr`. Empty if it needs none."""
    sizes = sorted(size for size in _iterate_result_sizes(jaxpr) if size >= _MIN_ARRAY_BYTES)
    return (*sizes, *sizes[-1:] * _GRADIENT_BUFFER_COUNT) if sum(sizes) >= _MIN_TOTAL_BYTES else ()


def jit_with_workspace(
    step: Callable[..., tuple[Any, ...]], donate_state: bool = True, **options: Any
) -> CompiledStep:
    """Compiles `step(state, ...)` as `(buffers, state, ...) -> (*results, buffers)`."""

    def run_step(buffers: WorkspaceBuffers, *arguments: Any) -> tuple[Any, ...]:
        results = step(*arguments)
        return *results, _create_buffers(_get_buffer_sizes(buffers), jax.tree.leaves(results))

    donated = (0, 1) if donate_state else (0,)
    return jax.jit(run_step, donate_argnums=donated, keep_unused=True, **options)


def acquire_workspace(sizes: tuple[int, ...], sharding: Sharding | None = None) -> WorkspaceBuffers:
    """Reuses or allocates a workspace. With a replicated `sharding`, each device has its own."""
    if not sizes:
        return []
    with contextlib.suppress(IndexError):
        buffers = _cached_workspaces.pop()
        devices = sharding.device_set if sharding else set(jax.local_devices()[:1])
        if _get_buffer_sizes(buffers) == sizes and buffers[0].sharding.device_set == devices:
            return buffers
    return _allocate_workspace(sizes, sharding)


def release_workspace(buffers: WorkspaceBuffers) -> None:
    if buffers:
        _cached_workspaces.append(buffers)


def clear_workspace() -> None:
    _cached_workspaces.clear()
