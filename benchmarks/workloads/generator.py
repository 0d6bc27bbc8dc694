"""Seeded random architectures, for benchmarking and testing models that were not tuned for.

With `small`, the same choices are made at sizes that compile and train quickly.
"""

import dataclasses
import random

from benchmarks.workloads.layers import (
    CLASSIFIER,
    Activation,
    BatchNorm,
    Conv,
    Dense,
    Dropout,
    Embedding,
    Flatten,
    GlobalPool,
    Layer,
    Padding,
    Pool,
    Recurrent,
    Residual,
    Upsample,
    Workload,
    ZeroPad,
)

ACTIVATIONS = ("leaky_relu", "elu", "selu", "tanh", "sigmoid", "silu", "hard_silu", "gelu")
OPTIMIZERS = ("adam", "adam", "rmsprop", "sgd")


def generate_convolutional(seed: int, small: bool = False) -> Workload:
    """An image classifier, a 1-D signal classifier or an autoencoder."""
    rng = random.Random(f"convolutional {seed}")
    family = rng.choices(("image", "signal", "autoencoder"), (7, 2, 1))[0]
    if family == "signal":
        extent = rng.choice((24, 33, 40) if small else (100, 128, 187, 256))
        shape: tuple[int, ...] = (extent, rng.choice((1, 3, 6, 12)))
    elif family == "autoencoder":
        extent = rng.choice((8, 12) if small else (28, 32, 48))
        shape = (extent, extent, rng.choice((1, 3)))
    else:
        extent = rng.choice((12, 15, 16, 19) if small else (28, 28, 32, 32, 48, 50, 64, 96))
        shape = (extent, extent, rng.choice((1, 3)))
    batches = (3, 4, 8) if small else (16, 32) if len(shape) == 3 and extent > 48 else (32, 64, 100)
    network = _NetworkGenerator(
        rng, extent, width=rng.choice((3, 4, 6, 8) if small else (12, 16, 20, 24, 32))
    )
    if family == "autoencoder":
        network.add_autoencoder(channels=shape[-1])
    else:
        network.add_classifier(stages=2 if small else rng.choice((2, 3, 3, 4)))
    return Workload(
        f"random-conv-{seed}",
        shape,
        tuple(network.layers),
        batch=rng.choice(batches),
        optimizer=rng.choice(OPTIMIZERS),
        reconstructs=family == "autoencoder",
    )


def generate_recurrent(seed: int, small: bool = False) -> Workload:
    """A sequence classifier over features, or over embedded tokens."""
    rng = random.Random(f"recurrent {seed}")
    steps = rng.choice((4, 7, 10) if small else (24, 30, 50, 80, 100))
    widths = (3, 8, 17, 20) if small else (32, 50, 64, 100, 128)
    layers: list[Layer] = []
    if rng.random() < 0.4:
        shape: tuple[int, ...] = (steps,)
        vocabulary = 30 if small else rng.choice((1000, 5000))
        layers.append(Embedding(vocabulary, rng.choice(widths[:3]), masked=rng.random() < 0.5))
    else:
        shape = (steps, rng.choice((1, 5, 12, 28)))
    cell = Recurrent(
        rng.choice(("rnn", "lstm", "lstm", "gru", "gru")),
        rng.choice(widths),
        bidirectional=rng.random() < 0.3,
        dropout=rng.choice((0.0, 0.0, 0.2)),
    )
    if rng.random() < 0.4:
        layers.append(dataclasses.replace(cell, units=rng.choice(widths), sequences=True))
        if rng.random() < 0.4:
            layers.append(Dropout(0.2))
    if rng.random() < 0.2:
        layers += dataclasses.replace(cell, sequences=True), GlobalPool()
    else:
        layers.append(cell)
    if rng.random() < 0.5:
        layers.append(Dense(rng.choice(widths)))
    return Workload(
        f"random-rnn-{seed}",
        shape,
        (*layers, CLASSIFIER),
        batch=rng.choice((3, 5, 8) if small else (16, 32, 64)),
        optimizer=rng.choice(OPTIMIZERS),
    )


class _NetworkGenerator:
    """Appends layers to a convolutional network, with one activation and normalisation style."""

    def __init__(self, rng: random.Random, extent: int, width: int) -> None:
        self.layers: list[Layer] = []
        self.rng = rng
        self.extent = extent
        self.width = width
        self.activation = "relu" if rng.random() < 0.5 else rng.choice(ACTIVATIONS)
        self.padding: Padding = rng.choice(("same", "same", "valid"))
        self.norm = rng.choice(
            (None, None, None, "before activation", "before activation", "after it", "after pool")
        )
        self.dropout = rng.choice((None, None, "before pool", "after pool"))

    def add_classifier(self, stages: int) -> None:
        for stage in range(stages):
            self._add_convolution(self.rng.choice((3, 3, 5)) if stage == 0 else 3)
            if self.rng.random() < 0.6:
                self._add_variant()
            if self.extent >= 4:
                self._add_reduction()
            self.width = min(2 * self.width, 128)
        if self.rng.random() < 0.4:
            self.layers.append(GlobalPool(self.rng.choice(("mean", "mean", "max"))))
        else:
            self.layers += Flatten(), Dense(self.width, self.activation)
        if self.dropout:
            self.layers.append(Dropout(0.5))
        self.layers.append(CLASSIFIER)

    def add_autoencoder(self, channels: int) -> None:
        self.padding = "same"
        for _ in range(2):
            self._add_convolution(3)
            self._add_reduction()
        size = self.rng.choice((None, 2, 3, 4))
        for _ in range(2):
            if size:
                self.layers += self._build_conv_block(
                    Conv(self.width, size, "same", 2, kind="transposed")
                )
            else:
                self.layers += *self._build_conv_block(Conv(self.width, 3, "same")), Upsample()
        self.layers.append(Conv(channels, 3, "same", activation="sigmoid"))

    def _build_conv_block(self, conv: Conv) -> list[Layer]:
        """The convolution with this network's activation and normalisation."""
        if self.norm == "before activation":
            linear = dataclasses.replace(conv, activation=None, bias=self.rng.random() < 0.5)
            return [linear, BatchNorm(), Activation(self.activation)]
        activated = dataclasses.replace(conv, activation=self.activation)
        return [activated, BatchNorm()] if self.norm == "after it" else [activated]

    def _add_convolution(self, size: int) -> None:
        padding = self.padding if self.extent > size + 1 else "same"
        self.layers += self._build_conv_block(Conv(self.width, size, padding))
        if padding == "valid":
            self.extent -= size - 1

    def _add_variant(self) -> None:
        same = Conv(self.width, 3, "same")
        pointwise = Conv(self.width, 1)
        match self.rng.randrange(8):
            case 0:
                self.layers += self._build_conv_block(pointwise)
            case 1:
                self.layers += self._build_conv_block(dataclasses.replace(same, dilation=2))
            case 2:
                self.layers += self._build_conv_block(dataclasses.replace(same, kind="separable"))
            case 3:
                depthwise = Conv(0, self.rng.choice((3, 5)), "same", kind="depthwise")
                self.layers += (
                    *self._build_conv_block(depthwise),
                    *self._build_conv_block(pointwise),
                )
            case 4:
                closing = [dataclasses.replace(same, activation=None)]
                body = (
                    *self._build_conv_block(same),
                    *closing,
                    *([BatchNorm()] if self.norm else []),
                )
                self.layers += Residual(body), Activation(self.activation)
            case 5:
                self.layers += ZeroPad(), *self._build_conv_block(Conv(self.width, 3))
            case _:
                self._add_convolution(3)

    def _add_reduction(self) -> None:
        """Halves the spatial extent, by pooling or by a strided convolution."""
        overlapping = Pool(size=3, padding=self.padding)
        strided = Conv(self.width, 3, "same", stride=2)
        reduction = self.rng.choices(
            (Pool(), Pool("mean"), Pool(padding="same"), overlapping, strided), (5, 1, 1, 1, 2)
        )[0]
        if self.dropout == "before pool":
            self.layers.append(Dropout(0.2))
        self.layers += (
            self._build_conv_block(reduction) if isinstance(reduction, Conv) else [reduction]
        )
        if self.norm == "after pool":
            self.layers.append(BatchNorm())
        if self.dropout == "after pool":
            self.layers.append(Dropout(0.25))
        covered = 1 if reduction.padding == "same" else reduction.size
        self.extent = (self.extent - covered) // 2 + 1
