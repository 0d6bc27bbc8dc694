import keras
import numpy as np
import pytest
from keras import layers

import convolt
from convolt.errors import ConvoltError
from convolt.models.backbones import BACKBONES, load_backbone
from convolt.report.gradcam import compute_grad_cam
from tests.helpers.prerequisites import skip_outside_ci


def create_patch_images(count, side):
    """Noise, of which every second image has a chequered red patch in one quarter."""
    random = np.random.default_rng(0)
    images = random.uniform(90, 160, (count, side, side, 3)).astype("float32")
    labels, quadrants = np.arange(count, dtype="int32") % 2, random.integers(0, 2, (count, 2))
    size = side // 4
    squares = (np.indices((size, size)) // (size // 4)).sum(axis=0) % 2
    corners = quadrants * side // 2 + size // 2
    for image, (top, left) in zip(images[1::2], corners[1::2], strict=True):
        image[top : top + size, left : left + size] = squares[..., None] * [255, 0, 0]
    return images, labels, quadrants


def assert_patch_localized(model, images, quadrants):
    heatmaps = compute_grad_cam(model, images[1::2], np.ones(len(images) // 2, int))
    peaks = np.array([np.unravel_index(one.argmax(), one.shape) for one in heatmaps])
    np.testing.assert_array_equal(2 * peaks // heatmaps.shape[1], quadrants[1::2])


def build_sequential():
    stack = [layers.Conv2D(4, 3, activation="relu", padding="same"), layers.MaxPooling2D()]
    head = [layers.Flatten(), layers.Dense(2, activation="softmax")]
    return keras.Sequential(
        [keras.Input((16, 16, 3)), layers.Rescaling(1 / 128, -1), *stack, *head]
    )


def build_functional():
    inputs = keras.Input((16, 16, 3))
    x = layers.Conv2D(4, 3, strides=2, activation="relu", padding="same")(inputs / 128 - 1)
    x = layers.GlobalAveragePooling2D()(x + layers.Conv2D(4, 1, activation="relu")(x))
    return keras.Model(inputs, layers.Activation("sigmoid")(layers.Dense(1)(x)))


@pytest.mark.parametrize("build", [build_sequential, build_functional])
def test_grad_cam_with_saturated_outputs_localizes_patch(build):
    keras.utils.set_random_seed(0)
    images, labels, quadrants = create_patch_images(64, 16)
    model = build()
    loss = "sparse_categorical_crossentropy" if build is build_sequential else "binary_crossentropy"
    model.compile(keras.optimizers.Adam(0.03), loss)
    model.fit(images, labels, epochs=20, verbose=0)
    dense = [layer for layer in model.layers if isinstance(layer, layers.Dense)][-1]
    dense.set_weights([1000 * weights for weights in dense.get_weights()])
    assert_patch_localized(model, images[:16], quadrants[:16])


def test_grad_cam_after_global_pooling_equals_class_activation_map():
    keras.utils.set_random_seed(0)
    convolution, dense = layers.Conv2D(5, 3, use_bias=False), layers.Dense(3, "softmax")
    model = keras.Sequential([convolution, layers.GlobalAveragePooling2D(), dense])
    images = np.random.default_rng(0).random((1, 8, 8, 1), "float32")
    images[:, 0] = 0
    model(images)
    kernel = dense.get_weights()[0]
    expected = np.maximum(convolution(images) @ (kernel[:, 2] - kernel.mean(axis=1)), 0)
    np.testing.assert_allclose(
        compute_grad_cam(model, images, [2]), expected / expected.max(), atol=1e-5
    )


@pytest.fixture(scope="module", params=BACKBONES)
def pretrained(request):
    try:
        backbone = load_backbone(request.param, 112)
    except ConvoltError as error:
        skip_outside_ci(f"no pretrained weights: {error}")
    return keras.Sequential([keras.Input((112, 112, 3)), backbone, layers.Dense(2, "softmax")])


def test_grad_cam_with_pretrained_backbone_localizes_patch(pretrained):
    images, labels, quadrants = create_patch_images(8, 112)
    backbone, head = pretrained.layers
    features = backbone.predict_on_batch(images)
    means = np.stack([features[labels == label].mean(axis=0) for label in (0, 1)], axis=1)
    head.set_weights([means, -0.5 * np.square(means).sum(axis=0)])
    assert_patch_localized(pretrained, images, quadrants)


def test_explorer_with_pretrained_backbone_is_under_10_megabytes(pretrained, open_page):
    inspection = convolt.inspect(pretrained, create_patch_images(2, 112)[0][1])
    assert len(inspection.html.encode()) < 10_000_000
    assert open_page(inspection.html).locator(".layer .value").count() == len(inspection.layers)
