import csv
import io

import pytest

from convolt import data


@pytest.mark.parametrize(
    ("cell", "written"),
    [
        *(
            (text, "'" + text)
            for text in ["=1+1", "+A1", "-ve", "@SUM(A1)", "\t=1", " =1", "-1+2", "\r=1"]
        ),
        *(
            (text, text)
            for text in ["-1", "+2.5", "-1e-3", "a=b", 'a,"b"', "a\nb", "a\r=b", "猫", "NA"]
        ),
        (-0.5, "-0.5"),
    ],
)
def test_csv_writer_formula_is_escaped(cell, written):
    data.CsvWriter(stream := io.StringIO(newline="")).write([cell, 1])
    stream.seek(0)
    assert list(csv.reader(stream)) == [[written, "1"]]


def test_csv_writer_cell_with_semicolon_is_quoted():
    data.CsvWriter(stream := io.StringIO()).write(["a;=1"])
    assert stream.getvalue() == '"a;=1"\n'
