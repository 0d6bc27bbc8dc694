import csv

import numpy as np
import pandas as pd
import pytest

from convolt.data import Table
from convolt.table_tools.imputation import _select_holdout, impute_missing_values, infer_targets
from tests.helpers.cli_runner import run_cli


@pytest.fixture
def frame():
    random = np.random.default_rng(0)
    first = random.normal(50, 10, 120).round(1)
    second = (first + random.normal(size=120)).round(1)
    second[::6] = np.nan
    return pd.DataFrame({"first": first, "second": second})


@pytest.mark.parametrize(
    ("name", "options"), [("label", []), ("outcome", []), ("kind", ["--target", "KIND"])]
)
def test_impute_with_other_target_values_fills_the_same_cells(frame, tmp_path, name, options):
    results = []
    for labels in (np.where(frame["first"] > 50, "high", "low"), ["low", "high", None] * 40):
        frame.assign(**{name: labels}).to_csv(tmp_path / "in.csv", index=False)
        result = run_cli(
            "impute", str(tmp_path / "in.csv"), "--out", str(tmp_path / "out.csv"), *options
        )
        assert result.status == 0
        results.append(pd.read_csv(tmp_path / "out.csv"))
    assert results[0]["second"].tolist() == results[1]["second"].tolist()
    assert results[1][name].isna().sum() == 40


@pytest.mark.parametrize(
    ("name", "index", "expected"),
    [
        ("Class", 1, ["Class"]),
        ("Outcome", 1, ["Outcome"]),
        ("kind", 3, ["kind"]),
        ("kind", 0, ["kind"]),
        ("kind", 1, []),
    ],
)
def test_infer_targets_without_option_uses_name_then_position(frame, name, index, expected):
    frame["third"] = frame["second"] / 2
    frame.insert(index, name, ["a", "b"] * 60)
    assert infer_targets(Table.from_frame(frame)) == expected


@pytest.mark.parametrize("index", [0, 1, 2])
@pytest.mark.parametrize("name", ["label", "Outcome", "y", "is_fraud"])
def test_infer_targets_with_missing_values_in_named_target_selects_it(frame, name, index):
    frame.insert(index, name, ["a", "b", None] * 40)
    assert infer_targets(Table.from_frame(frame)) == [name]


def test_infer_targets_with_several_conventional_names_selects_all(frame):
    frame["class"], frame["survived"] = [1, 2, 3] * 40, [0, 1] * 60
    assert infer_targets(Table.from_frame(frame)) == ["class", "survived"]


def test_impute_with_sentinels_fills_ordinary_values(frame):
    frame.loc[1::30, "second"] = 9999999
    changes = impute_missing_values(Table.from_frame(frame)).changes
    errors = [float(cells["second"]) - frame["first"][row] for row, cells in changes.items()]
    assert len(errors) == 20 and np.abs(errors).mean() < 4


def test_impute_fills_missing_values_better_than_mean_imputation(birds, tmp_path):
    incomplete = birds.astype({"mass": "Int64"})
    incomplete.loc[::7, "wing"] = incomplete.loc[1::7, "mass"] = incomplete.loc[2::7, "coat"] = None
    incomplete.to_csv("in.csv", sep=";", decimal=",", index=False)
    status, out, _ = run_cli("impute", "in.csv", "--out", "out.csv")
    before, after = (
        np.array(list(csv.reader((tmp_path / name).read_text().splitlines(), delimiter=";")))
        for name in ("in.csv", "out.csv")
    )
    assert status == 0 and (after != "").all() and (after == before)[before != ""].all()
    filled = pd.read_csv("out.csv", sep=";", decimal=",")
    assert filled.mass.dtype == int and (filled.wing == filled.wing.round(1)).all()
    assert (filled.wing - birds.wing)[::7].abs().mean() < 0.3 * birds.wing.std()
    *_, error, baseline = next(line for line in out.splitlines() if line.startswith("mass")).split()
    assert float(error) < 0.5 * float(baseline)


def test_impute_with_mostly_empty_text_column_leaves_it_unchanged(birds, tmp_path):
    birds.assign(comment=["ringed", "limps", *[""] * 8] * 20).to_csv("in.csv", index=False)
    assert "comment: left empty" in run_cli("impute", "in.csv", "--out", "out.csv")[2]
    assert (tmp_path / "out.csv").read_bytes() == (tmp_path / "in.csv").read_bytes()


def test_imputation_holdout_on_large_table_is_bounded():
    values = np.ones((50_000, 2))
    values[::2, 0] = np.nan
    holdout = _select_holdout(values, np.array([True, False]), np.random.default_rng(0))
    assert holdout.sum(axis=0).tolist() == [1000, 0]
    assert not holdout[::2].any()
