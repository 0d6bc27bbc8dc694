from convolt.utils.tables import print_table


def test_print_table_with_wide_characters_aligns_columns(capsys):
    print_table([["猫猫", "1", "a"], ["dog", "100", ""]], right_aligned={1})
    assert capsys.readouterr().out == "猫猫    1  a\ndog   100\n"


def test_print_table_with_long_markup_prints_it_unchanged(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    cell = "[bold] :cat: " * 50 + "end"
    print_table([[cell, "1"]])
    assert capsys.readouterr().out == f"{cell}  1\n"
