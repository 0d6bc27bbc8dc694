"""Code generation for other CPUs, operating systems and core counts than the host's."""

import platform
import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from convolt import engine
from convolt.codegen import llvm_jit
from convolt.codegen import target as cpu
from convolt.codegen.target import CpuTarget
from convolt.engine.runtime import ffi_handler, kernel_loader
from tests.helpers import guarded_memory
from tests.helpers.parity import (
    apply_batch_norm,
    apply_dropout,
    apply_max_pool,
    assert_close,
    convolve,
    get_kernel_labels,
    sample_normal,
)

TARGETS = [
    CpuTarget("aarch64-unknown-linux-gnu", "generic"),
    CpuTarget("arm64-apple-darwin", "apple-m1"),
    CpuTarget("x86_64-apple-darwin", "haswell", "+avx,+avx2,+fma"),
    CpuTarget("x86_64-pc-windows-msvc", "skylake-avx512", "+avx512bw,+avx512vl"),
]
# Only the dispatcher may call the C library.
CALL_INSTRUCTION = re.compile(r"^\s+(?:callq?|bl|blr)\s", re.MULTILINE)


@pytest.fixture(scope="module")
def representative_kernels():
    """One (kernel, batch) for each kernel class and algorithm."""
    random = np.random.default_rng(0)
    shapes = [(3, 3, 1, 33), (3, 3, 33, 32), (3, 3, 1, 32), (3, 3, 32, 32), (3, 3, 32, 1), (4, 4)]

    def compute_loss(weights, x):
        x = apply_max_pool(jax.nn.gelu(convolve(x, weights[0], "SAME"), approximate=False))
        x = apply_dropout(apply_max_pool(jax.nn.relu(convolve(x, weights[1], "SAME"))))
        x = convolve(x, weights[2], "SAME", feature_group_count=32)
        x = apply_batch_norm(convolve(x, weights[3], "SAME"), weights[2][0, 0, 0], 0.0)
        x = convolve(x, weights[4], "SAME", (2, 2))[..., 0]
        return jax.lax.scan(lambda h, x: (jnp.tanh(x + h @ weights[5]), None), x[0], x)[0].sum()

    def run_step(weights, x):
        gradient = jax.grad(engine.accelerate(compute_loss))(weights, x)
        return gradient, engine.accelerate_update(lambda w, g: (w - g, w * g))(
            weights[1], gradient[1]
        )

    with engine.record_kernels() as kernels, pytest.MonkeyPatch.context() as patch:
        # AVX-512 is the only ISA that supports every algorithm.
        patch.setattr("convolt.kernels.common.base.get_host_target", lambda: TARGETS[-1])
        jax.jit(run_step).lower(
            [sample_normal(random, *shape) for shape in shapes], sample_normal(random, 2, 32, 32, 1)
        )
    kernels_by_label = {get_kernel_labels(kernel)[-1]: (kernel, batch) for kernel, batch in kernels}
    assert len(kernels_by_label) == 17, sorted(kernels_by_label)
    return kernels_by_label.values()


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.triple)
def test_kernels_each_target_compile_without_library_calls(target, representative_kernels):
    assert llvm_jit.compile_object(ffi_handler.build_dispatcher(target).render_module(), target)
    for kernel, _ in representative_kernels:
        text = kernel_loader.TaskBuilder(replace(kernel, isa=target.isa), "task").render_module()
        assert not CALL_INSTRUCTION.search(llvm_jit.compile_assembly(text, target)), kernel


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="it runs x86 code")
def test_kernels_without_fma_match_host_results(representative_kernels):
    baseline_target = replace(cpu.get_host_target(), name="x86-64", features="")
    for index, (kernel, batch) in enumerate(representative_kernels):
        kernel, name = replace(kernel, isa=baseline_target.isa), f"without_fma_{index}"
        task = kernel_loader.TaskBuilder(kernel, name)
        llvm_jit.load_object(llvm_jit.compile_object(task.render_module(), baseline_target))
        actual = guarded_memory.run_tasks(
            kernel,
            batch,
            kernel_loader.LoadedKernel(name, task.scratch, llvm_jit.get_symbol_address(name)),
        )
        expected = guarded_memory.run_tasks(kernel, batch, kernel_loader.load_kernel(kernel))
        # Rounding may change an argmax index, so only floating-point results are compared.
        assert_close(
            *(
                {name: each[name] for name in each if name != "argmax"}
                for each in (actual, expected)
            )
        )


def test_schedule_small_batch_has_tasks_for_sixteen_cores():
    def compute_loss(weights, x):
        return apply_max_pool(jax.nn.relu(convolve(x, weights, "SAME"))).sum()

    random = np.random.default_rng(0)
    with engine.record_kernels() as kernels:
        run_step = jax.jit(jax.grad(engine.accelerate(compute_loss), (0, 1)))
        run_step.lower(sample_normal(random, 3, 3, 32, 64), sample_normal(random, 4, 64, 64, 32))
    assert len(kernels) == 3
    assert all(max(kernel.build_schedule(batch).task_counts) >= 16 for kernel, batch in kernels)


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.triple)
def test_dispatcher_spin_loop_has_pause_instruction(target):
    assembly = llvm_jit.compile_assembly(
        ffi_handler.build_dispatcher(target).render_module(), target
    )
    assert re.search(r"^\s+(pause|isb)\b", assembly, re.MULTILINE)
