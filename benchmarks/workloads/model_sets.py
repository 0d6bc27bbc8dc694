"""The fixed benchmark models: six reference models, and a wide set of other common ones."""

from benchmarks.workloads.layers import (
    CLASSIFIER,
    Activation,
    BatchNorm,
    Conv,
    Dense,
    Dropout,
    Flatten,
    GlobalPool,
    Layer,
    Pool,
    Recurrent,
    Residual,
    Workload,
)

GREY = (28, 28, 1)
COLOUR = (32, 32, 3)


def build_conv_bn_relu(filters: int, stride: int = 1) -> tuple[Layer, ...]:
    """A same-padded 3x3 convolution, batch normalisation and ReLU."""
    return Conv(filters, 3, "same", stride, activation=None, bias=False), BatchNorm(), Activation()


def build_basic_block(filters: int) -> tuple[Layer, ...]:
    """ResNet's basic block: the second ReLU comes after the addition."""
    return Residual((*build_conv_bn_relu(filters), *build_conv_bn_relu(filters)[:-1])), Activation()


def _build_head(*hidden: Layer) -> tuple[Layer, ...]:
    return Flatten(), *hidden, CLASSIFIER


# fmt: off
REFERENCE = (
    Workload("cnn-16", GREY, (Conv(16, 5), Pool(), *_build_head(Dense(100))), batch=200),
    Workload("cnn-16-8", GREY, (
        Conv(16, 5), Pool(), Conv(8, 5), Pool(), *_build_head(Dense(100)),
    ), batch=200),
    Workload("cnn-32-64", GREY, (
        Conv(32, 3), Conv(64, 3), Pool(), Dropout(0.25), *_build_head(Dense(128), Dropout(0.5)),
    ), batch=128),
    Workload("cnn-64-32", GREY, (
        Conv(64, 3, "same"), Pool(), Dropout(0.25),
        Conv(32, 3, "same"), Pool(), Dropout(0.25),
        *_build_head(Dense(128), Dropout(0.25)),
    ), batch=64),
    Workload("cnn-64-64", GREY, (
        Conv(64, 3), Pool(), Conv(64, 3), Pool(), *_build_head(Dense(128)),
    ), batch=32),
)

WIDE = (
    Workload("photo", (150, 150, 3), (
        Conv(16, 3), Pool(), Conv(32, 3), Pool(), Conv(64, 3), Pool(), Conv(64, 3), Pool(),
        *_build_head(Dense(512)),
    ), batch=32, optimizer="rmsprop"),
    Workload("lenet", GREY, (
        Conv(6, 5, "same", activation="tanh"), Pool("mean"),
        Conv(16, 5, activation="tanh"), Pool("mean"),
        *_build_head(Dense(120, "tanh"), Dense(84, "tanh")),
    ), batch=128, optimizer="sgd"),
    Workload("vgg-bn", COLOUR, (
        *build_conv_bn_relu(32), *build_conv_bn_relu(32), Pool(),
        *build_conv_bn_relu(64), *build_conv_bn_relu(64), Pool(),
        GlobalPool(), CLASSIFIER,
    ), batch=64),
    Workload("resnet", COLOUR, (
        *build_conv_bn_relu(16), *build_basic_block(16),
        *build_conv_bn_relu(32, stride=2), *build_basic_block(32),
        *build_conv_bn_relu(64, stride=2), *build_basic_block(64),
        GlobalPool(), CLASSIFIER,
    ), batch=64),
    Workload("separable", COLOUR, (
        Conv(32, 3, "same"),
        Conv(64, 3, "same", kind="separable"), Pool(),
        Conv(128, 3, "same", kind="separable"), Pool(),
        GlobalPool(), CLASSIFIER,
    ), batch=64),
    Workload("autoencoder", GREY, (
        Conv(32, 3, "same"), Pool(), Conv(32, 3, "same"), Pool(),
        Conv(32, 3, "same", stride=2, kind="transposed"),
        Conv(32, 3, "same", stride=2, kind="transposed"),
        Conv(1, 3, "same", activation="sigmoid"),
    ), batch=128, reconstructs=True),
    Workload("conv1d", (128, 9), (
        Conv(64, 3), Conv(64, 3), Pool(), *_build_head(Dense(100)),
    ), batch=32),
)

RECURRENT = (
    Workload("rnn", (28, 28), (Recurrent("rnn", 128), CLASSIFIER), batch=64),
    Workload("lstm", (28, 28), (Recurrent("lstm", 128), CLASSIFIER), batch=64),
    Workload("gru", (100, 8), (
        Recurrent("gru", 64, sequences=True), Recurrent("gru", 64), CLASSIFIER,
    ), batch=32),
)
# fmt: on

DENSE = (Workload("mlp", GREY, _build_head(Dense(128)), batch=32),)

SETS = {"dense": DENSE, "reference": REFERENCE, "wide": WIDE, "recurrent": RECURRENT}
WORKLOADS = {workload.name: workload for members in SETS.values() for workload in members}
