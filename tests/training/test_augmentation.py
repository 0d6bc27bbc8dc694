import numpy as np

from convolt.training.augmentation import augment_images


def test_augment_images_shift_and_flip_preserve_pixel_values():
    images = np.random.default_rng(0).integers(0, 256, (16, 14, 12, 3), np.uint8)
    augmented = np.asarray(augment_images(images, ("shift", "mirror"), np.random.default_rng(0)))
    transforms = set()
    for before, after in zip(images, augmented, strict=True):
        (match,) = [
            (top, left, direction)
            for top in range(3)
            for left in range(3)
            for direction in (1, -1)
            if (before[top : top + 12, left : left + 10] == after[1:-1, 1:-1][:, ::direction]).all()
        ]
        transforms.add(match)
    assert len(transforms) > 6
    assert {direction for _, _, direction in transforms} == {1, -1}
