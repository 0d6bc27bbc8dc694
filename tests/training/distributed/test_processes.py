"""Two real processes on loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import convolt
from convolt.training.distributed.cluster_config import ClusterConfig
from tests.helpers.cli_runner import run_cli

MODEL = """
import os
import keras
from keras import layers
from convolt.training.checkpoint import Checkpoint

if "CRASH_IN_EPOCH_2" in os.environ:
    Checkpoint.save = lambda self, path: len(self.history) == 2 and os._exit(9)

def build(input_shape, classes):
    return keras.Sequential([
        keras.Input(input_shape), layers.Conv2D(4, 3, use_bias=False), layers.BatchNormalization(),
        layers.ReLU(), layers.Dropout(0.2), layers.Flatten(), layers.Dense(classes, "softmax"),
    ])
"""
OPTIONS = {"model": "model.py", "epochs": 4, "batch_size": 8}
SLURM = {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "localhost", "SLURM_NTASKS": "2"}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    convolt.enable()
    labels = np.arange(60) % 3
    images = np.random.default_rng(0).integers(0, 200, (60, 8, 8), np.uint8)
    images[np.arange(60), 2 * labels] += 50
    np.savez("data.npz", x=images, y=labels)
    Path("model.py").write_text(MODEL)


def find_free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def run_two_processes(*rank_arguments, environments=({}, {})):
    """Each rank's exit status, stdout and stderr."""
    options = [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]
    command = [sys.executable, "-m", "convolt", "train", "data.npz", *options, "--processes=2"]
    command.append(f"--coordinator={find_free_address()}")
    processes = [
        subprocess.Popen(
            [*command, f"--rank={rank}", *rank_arguments[rank].split()],
            env=os.environ | environments[rank],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in (0, 1)
    ]
    try:
        # Rank 1 fails first, and rank 0 must exit within a minute of that.
        outputs = {
            1: processes[1].communicate(timeout=300),
            0: processes[0].communicate(timeout=60),
        }
        return [(processes[rank].returncode, *outputs[rank]) for rank in (0, 1)]
    finally:
        for process in processes:
            process.kill()


def test_train_after_worker_crash_resumes_and_matches_single_process():
    (status, _, stderr), _ = run_two_processes("", "", environments=({}, {"CRASH_IN_EPOCH_2": "1"}))
    assert status == 1
    assert "was lost" in stderr.splitlines()[-1]
    assert "--resume" in stderr.splitlines()[-1]
    assert "Traceback" not in stderr

    leader, follower = run_two_processes("--resume", "--resume")
    assert (leader[0], follower[0]) == (0, 0)
    assert "Resuming after epoch 2" in leader[2]
    assert follower[1] == ""
    assert [path.name for path in Path("runs").iterdir()] == ["data"]

    distributed, single = (
        convolt.load("runs/data"),
        convolt.train("data.npz", out="single", **OPTIONS),
    )
    for name in ("loss", "accuracy", "val_loss"):
        expected = single.record.history[name]
        np.testing.assert_allclose(distributed.record.history[name], expected, atol=1e-3)
    for actual, expected in zip(
        distributed.model.get_weights(), single.model.get_weights(), strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_train_with_different_options_fails_on_every_rank():
    for status, _, stderr in run_two_processes("", "--seed 1"):
        assert status == 2
        assert "Rank 1 and rank 0 differ in their --seed" in stderr
    assert not Path("runs").exists()


def test_cluster_config_in_slurm_reads_missing_options(monkeypatch):
    for name, value in (SLURM | {"SLURM_PROCID": "1", "SLURM_LOCALID": "1"}).items():
        monkeypatch.setenv(name, value)
    assert ClusterConfig.from_options("127.0.0.1:7733", None, None) == ClusterConfig(
        "127.0.0.1:7733", 2, 1, (1,)
    )
    assert ClusterConfig.from_options("auto", None, None).coordinator.startswith("localhost:")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--rank 0", "need --coordinator"),
        ("--coordinator auto", "Outside Slurm"),
        ("--coordinator 127.0.0.1 --processes 2 --rank 0", "HOST:PORT"),
        ("--coordinator 127.0.0.1:99999 --processes 2 --rank 0", "HOST:PORT"),
        ("--coordinator 127.0.0.1:7733 --processes 2 --rank 2", "counts from 0"),
    ],
)
def test_cluster_config_with_invalid_options_is_refused(options, message):
    result = run_cli("train", "data.npz", *options.split())
    assert result.status == 2
    assert message in result.err


def test_cluster_config_with_port_in_use_names_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
        with pytest.raises(convolt.ConvoltError, match=f"cannot listen on {address}"):
            ClusterConfig(address, 2, 0).find_local_address()
