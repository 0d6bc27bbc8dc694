"""The matrix multiplication of a dense layer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import jax

from convolt.engine.primitives import OperandNames, Operation
from convolt.engine.runtime.custom_call import NamedArrays, call_kernel
from convolt.kernels.matmul.kernel import MatmulKernel, MatmulPass


def call_matmul(
    matmul_pass: MatmulPass, weights_shape: tuple[int, ...], left: jax.Array, right: jax.Array
) -> jax.Array:
    """Runs one pass of a dense layer. All leading axes are flattened into the batch axis."""
    left, right = (each.reshape(-1, each.shape[-1]) for each in (left, right))
    return call_kernel(
        MatmulKernel(matmul_pass, *weights_shape), len(left), {"left": left, "right": right}
    )["total"]


@dataclass(frozen=True)
class MatmulOperation(Operation):
    """Takes "x" as [..., input] and "weights" as [input, output]."""

    batched_operands = ("x",)
    gradient_dependencies: ClassVar = {"weights": "x"}

    def reference(self, operands: NamedArrays) -> list[jax.Array]:
        return [operands["x"] @ operands["weights"]]

    def forward(
        self, operands: NamedArrays, differentiated: OperandNames
    ) -> tuple[list[jax.Array], NamedArrays]:
        x, weights = operands["x"], operands["weights"]
        if x.size == len(weights) and not differentiated:
            # A single row reads each weight once, so packing them would double the work.
            return self.reference(operands), {}
        return [
            call_matmul(MatmulPass.FORWARD, weights.shape, x, weights).reshape(*x.shape[:-1], -1)
        ], {}

    def backward(
        self,
        operands: NamedArrays,
        residuals: NamedArrays,
        cotangents: Sequence[jax.Array],
        differentiated: OperandNames,
    ) -> NamedArrays:
        x, weights, (dy,) = operands["x"], operands["weights"], cotangents
        gradients = {}
        if "x" in differentiated:
            dx = call_matmul(MatmulPass.INPUT_GRADIENT, weights.shape, dy, weights)
            gradients["x"] = dx.reshape(x.shape)
        if "weights" in differentiated:
            gradients["weights"] = call_matmul(MatmulPass.WEIGHT_GRADIENT, weights.shape, x, dy)
        return gradients
