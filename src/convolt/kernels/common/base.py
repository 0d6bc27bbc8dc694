"""The interface of a kernel, and the IR builder for its task function."""

import abc
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import NamedTuple

from convolt.codegen.ir.builder import IrBuilder
from convolt.codegen.ir.pointers import Pointer
from convolt.codegen.ir.values import ADDRESS, BYTE, FLOAT, INDEX, WORD, Index, Value
from convolt.codegen.target import VectorIsa, get_host_target
from convolt.kernels.common.schedule import (
    PHASE_COUNT,
    PHASE_ENDS,
    UNIT_COUNT,
    UNITS_PER_TASK,
    WORKER_COUNT,
    Schedule,
)
from convolt.kernels.common.sizes import CACHE_LINE_BYTES, round_up

_ELEMENT_TYPES = {"float32": FLOAT, "uint8": BYTE, "bool": BYTE, "uint32": WORD}


class BufferSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: str = "float32"


@dataclass(frozen=True)
class Kernel(abc.ABC):
    """The generated code must depend only on the fields, which are the cache key."""

    isa: VectorIsa = field(default_factory=lambda: get_host_target().isa, kw_only=True)

    @property
    def aliases(self) -> dict[str, str]:
        """Maps each operand that may be overwritten to the result that reuses its memory."""
        return {}

    @abc.abstractmethod
    def describe_operands(self, batch: int) -> dict[str, BufferSpec]: ...

    @abc.abstractmethod
    def describe_results(self, batch: int) -> dict[str, BufferSpec]: ...

    @abc.abstractmethod
    def build_schedule(self, batch: int) -> Schedule: ...

    @abc.abstractmethod
    def emit_task(self, builder: TaskBuilder) -> None:
        """Emits one task. Together, the tasks must write all results and no other buffer."""


class ScratchSize(NamedTuple):
    """The bytes of scratch memory for one call: shared by all workers, and private to each."""

    shared: int
    private: int

    def get_total_bytes(self, workers: int) -> int:
        # One extra cache line allows the start to be aligned.
        return self.shared + workers * self.private + CACHE_LINE_BYTES


class TaskBuilder(IrBuilder):
    """The builder that `Kernel.emit_task` receives.

    It defines the function `task(buffers, task_index, worker)`, where `buffers` holds the addresses
    of the schedule, the operands, the results and the scratch memory.
    """

    def __init__(self, kernel: Kernel, name: str) -> None:
        super().__init__(kernel.isa)
        self.scratch = ScratchSize(0, 0)
        self._phase_count = 0
        with self.define_function(name, ADDRESS, INDEX, INDEX) as (
            addresses,
            self._task_index,
            worker,
        ):
            buffers = self.to_pointer(addresses, ADDRESS)
            self._schedule = buffers.load_pointer(WORD)
            specs = kernel.describe_operands(1) | kernel.describe_results(1)
            self.buffers = {
                name: (buffers + index).load_pointer(_ELEMENT_TYPES[buffer.dtype])
                for index, (name, buffer) in enumerate(specs.items(), start=1)
            }
            self.unit_count, self.units_per_task = (
                self.to_index(self._schedule[each]) for each in (UNIT_COUNT, UNITS_PER_TASK)
            )

            start = (buffers + len(specs) + 1).load_pointer(BYTE)
            self._shared = start + (
                -self.emit_value(f"ptrtoint {start} to i64", INDEX) & CACHE_LINE_BYTES - 1
            )
            # Placeholders: the scratch sizes are known only after the body is emitted.
            shared, private = Value(self, "SHARED", INDEX), Value(self, "PRIVATE", INDEX)
            self._private = self._shared + (shared + worker * private)
            kernel.emit_task(self)

    def render_module(self) -> str:
        text = super().render_module().replace("SHARED", str(self.scratch.shared))
        return text.replace("PRIVATE", str(self.scratch.private))

    def load_parameter(self, index: int) -> Value:
        return self.to_index(self._schedule[self._schedule[PHASE_COUNT] + (PHASE_ENDS + index)])

    def isolate_block(self) -> AbstractContextManager[None]:
        """Keeps LLVM from interleaving a block with later code, which would spill registers.

        The block is guarded by a condition that is always true but opaque to LLVM.
        """
        return self.when(self._schedule[WORKER_COUNT] > 0)

    def _count_tasks_before(self, phase: int) -> Value:
        return self.to_index(self._schedule[PHASE_ENDS + phase - 1] if phase else 0)

    def count_phase_tasks(self, phase: int) -> Value:
        return self._count_tasks_before(phase + 1) - self._count_tasks_before(phase)

    def emit_phase(self) -> Iterator[Value]:
        """Emits the next phase; yields the task's index within it."""
        task = self._task_index - self._count_tasks_before(self._phase_count)
        self._phase_count += 1
        with self.when((task >= 0) & (task < self.count_phase_tasks(self._phase_count - 1))):
            yield task

    def emit_task_range(self) -> Iterator[tuple[Value, Value, Value]]:
        """Emits the main phase; yields the task's index, first unit and unit count."""
        for task in self.emit_phase():
            first = task * self.units_per_task
            yield task, first, (self.unit_count - first).clamp_max(self.units_per_task)

    def emit_parallel_loop(self, count: Index) -> Iterator[Index]:
        """Emits a phase that divides a loop over `range(count)` among its tasks."""
        for task in self.emit_phase():
            task_count = self.count_phase_tasks(self._phase_count - 1)
            yield from self.range(task * count // task_count, (task + 1) * count // task_count)

    def allocate_shared(self, *shape: int) -> Pointer:
        """Allocates scratch floats that one phase writes and a later phase reads."""
        start = self.scratch.shared
        self.scratch = self.scratch._replace(shared=start + _compute_padded_bytes(shape))
        return (self._shared + start).cast_to(FLOAT)

    def allocate_private(self, *shape: int, element: str = FLOAT) -> Pointer:
        """Allocates uninitialized scratch memory, private to the worker, 4 bytes per element."""
        start = self.scratch.private
        self.scratch = self.scratch._replace(private=start + _compute_padded_bytes(shape))
        return (self._private + start).cast_to(element)


def _compute_padded_bytes(shape: tuple[int, ...]) -> int:
    # The extra cache line allows a full vector load at the array's last element.
    return round_up(4 * math.prod(shape), CACHE_LINE_BYTES) + CACHE_LINE_BYTES
