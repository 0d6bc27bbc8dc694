"""Checks that kernels run on this machine, in a subprocess so that a crash is isolated."""

import contextlib
import functools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from convolt.engine.operations.convolution import ConvolutionOperation
from convolt.engine.runtime import ffi_handler, kernel_cache
from convolt.kernels.common.geometry import ConvolutionGeometry, WindowAxis
from convolt.kernels.epilogue.spec import Epilogue
from convolt.utils.logging import logger

_SELF_TEST_TIMEOUT_SECONDS = 120
_CALLER_THREAD_COUNT = 4
_SELF_TEST_SCRIPT = f"from {__name__} import run_self_test; run_self_test()"


def run_self_test() -> None:
    """Runs forward and backward kernels on several threads. On failure, exits with the reason."""
    if not ffi_handler.is_supported_version(version := ffi_handler.read_api_version()):
        version_text = ".".join(map(str, version))
        sys.exit(
            f"this JAX has version {version_text} of XLA's FFI, which Convolt does not support"
        )
    # Large enough that each kernel uses XLA's thread pool. Small integers make every sum exact.
    geometry = ConvolutionGeometry(WindowAxis(64, 64), WindowAxis(64, 64), channels=8, filters=8)
    convolution = ConvolutionOperation(geometry, Epilogue.create_identity(*geometry.output_shape))
    random = np.random.default_rng(0)
    x, weights, dy = (
        random.integers(-4, 5, shape).astype(np.float32)
        for shape in (
            (16, *geometry.input_shape),
            geometry.weights_shape,
            (16, *geometry.output_shape),
        )
    )

    @jax.jit
    def compute_passes(x: jax.Array, weights: jax.Array, dy: jax.Array) -> list[jax.Array]:
        y, pullback = jax.vjp(lambda x, weights: convolution(x=x, weights=weights)[0], x, weights)
        return [y, *pullback(dy)]

    matrix = weights[0, 0]
    expected = [x @ matrix, dy @ matrix.T, np.tensordot(x, dy, ([0, 1, 2],) * 2)[None, None]]
    compiled = compute_passes.lower(x, weights, dy).compile()
    with ThreadPoolExecutor(_CALLER_THREAD_COUNT) as pool:
        calls = [pool.submit(compiled, x, weights, dy) for _ in range(2 * _CALLER_THREAD_COUNT)]
    if not all(all(map(np.array_equal, call.result(), expected, strict=True)) for call in calls):
        sys.exit("the kernel self-test computed an incorrect result")


def _get_cache_key() -> str:
    # With one core the kernels do not use the thread pool, so that result does not cover more.
    return kernel_cache.compute_key(
        f"{_SELF_TEST_SCRIPT} threaded={(os.process_cpu_count() or 1) > 1}"
    )


@functools.cache
def _start_subprocess() -> subprocess.Popen[str] | None:
    """Returns None if the cache records a successful self-test for this CPU and these versions."""
    if kernel_cache.read_entry(_get_cache_key()) is not None:
        return None
    return subprocess.Popen(
        [sys.executable, "-P", "-c", _SELF_TEST_SCRIPT],
        env=os.environ
        | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
    )


if sys.platform != "win32":
    # A forked process cannot wait for its parent's subprocess, and would read exit status 0.
    os.register_at_fork(after_in_child=_start_subprocess.cache_clear)


def start_self_test() -> None:
    """Starts the self-test in the background, so that it finishes before a model is traced."""
    # The fork server of `multiprocessing` would reap the subprocess as one of its workers.
    if getattr(sys.modules.get("__mp_main__"), "__name__", None) == "__mp_main__":
        return
    with contextlib.suppress(OSError):
        _start_subprocess()


def _wait_for_failure() -> str | None:
    try:
        process = _start_subprocess()
        if process is None:
            return None
        try:
            stderr_lines = (
                process.communicate(timeout=_SELF_TEST_TIMEOUT_SECONDS)[1].strip().splitlines()
            )
        finally:
            process.kill()
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"the kernel self-test could not be run ({error})"
    if process.returncode:
        return (
            stderr_lines[-1]
            if stderr_lines
            else f"the kernel self-test crashed (exit status {process.returncode})"
        )
    kernel_cache.write_entry(_get_cache_key(), b"")
    return None


@functools.cache
def _report_failure_once() -> str | None:
    if failure := _wait_for_failure():
        logger.warning(f"The CPU kernels are disabled, and models run on XLA: {failure}.")
    return failure


def get_unavailable_reason() -> str | None:
    """Returns why the kernels cannot be used, or None if they can."""
    if (backend := jax.default_backend()) != "cpu":
        return f"JAX is running on a {backend.upper()}, where XLA's own kernels are faster"
    return _report_failure_once()
