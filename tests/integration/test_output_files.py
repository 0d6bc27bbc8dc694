import json
import shutil
from pathlib import Path

import pytest

from tests.helpers.cli_runner import run_cli
from tests.helpers.stored_runs import STORED_RUNS

TABLE_FIXTURE = STORED_RUNS / "format-1-table"


def test_sort_into_with_similar_classes_keeps_them_apart(run, photos):
    shutil.copytree(run.folder, "run")
    record = run.record.to_json() | {"classes": ["<5mm", ">5mm", "unsure"]}
    Path("run/run.json").write_text(json.dumps(record))
    assert run_cli("predict", "run", photos / "test", "--sort-into", "sorted").status == 0
    counts = {path.name: len(list(path.iterdir())) for path in Path("sorted").iterdir()}
    assert counts == {"%3C5mm": 4, "%3E5mm": 4, "unsure": 4}
    result = run_cli("predict", "run", photos / "test", "--sort-into", "low", "--min-confidence", 1)
    assert "'unsure-2' for low confidence" in result.err


@pytest.mark.parametrize("command", ["predict", "embed"])
@pytest.mark.parametrize("out", ["other/run.json", "other/samples.npz", "link.csv", "in/test.csv"])
def test_out_with_input_or_run_file_is_refused(command, out):
    shutil.copytree(TABLE_FIXTURE / "run", "other")
    Path("in").mkdir()
    Path("in/test.csv").write_text("input,size\n1,2\n")
    shutil.copy(TABLE_FIXTURE / "input.csv", "input.csv")
    Path("link.csv").hardlink_to("input.csv")
    expected = Path(out).read_bytes()
    result = run_cli(command, TABLE_FIXTURE / "run", "input.csv", "in", "--out", out)
    assert "Choose another --out" in result.err
    assert Path(out).read_bytes() == expected
