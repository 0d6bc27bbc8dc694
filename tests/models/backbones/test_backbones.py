import keras
import numpy as np
import pytest
import safetensors.numpy

import convolt
from convolt.errors import ConvoltError
from convolt.models.backbones import BACKBONES, load_backbone
from convolt.models.backbones.weights import download_weights
from tests.helpers.prerequisites import skip_outside_ci
from tests.models.backbones.source_features import REFERENCE_FILE, SIZES, build_test_images


@pytest.fixture(autouse=True)
def engine_enabled():
    convolt.enable()


def get_published_weights(name):
    try:
        return download_weights(BACKBONES[name].repository, BACKBONES[name].revision)
    except ConvoltError:
        skip_outside_ci("The Hugging Face hub is unreachable, and the weights are not cached.")


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("name", BACKBONES)
def test_backbone_features_match_reference_implementation(name, size):
    backbone = load_backbone(name, size, get_published_weights(name).parent)
    with np.load(REFERENCE_FILE) as source:
        features = backbone.predict_on_batch(build_test_images(size))
        np.testing.assert_allclose(features, source[f"{name} {size}"], atol=1e-3, rtol=0)
    assert all(
        type(layer) is getattr(keras.layers, type(layer).__name__) for layer in backbone.layers
    )
    assert all(layer.trainable for layer in backbone.layers)


def test_load_backbone_offline_without_cache_lists_alternatives(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(ConvoltError, match=r"(?s)not cached.*--weights.*--model cnn"):
        load_backbone("mobilenet-v3")


def test_download_weights_with_cache_works_offline(monkeypatch):
    path = get_published_weights("mobilenet-v3")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    backbone = BACKBONES["mobilenet-v3"]
    assert download_weights(backbone.repository, backbone.revision) == path


@pytest.mark.parametrize("content", [None, b"", b"<html>Sign in</html>"])
def test_load_backbone_with_missing_or_corrupt_file_names_it(tmp_path, content):
    if content is not None:
        (tmp_path / "model.safetensors").write_bytes(content)
    with pytest.raises(ConvoltError, match=r"Cannot read .*model\.safetensors"):
        load_backbone("mobilenet-v3", weights=tmp_path)


@pytest.mark.parametrize("tensor", ["other.weight", "conv_stem.weight"])
def test_load_backbone_with_mismatched_weights_raises(tmp_path, tensor):
    path = tmp_path / "other.safetensors"
    safetensors.numpy.save_file({tensor: np.ones((32, 3, 3, 3), np.float32)}, path)
    with pytest.raises(ConvoltError, match="does not contain the weights of mobilenet-v3"):
        load_backbone("mobilenet-v3", 32, path)


@pytest.mark.parametrize(
    ("name", "size", "message"), [("resnet", 224, "Choose from"), ("dinov2-small", 13, "at least")]
)
def test_load_backbone_with_invalid_arguments_raises_before_download(name, size, message):
    with pytest.raises(ConvoltError, match=message):
        load_backbone(name, size)
