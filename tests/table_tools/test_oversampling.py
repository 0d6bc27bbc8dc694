import pandas as pd
import pytest

from convolt import data
from convolt.table_tools.oversampling import oversample_classes
from tests.helpers.cli_runner import run_cli


@pytest.mark.parametrize("header", [True, False])
def test_balance_adds_marked_rows_to_training_split_only(birds, header):
    birds.to_csv("in.csv", index=False, header=header)
    assert run_cli("balance", "in.csv", "--target", "last", "--out", "out.csv")[0] == 0
    table = pd.read_csv("out.csv", keep_default_na=False).set_axis([*birds, "synthetic"], axis=1)
    synthetic_rows, minority_rows = table[table.synthetic == 1], birds[birds.kind == "-ve"]
    assert len(synthetic_rows) == 120 and (table.mass[:200] == birds.mass).all()
    assert [set(synthetic_rows[name]) for name in ("id", "coat", "site", "kind")] == [
        {""},
        {"grey, dark"},
        {"bay"},
        {"'-ve"},
    ]
    assert (
        synthetic_rows.wing.between(minority_rows.wing.min(), minority_rows.wing.max()).all()
        and synthetic_rows.mass.dtype == int
    )
    assert synthetic_rows.wing.corr(synthetic_rows.mass) > 0.85

    original, balanced = (
        data.open_data(name, target="last").load(0.2) for name in ("in.csv", "out.csv")
    )
    assert (
        balanced.validation.names == original.validation.names
        and balanced.classes == original.classes
    )
    assert len(balanced.train) == len(original.train) + 120
    assert (
        len(data.load_evaluation_samples("in.csv", balanced.preprocessor, balanced.classes)[0])
        == 200
    )


def test_oversampling_does_not_leak_validation_rows(birds):
    source = data.open_data(birds, target="kind")
    validation_rows = list(map(int, source.load(0.2).validation.names))
    birds.loc[validation_rows, "mass"] += 5000
    assert (
        oversample_classes(data.open_data(birds, target="kind")).rows
        == oversample_classes(source).rows
    )
