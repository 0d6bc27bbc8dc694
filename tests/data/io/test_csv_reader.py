import gzip

import numpy as np
import pytest

from convolt import data
from convolt.data.io import csv_reader
from convolt.errors import ConvoltError

CLEAN = "kind,body mass,length\ncat,3750.5,-0.25\nNA,950,1.5\ncat,12000,2\ndog,,3.125\n"
ROWS = CLEAN.partition("\n")[2]
GERMAN = CLEAN.replace(",", ";").replace(".", ",")

FILE_VARIANTS = {
    "clean": CLEAN,
    "semicolons and decimal commas": GERMAN,
    "German thousands": GERMAN.replace("3750", "3.750").replace("12000", "12.000"),
    "French thousands": GERMAN.replace("3750", "3\u202f750"),
    "quoted thousands": CLEAN.replace("3750.5", '"$3,750.50"').replace("12000", '"12,000"'),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "header spelling": " Kind , BODY_MASS,Length \n" + ROWS,
    "spaces": CLEAN.replace(",", " , "),
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n,,\n"),
    "title": "Animals\nWeighed in May, 2024\n\n" + CLEAN,
    "padded title": "Animals;;\nYear;2024;\n;;\n" + GERMAN,
    "separator hint": "sep=;\n" + GERMAN,
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "repeated header": CLEAN.replace("cat,12", "kind,body mass,length\ncat,12"),
    "total and remark": CLEAN + "Total,16700.5,6.375\n\nSource: the vet\n",
    "units": "kind,body mass,length\n,g,(m)\n" + ROWS,
    "no units": "kind,body mass,length\n,-,-\n" + ROWS,
    "minus sign": CLEAN.replace("-", "\N{MINUS SIGN}"),
    "gzip": gzip.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("text", FILE_VARIANTS.values(), ids=FILE_VARIANTS)
def test_read_table_file_variant_equals_clean_file(write_file, text):
    table = data.read_table(write_file(text))
    kind, mass, length = map(table.find_column, ("kind", "body mass", "length"))
    assert table.columns == (kind, mass, length)
    assert table.get_labels(kind).tolist() == ["cat", "NA", "cat", "dog"]
    np.testing.assert_equal(table.get_numbers(mass), [3750.5, 950, 12000, np.nan])
    assert table.get_numbers(length).tolist() == [-0.25, 1.5, 2, 3.125]


@pytest.mark.parametrize(
    ("text", "columns", "rows"),
    [
        (ROWS, ("1", "2", "3"), 4),
        ("Animals\n" + ROWS, ("1", "2", "3"), 4),
        (",,1\n1,2,3\n4,5,7\n", ("1", "2", "3"), 3),
        ("#DIV/0!,2,3,a\n1,2,3,a\n4,5,7,b\n", ("1", "2", "3", "4"), 3),
        ("  2.0e+00  -6.4e-01  1\n  1.0e+00   1.5e-01  2\n", ("1", "2", "3"), 2),
        ("1,5;2,5\n3,5;4,5\n", ("1", "2"), 2),
        ("a.jpg,cat\nb.jpg,dog\n", ("1", "2"), 2),
        ("red,yes\nblue,no\nred,no\n", ("1", "2"), 3),
        ("colour,ripe\nblue,no\nred,no\n", ("colour", "ripe"), 2),
        (",x,x\n0,1.5,2\n1,2.5,4\n", ("1", "x", "x (3)"), 2),
        ("0,1,2\n5,3,9\n4,4,1\n", ("0", "1", "2"), 2),
        ("land,2021,2022,2023\nPeru,3,9,4\nChad,4,1,5\n", ("land", "2021", "2022", "2023"), 2),
        ('note,x\n"a, b\nc",1\nd; e,2\n', ("note", "x"), 2),
        ("x\n1.5\n2\n", ("x",), 2),
        ("a,b,c\n1,,\n", ("a", "b", "c"), 1),
        ("a,b,c\nred,1,2\n", ("a", "b", "c"), 1),
        ("a,b,c\nred,NA,NA\nblue,1,2\nred,3,4\n", ("a", "b", "c"), 3),
        ("1,2.5,3\n", ("1", "2", "3"), 1),
    ],
)
def test_read_table_with_or_without_header_detects_it(write_file, text, columns, rows):
    table = data.read_table(write_file(text))
    assert (table.columns, len(table)) == (columns, rows)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x\ty\n1,234\t1\n5\t2\n", "line 2: '1,234'.*could mean 1234 or 1.234"),
        ("x,y\n" + "".join(f"{n},1\n" for n in range(20)) + "\nabout 3,1\n", "line 23: 'about 3'"),
        ("x;y\n950;1\n3.750;2\n", "line 3: '3.750'.*could mean 3.75 or 3750"),
        ("x,y\n1,2\n3,4\n5,6,7\n8,9\n", "line 4: 3 cells"),
        ('x,y\n1,2\n3,4\n5,"6\n8,9\n', "never closed"),
        ("x,y\né,1\n".encode("cp1252"), "UTF-8"),
        ("x,y\n1,1\n".encode("utf-16"), "UTF-8"),
        ("x,y\n", "no rows"),
        ("\n", "empty"),
    ],
)
def test_read_table_ambiguous_or_malformed_file_raises_with_cause(write_file, text, message):
    with pytest.raises(ConvoltError, match=message):
        data.read_table(write_file(text)).get_numbers("x")


@pytest.mark.parametrize(
    ("text", "cells", "notes"),
    [
        ("```csv\nx,y\na.jpg,cat\nb.jpg,dog\n```\n", ["a.jpg", "b.jpg"], 1),
        ("x,y\n1,2\n3,5\n\nSource: the vet\n", ["1", "3"], 1),
        ("x,y\na.jpg,cat\nb.jpg,dog\nc.jpg,\n", ["a.jpg", "b.jpg", "c.jpg"], 0),
        ("x,y\n1,2\n3,5\n4,\n", ["1", "3", "4"], 0),
        ("x,y\n1,2\n3,5\n4b,\n", ["1", "3", "4b"], 0),
        ("y,x\na,2\nb,5\n,not known\n", ["2", "5", "not known"], 0),
    ],
)
def test_read_table_two_columns_distinguishes_footnote_from_missing_value(
    write_file, text, cells, notes
):
    table = data.read_table(write_file(text))
    assert (table.get_text("x").tolist(), len(table.notes)) == (cells, notes)


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_read_table_past_size_limit_raises(write_file, monkeypatch, compress):
    monkeypatch.setattr(csv_reader, "MAX_TABLE_BYTES", 1000)
    with pytest.raises(ConvoltError, match="limit"):
        data.read_table(write_file(compress(b"1,2\n" * 1000)))


def test_get_labels_spelling_variants_are_one_class(write_file):
    rows = ["Café,1,a,007", "CAFÉ,1.0,A,7", "Cafe\u0301,2,a,07", "'-ve,1e0,b,7"]
    table = data.read_table(write_file("\n".join(["word,number,letter,code", *rows])))
    assert [table.get_labels(name).tolist() for name in table.columns] == [
        ["Café", "Café", "Café", "-ve"],
        ["1", "1", "2", "1"],
        ["a", "A", "a", "b"],
        ["007", "7", "07", "7"],
    ]


@pytest.mark.parametrize("cell", ["#DIV/0!", "-inf"])
def test_is_numeric_short_column_with_formula_error_is_true(write_file, cell):
    table = data.read_table(write_file(f"x,y\n1,2\n{cell},3\n4,5\n"))
    assert table.is_numeric("x")
    with pytest.raises(ConvoltError, match="line 3"):
        table.get_numbers("x")
