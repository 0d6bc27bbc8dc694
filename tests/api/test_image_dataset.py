import keras
import numpy as np
from keras import layers
from PIL import Image

import convolt


def write_images(directory, images):
    for index, image in enumerate(images):
        (directory / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(directory / "ab"[index % 2] / f"{index}.png")
    return directory


def test_images_dark_test_directory_uses_scale_of_train(tmp_path, capsys):
    pixels = np.random.default_rng(0).integers(0, 4096, (8, 9, 9), np.uint16)
    write_images(tmp_path / "train", pixels)
    batches = convolt.images(write_images(tmp_path / "test", pixels // 8), shuffle=False)
    np.testing.assert_allclose(batches[0][0][0, ..., 0], pixels[0] // 8 / 4095 * 255, atol=1)
    assert "directory alone" not in capsys.readouterr().err
    convolt.images(write_images(tmp_path / "other", pixels))
    assert "directory alone" in capsys.readouterr().err


def test_images_subsets_are_disjoint_and_reshuffled(tmp_path):
    write_images(tmp_path, np.random.default_rng(0).integers(0, 256, (20, 9, 9, 3), np.uint8))
    train, validation = (
        convolt.images(tmp_path, 8, batch_size=5, subset=name) for name in ("train", "validation")
    )
    assert len(train.samples) + len(validation.samples) == 20
    assert not set(train.samples.names) & set(validation.samples.names)

    def read_epoch():
        return [(x.tobytes(), y) for batch in train for x, y in zip(*batch, strict=True)]

    first = read_epoch()
    train.on_epoch_end()
    assert first != read_epoch() and sorted(first) == sorted(read_epoch())
    assert len(first) == len(train.samples)
    assert train[0][0].shape == (5, 8, 8, 3) and train[0][0].dtype == np.uint8


def test_images_with_keras_fit_learns_classes(tmp_path):
    for split_name, count in (("train", 120), ("test", 12)):
        pixels = np.random.default_rng(count).integers(40, 160, (count, 12, 12), np.uint8)
        pixels[::2, :4] += 90
        pixels[1::2, 8:] += 90
        write_images(tmp_path / split_name, pixels)
    training = convolt.images(tmp_path, size=8, subset="train", batch_size=16)
    keras.utils.set_random_seed(0)
    stack = [layers.Rescaling(1 / 64, -2), layers.Flatten(), layers.Dense(2, "softmax")]
    model = keras.Sequential(stack)
    model.compile(keras.optimizers.Adam(0.02), "sparse_categorical_crossentropy", metrics=["acc"])
    model.fit(training, epochs=4, verbose=0)
    assert sorted(training.classes) == sorted(training.class_names) == ["a", "b"]
    assert model.evaluate(convolt.images(tmp_path, size=8, subset="test"), verbose=0)[1] == 1
