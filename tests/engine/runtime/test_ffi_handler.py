import ctypes
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

from convolt import engine
from convolt.codegen import llvm_jit
from convolt.engine.runtime import custom_call, ffi_handler, kernel_loader
from convolt.kernels.common.schedule import Schedule
from tests.helpers.parity import (
    apply_max_pool,
    convolve,
    sample_normal,
)


def test_ffi_version_installed_is_supported():
    assert ffi_handler.is_supported_version(ffi_handler.read_api_version())


@pytest.mark.parametrize(
    ("version", "expected"),
    [((0, 2), False), ((0, 3), True), ((0, 5), True), ((0, 19), True), ((1, 0), False)],
)
def test_ffi_version_minor_from_three_is_supported(version, expected):
    assert ffi_handler.is_supported_version(version) is expected


@pytest.mark.skipif(not shutil.which("cc"), reason="the header is checked with a C compiler")
def test_ffi_offsets_match_c_header(tmp_path):
    checks = [
        f"offsetof(XLA_FFI_{name.replace('.', ', ', 1)}) == {offset}"
        for name, offset in ffi_handler.OFFSETS.items()
    ] + [f"XLA_FFI_Extension_Metadata == {ffi_handler.METADATA_EXTENSION}"]
    source = tmp_path / "offsets.c"
    lines = [f'_Static_assert({check}, "{check}");' for check in checks]
    source.write_text("\n".join(['#include "xla/ffi/api/c_api.h"', *lines]))
    command = ["cc", "-fsyntax-only", "-I", jax.ffi.include_dir(), source]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


def test_dispatcher_thread_pool_errors_are_destroyed_and_all_tasks_run():
    """Calls the dispatcher with a mock of XLA's API whose `Schedule` always fails."""
    errors, destroyed, finished = [0x1000, 0x2000], [], []
    pending_errors = iter(errors)
    words = ctypes.POINTER(ctypes.c_uint64)

    @ctypes.CFUNCTYPE(ctypes.c_void_p, words)
    def get_thread_count(arguments):
        ctypes.c_int64.from_address(arguments[3]).value = 3

    schedule_task = ctypes.CFUNCTYPE(ctypes.c_void_p, words)(lambda _: next(pending_errors))
    destroy_error = ctypes.CFUNCTYPE(None, words)(lambda arguments: destroyed.append(arguments[2]))
    run_task = ctypes.CFUNCTYPE(ctypes.c_void_p, words, ctypes.c_int64, ctypes.c_int64)(
        lambda buffers, index, worker: finished.append(index)
    )

    def build_struct(fields):
        struct = np.zeros(32, np.uint64)
        for name, value in fields.items():
            struct[ffi_handler.OFFSETS[name] // 8] = ctypes.cast(value, ctypes.c_void_p).value
        return struct

    api = build_struct(
        {
            "Api.XLA_FFI_ThreadPool_NumThreads": get_thread_count,
            "Api.XLA_FFI_ThreadPool_Schedule": schedule_task,
            "Api.XLA_FFI_Error_Destroy": destroy_error,
        }
    )
    schedule = custom_call.encode_schedule(
        Schedule((5,), unit_count=5, units_per_task=1, cycles=0), worker_count=3
    )
    buffer = build_struct({"Buffer.data": schedule.ctypes.data})
    operands = np.array([buffer.ctypes.data], np.uint64)
    frame = build_struct(
        {
            "CallFrame.api": api.ctypes.data,
            "CallFrame.args.size": 1,
            "CallFrame.args.args": operands.ctypes.data,
        }
    )
    kernel_loader._load_dispatcher()
    dispatch = ctypes.CFUNCTYPE(*[ctypes.c_void_p] * 3)(
        llvm_jit.get_symbol_address(ffi_handler.DISPATCH_SYMBOL)
    )
    assert dispatch(frame.ctypes.data, ctypes.cast(run_task, ctypes.c_void_p)) is None
    assert destroyed == errors
    assert finished == [0, 1, 2, 3, 4]


def test_dispatcher_concurrent_calls_match_bitwise():
    random = np.random.default_rng(0)
    x, weights = sample_normal(random, 8, 20, 20, 16), sample_normal(random, 3, 3, 16, 16)
    gradient = jax.jit(jax.grad(engine.accelerate(lambda w: apply_max_pool(convolve(x, w)).sum())))
    with ThreadPoolExecutor(6) as pool:
        assert (
            len(set(pool.map(lambda _: np.asarray(gradient(weights)).tobytes(), range(300)))) == 1
        )
