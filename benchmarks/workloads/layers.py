"""Framework-independent layer specifications, so that every framework builds the same model.

Parameters have their Keras meaning. Convolutions and pools take their rank from their input.
"""

from dataclasses import dataclass
from typing import Literal

Padding = Literal["valid", "same"]


@dataclass(frozen=True)
class Conv:
    """A convolution. A depthwise one keeps its input's channels and ignores `filters`."""

    filters: int
    size: int
    padding: Padding = "valid"
    stride: int = 1
    dilation: int = 1
    activation: str | None = "relu"
    bias: bool = True
    kind: Literal["plain", "depthwise", "separable", "transposed"] = "plain"


@dataclass(frozen=True)
class Pool:
    kind: Literal["max", "mean"] = "max"
    size: int = 2
    stride: int = 2
    padding: Padding = "valid"


@dataclass(frozen=True)
class GlobalPool:
    kind: Literal["max", "mean"] = "mean"


@dataclass(frozen=True)
class Dense:
    units: int
    activation: str | None = "relu"


@dataclass(frozen=True)
class Activation:
    name: str = "relu"


@dataclass(frozen=True)
class BatchNorm:
    pass


@dataclass(frozen=True)
class Dropout:
    rate: float


@dataclass(frozen=True)
class Flatten:
    pass


@dataclass(frozen=True)
class Upsample:
    factor: int = 2


@dataclass(frozen=True)
class ZeroPad:
    width: int = 1


@dataclass(frozen=True)
class Residual:
    """`x + body(x)`."""

    body: tuple[Layer, ...]


@dataclass(frozen=True)
class SqueezeExcite:
    """Each channel scaled by a gate that is computed from all channels' means."""

    squeezed: int


@dataclass(frozen=True)
class Embedding:
    """Token ids to vectors. When `masked`, id 0 is padding."""

    vocabulary: int
    width: int
    masked: bool = False


@dataclass(frozen=True)
class Recurrent:
    cell: Literal["rnn", "lstm", "gru"]
    units: int
    sequences: bool = False
    bidirectional: bool = False
    dropout: float = 0.0


Layer = (
    Conv
    | Pool
    | GlobalPool
    | Dense
    | Activation
    | BatchNorm
    | Dropout
    | Flatten
    | Upsample
    | ZeroPad
    | Residual
    | SqueezeExcite
    | Embedding
    | Recurrent
)


@dataclass(frozen=True)
class Workload:
    """A model and how it trains. With `reconstructs`, its target is its input, not a class."""

    name: str
    input_shape: tuple[int, ...]
    layers: tuple[Layer, ...]
    batch: int
    optimizer: Literal["adam", "rmsprop", "sgd"] = "adam"
    reconstructs: bool = False

    @property
    def is_convolutional(self) -> bool:
        return any(isinstance(layer, Conv) for layer in self.layers)


CLASSES = 10
CLASSIFIER = Dense(CLASSES, "softmax")
