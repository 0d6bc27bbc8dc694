import jax
import jax.numpy as jnp
import numpy as np
import pytest

from convolt import engine
from convolt.codegen.target import AVX512, VECTOR_ISAS
from convolt.engine.operations.convolution import ErrorSensitivity
from convolt.engine.rules import convolution
from tests.helpers import guarded_memory
from tests.helpers.parity import (
    apply_dropout,
    apply_max_pool,
    assert_close,
    assert_parity,
    compute_output_and_gradients,
    convolve,
    sample_normal,
)

relu = jax.nn.relu
SPARSE = "SparseWeightGradientKernel SparseInputGradientKernel"

# (input shape, weights shape, function of (x, weights, bias), expected kernels)
CASES = {
    "pooled": (
        (3, 13, 12, 50),
        (3, 3, 50, 20),
        lambda x, w, b: apply_max_pool(relu(convolve(x, w) + b)),
        f"ConvolutionKernel.WinogradForward {SPARSE}",
    ),
    "first layer": (
        (3, 15, 13, 1),
        (5, 5, 1, 20),
        lambda x, w, b: apply_max_pool(relu(convolve(x, w, "SAME") + b)),
        "ConvolutionKernel.ContiguousTileForward",
    ),
    "transposed": (
        (2, 5, 6, 12),
        (3, 3, 12, 20),
        lambda x, w, b: convolve(x, w, ((2, 1), (2, 1)), lhs_dilation=(2, 2)) + b,
        "ConvolutionKernel.DirectForward",
    ),
    "dense backward": (
        (2, 15, 16, 40),
        (3, 3, 40, 33),
        lambda x, w, b: convolve(x, w, "SAME"),
        "ConvolutionKernel.WinogradForward WeightGradientKernel.WinogradWeightGradient",
    ),
    "dilated": (
        (2, 13, 19, 40),
        (3, 3, 40, 35),
        lambda x, w, b: jax.nn.gelu(convolve(x, w, "SAME", rhs_dilation=(2, 3)) + b),
        "ConvolutionKernel.WinogradForward WeightGradientKernel.WinogradWeightGradient",
    ),
    "causal and widely dilated": (
        (2, 380, 32),
        (3, 32, 32),
        lambda x, w, b: convolve(x, w, ((64, 0),), rhs_dilation=(32,)) + b,
        "ConvolutionKernel.WinogradForward",
    ),
    "long filter in one dimension": (
        (2, 45, 40),
        (5, 40, 35),
        lambda x, w, b: jnp.tanh(convolve(x, w, "SAME") + b),
        "ConvolutionKernel.WinogradForward WeightGradientKernel.WinogradWeightGradient",
    ),
    "one filter": (
        (2, 9, 7, 35),
        (3, 3, 35, 1),
        lambda x, w, b: jax.nn.sigmoid(convolve(x, w, "SAME") + b),
        "ConvolutionKernel.ContiguousTileForward",
    ),
    "two filters, pooled, on an odd number of channels": (
        (2, 12, 14, 3),
        (5, 5, 3, 2),
        lambda x, w, b: apply_max_pool(jnp.tanh(convolve(x, w, "SAME") + b)),
        "ConvolutionKernel.DirectForward",
    ),
    "few filters": (
        (2, 17, 16, 1),
        (3, 5, 1, 6),
        lambda x, w, b: jnp.tanh(convolve(x, w) + b),
        "ConvolutionKernel.DirectForward WeightGradientKernel.DirectWeightGradient",
    ),
    "few filters on many channels": (
        (2, 16, 16, 47),
        (5, 5, 47, 7),
        lambda x, w, b: convolve(x, w, "SAME") + b,
        "ConvolutionKernel.WinogradForward",
    ),
    "depthwise": (
        (2, 9, 10, 19),
        (5, 5, 1, 19),
        lambda x, w, b: convolve(x, w, "SAME", (2, 2), feature_group_count=19) + b,
        "ConvolutionKernel.DepthwiseForward WeightGradientKernel.DepthwiseWeightGradient",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_convolution_each_algorithm_and_isa_matches_xla(case, every_isa, monkeypatch):
    # Forces the large Winograd transforms, which a function's result would otherwise never get.
    sensitivity = ErrorSensitivity(positions=False, zeros=case == "pooled", ties=False)
    monkeypatch.setattr(convolution, "find_sensitivity", lambda _: sensitivity)
    x, weights, function, expected_kernels = CASES[case]
    random = np.random.default_rng(0)
    arguments = (
        sample_normal(random, *x),
        sample_normal(random, *weights) / 8,
        sample_normal(random, weights[-1]),
    )
    assert_parity(function, *arguments, expected_kernels=expected_kernels)


@pytest.mark.parametrize(
    ("x", "weights", "padding", "window", "activation"),
    [
        ((3, 15, 13, 1), (5, 5, 1, 20), "SAME", (2, 2), relu),
        ((2, 13, 18, 3), (3, 3, 3, 35), "VALID", (2, 2), jnp.tanh),
        (
            (2, 14, 17, 1),
            (4, 3, 1, 16),
            ((-1, 2), (-1, 1)),
            (3, 3),
            lambda z: apply_dropout(relu(z)),
        ),
        ((2, 9, 20, 2), (3, 3, 2, 32), "SAME", (1, 2), jax.nn.silu),
        ((3, 41, 3), (3, 3, 32), "SAME", (2,), relu),
    ],
)
def test_weight_gradient_pooled_first_layer_uses_permute_algorithm(
    x, weights, padding, window, activation, use_isa
):
    use_isa(AVX512)
    random = np.random.default_rng(0)
    arguments = (
        sample_normal(random, *x),
        sample_normal(random, *weights) / 8,
        sample_normal(random, weights[-1]),
    )

    def function(x, weights, bias):
        return apply_max_pool(activation(convolve(x, weights, padding) + bias), window)

    assert_parity(
        function, *arguments, expected_kernels="WeightGradientKernel.PermuteWeightGradient"
    )


def generate_convolution(random):
    def choose_option(*options):
        return options[random.integers(len(options))]

    rank = choose_option(2, 2, 2, 1)
    kind = choose_option("plain", "plain", "plain", "strided", "dilated", "transposed", "depthwise")
    channels, filters = choose_option(1, 3, 8, 20, 32, 50), choose_option(1, 2, 6, 16, 20, 50, 70)
    kernel_size = choose_option((3, 3), (3, 3), (1, 1), (2, 2), (5, 5), (4, 3), (1, 7))[-rank:]
    steps = choose_option((2, 2), (2, 2), (3, 2), (1, 3))[-rank:]
    explicit_padding = [tuple(random.integers(-1, 4, 2).tolist()) for _ in range(rank)]
    options = {
        "padding": explicit_padding
        if kind == "transposed"
        else choose_option("SAME", "VALID", explicit_padding)
    }
    if kind == "depthwise":
        options["feature_group_count"], filters = channels, channels * choose_option(1, 1, 2)
        kind = choose_option("plain", "strided", "dilated")
    if name := {"strided": "strides", "dilated": "rhs_dilation", "transposed": "lhs_dilation"}.get(
        kind
    ):
        options[name] = steps
    window_spans = [
        (size - 1) * step + 1
        for size, step in zip(kernel_size, options.get("rhs_dilation", (1, 1)), strict=False)
    ]
    x = sample_normal(
        random,
        choose_option(1, 2, 5),
        *(each + random.integers(9, 16) for each in window_spans),
        channels,
    )
    weights = sample_normal(
        random, *kernel_size, channels // options.get("feature_group_count", 1), filters
    )

    window = choose_option((2, 2), (2, 2), (3, 3), (1, 2))[-rank:]
    activation = choose_option(relu, relu, jnp.tanh, jax.nn.silu, jax.nn.leaky_relu, lambda z: z)
    apply_epilogue = choose_option(
        activation,
        lambda z: apply_max_pool(activation(z), window),
        lambda z: apply_dropout(apply_max_pool(activation(z), window)),
        lambda z: apply_max_pool(apply_dropout(activation(z)), window),
    )
    is_scaled, has_residual = random.random(2) < 0.25

    def function(x, weights, bias, scale, residual):
        z = convolve(x, weights, **options) + bias
        z = z * scale if is_scaled else z
        return apply_epilogue(z + residual if has_residual else z)

    residual = sample_normal(random, *jax.eval_shape(lambda: convolve(x, weights, **options)).shape)
    fan_in_scale = np.float32(weights[..., 0].size ** 0.5)
    return function, (
        x,
        weights / fan_in_scale,
        sample_normal(random, filters),
        sample_normal(random, filters),
        residual,
    )


@pytest.mark.parametrize("seed", range(32))
def test_convolution_random_configuration_matches_xla(seed, use_isa):
    use_isa(VECTOR_ISAS[seed % len(VECTOR_ISAS)])
    function, arguments = generate_convolution(np.random.default_rng(seed))
    assert_parity(function, *arguments, expected_kernels="ConvolutionKernel")


@pytest.mark.parametrize("seed", range(32, 38))
def test_convolution_random_configuration_on_zero_background_matches_xla(seed):
    random = np.random.default_rng(seed)
    function, (x, weights, bias, scale, residual) = generate_convolution(random)
    for sample in x:
        sample[random.integers(3, 8) :] = 0

    def mask_zeros(*arguments):
        y = function(*arguments)
        return jnp.where((y != 0).any(-1, keepdims=True), y + 1, 0)

    assert_parity(
        mask_zeros, x, weights, 0 * bias, scale, 0 * residual, expected_kernels="ConvolutionKernel"
    )


@pytest.mark.parametrize("channels", [1, 32])
def test_convolution_with_ties_and_zeros_matches_xla(channels):
    random = np.random.default_rng(0)
    x = random.integers(0, 2, (4, 12, 12, channels)).astype(np.float32)
    x[:, :6] = 0
    weights = random.integers(-1, 2, (3, 3, channels, 32)).astype(np.float32)

    def function(x, weights, bias):
        return apply_max_pool(relu(convolve(x, weights, "SAME") + bias))

    bias = np.arange(32, dtype=np.float32) % 2
    assert_parity(function, x, weights, bias, expected_kernels="ConvolutionKernel", tolerance=1e-5)


def test_input_gradient_on_constant_background_matches_xla():
    random = np.random.default_rng(0)
    x = np.full((2, 16, 16, 32), 0.3, np.float32)
    x[:, 5:9, 5:10] = sample_normal(random, 2, 4, 5, 32)
    weights = sample_normal(random, 3, 3, 32, 32)
    assert_parity(
        lambda x: apply_max_pool(relu(convolve(x, weights))),
        x,
        expected_kernels="ConvolutionKernel.DirectForward",
    )


@pytest.mark.parametrize("non_finite_value", [np.nan, np.inf])
@pytest.mark.parametrize("channels", [1, 32])
def test_convolution_non_finite_input_propagates(non_finite_value, channels):
    random = np.random.default_rng(0)
    x, weights = (
        sample_normal(random, 4, 10, 10, channels),
        sample_normal(random, 3, 3, channels, 32),
    )
    for image in range(4):
        x[image, 3 + image // 2, 3 + image % 2, 0] = non_finite_value

    def function(x, weights):
        return apply_max_pool(relu(convolve(x, weights)))

    is_non_finite = ~np.isfinite(function(x, weights))
    assert is_non_finite.any()
    for actual in (
        jax.jit(engine.accelerate(function))(x, weights),
        compute_output_and_gradients(engine.accelerate(function), x, weights)[0],
    ):
        assert not np.isfinite(actual[is_non_finite]).any()


def test_convolution_with_several_row_blocks_matches_xla():
    random = np.random.default_rng(0)
    x, weights = sample_normal(random, 2, 131, 150, 16), sample_normal(random, 3, 3, 16, 24)
    assert_parity(
        lambda x, w: jnp.tanh(convolve(x, w / 12, "SAME")),
        x,
        weights,
        expected_kernels="ConvolutionKernel",
    )


def test_convolution_after_zero_padding_fuses_the_pad():
    def function(x, weights):
        return convolve(jnp.pad(x, ((0, 0), (2, 1), (0, 3), (0, 0))), weights, strides=(2, 2))

    random = np.random.default_rng(0)
    arguments = sample_normal(random, 2, 9, 8, 5), sample_normal(random, 3, 3, 5, 7)
    assert_parity(function, *arguments, expected_kernels="ConvolutionKernel")
    jaxpr_text = str(jax.make_jaxpr(engine.accelerate(function))(*arguments))
    assert "pad" not in jaxpr_text.replace("padding_before=", "")


def test_convolution_smaller_batch_reuses_kernels():
    random = np.random.default_rng(0)
    weights = sample_normal(random, 3, 3, 32, 32)

    def function(x, weights):
        return apply_max_pool(relu(convolve(x, weights)))

    kernel_sets = []
    for batch in (64, 3):
        x = sample_normal(random, batch, 8, 8, 32)
        with engine.record_kernels() as kernels:
            actual = compute_output_and_gradients(engine.accelerate(function), x, weights)
        assert_close(actual, compute_output_and_gradients(function, x, weights))
        kernel_sets.append({kernel for kernel, _ in kernels})
    assert kernel_sets[0] == kernel_sets[1]
    assert len(kernel_sets[0]) == 3


@pytest.mark.parametrize(
    ("shape", "kernel_size", "filters"),
    [((1, 1, 40), 1, 150), ((7, 6, 9), 1, 203), ((5, 4, 33), 3, 70)],
)
def test_convolution_single_image_skips_weight_packing(shape, kernel_size, filters, every_isa):
    random = np.random.default_rng(0)
    x, weights = (
        sample_normal(random, 1, *shape),
        sample_normal(random, kernel_size, kernel_size, shape[-1], filters),
    )

    def function(x, weights):
        return relu(convolve(x, weights, "SAME"))

    with engine.record_kernels() as kernels:
        actual = jax.jit(engine.accelerate(function))(x, weights)
    assert_close(actual, function(x, weights))
    ((kernel, batch),) = kernels
    assert kernel.is_single_image
    assert kernel_size > 1 or not kernel.algorithm.packing_task_count
    guarded_memory.check_memory_safety(kernel, batch)


@pytest.mark.parametrize(("x", "kernel_size"), [((2, 16, 1500), (3,)), ((2, 8, 8, 500), (3, 3))])
def test_sparse_gradients_with_many_channels_match_xla(x, kernel_size):
    random = np.random.default_rng(0)

    def function(x, weights, bias):
        return apply_max_pool(relu(convolve(x, weights) + bias), (6,) * len(kernel_size))

    arguments = (
        sample_normal(random, *x),
        sample_normal(random, *kernel_size, x[-1], 64),
        sample_normal(random, 64),
    )
    assert_parity(
        function,
        *arguments,
        expected_kernels="SparseWeightGradientKernel SparseInputGradientKernel",
    )
