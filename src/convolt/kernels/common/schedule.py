"""The partition of a kernel's work into phases and tasks."""

from typing import NamedTuple

from convolt.kernels.common.sizes import ceil_div, round_up

TARGET_TASK_COUNT = 32
"""Two for each of 16 cores. It is a constant so that results do not depend on the core count."""
NOMINAL_BATCH = 64
"""The cost model's batch size. The actual one could make a short last batch recompile kernels."""
_MIN_TASK_CYCLES = 20_000


class Schedule(NamedTuple):
    """The batch-dependent values. Tasks read them at run time, so one kernel serves every batch."""

    task_counts: tuple[int, ...]
    """The task count of each phase. A phase starts when the previous one has finished."""
    unit_count: int
    units_per_task: int
    """Task `i` of the main phase starts at unit `i * units_per_task`."""
    cycles: float
    """The estimated single-core cost, which decides whether to use more threads."""
    parameters: tuple[int, ...] = ()
    """Kernel-specific values, read by `TaskBuilder.load_parameter`."""

    def prepend_phase(self, task_count: int) -> Schedule:
        """Returns a copy with a new first phase."""
        return self._replace(task_counts=(task_count, *self.task_counts))

    def append_phase(self, task_count: int) -> Schedule:
        return self._replace(task_counts=(*self.task_counts, task_count))


# Indices into the encoded schedule, an array of 32-bit words. From PHASE_ENDS on it holds the
# cumulative task count of each phase, and then the parameters.
WORKER_COUNT, UNIT_COUNT, UNITS_PER_TASK, PHASE_COUNT, PHASE_ENDS = range(5)


def partition_work(
    unit_count: int,
    unit_cycles: float,
    *,
    min_units: int = 1,
    multiple: int = 1,
    max_tasks: int = TARGET_TASK_COUNT,
) -> Schedule:
    """Returns one phase of equal tasks, each long enough to amortize its dispatch."""
    cycles = unit_count * unit_cycles
    task_count = max(
        1, min(max_tasks, int(cycles / _MIN_TASK_CYCLES), ceil_div(unit_count, min_units))
    )
    # A power-of-two task count divides evenly among common core counts.
    units_per_task = round_up(ceil_div(unit_count, 1 << task_count.bit_length() - 1), multiple)
    return Schedule((ceil_div(unit_count, units_per_task),), unit_count, units_per_task, cycles)


def count_copy_tasks(float_count: int) -> int:
    """Returns the task count for a memory-bound phase that copies `float_count` floats."""
    return min(TARGET_TASK_COUNT, ceil_div(float_count, _MIN_TASK_CYCLES * 2))
