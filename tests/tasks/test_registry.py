import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import convolt
from convolt.data import TargetType
from convolt.tasks import registry
from tests.helpers.cli_runner import run_cli
from tests.helpers.stored_runs import STORED_RUNS

SOURCE = Path(convolt.__file__).parent
STORED_RUN = STORED_RUNS / "format-1-table/run"


def test_task_names_appear_only_in_registry_task_and_report_table():
    for name in registry.TASK_NAMES:
        task = registry.get_task(name)
        assert task.name == name
        actual = {
            path
            for path in SOURCE.rglob("*")
            if path.suffix in (".py", ".html", ".js")
            and re.search(f"[\"']{name}[\"']", path.read_text("utf-8"))
        }
        task_module = Path(sys.modules[type(task).__module__].__file__)
        report_table = SOURCE / "report/training/page.py"
        assert actual == {Path(registry.__file__), task_module, report_table}


@pytest.mark.parametrize(
    ("name", "family", "expected"),
    [
        (None, None, None),
        (None, "table", None),
        ("regress", "table", "regress"),
        (None, "rbm", "reconstruct"),
        ("classify", "autoencoder", "reconstruct"),
    ],
)
def test_find_requested_task_prefers_model_family(name, family, expected):
    task = registry.find_requested_task(name, family)
    assert (task and task.name) == expected


def test_default_task_exists_for_every_target_type():
    names = [registry.get_default_task(target_type).name for target_type in TargetType]
    assert names == ["classify", "regress", "reconstruct"]


def test_train_with_unknown_task_lists_known_tasks():
    with pytest.raises(convolt.ConvoltError, match="one of classify, regress, reconstruct"):
        convolt.train("sample", task="segment")


def test_check_task_options_rejects_unsupported_option():
    task = registry.get_task("regress")
    registry.check_task_options(task, {"like": Path("sample.csv"), "top": False})
    with pytest.raises(convolt.ConvoltError, match=r"--top. requires the task classify, not regr"):
        registry.check_task_options(task, {"top": True})


@pytest.mark.parametrize(
    "command", ["predict run a.csv", "inspect run", "compare run", "export run a.onnx"]
)
def test_command_with_unknown_stored_task_is_refused(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = shutil.copytree(STORED_RUN, tmp_path / "run") / "run.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | {"task": "segment"}))
    result = run_cli(*command.split())
    assert result.status == 2
    assert "has task 'segment'" in result.err


def test_compare_does_not_import_keras(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "convolt", "compare", STORED_RUN]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "convolt.tasks.registry" in result.stderr
    assert not re.search(r"\| +(keras|jax)$", result.stderr, re.MULTILINE)
