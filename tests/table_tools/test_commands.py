import pytest

from convolt import data
from convolt.data.io.csv_editor import edit_table_text
from tests.helpers.cli_runner import run_cli


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("impute in.csv --out ./in.csv", "never overwritten"),
        ("impute gone.csv --out out.csv", "no table file"),
        ("balance in.csv --target wing --out out.csv", "regression target"),
        ("balance in.csv --target kind --target coat --out out.csv", "Multi-target"),
        ("balance in.csv --target kind --ratio 2 --out out.csv", "--ratio"),
    ],
)
def test_table_command_with_invalid_arguments_fails_without_output(
    birds, tmp_path, command, message
):
    birds.to_csv("in.csv", index=False)
    status, _, err = run_cli(*command.split())
    assert status == 2 and message in err
    assert [path.name for path in tmp_path.iterdir()] == ["in.csv"]


def test_edit_table_text_preserves_unedited_cells(tmp_path):
    lines = [
        "\ufeffMy title",
        "",
        '"a";b ; c',
        '"x;\n""y""";; 007',
        ";;",
        "=A1; 1,50",
        '"z";NA;1e3',
        "Total;1,5;1007",
    ]
    (path := tmp_path / "in.csv").write_bytes("\r\n".join(lines).encode())
    changes, added = {0: {"b": "2,5"}, 1: {"c": "-1"}, 2: {"b": "=x;"}}, [{"b": "9"}]
    lines[3:7] = ['"x;\n""y""";2,5; 007', ";;", "=A1; 1,50;-1", '"z";"\'=x;";1e3', ";9"]
    assert "".join(
        edit_table_text(data.DataFile.from_path(path), data.read_table(path), changes, added)
    ) == "\r\n".join(lines)
