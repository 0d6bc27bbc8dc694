"""The FFI handler that XLA calls, and the dispatcher that runs tasks on XLA's thread pool.

Each worker starts at its own range of a phase's tasks, whose data may still be in its cache from
the previous kernel, and then steals unclaimed tasks. The calling thread is a worker too, since it
may be the pool's only free thread. A pool thread may start after the call has returned, so the
shared job record is heap-allocated and reference-counted.
"""

import re
from pathlib import Path

import jax

from convolt.codegen.ir.builder import IrBuilder
from convolt.codegen.ir.pointers import Pointer, Variable
from convolt.codegen.ir.values import ADDRESS, BIT, BYTE, INDEX, WORD, Index, Value
from convolt.codegen.target import CpuTarget
from convolt.kernels.common.schedule import PHASE_COUNT, PHASE_ENDS, WORKER_COUNT

DISPATCH_SYMBOL = "convolt_dispatch"

# A new minor version keeps these offsets (see `c_api.h`), and the self-test verifies that it did.
MIN_VERSION = (0, 3)
OFFSETS = {
    "CallFrame.extension_start": 8,
    "CallFrame.api": 16,
    "CallFrame.ctx": 24,
    "CallFrame.args.size": 56,
    "CallFrame.args.args": 72,
    "CallFrame.rets.size": 96,
    "CallFrame.rets.rets": 112,
    "Buffer.data": 24,
    "Metadata_Extension.extension_base.type": 8,
    "Metadata_Extension.metadata": 24,
    "Metadata.api_version.major_version": 24,
    "Metadata.api_version.minor_version": 28,
    "Metadata.traits": 32,
    "Metadata.state_type_id": 40,
    "Api.XLA_FFI_Error_Destroy": 64,
    "Api.XLA_FFI_ThreadPool_Schedule": 136,
    "Api.XLA_FFI_ThreadPool_NumThreads": 144,
    "Error_Destroy_Args.error": 16,
    "ThreadPool_Schedule_Args.ctx": 16,
    "ThreadPool_Schedule_Args.task": 24,
    "ThreadPool_Schedule_Args.data": 32,
    "ThreadPool_NumThreads_Args.ctx": 16,
    "ThreadPool_NumThreads_Args.num_threads": 24,
}
"""Byte offsets in the structs of `xla/ffi/api/c_api.h`."""
METADATA_EXTENSION = 1

# The indices of a job's fields. The finished task count has its own cache line, to avoid false
# sharing. The buffer addresses follow, then the end of each phase, then a claim flag per task.
(
    _FINISHED_TASK_COUNT,
    _REFERENCE_COUNT,
    _STARTED_WORKER_COUNT,
    _WORKER_COUNT,
    _TASK_COUNT,
    _TASK_FUNCTION,
    _PHASE_ENDS_OFFSET,
    _CLAIMS_OFFSET,
    _BUFFERS_OFFSET,
) = (0, *range(16, 24))
# About a tenth of a millisecond. A longer wait means that the awaited thread was preempted.
_SPINS_BEFORE_YIELDING = 1 << 12


def read_api_version() -> tuple[int, ...]:
    """The (major, minor) FFI version of the installed jaxlib."""
    header = Path(jax.ffi.include_dir(), "xla", "ffi", "api", "c_api.h").read_text(encoding="utf-8")
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header)))


def is_supported_version(version: tuple[int, ...]) -> bool:
    return version >= MIN_VERSION and version[0] == MIN_VERSION[0]


def _get_field_pointer(struct: Pointer, name: str, element: str = ADDRESS) -> Pointer:
    return (struct.cast_to(BYTE) + OFFSETS[name]).cast_to(element)


def emit_handler(builder: IrBuilder, name: str, task: str) -> None:
    """Defines the function that XLA registers for a kernel."""
    with builder.define_function(name, ADDRESS) as (frame,):
        builder.emit_instruction(
            builder.format_call(DISPATCH_SYMBOL, ADDRESS, frame, builder.get_function_address(task))
        )


def build_dispatcher(target: CpuTarget) -> IrBuilder:
    builder = IrBuilder(target.isa)
    with builder.define_function("convolt_run_worker", ADDRESS) as (address,):
        job = builder.to_pointer(address, INDEX)
        _emit_worker_loop(builder, job, (job + _STARTED_WORKER_COUNT).fetch_add(1) + 1, target)
        _emit_release_job(builder, job)

    with builder.define_function(DISPATCH_SYMBOL, ADDRESS, ADDRESS) as (address, task_function):
        frame = builder.to_pointer(address, BYTE)
        is_metadata_query = _emit_metadata_response(builder, frame)
        with builder.when(~is_metadata_query):
            job = _emit_create_job(builder, frame, builder.to_pointer(task_function, BYTE))
            _emit_schedule_workers(builder, frame, job)
            _emit_worker_loop(builder, job, builder.to_index(0), target)
            _emit_spin_wait(builder, job, job[_TASK_COUNT], target)
            _emit_release_job(builder, job)
    return builder


def _emit_metadata_response(builder: IrBuilder, frame: Pointer) -> Value:
    extension = _get_field_pointer(frame, "CallFrame.extension_start")
    is_query = Variable(~extension.cast_to(INDEX)[0].equals(0))
    with builder.when(is_query.value):
        kind = _get_field_pointer(
            extension.load_pointer(BYTE), "Metadata_Extension.extension_base.type", WORD
        )
        is_query.set(kind[0].equals(METADATA_EXTENSION))
    with builder.when(is_query.value):
        metadata = _get_field_pointer(
            extension.load_pointer(BYTE), "Metadata_Extension.metadata"
        ).load_pointer(BYTE)
        # XLA rejects a handler that reports a version newer, or much older, than its own.
        major, minor = read_api_version()
        _get_field_pointer(metadata, "Metadata.api_version.major_version", WORD)[0] = major
        _get_field_pointer(metadata, "Metadata.api_version.minor_version", WORD)[0] = minor
        _get_field_pointer(metadata, "Metadata.traits", WORD)[0] = 0
        _get_field_pointer(metadata, "Metadata.state_type_id", INDEX)[0] = 0
    return is_query.value


def _emit_create_job(builder: IrBuilder, frame: Pointer, task_function: Pointer) -> Pointer:
    operand_count, result_count = (
        _get_field_pointer(frame, f"CallFrame.{group}.size", INDEX)[0] for group in ("args", "rets")
    )

    def load_buffer_address(group: str, index: Index) -> Pointer:
        buffers = _get_field_pointer(frame, f"CallFrame.{group}.{group}").load_pointer(ADDRESS)
        return _get_field_pointer((buffers + index).load_pointer(BYTE), "Buffer.data").load_pointer(
            WORD
        )

    schedule = load_buffer_address("args", 0)
    phase_count = builder.to_index(schedule[PHASE_COUNT])
    task_count = builder.to_index(schedule[phase_count + (PHASE_ENDS - 1)])
    ends_offset = operand_count + result_count + _BUFFERS_OFFSET
    claims_offset = ends_offset + phase_count
    job = builder.to_pointer(
        builder.emit_value(
            builder.format_call("calloc", ADDRESS, claims_offset + task_count, builder.to_index(8)),
            ADDRESS,
        ),
        INDEX,
    )
    for group, count, first in (("args", operand_count, 0), ("rets", result_count, operand_count)):
        for index in builder.range(count):
            job[index + first + _BUFFERS_OFFSET] = load_buffer_address(group, index)
    for phase in builder.range(phase_count):
        job[ends_offset + phase] = builder.to_index(schedule[phase + PHASE_ENDS])
    (
        job[_REFERENCE_COUNT],
        job[_TASK_COUNT],
        job[_TASK_FUNCTION],
        job[_PHASE_ENDS_OFFSET],
        job[_CLAIMS_OFFSET],
    ) = 1, task_count, task_function, ends_offset, claims_offset
    job[_WORKER_COUNT] = builder.to_index(schedule[WORKER_COUNT])
    return job


def _format_api_call(
    builder: IrBuilder, frame: Pointer, function: str, result: str, **fields: Pointer
) -> str:
    """The instruction that calls `XLA_FFI_<function>` with an arguments struct of `fields`."""
    size = 2 + len(fields)
    arguments = builder.allocate_stack(INDEX, size)
    arguments[0], arguments[1] = 8 * size, 0
    for name, value in fields.items():
        _get_field_pointer(arguments, f"{function}_Args.{name}")[0] = value
    api = _get_field_pointer(frame, "CallFrame.api").load_pointer(BYTE)
    return builder.format_call(
        _get_field_pointer(api, f"Api.XLA_FFI_{function}").load_pointer(BYTE), result, arguments
    )


def _emit_thread_pool_call(
    builder: IrBuilder, frame: Pointer, function: str, **fields: Pointer
) -> Value:
    """Calls one of the thread pool's functions, and returns whether it succeeded."""
    context = _get_field_pointer(frame, "CallFrame.ctx").load_pointer(BYTE)
    instruction = _format_api_call(
        builder, frame, f"ThreadPool_{function}", ADDRESS, ctx=context, **fields
    )
    error = builder.to_pointer(builder.emit_value(instruction, ADDRESS), BYTE)
    succeeded = builder.emit_value(f"icmp eq {error}, null", BIT)
    with builder.when(~succeeded):
        # The caller owns the error. The calling thread runs the tasks, so it is not reported.
        builder.emit_instruction(
            _format_api_call(builder, frame, "Error_Destroy", "void", error=error)
        )
    return succeeded


def _emit_schedule_workers(builder: IrBuilder, frame: Pointer, job: Pointer) -> None:
    with builder.when(job[_WORKER_COUNT] > 1):
        thread_count = builder.allocate_stack(INDEX)
        thread_count[0] = 1
        _emit_thread_pool_call(builder, frame, "NumThreads", num_threads=thread_count)
        job[_WORKER_COUNT] = job[_WORKER_COUNT].clamp_max(thread_count[0].clamp_min(1))
        for _ in builder.range(1, job[_WORKER_COUNT]):
            (job + _REFERENCE_COUNT).fetch_add(1)
            is_scheduled = _emit_thread_pool_call(
                builder,
                frame,
                "Schedule",
                task=builder.get_function_address("convolt_run_worker"),
                data=job,
            )
            with builder.when(~is_scheduled):
                (job + _REFERENCE_COUNT).fetch_add(-1)


def _emit_worker_loop(builder: IrBuilder, job: Pointer, worker: Value, target: CpuTarget) -> None:
    start = Variable(builder.to_index(0))
    for end_index in builder.range(job[_PHASE_ENDS_OFFSET], job[_CLAIMS_OFFSET]):
        first_task, task_count = start.value, job[end_index] - start.value
        worker_start = task_count * worker // job[_WORKER_COUNT]
        for iteration in builder.range(task_count):
            task_index = first_task + (worker_start + iteration) % task_count
            claim = job + (job[_CLAIMS_OFFSET] + task_index)
            # Only an unfinished task proves that the call, and so its buffers, are still alive.
            with (
                builder.when(claim.load_acquire().equals(0)),
                builder.when(claim.fetch_add(1).equals(0)),
            ):
                _emit_spin_wait(builder, job, first_task, target)
                builder.emit_instruction(
                    builder.format_call(
                        (job + _TASK_FUNCTION).load_pointer(BYTE),
                        ADDRESS,
                        job + _BUFFERS_OFFSET,
                        task_index,
                        worker,
                    )
                )
                (job + _FINISHED_TASK_COUNT).fetch_add(1)
        start.set(job[end_index])


def _emit_spin_wait(builder: IrBuilder, job: Pointer, task_count: Value, target: CpuTarget) -> None:
    spin_count = Variable(builder.to_index(0))
    with builder.do_while() as is_waiting:
        is_waiting.set((job + _FINISHED_TASK_COUNT).load_acquire() < task_count)
        with builder.when(is_waiting.value):
            _emit_pause(builder, target)
            spin_count += 1
            with builder.when(spin_count.value > _SPINS_BEFORE_YIELDING):
                is_windows = "windows" in target.triple
                builder.emit_instruction(
                    builder.format_call("SwitchToThread" if is_windows else "sched_yield", WORD)
                )


def _emit_pause(builder: IrBuilder, target: CpuTarget) -> None:
    """Yields the core's execution units to its SMT sibling for tens of cycles."""
    if target.triple.startswith("x86_64"):
        builder.emit_instruction(builder.format_call("llvm.x86.sse2.pause", "void"))
    elif target.triple.startswith(("aarch64", "arm64")):
        # `yield` is a no-op on most Arm cores, so spin locks there use `isb sy`.
        builder.emit_instruction(
            builder.format_call("llvm.aarch64.isb", "void", builder.make_constant(15, WORD))
        )


def _emit_release_job(builder: IrBuilder, job: Pointer) -> None:
    with builder.when((job + _REFERENCE_COUNT).fetch_add(-1).equals(1)):
        builder.emit_instruction(builder.format_call("free", "void", job))
