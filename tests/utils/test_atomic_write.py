from convolt.utils.atomic_write import write_atomically


def test_write_atomically_with_existing_file_keeps_its_mode(tmp_path):
    path = tmp_path / ("x" * 251 + ".csv")
    path.touch(0o600)
    expected = path.stat().st_mode
    with write_atomically(path) as temporary_path:
        temporary_path.write_text("new")
    assert (path.read_text(), path.stat().st_mode) == ("new", expected)
