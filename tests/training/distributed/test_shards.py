import json
import subprocess
import sys
from pathlib import Path


def test_data_parallel_runs_kernels_per_shard_and_matches_single_device():
    script = Path(__file__).with_name("data_parallel_script.py")
    results = json.loads(subprocess.check_output([sys.executable, script]))
    for result in results.values():
        assert result["difference"] < 1e-5
        assert result["kernels"] > 0
        assert result["workspace_devices"] == [2]
    assert results["build_image_layers"]["unsharded_arrays"] == []
