import io
import shutil

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageEnhance, ImageOps

from convolt import data
from convolt.data.images.deduplication import pixel_comparison
from convolt.data.images.deduplication.variant_names import link_variants
from convolt.tasks.classification import choose_positive_class


def save_image(image, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


def draw_part(rng, is_scratched=False, noise=5, max_offset=2):
    image = Image.new("RGB", (128, 128), (60, 60, 60))
    draw = ImageDraw.Draw(image)
    x, y = (64 + rng.integers(-max_offset, max_offset + 1, 2)).tolist()
    draw.circle((x, y), 45, fill=(180, 180, 180))
    if is_scratched:
        draw.line([x + 20, y, x + 23, y + 3], fill=(120, 120, 120), width=2)
    pixels = np.asarray(image) + rng.normal(0, noise, (128, 128, 3))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_load_distinct_photos_of_similar_parts_keeps_all(tmp_path, suffix):
    rng = np.random.default_rng(0)
    counts = {"train/good": 40, "train/defect": 6, "test/good": 8, "test/defect": 3}
    for directory, count in counts.items():
        for index in range(count):
            image = draw_part(rng, "defect" in directory)
            save_image(image, tmp_path / f"data/{directory}/{index}.{suffix}")
    dataset = data.open_data(tmp_path / "data").load(0.25, size=(32, 32))
    assert not dataset.duplicates
    assert len(dataset.train) + len(dataset.validation) == 46
    assert 6 <= len(dataset.validation) <= 18


@pytest.mark.parametrize("orientation", [0, 1])
def test_is_copy_large_photos_exits_early_only_for_independent_noise(monkeypatch, orientation):
    rng = np.random.default_rng(0)
    first, second = (draw_part(rng, max_offset=0).resize((400, 300)) for _ in range(2))
    first.save(stream := io.BytesIO(), "JPEG", quality=60)
    copy = Image.open(stream).resize((300, 225))
    assert pixel_comparison.is_copy(
        ImageOps.mirror(copy) if orientation else copy, first, orientation
    )
    monkeypatch.delattr(pixel_comparison, "_match_brightness")
    assert not pixel_comparison.is_copy(first, second, orientation)


def test_load_small_defect_on_same_part_reports_no_conflict(write_classes):
    root = write_classes("good", "defect")
    for label in ("good", "defect"):
        image = draw_part(np.random.default_rng(0), label == "defect")
        save_image(image, root / label / "part.png")
    assert not data.open_data(root).load(size=(32, 32)).duplicates


def test_load_shapes_at_distinct_positions_reports_no_duplicates():
    images = np.zeros((40, 64, 64), np.uint8)
    for index, image in enumerate(images):
        image[10 + index // 8 : 50 + index // 8, 8 + index % 8 : 48 + index % 8] = 255
    assert not data.open_data((images, np.arange(40) % 2)).load().duplicates


TRANSFORMS = {
    **{method.name: lambda image, m=method: image.transpose(m) for method in Image.Transpose},
    "recompressed": lambda image: image,
    "nearest": lambda image: image.resize((67, 50), Image.Resampling.NEAREST),
    "brightened": lambda image: ImageEnhance.Brightness(image).enhance(1.08),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_load_transformed_copy_of_test_image_is_dropped(write_classes, make_photo, transform):
    root = write_classes("train/a", "train/b", "test/a", "test/b")
    save_image(image := make_photo((96, 72)), root / "test/a/source.png")
    save_image(transform(image), root / "train/a/other.jpg")
    dataset = data.open_data(root).load(size=(30, 27))
    assert [(pair.first, pair.second) for pair in dataset.duplicates] == [
        ("train/a/other.jpg", "test/a/source.png")
    ]
    assert len(dataset.train) + len(dataset.validation) == 8


def test_load_flipped_and_rotated_rows_share_a_split(make_photo):
    sources = np.stack([make_photo((20, 20)) for _ in range(30)])
    images = np.concatenate([sources, sources[:, :, ::-1], np.rot90(sources, axes=(1, 2))])
    dataset = data.open_data((images, np.arange(90) % 2)).load(0.3)
    counts = np.bincount([int(name) % 30 for name in dataset.validation.names])
    assert set(counts) == {0, 3}


def test_load_classes_defined_by_orientation_keeps_all(tmp_path, make_photo):
    for index in range(8):
        image = make_photo()
        save_image(image, tmp_path / f"data/{'train' if index < 6 else 'test'}/b/{index}.png")
        flipped = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        save_image(
            flipped, tmp_path / f"data/{'train' if index > 1 else 'test'}/d/{index}_flip.png"
        )
    dataset = data.open_data(tmp_path / "data").load()
    assert not dataset.duplicates
    assert len(dataset.train) + len(dataset.validation) == 12


def count_links(*names):
    names = [*names, *(f"unrelated{index}.jpg" for index in range(4))]
    return len(link_variants(names, np.full(len(names), "rot")))


@pytest.mark.parametrize(
    "stem",
    [
        "IMG_7_jpg.rf.0123456789abcdef0123456789abcdef",
        "IMG_7_aug1",
        "IMG_7_aug_12",
        "IMG_7 - Copy",
        "IMG_7 - Copy (2)",
        "IMG_7 copy 2",
        "IMG_7 (copy)",
        "Copy of IMG_7",
        "IMG_7_flip",
        "IMG_7_flip_h_rotated-15",
        "aug_3_IMG_7",
    ],
)
def test_link_variants_exported_name_links_only_its_source(stem):
    assert count_links("test/IMG_7.jpg", f"train/{stem}.jpg") == 1
    assert count_links("test/IMG_71.jpg", f"train/{stem}.jpg") == 0


@pytest.mark.parametrize(
    "names",
    [
        ["img.jpg", "img (1).jpg", "img (2).jpg"],
        ["cat.jpg", "cat_1.jpg", "cat_2.jpg"],
        ["train/1.jpg", "test/1.jpg"],
        ["train/1_aug1.jpg", "test/1_aug1.jpg"],
        ["apple_rot_1.jpg", "apple_rot_2.jpg"],
        ["1.jpg", "aug_1.jpg"],
        [f"cat_aug{index}.jpg" for index in range(20)],
    ],
)
def test_link_variants_unrelated_names_links_nothing(names):
    assert count_links(*names) == 0


def test_load_exported_variants_share_a_split_and_exclude_test_sources(write_files):
    stems = [f"train/{'ab'[index % 2]}/IMG_{index}_jpg.rf." for index in range(20)]
    write_files(*(f"{stem}{digit * 32}.jpg" for stem in stems for digit in "abc"))
    dataset = data.open_data(write_files("test/a/IMG_0.jpg", "test/b/other.jpg")).load(0.3)
    train, validation = (
        {name[:-36] for name in samples.names} for samples in (dataset.train, dataset.validation)
    )
    assert not train & validation
    assert train | validation == set(stems[1:])


def test_choose_positive_class_after_dropped_rows_is_rarer_as_given(write_classes):
    write_classes("train/good", count=30)
    root = write_classes("train/defect", "test/defect", count=10)
    shutil.copytree(root / "train/good", root / "test/good", ignore=lambda *_: ["0.png", "1.png"])
    dataset = data.open_data(root).load(0.3)
    assert len(dataset.train) + len(dataset.validation) == 12
    assert dataset.classes[choose_positive_class(dataset)] == "defect"


def test_load_appended_darker_copies_finds_each_pair(make_photo):
    sources = np.stack([make_photo() for _ in range(20)])
    images = np.concatenate([sources, np.uint8(sources * 0.8)])
    assert len(data.open_data((images, np.arange(40) % 2)).load().duplicates) == 20
