import shutil
import zipfile
from pathlib import Path

import pytest

from convolt import data
from convolt.data.io import files
from convolt.errors import ConvoltError


def map_labels(dataset, split_name):
    samples = getattr(dataset, split_name)
    return {
        name: dataset.classes[label]
        for name, label in zip(samples.names, samples.labels, strict=True)
    }


def write_zip(directory):
    return shutil.make_archive(directory, "zip", directory)


@pytest.mark.parametrize("pack", [str, write_zip])
@pytest.mark.parametrize("wrapper", ["", "archive/v1/"])
@pytest.mark.parametrize(
    "split_directories",
    [
        ("train", "val", "test"),
        ("Train", "VALID", "Test"),
        ("training", "validation", "testing"),
        ("seg_train/seg_train", "seg_val/seg_val", "seg_test/seg_test"),
    ],
)
def test_split_directories_any_spelling_are_detected(
    write_classes, pack, wrapper, split_directories
):
    root = write_classes(
        *(f"{wrapper}{split_name}/{name}" for split_name in split_directories for name in "ab"),
        count=2,
    )
    dataset = data.open_data(pack(root)).load()
    for split_name, directory in zip(
        ("train", "validation", "test"), split_directories, strict=True
    ):
        expected = {f"{wrapper}{directory}/{name}/{n}.png": name for name in "ab" for n in (0, 1)}
        assert map_labels(dataset, split_name) == expected


@pytest.mark.parametrize(
    "names",
    [
        ("bus", "car", "train"),
        ("beaker", "test tube"),
        ("bus", "train"),
        ("NA", "猫"),
        ("1", "2", "10", "12"),
        ("0", "3", "7"),
    ],
)
def test_class_directories_give_class_names(write_classes, names):
    dataset = data.open_data(write_classes(*(f"photos/{name}" for name in names))).load()
    assert dataset.classes == names
    assert all(path.split("/")[1] == name for path, name in map_labels(dataset, "train").items())


def test_nested_directories_belong_to_their_class(write_classes):
    assert data.open_data(write_classes("cat/day", "cat/night", "dog")).classes == ("cat", "dog")


def test_split_directories_classes_match_by_name(write_classes):
    root = write_classes("train/ant", "train/bee", "train/cow", "test/Cow", "test/yak", count=2)
    dataset = data.open_data(root).load()
    assert set(map_labels(dataset, "test").values()) == {"cow"}
    assert [entry.path for entry in dataset.skipped] == ["test/yak/0.png", "test/yak/1.png"]
    samples, skipped = data.load_evaluation_samples(
        root / "test", dataset.preprocessor, dataset.classes
    )
    assert samples.labels.tolist() == [2, 2] and len(skipped) == 2
    assert (samples.inputs == dataset.test.inputs).all()


@pytest.mark.parametrize("pack", [str, write_zip])
def test_hidden_and_system_files_are_ignored(write_classes, write_files, pack):
    write_classes("a", "b")
    root = write_files(
        ".git/x.png",
        "__MACOSX/a/x.png",
        "a/.hidden.png",
        "a/.ipynb_checkpoints/x.png",
        **{"a/Thumbs.db": "x", "README": "x"},
    )
    dataset = data.open_data(pack(root)).load(0)
    assert (dataset.classes, len(dataset.train), dataset.skipped) == (("a", "b"), 8, ())


def test_corrupt_images_are_skipped_and_unmodified(write_classes, write_files, make_photo):
    root = write_classes("a", "b")
    make_photo((200, 200)).save(root / "a/whole.jpg")
    write_files(
        **{
            "a/cut.jpg": (root / "a/whole.jpg").read_bytes()[:2000],
            "b/empty.png": b"",
            "b/page.jpg": "<html>",
            "b/notes.doc": "x",
        }
    )
    before = {path: path.read_bytes() for path in root.rglob("*.*")}
    dataset = data.open_data(root).load(0)
    reasons = {entry.path: entry.reason for entry in dataset.skipped}
    assert reasons.keys() == {"a/cut.jpg", "b/empty.png", "b/page.jpg", "b/notes.doc"}
    assert "truncated" in reasons["a/cut.jpg"] and "HTML" in reasons["b/page.jpg"]
    assert dataset.train.inputs.shape == (9, 20, 24, 3)
    assert before == {path: path.read_bytes() for path in root.rglob("*.*")}


def test_label_from_unlabelled_test_directory_is_not_scored(write_files):
    root = write_files(
        *(f"train/{name}.{n}.jpg" for name in ("cat", "dog") for n in range(3)), "test1/1.jpg"
    )
    dataset = data.open_data(root, label_from=r"^([a-z]+)\.").load(0)
    assert map_labels(dataset, "train")["train/dog.2.jpg"] == "dog"
    assert dataset.test is None and "no labels" in dataset.notes[0]


@pytest.mark.parametrize("cell", ["{}.png", "{}", "images/{}.png", "C:\\me\\images\\{}.png"])
@pytest.mark.parametrize("given", ["", "labels.csv"])
def test_label_table_any_path_form_gives_labels(write_files, cell, given):
    rows = [f"{label};{cell.format(n)}" for n, label in enumerate(["NA", "NA", "猫", "猫", "猫"])]
    root = write_files(
        *(f"images/{n}.png" for n in range(4)), **{"labels.csv": "\n".join(["Kind;File", *rows])}
    )
    dataset = data.open_data(root / given).load(0)
    assert list(map_labels(dataset, "train").values()) == ["NA", "NA", "猫", "猫"]
    assert [entry.path for entry in dataset.skipped] == [cell.format(4)]


def test_kaggle_layout_equal_names_resolve_by_split(write_files):
    tables = {
        "train.csv": "id,breed\n0,a\n1,a\n2,b\n3,b",
        "test.csv": "id\n0\n1",
        "sample_submission.csv": "id,breed\n0,a\n1,a",
    }
    root = write_files(
        *(f"{split_name}/{n}.png" for split_name in ("train", "test") for n in range(4)), **tables
    )
    dataset = data.open_data(root).load(0)
    assert map_labels(dataset, "train") == {f"train/{n}.png": "aabb"[n] for n in range(4)}
    assert dataset.test is None


def test_symlink_cycle_terminates(write_classes):
    root = write_classes("a", "b")
    (root / "a/loop").symlink_to(root, target_is_directory=True)
    assert data.open_data(root).sample_count == 8


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([], "No images"),
        (["a/1.png", "a/2.png"], "only one class, 'a'"),
        (["a/1.png", "a/2.png", "b/1.png"], "only one image of 'b'"),
        (["cat.1.png", "dog.1.png"], "--label-from"),
    ],
)
def test_untrainable_layout_raises_before_decoding(write_files, names, message):
    with pytest.raises(ConvoltError, match=message):
        data.open_data(write_files(*names, README="x"))


@pytest.mark.parametrize("others", ["a", "ab"])
def test_training_class_all_corrupt_raises(write_classes, write_files, others):
    write_classes(*others)
    with pytest.raises(ConvoltError, match=r"(?s)'c'.*c/1.png: empty"):
        data.open_data(write_files(**{"c/1.png": b"", "c/2.png": b""})).load()


def write_zip_without_directories(directory):
    with zipfile.ZipFile(directory.with_suffix(".zip"), "w") as archive:
        for path in filter(Path.is_file, directory.rglob("*")):
            archive.write(path, path.relative_to(directory))
    return archive.filename


@pytest.mark.parametrize("pack", [str, write_zip])
@pytest.mark.parametrize(
    ("populated", "empty_directories", "expected_names"),
    [
        (["a", "b"], ["c/day", "a/night", ".git"], "'c'"),
        (["all/a", "all/b"], ["all/c"], "'all/c'"),
        (["train/a", "train/b"], ["val/a", "train/c"], "'train/c', 'val'"),
        (["train/a", "train/b", "val/a", "test/b"], ["val/b", "test/a"], "'test/a', 'val/b'"),
    ],
)
def test_empty_class_directory_is_reported(
    write_classes, pack, populated, empty_directories, expected_names
):
    root = write_classes(*populated, count=2)
    for directory in empty_directories:
        (root / directory).mkdir(parents=True)
    dataset = data.open_data(given := pack(root)).load(0)
    assert dataset.classes == ("a", "b")
    assert dataset.notes == (
        f"Ignored, because it has no images: {expected_names} in {Path(given).name}.",
    )


@pytest.mark.parametrize("pack", [str, write_zip_without_directories])
def test_imageless_class_directory_is_named_in_error(write_classes, write_files, pack):
    write_classes("a")
    root = write_files(**{"b/.DS_Store": "x", "c/old/scan.dcm": "x"})
    with pytest.raises(ConvoltError, match=r"(?s)only one class.*no images: 'b', 'c' in data"):
        data.open_data(pack(root))


def test_broken_symlink_class_is_reported(write_classes, tmp_path):
    root = write_classes("a", "b")
    (root / "c").symlink_to(tmp_path / "unplugged", target_is_directory=True)
    assert data.open_data(root).load(0).notes == (
        "Ignored, because it has no images: 'c' in data.",
    )


def test_held_out_class_all_corrupt_is_reported(write_classes, write_files):
    write_classes("train/a", "train/b", "val/a", "test/b", count=2)
    root = write_files(**{"val/b/1.png": b"", "test/a/1.png": b"", "test/b/9.png": b""})
    (root / "test/c").mkdir()
    dataset = data.open_data(root).load()
    empty = "Ignored, because it has no images: 'test/c' in data."
    missing_class_notes = (
        "No validation image of 'b' can be read.",
        "No test image of 'a' can be read.",
    )
    assert dataset.notes == (empty, *missing_class_notes)
    notes = []
    data.load_evaluation_samples(root, dataset.preprocessor, dataset.classes, on_note=notes.append)
    assert notes == [empty, missing_class_notes[1]]


def test_label_table_class_without_files_is_reported(write_classes, write_files):
    write_classes("images")
    root = write_files(**{"labels.csv": "file,label\n0.png,a\n1.png,a\n2.png,b\n3.png,b\n8.png,c"})
    assert "No image of 'c' in labels.csv was found." in data.open_data(root).load(0).notes


def test_unlabelled_test_argument_raises(write_classes):
    root = write_classes("known/a", "known/b", "new")
    with pytest.raises(ConvoltError, match="no labels"):
        data.open_data(root / "known", test=root / "new")


@pytest.mark.parametrize("name", ["../x.png", "a/../../x.png", "/x.png", "..\\x.png", "C:/x.png"])
def test_zip_path_traversal_raises(tmp_path, name):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr(name, b"x")
    with pytest.raises(ConvoltError, match="escapes"):
        data.open_data(tmp_path / "a.zip")


def test_zip_compression_ratio_over_limit_raises(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MIN_RATIO_CHECK_BYTES", 2**20)
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a/x.png", bytes(2**22))
    with pytest.raises(ConvoltError, match="200 times"):
        data.open_data(tmp_path / "a.zip")


@pytest.mark.parametrize(
    "name", ["train-images-idx3-ubyte.gz", "a.csv.gz", "a.gz", "a.zip", "a.npz"]
)
def test_html_error_page_is_named_in_error(write_file, name):
    with pytest.raises(ConvoltError, match="HTML page"):
        data.open_data(write_file("<!DOCTYPE html>\n<title>404</title>", name))


@pytest.mark.parametrize("text", ["id\n1.0\n0.0\n7.0\n", "file,a,b\n1.png,x,\n0.png,,\n7.png,y,z"])
def test_prediction_inputs_listing_yields_every_file(write_classes, write_files, text):
    write_classes("images")
    listing = write_files(**{"list.csv": text}) / "list.csv"
    (batch,) = data.stream_inputs(listing, data.ImagePreprocessor(8, 8, 3))
    assert batch.names == ["images/1.png", "images/0.png"]
    assert [entry.path[0] for entry in batch.skipped] == ["7"]
