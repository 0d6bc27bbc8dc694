"""Compiles a kernel, or finds it in the cache, and registers it with XLA."""

import ctypes
import functools
import os
import struct
import sys
import threading
from collections.abc import Callable
from typing import NamedTuple

import jax

from convolt.codegen import llvm_jit
from convolt.codegen.target import get_host_target
from convolt.engine.runtime import ffi_handler, kernel_cache
from convolt.kernels.common.base import Kernel, ScratchSize, TaskBuilder

_SCRATCH_HEADER = struct.Struct("<qq")


class LoadedKernel(NamedTuple):
    name: str
    scratch: ScratchSize
    task_address: int


_lock = threading.Lock()
# Kernels are never unloaded: a compiled program may call them, and XLA registers a name once.
_loaded_kernels: dict[Kernel, LoadedKernel] = {}


def generate_ir(kernel: Kernel, name: str) -> TaskBuilder:
    builder = TaskBuilder(kernel, f"{name}_task")
    ffi_handler.emit_handler(builder, name, f"{name}_task")
    return builder


def load_kernel(kernel: Kernel) -> LoadedKernel:
    with _lock:
        if kernel not in _loaded_kernels:
            _load_dispatcher()
            _loaded_kernels[kernel] = _compile_and_register(kernel)
        return _loaded_kernels[kernel]


@functools.cache
def _load_dispatcher() -> None:
    key = kernel_cache.compute_key(ffi_handler.DISPATCH_SYMBOL)
    llvm_jit.load_object(
        _read_or_build(
            key,
            lambda: llvm_jit.compile_object(
                ffi_handler.build_dispatcher(get_host_target()).render_module(), get_host_target()
            ),
        )
    )


def _compile_and_register(kernel: Kernel) -> LoadedKernel:
    key = kernel_cache.compute_key(repr(kernel))
    name = f"convolt_{type(kernel).__name__}_{key}"

    def compile_kernel() -> bytes:
        builder = generate_ir(kernel, name)
        return _SCRATCH_HEADER.pack(*builder.scratch) + llvm_jit.compile_object(
            builder.render_module(), get_host_target()
        )

    if os.environ.get("CONVOLT_SHOW_CODE"):
        print(
            f"# {kernel}",
            llvm_jit.compile_assembly(generate_ir(kernel, name).render_module(), get_host_target()),
            sep="\n",
            file=sys.stderr,
        )
    content = _read_or_build(key, compile_kernel)
    llvm_jit.load_object(content[_SCRATCH_HEADER.size :])
    handler = ctypes.CFUNCTYPE(None)(llvm_jit.get_symbol_address(name))
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
    return LoadedKernel(
        name,
        ScratchSize(*_SCRATCH_HEADER.unpack_from(content)),
        llvm_jit.get_symbol_address(f"{name}_task"),
    )


def _read_or_build(key: str, build: Callable[[], bytes]) -> bytes:
    content = kernel_cache.read_entry(key)
    if content is None:
        content = build()
        kernel_cache.write_entry(key, content)
    return content
