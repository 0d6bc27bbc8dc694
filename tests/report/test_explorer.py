"""The explorer's page, in a browser."""

import keras
import numpy as np
import pytest
from keras import layers

import convolt

EXAMPLE_IMAGE = np.array(
    [
        [25, 110, 65, 0, 34],
        [15, 14, 10, 54, 66],
        [65, 76, 54, 200, 210],
        [176, 5, 73, 67, 89],
        [63, 90, 95, 111, 175],
    ]
)


def hover_cell(layer, row, column, grid):
    output = layer.locator(".output")
    box = output.bounding_box()
    x, y = (column + 0.5) / grid[1] * box["width"], (row + 0.5) / grid[0] * box["height"]
    output.hover(position={"x": x, "y": y})


def locate_layer(page, name):
    return page.locator(f'.layer:has(h2:text-is("{name}"))')


def get_text(layer, selector):
    return " ".join(layer.locator(selector).all_inner_texts())


@pytest.fixture(scope="module")
def example_page():
    image = keras.Input((5, 5, 1))
    convolution = layers.Conv2D(1, 2, use_bias=False, name="filter")
    maps = convolution(image)
    convolution.set_weights([np.array([[0, 1], [0, 1]]).reshape(2, 2, 1, 1)])
    pools = [layers.MaxPooling2D(name="max")(maps), layers.AvgPool2D(2, name="mean")(maps)]
    return convolt.inspect(keras.Model(image, pools), EXAMPLE_IMAGE)


def test_explorer_with_known_input_shows_exact_arithmetic(open_page, example_page):
    page = open_page(example_page.html)
    convolution, largest, mean = (locate_layer(page, name) for name in ("filter", "max", "mean"))
    assert get_text(convolution, ".output .numbers span") == (
        "124 75 54 100 90 64 254 276 81 127 267 299 95 168 178 264"
    )
    assert get_text(largest, ".output .numbers span") == "124 276 168 299"
    assert get_text(mean, ".output .numbers span") == "88.25 171 117.75 252"

    hover_cell(convolution, 0, 0, (4, 4))
    assert get_text(convolution, ".patch span") == "25 110 15 14"
    assert get_text(convolution, ".weights span") == "0 1 0 1"
    assert get_text(convolution, ".result") == "25×0 + 110×1 + 15×0 + 14×1 = 124"  # noqa: RUF001
    hover_cell(largest, 0, 1, (2, 2))
    assert get_text(largest, ".result") == "max(54, 100, 254, 276) = 276"
    assert get_text(largest, ".argmax") == "276"
    hover_cell(mean, 1, 0, (2, 2))
    assert get_text(mean, ".result") == "(81 + 127 + 95 + 168) / 4 = 117.75"


def test_arrow_keys_in_narrow_viewport_move_selection(open_page, example_page):
    layer = open_page(example_page.html, width=360).locator("#layer-0")
    assert get_text(layer, ".address") == "Channel 0, row 2, column 3: 299"
    for key in ("ArrowRight", "ArrowUp", "ArrowLeft"):
        layer.locator(".output").press(key)
    assert get_text(layer, ".address") == "Channel 0, row 1, column 2: 254"


def test_explorer_in_notebook_iframe_is_interactive(open_page, example_page):
    frame = open_page(example_page._repr_html_()).frame_locator("iframe")
    frame.locator("#layers a", has_text="mean").click()
    assert locate_layer(frame, "mean").locator(".value").inner_text() == "252"


def build_window_layers(rank):
    def get_layer_class(name):
        return getattr(layers, name.format(f"{rank}D"))

    bias = {"bias_initializer": "random_normal"}
    yield get_layer_class("Conv{}")(3, 3, **bias)
    yield get_layer_class("Conv{}")(6, 4, strides=2, padding="same", groups=2, **bias)
    yield get_layer_class("Conv{}")(
        2, 3, dilation_rate=2, padding="causal" if rank == 1 else "same"
    )
    yield get_layer_class("DepthwiseConv{}")(
        3, strides=2, padding="same", depth_multiplier=2, **bias
    )
    yield get_layer_class("SeparableConv{}")(3, 2, depth_multiplier=2, **bias)
    yield get_layer_class("Conv{}Transpose")(2, 3, strides=2, padding="same", **bias)
    yield get_layer_class("Conv{}Transpose")(2, 2, strides=3)
    yield get_layer_class("Conv{}Transpose")(2, 4, strides=2, padding="same", output_padding=1)
    yield get_layer_class("MaxPooling{}")(3, strides=2, padding="same")
    yield get_layer_class("AveragePooling{}")(3, strides=2, padding="same")
    yield get_layer_class("GlobalAveragePooling{}")()


# Selects every cell of a layer's last channel with the arrow keys, and reads the value, the sum
# and the input patch that the page shows.
VISIT_CELLS_SCRIPT = """(layer, [rows, columns]) => {
  layer.querySelector(".gallery label:last-child input")?.click();
  const output = layer.querySelector(".output");
  const press = (key, times = 1) => {
    while (times--) output.dispatchEvent(new KeyboardEvent("keydown", {key}));
  };
  const read = (css) => [...layer.querySelectorAll(css)].map((n) => Number(n.textContent));
  const visited = [];
  press("ArrowUp", rows);
  for (let row = 0; row < rows; row++, press("ArrowDown")) {
    press("ArrowLeft", columns);
    for (let column = 0; column < columns; column++, press("ArrowRight")) {
      visited.push([read(".value")[0], read(".total")[0], read(".patch span:not(.padding)")]);
    }
  }
  return visited;
}"""


@pytest.mark.parametrize("shape", [(7, 6, 4), (9, 4)])
def test_window_arithmetic_for_each_layer_type_matches_model(open_page, shape):
    keras.utils.set_random_seed(0)
    sample = np.random.default_rng(0).normal(size=shape).astype("float32")
    inputs = keras.Input(shape)
    window_layers = list(build_window_layers(len(shape) - 1))
    model = keras.Model(inputs, [layer(inputs) for layer in window_layers])
    page = open_page(convolt.inspect(model, sample).html)
    for layer, (output,) in zip(window_layers, model.predict_on_batch(sample[None]), strict=True):
        expected = {3: output[..., -1], 2: output.T, 1: output[None]}[output.ndim]
        visited = locate_layer(page, layer.name).evaluate(VISIT_CELLS_SCRIPT, expected.shape)
        pool = np.max if "max" in layer.name else np.mean
        recomputed = [pool(patch) if total is None else total for _, total, patch in visited]
        for numbers in ([value for value, _, _ in visited], recomputed):
            np.testing.assert_allclose(numbers, expected.ravel(), 0.01, 0.005, err_msg=layer.name)


@pytest.fixture(scope="module")
def classifier():
    keras.utils.set_random_seed(0)
    stack = [
        keras.Input((8, 8, 3)),
        layers.Conv2D(6, 3, activation="relu", name="<img src=x onerror=alert(1)>"),
        layers.Conv2D(2, 3),
        layers.Dropout(0.5),
        layers.Flatten(),
        layers.Dense(3, activation="softmax"),
    ]
    return keras.Sequential(stack, name="<script>")


def test_explorer_with_classifier_shows_probabilities_and_escapes_names(open_page, classifier):
    image = np.random.default_rng(0).random((8, 8, 3))
    names = ["</script><script>alert(1)</script>", "猫", "a & b"]
    page = open_page(convolt.inspect(classifier, image, names).html, width=390)
    probabilities = classifier.predict_on_batch(image[None])[0]
    assert [row.split("\t\n\t") for row in page.locator("#probabilities tr").all_inner_texts()] == [
        [names[index], f"{probabilities[index]:.1%}"] for index in np.argsort(-probabilities)
    ]
    assert page.inner_text("h1") == "<script>"
    assert page.inner_text("#layer-0 h2") == "<img src=x onerror=alert(1)>"
    assert "contains samples of the data" in page.inner_text("footer")

    second = page.locator("#layer-1")
    assert second.locator(".term").count() == 4
    second.get_by_text("Show all 6 channels").click()
    assert second.locator(".term").count() == 6

    dropout = page.locator("#layer-2 .view")
    masked_style = dropout.get_attribute("style")
    dropout.get_by_role("checkbox").press("Space")
    assert dropout.get_attribute("style") != masked_style


def test_explorer_without_input_shows_only_filters(open_page, classifier):
    page = open_page(convolt.inspect(classifier).html)
    assert page.locator("#layer-0 .filter").count() == 6
    assert page.locator("img, .output, #probabilities").count() == 0
    assert "no samples of the data" in page.inner_text("footer")


def test_explorer_with_nan_weights_renders(open_page):
    model = keras.Sequential([keras.Input((6, 6, 1)), layers.Conv2D(2, 3), layers.MaxPooling2D()])
    model.set_weights([np.full_like(weights, np.nan) for weights in model.get_weights()])
    assert (
        open_page(convolt.inspect(model, np.ones((6, 6))).html).inner_text("#layer-0 .value")
        == "NaN"
    )
