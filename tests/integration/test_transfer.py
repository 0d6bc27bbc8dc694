import keras
import numpy as np
import pytest
from keras import layers

import convolt
from convolt.models.backbones import load_backbone
from convolt.training import model_selection, transfer_learning
from tests.helpers.prerequisites import skip_outside_ci


def generate_tinted_images(count, image_size, seed=0):
    """Noise with a red or a blue tint."""
    labels = np.arange(count) % 2
    images = np.random.default_rng(seed).integers(
        0, 180, (count, image_size, image_size, 3), np.uint8
    )
    images[np.arange(count), ..., 2 * labels] += 70
    return images, labels


@pytest.fixture
def small_backbone(monkeypatch):
    def load_small_backbone(name, image_size, weights):
        keras.utils.set_random_seed(0)
        stack = [layers.Rescaling(1 / 255), layers.GlobalAveragePooling2D(), layers.Dense(8)]
        return keras.Sequential([keras.Input((image_size, image_size, 3)), *stack])

    monkeypatch.setattr(model_selection, "load_features", load_small_backbone)


def test_train_large_images_computes_backbone_features_once(small_backbone, monkeypatch):
    image_counts, output_batches = [], transfer_learning.iterate_output_batches

    def count_images(model, images):
        image_counts.append(len(images))
        return output_batches(model, images)

    monkeypatch.setattr(transfer_learning, "iterate_output_batches", count_images)
    test = generate_tinted_images(10, 100, seed=1)
    run = convolt.train(generate_tinted_images(60, 100), test=test, image_size=32)
    assert run.record.model == "mobilenet-v3"
    assert sum(image_counts) == 70
    metrics = convolt.load(run.folder).evaluate(test)
    assert metrics["accuracy"] == 1
    assert metrics["loss"] == pytest.approx(run.metrics["test"]["loss"], rel=1e-3)


def test_train_at_best_effort_fine_tunes_and_keeps_best_stage(small_backbone):
    test = generate_tinted_images(10, 32, seed=1)
    options = {"effort": "best", "epochs": 2, "augment": "mirror", "image_size": 32}
    run = convolt.train(generate_tinted_images(60, 32), test=test, model="mobilenet-v3", **options)
    history = run.record.history
    assert history["stage"][:3] == ["head", "head", "fine-tune"]
    assert run.record.best_epoch == np.argmin(history["val_loss"]) + 1
    assert run.evaluate(test)["loss"] == pytest.approx(run.metrics["test"]["loss"], rel=1e-3)


def test_train_without_backbone_weights_raises(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    with pytest.raises(convolt.ConvoltError, match="--model cnn"):
        convolt.train(generate_tinted_images(20, 100))


def test_train_with_pretrained_backbone_learns_classes():
    try:
        load_backbone("mobilenet-v3", 32)
    except convolt.ConvoltError as error:
        skip_outside_ci(f"the pretrained weights are unavailable: {error}")
    run = convolt.train(generate_tinted_images(60, 100), image_size=64, effort="quick")
    assert run.metrics["validation"]["accuracy"] == 1
