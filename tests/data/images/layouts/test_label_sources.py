import io

import numpy as np
import pytest
from PIL import Image

from convolt.data import TargetType
from convolt.data.discovery import discover_dataset
from convolt.data.loading import open_data
from convolt.data.multi_label import find_multi_label_example
from convolt.errors import ConvoltError

SITES = ("site0", "site1", "site2")


def write_dataset(write_files, header, cells, name="labels.csv"):
    paths = [f"site{index % 3}/{index:03}.png" for index in range(24)]
    rows = [f"{index},{cells[index % len(cells)]}" for index in range(24)]
    return write_files(*paths, **{name: "\n".join([f"id,{header}", *rows])})


@pytest.mark.parametrize(
    ("header", "cells", "name", "expected"),
    [
        ("label", ["dog", "hot dog"], "labels.csv", ("dog", "hot dog")),
        ("a,b", ["1,0", "0,1"], "labels.csv", ("a", "b")),
        ("a,b", ["1,0", "0,1", "1,0", ","], "labels.csv", ("a", "b")),
        ("species", ["cat", "dog"], "train.csv", ("cat", "dog")),
        (
            "label",
            ["juice", "orange", "orange juice", "orange"],
            "labels.csv",
            ("juice", "orange", "orange juice"),
        ),
        ("label,split", ["0,train", "1,train", "2,train"], "labels.csv", SITES),
        ("label,probability", ["a,0.9", "b,0.8"], "predictions.csv", SITES),
        ("class,xmin,ymin", ["a,1,2", "b,3,4"], "annotations.csv", SITES),
        ("site,author", ["x,Ann", "y,Ann", "z,Bob"], "metadata.csv", SITES),
    ],
)
def test_open_data_table_and_directories_selects_classes(
    write_files, header, cells, name, expected
):
    assert open_data(write_dataset(write_files, header, cells, name)).classes == expected


@pytest.mark.parametrize(
    ("header", "cells", "name"),
    [
        ("label,split", ["a,Train", "b,\uff54rain", "a,dev", "b,test"], "labels.csv"),
        ("label,train_test", ["a,train", "b,train", "a,val", "b,test"], "labels.csv"),
        ("label,partition", ["a,0", "b,0", "a,1", "b,2"], "labels.csv"),
        ("split,width", ["train,9", "train,9", "val,9", "test,9"], "metadata.csv"),
    ],
)
def test_discover_split_column_assigns_splits(write_files, header, cells, name):
    splits = discover_dataset(write_dataset(write_files, header, cells, name)).splits
    sizes = {split_name: len(split) for split_name, split in splits.items()}
    assert sizes == {"train": 12, "validation": 6, "test": 6}


@pytest.mark.parametrize(
    ("header", "cells", "task"),
    [
        ("tags", ["rust", "scab", "rust scab", "rust"], "Multi-label"),
        ("tags", ["clear primary", "haze primary", "cloudy"], "Multi-label"),
        ("label", ["a|b", "b|c", "a|c", "c|a|b"], "Multi-label"),
        ("a,b", ["1,0", "1,1"], "Multi-label"),
        ("age", [str(20 + index) for index in range(24)], "regression"),
        ("weight", [f"{index}.5" for index in range(24)], "regression"),
    ],
)
def test_open_data_unsupported_labels_names_task(write_files, header, cells, task):
    with pytest.raises(ConvoltError, match=task):
        open_data(write_dataset(write_files, header, cells))


def test_open_data_masks_names_segmentation(write_classes):
    with pytest.raises(ConvoltError, match="segmentation"):
        open_data(write_classes("images", "masks"))


def test_open_data_mask_class_is_accepted(write_classes):
    assert open_data(write_classes("mask", "no_mask")).classes == ("mask", "no_mask")


def test_discover_val_annotations_labels_validation(write_classes, write_files):
    write_classes("train/n0/images", "train/n1/images", "val/images")
    text = "".join(f"{index}.png\tn{index % 2}\t0\t9\n" for index in range(4))
    found = discover_dataset(write_files(**{"val/val_annotations.txt": text}))
    assert list(found.splits["validation"].labels) == ["n0", "n1", "n0", "n1"]


def test_discover_emnist_transposes_images(write_files):
    content = bytes([0, 0, 8, 3, 0, 0, 0, 1, 0, 0, 0, 2, 0, 0, 0, 2, 1, 2, 3, 4])
    found = discover_dataset(write_files(**{"emnist-train-images-idx3-ubyte": content}))
    np.testing.assert_array_equal(found.splits["train"].inputs, [[[1, 3], [2, 4]]])


def test_discover_malformed_label_table_raises(write_classes, write_files):
    write_classes("site0", "site1")
    with pytest.raises(ConvoltError, match=r"labels\.csv"):
        discover_dataset(write_files(**{"labels.csv": "id,label\n"}))


@pytest.mark.parametrize(
    ("header", "cells", "name"),
    [
        ("diagnosis", ["benign", "malignant"], "metadata.csv"),
        ("species,indoor,outdoor", ["cat,1,0", "dog,0,1", "fox,0,1"], "labels.csv"),
    ],
)
def test_open_data_ambiguous_label_source_asks_for_target(write_files, header, cells, name):
    with pytest.raises(ConvoltError, match="--target"):
        open_data(write_dataset(write_files, header, cells, name))


@pytest.mark.parametrize(
    ("name", "header"),
    [
        ("credits.csv", "file,author"),
        ("labelers.csv", "file,author"),
        ("out.csv", "input,label,probability"),
    ],
)
def test_discover_unrelated_table_keeps_directory_labels(write_classes, write_files, name, header):
    write_classes("cat", "dog")
    suffix = ",0.9" * header.endswith("probability")
    rows = [
        f"{label}/{n}.png,{['cat', 'dog'][n % 2]}{suffix}"
        for label in ("cat", "dog")
        for n in range(4)
    ]
    train = discover_dataset(write_files(**{name: "\n".join([header, *rows])})).splits["train"]
    assert list(train.labels) == ["cat"] * 4 + ["dog"] * 4


def test_discover_partial_table_keeps_unlisted_images(write_classes, write_files):
    write_classes("train/cat", "train/dog", "train/fox", "test/cat", count=2)
    rows = ["train/cat/0.png,dog", "train/cat/1.png,cat", "train/dog/0.png,dog"]
    raw = discover_dataset(write_files(**{"train.csv": "\n".join(["file,label", *rows])}))
    assert list(raw.splits["train"].labels) == ["dog", "cat", "dog", "dog", "fox", "fox"]
    assert len(raw.splits["test"]) == 2


def test_discover_test_table_beside_class_directories_holds_out_its_images(
    write_classes, write_files
):
    write_classes("cat", "dog")
    raw = discover_dataset(write_files(**{"test.csv": "file,label\ncat/0.png,cat\ndog/0.png,dog"}))
    assert raw.splits["test"].names == ["cat/0.png", "dog/0.png"]
    assert len(raw.splits["train"]) == 6


def test_discover_source_names_are_not_a_split(write_files):
    directory = write_dataset(write_files, "label,dataset", ["a,isic_train", "b,ham10000"])
    assert discover_dataset(directory).splits.keys() == {"train"}


def test_discover_row_in_no_split_is_skipped(write_files):
    raw = discover_dataset(
        write_dataset(write_files, "label,split", ["a,train", "b,train", "a,unused"])
    )
    assert (len(raw.splits["train"]), len(raw.skipped)) == (16, 8)


def test_open_data_multi_label_table_is_accepted_without_labels(write_files):
    source = open_data(
        write_dataset(write_files, "a,b", ["1,0", "1,1"]), target_type=TargetType.NONE
    )
    assert len(source.load(0).train) == 24


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("train/c{}.png", "train_masks/c{}_mask.png"),
        ("images/img_{}.png", "masks/mask_{}.png"),
        ("Original/{}.png", "Ground Truth/{}.png"),
        ("rgb/{}.png", "masks/{}.png"),
        ("benign/{}.png", "benign/{}_mask.png"),
    ],
)
def test_open_data_mask_layouts_name_segmentation(write_files, image, mask):
    Image.fromarray(np.tri(20, dtype=np.uint8) * 255).save(stream := io.BytesIO(), "PNG")
    masks = {mask.format(index): stream.getvalue() for index in range(4)}
    with pytest.raises(ConvoltError, match="segmentation"):
        open_data(write_files(*map(image.format, range(4)), **masks))


def test_open_data_photos_of_masks_are_a_class(write_classes):
    assert open_data(write_classes("images/mask", "images/nomask")).classes == ("mask", "nomask")


@pytest.mark.parametrize("annotation", ["labels/0.txt", "Annotations/0.xml", "instances.json"])
def test_open_data_box_annotations_name_object_detection(write_classes, write_files, annotation):
    write_classes("images")
    with pytest.raises(ConvoltError, match="Object detection"):
        open_data(write_files(**{annotation: "0 0.5 0.5 0.1 0.1"}))


@pytest.mark.parametrize(
    "labels",
    [
        ["(0, 10]", "(10, 20]", "(20, 30]"],
        ["A/A", "A/G", "G/A", "G/G"],
        ["Low", "Medium", "High", "Low Medium", "Medium High"],
    ],
)
def test_find_multi_label_example_compound_class_names_give_none(labels):
    assert find_multi_label_example(labels, "label") is None


def test_open_data_explicit_target_type_overrides_task_detection(write_classes):
    root = write_classes("images", "masks")
    with pytest.raises(ConvoltError, match="--task classify"):
        open_data(root)
    dataset = open_data(root, target_type=TargetType.CATEGORICAL).load()
    assert dataset.classes == ("images", "masks") and "segmentation" in dataset.notes[0]


SPLIT_TABLE = "id,split\n" + "\n".join(f"{n},{'test' if n < 6 else 'train'}" for n in range(24))


@pytest.mark.parametrize("options", [{}, {"target": "label"}, {"label_from": r"(site\d)"}])
def test_discover_separate_split_table_assigns_splits(write_files, options):
    write_dataset(write_files, "label", ["a", "b"])
    splits = discover_dataset(write_files(**{"split.csv": SPLIT_TABLE}), **options).splits
    assert (len(splits["train"]), len(splits["test"])) == (18, 6)


@pytest.mark.parametrize("name", ["labels.csv", "labels.txt"])
def test_open_data_label_table_among_many_tables_is_used(write_files, name):
    write_files(**{f"camera{index}.csv": "a,b\n1.5,2.5" for index in range(9)})
    assert open_data(write_dataset(write_files, "label", ["ng", "ok"], name)).classes == (
        "ng",
        "ok",
    )


def test_discover_row_of_missing_file_matches_no_other_directory(write_classes, write_files):
    directory = write_classes("cat", "dog")
    (directory / "cat/3.png").unlink()
    rows = [f"{label}/{n}.png,{label}" for label in ("cat", "dog") for n in range(4)]
    train = discover_dataset(
        write_files(**{"labels.csv": "\n".join(["file,label", *rows])})
    ).splits["train"]
    assert list(train.labels) == ["cat"] * 3 + ["dog"] * 4
