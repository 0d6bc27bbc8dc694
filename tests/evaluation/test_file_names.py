import ntpath
import random
import unicodedata

import pytest

from convolt.evaluation.file_names import DirectoryWriter, assign_directory_names


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["cat", "T-shirt/top"], ["cat", "T-shirt_top"]),
        (["<5mm", ">5mm", "_5mm"], ["%3C5mm", "%3E5mm", "_5mm"]),
        (["A", "a", "a-2"], ["A", "a-3", "a-2"]),
        (["con", "aux.x", "_con"], ["_con-2", "_aux.x", "_con"]),
        ([".", "..", "a", "a."], ["%2E", "%2E%2E", "a", "a%2E"]),
    ],
)
def test_directory_names_with_known_labels_are_as_expected(labels, expected):
    assert assign_directory_names(labels) == expected


def test_directory_names_with_random_labels_are_distinct_and_portable():
    generator = random.Random(0)
    pieces = [*"aA<>_. /é", "e\u0301", "-2", "%3C", "con", "NUL", "底" * 90]
    for _ in range(200):
        labels = ["".join(generator.choices(pieces, k=generator.randrange(4))) for _ in range(30)]
        names = assign_directory_names(labels)
        assert len({unicodedata.normalize("NFC", name).lower() for name in names}) == len(labels)
        for name in names:
            assert 0 < len(name.encode()) <= 255
            assert not ntpath.isreserved(name) and "/" not in name and name.strip(".")


def test_directory_writer_with_colliding_names_keeps_each_content(tmp_path):
    for _ in range(2):
        writer = DirectoryWriter(tmp_path)
        for index, name in enumerate(["a.png", "A.png", "a.png", "nul.png", "x" * 251 + ".png"]):
            writer.add_file(name, bytes([index]))
    actual = {path.name: path.read_bytes()[0] for path in tmp_path.iterdir()}
    assert actual == {"a.png": 0, "A-2.png": 1, "a-3.png": 2, "_nul.png": 3, "x" * 236 + ".png": 4}
