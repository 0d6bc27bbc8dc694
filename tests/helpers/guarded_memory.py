"""Runs a kernel's tasks without XLA, with a guard page next to every buffer."""

import ctypes
import itertools
import math
import mmap
import sys

import numpy as np

from convolt.engine.runtime import custom_call, kernel_loader
from convolt.kernels.epilogue.spec import NO_GRADIENT_INDEX

PAGE_BYTES = mmap.PAGESIZE
CANARY = 0xA5
TaskFunction = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)


class GuardedBuffer:
    """A copy of `array` with a guard page at one end and canary bytes at the other."""

    def __init__(self, array, at_end):
        size = math.ceil(array.nbytes / PAGE_BYTES) * PAGE_BYTES + PAGE_BYTES
        mapping = np.frombuffer(mmap.mmap(-1, size + 2 * PAGE_BYTES), np.uint8)
        usable = mapping[PAGE_BYTES:-PAGE_BYTES]
        usable[:] = CANARY
        boundary = size - array.nbytes if at_end else array.nbytes
        self.bytes, self.canaries = (
            (usable[boundary:], usable[:boundary])
            if at_end
            else (usable[:boundary], usable[boundary:])
        )
        self.bytes[:] = np.frombuffer(array.tobytes(), np.uint8)
        if sys.platform != "win32":
            protect = ctypes.CDLL(None).mprotect
            for page in (mapping[:PAGE_BYTES], mapping[-PAGE_BYTES:]):
                assert (
                    protect(ctypes.c_void_p(page.ctypes.data), ctypes.c_size_t(PAGE_BYTES), 0) == 0
                )


def get_window_size(kernel):
    """The size of the pooling window whose indices `kernel` reads."""
    sources = [kernel, *(getattr(kernel, name, None) for name in ("source", "x", "dz"))]
    return max(source.epilogue.window_size for source in sources if hasattr(source, "epilogue"))


def generate_operands(kernel, batch_size):
    random = np.random.default_rng(0)

    def generate_operand(name, buffer):
        if name == "argmax":
            argmax_indices = np.array(
                [*range(get_window_size(kernel)), NO_GRADIENT_INDEX], np.uint8
            )
            indices = random.choice(argmax_indices, buffer.shape)
            # The first and last windows are next to the guard pages, so they get every index.
            indices[0, 0, 0] = np.resize(argmax_indices, buffer.shape[-1])
            indices[-1, -1, -1] = np.resize(np.roll(argmax_indices[::-1], -1), buffer.shape[-1])
            return indices
        if buffer.dtype == "float32":
            return np.asarray(random.uniform(-1, 1, buffer.shape), np.float32)
        return random.integers(0, 2, buffer.shape).astype(buffer.dtype)

    return [generate_operand(*each) for each in kernel.describe_operands(batch_size).items()]


def run_tasks(kernel, batch_size, loaded, *, worker_count=1, reverse=False, fill_byte=0):
    """Returns the kernel's results. Result and scratch buffers are prefilled with `fill_byte`."""
    schedule, results = kernel.build_schedule(batch_size), kernel.describe_results(batch_size)
    operands = [
        custom_call.encode_schedule(schedule, worker_count),
        *generate_operands(kernel, batch_size),
    ]
    sizes = [math.prod(each.shape) * np.dtype(each.dtype).itemsize for each in results.values()]
    outputs = [
        np.full(size, fill_byte, np.uint8)
        for size in [*sizes, loaded.scratch.get_total_bytes(worker_count)]
    ]
    buffers = [GuardedBuffer(each, at_end=reverse) for each in operands + outputs]
    addresses = (ctypes.c_void_p * len(buffers))(*(each.bytes.ctypes.data for each in buffers))

    for start, end in itertools.pairwise([0, *itertools.accumulate(schedule.task_counts)]):
        for task_index in range(start, end)[:: -1 if reverse else 1]:
            TaskFunction(loaded.task_address)(addresses, task_index, task_index % worker_count)

    assert all((each.canaries == CANARY).all() for each in buffers)
    assert all(
        each.bytes.tobytes() == array.tobytes()
        for each, array in zip(buffers, operands, strict=False)
    )
    written = zip(results.items(), buffers[len(operands) :], strict=False)
    return {
        name: each.bytes.view(buffer.dtype).copy()
        for (name, buffer), each in written
        if name != "partial_sums"
    }


def check_memory_safety(kernel, batch_size):
    """Asserts no out-of-bounds access, and no dependence on task order or uninitialized memory."""
    loaded = kernel_loader.load_kernel(kernel)
    serial_results = run_tasks(kernel, batch_size, loaded)
    # Bytes of 0xFF are NaN as floats.
    reordered_results = run_tasks(
        kernel, batch_size, loaded, worker_count=3, reverse=True, fill_byte=0xFF
    )
    for name, result in serial_results.items():
        assert result.tobytes() == reordered_results[name].tobytes(), (kernel, name)
