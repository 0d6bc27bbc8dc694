import subprocess
import sys

import jax
import numpy as np
import pytest

from convolt import engine
from convolt.engine import self_test
from convolt.engine.runtime import custom_call, ffi_handler
from tests.helpers.parity import assert_close, convolve, sample_normal


@pytest.fixture
def reset_self_test(cache_directory):
    def clear_caches():
        self_test._start_subprocess.cache_clear()
        self_test._report_failure_once.cache_clear()

    clear_caches()
    yield
    clear_caches()


def test_self_test_crash_falls_back_to_xla_and_warns_once(reset_self_test, monkeypatch, capsys):
    monkeypatch.setattr(self_test, "_SELF_TEST_SCRIPT", "import os; os._exit(139)")
    x, weights = sample_normal(np.random.default_rng(0), 2, 3, 3, 3, 3)
    with engine.record_kernels() as kernels:
        for _ in range(2):
            assert_close(jax.jit(engine.accelerate(convolve))(x, weights), convolve(x, weights), 0)
    assert not kernels
    assert capsys.readouterr().err.count("the kernel self-test crashed") == 1
    (decision,) = engine.list_decisions(convolve, x, weights)
    assert decision.reason is engine.DecisionReason.KERNELS_UNAVAILABLE
    assert "crashed" in decision.message


FORK_SCRIPT = """
import os
from convolt.engine import self_test

self_test._SELF_TEST_SCRIPT = "raise SystemExit('it failed')"
self_test.start_self_test()
if os.fork():
    os.wait()
else:
    print(self_test._wait_for_failure())
"""


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot fork")
def test_self_test_after_fork_runs_again(cache_directory):
    stdout = subprocess.check_output([sys.executable, "-c", FORK_SCRIPT], text=True)
    assert stdout == "it failed\n"


def test_self_test_unsupported_ffi_version_fails(monkeypatch):
    monkeypatch.setattr(ffi_handler, "read_api_version", lambda: (1, 0))
    with pytest.raises(SystemExit, match="FFI"):
        self_test.run_self_test()


def test_self_test_kernels_cover_three_passes_and_thread_pool():
    with engine.record_kernels() as kernels:
        self_test.run_self_test()
    assert len(kernels) == 3
    for kernel, batch in kernels:
        schedule = kernel.build_schedule(batch)
        assert max(schedule.task_counts) > 1
        assert schedule.cycles > custom_call._MIN_CYCLES_PER_WORKER
