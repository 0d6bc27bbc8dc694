import shutil

import numpy as np
import pytest
from PIL import ImageEnhance

from convolt import data
from convolt.errors import ConvoltError


def get_split_by_name(root, fraction=0.25, **options):
    dataset = data.open_data(root).load(fraction, **options)
    return dict.fromkeys(dataset.train.names, "train") | dict.fromkeys(
        dataset.validation.names, "validation"
    )


def test_split_imbalanced_classes_is_stratified(write_classes):
    write_classes("common", count=120)
    dataset = data.open_data(write_classes("rare", count=20)).load(0.25)
    assert np.abs(np.bincount(dataset.validation.labels) - (30, 5)).max() <= 1


def test_split_added_files_keeps_existing_assignments(write_classes, write_files):
    write_files(*(f"b/{letter * 3}.png" for letter in "klmnopqrstuv"))
    root = write_classes("b", "c", count=20, start=10)
    before = get_split_by_name(root)
    write_classes("a", "b", "c", count=10)
    for name in list(before)[::3]:
        shutil.copy(root / name, root / name.replace(".png", " copy.png"))
    assert before.items() <= get_split_by_name(root).items()


def test_split_appended_rows_keeps_existing_assignments():
    random = np.random.default_rng(0)
    inputs, labels = random.normal(size=(300, 3)), random.integers(0, 3, 300)
    initial, extended = (
        data.open_data((inputs[:n], labels[:n])).load().validation.names for n in (200, 300)
    )
    assert initial == [name for name in extended if int(name) < 200]


def test_split_two_image_classes_are_in_both_splits(write_classes):
    for fraction in (0.01, 0.99):
        dataset = data.open_data(write_classes("a", "b", count=2)).load(fraction)
        assert dataset.train.labels.tolist() == dataset.validation.labels.tolist() == [0, 1]


@pytest.mark.parametrize(
    "save_copy",
    [
        lambda image, path: image.save(path, "PNG"),
        lambda image, path: image.save(path, "JPEG", quality=60),
        lambda image, path: image.resize((67, 50)).save(path, "JPEG", quality=85),
        lambda image, path: ImageEnhance.Brightness(image).enhance(0.9).save(path, "PNG"),
    ],
    ids=["identical", "compressed", "resized", "darker"],
)
def test_split_duplicates_stay_together(write_classes, make_photo, save_copy):
    root = write_classes("a", "b")
    for number in range(20):
        (image := make_photo((96, 72))).save(root / f"a/photo{number}.png")
        save_copy(image, root / f"{'ab'[number % 2]}/again{number}.jpg")
    dataset = data.open_data(root).load(0.4, size=(32, 32))
    pairs = {frozenset((pair.first, pair.second)) for pair in dataset.duplicates}
    assert pairs == {
        frozenset((f"a/photo{n}.png", f"{'ab'[n % 2]}/again{n}.jpg")) for n in range(20)
    }
    assert sum(pair.conflicting for pair in dataset.duplicates) == 10
    assert {len(pair & set(dataset.validation.names)) for pair in pairs} == {0, 2}


def test_duplicates_conflicts_are_first_with_previews():
    images = np.tile(
        np.random.default_rng(0).integers(0, 256, (30, 8, 8, 1), np.uint8), (2, 1, 1, 1)
    )
    labels = np.append(np.arange(59) % 2, 0)
    pairs = data.open_data((images, labels)).load(0).duplicates
    assert (pairs[0].first, pairs[0].second) == ("row 29 (train)", "row 59 (train)")
    assert np.array_equal(pairs[0].images, images[[29, 59]])
    assert [len(pair.images) for pair in pairs] == [2] * 24 + [0] * 6


def test_duplicates_fixed_camera_photos_are_distinct(make_photo):
    scene = np.asarray(make_photo((32, 32)), float) * 0.8 + 20
    shots = scene + np.random.default_rng(0).normal(0, 4, (60, 32, 32, 3))
    dataset = data.open_data((shots.astype(np.uint8), np.arange(60) % 2)).load(0.2)
    assert not dataset.duplicates and abs(len(dataset.validation) - 12) <= 2


def test_split_group_stays_together(write_files):
    root = write_files(
        *(f"{kind}/leaf{n}-{shot}.png" for kind in "ab" for n in range(8) for shot in range(3))
    )
    assignments = {
        (name[2:7], split_name)
        for name, split_name in get_split_by_name(root, group=r"(leaf\d+)-").items()
    }
    assert len(assignments) == 8 and {split_name for _, split_name in assignments} == {
        "train",
        "validation",
    }
    for group, message in [
        ("twig", "matches no name"),
        ("(", "regular expression"),
        ("leaf", "--group"),
    ]:
        with pytest.raises(ConvoltError, match=message):
            get_split_by_name(root, group=group)


def test_split_duplicate_of_test_image_is_excluded(write_classes):
    root = write_classes("train/a", "train/b", "test/a", "test/b")
    shutil.copy(root / "test/a/0.png", root / "train/a/leak.png")
    dataset = data.open_data(root).load()
    assert "train/a/leak.png" not in [*dataset.train.names, *dataset.validation.names]
    assert len(dataset.test) == 8 and "excluded from training" in dataset.notes[0]
    (pair,) = dataset.duplicates
    assert np.array_equal(pair.images, dataset.test.inputs[[0, 0]])
    with pytest.raises(ConvoltError, match="nothing to train on"):
        data.open_data(root / "train", test=root / "train").load()


def test_fingerprint_depends_on_content_and_not_path(write_classes, write_files, tmp_path):
    def get_fingerprint(root, fraction=0.25):
        return data.open_data(root).load(fraction).fingerprint

    root = write_classes("a", "b")
    first = get_fingerprint(root)
    assert (
        get_fingerprint(shutil.copytree(root, tmp_path / "moved"))
        == first
        != get_fingerprint(root, 0.7)
    )
    second = get_fingerprint(write_files("a/0.png"))
    (root / "a/3.png").rename(root / "b/00.png")
    assert len({first, second, get_fingerprint(root)}) == 3


def test_split_validation_directory_given_as_test_is_not_validated_on(write_classes):
    root = write_classes("train/a", "train/b", "valid/a", "valid/b")
    dataset = data.open_data(root, test=root / "valid").load()
    assert len(dataset.test) == 8
    assert {name.partition("/")[0] for name in dataset.validation.names} == {"train"}
