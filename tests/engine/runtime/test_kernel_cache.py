"""The disk cache of compiled kernels."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from convolt.engine.runtime import kernel_cache

SCRIPT = """
import hashlib, os, sys
if sys.argv[1] == "one core" and hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import jax, numpy as np
from convolt import engine
from convolt.codegen import llvm_jit
from tests.helpers.parity import apply_max_pool, convolve, sample_normal
if sys.argv[1] == "one core":
    llvm_jit.compile_object = None
random = np.random.default_rng(0)
function = engine.accelerate(lambda w, x: apply_max_pool(convolve(x, w)).sum())
with engine.record_kernels() as kernels:
    weights = sample_normal(random, 3, 3, 16, 32)
    images = sample_normal(random, 32, 20, 20, 16)
    gradients = jax.jit(jax.grad(function, (0, 1)))(weights, images)
content = b"".join(np.asarray(each).tobytes() for each in gradients)
print(len(kernels), hashlib.sha256(content).hexdigest())
"""


def test_cache_second_process_on_one_core_skips_compilation_and_matches_bitwise(cache_directory):
    def run_script(mode):
        return subprocess.run(
            [sys.executable, "-c", SCRIPT, mode], capture_output=True, text=True, check=True
        ).stdout

    first = run_script("all cores")
    assert first.startswith("3 ")
    assert run_script("one core") == first


@pytest.mark.parametrize(
    "corrupt", [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"?"]
)
def test_cache_corrupt_entry_is_a_miss(cache_directory, corrupt):
    kernel_cache.write_entry("key", b"code")
    assert kernel_cache.read_entry("key") == b"code"
    (cache_directory / "key").write_bytes(corrupt((cache_directory / "key").read_bytes()))
    assert kernel_cache.read_entry("key") is None
    kernel_cache.write_entry("key", b"code")
    assert kernel_cache.read_entry("key") == b"code"


def test_cache_entry_under_other_key_is_a_miss(cache_directory):
    kernel_cache.write_entry("key", b"code")
    (cache_directory / "key").rename(cache_directory / "other")
    assert kernel_cache.read_entry("other") is None


def test_cache_unwritable_directory_is_a_miss(cache_directory):
    cache_directory.write_text("a regular file at the directory's path")
    kernel_cache.write_entry("key", b"code")
    assert kernel_cache.read_entry("key") is None


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no POSIX modes")
def test_cache_world_writable_directory_is_a_miss(cache_directory):
    kernel_cache.write_entry("key", b"code")
    assert cache_directory.stat().st_mode & 0o777 == 0o700
    cache_directory.chmod(0o777)
    assert kernel_cache.read_entry("key") is None


def test_cache_concurrent_writers_leave_complete_entry(cache_directory):
    contents = [bytes([index]) * 100_000 for index in range(8)]

    def write_and_read(content):
        kernel_cache.write_entry("key", content)
        return kernel_cache.read_entry("key")

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(write_and_read, contents * 5)) <= {*contents, None}
    assert kernel_cache.read_entry("key") in contents
    assert list(cache_directory.iterdir()) == [cache_directory / "key"]


def test_fingerprint_nested_source_edit_changes_value(tmp_path):
    source = tmp_path / "kernels/convolution/forward.py"
    source.parent.mkdir(parents=True)
    source.write_text("before")
    before = kernel_cache._compute_fingerprint(tmp_path)
    source.write_text("after")
    assert kernel_cache._compute_fingerprint(tmp_path) != before
