"""A fused elementwise expression with several outputs, such as an optimizer update."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from convolt.codegen.expression import Expression
from convolt.engine.operations.epilogue import LAX_FUNCTIONS
from convolt.engine.primitives import OperandNames, Operation
from convolt.engine.runtime.custom_call import NamedArrays, call_kernel
from convolt.kernels.optimizer_update import OptimizerUpdateKernel


@dataclass(frozen=True)
class OptimizerUpdateOperation(Operation):
    """Takes the inputs of `expression`: arrays of one shape, and scalars."""

    expression: Expression
    aliases: tuple[tuple[str, str], ...] = ()

    def reference(self, operands: NamedArrays) -> list[jax.Array]:
        arrays = dict(zip(operands, jnp.broadcast_arrays(*operands.values()), strict=True))
        broadcast_constant = functools.partial(jnp.full_like, next(iter(arrays.values())))
        return self.expression.evaluate(arrays, LAX_FUNCTIONS, broadcast_constant)

    def forward(
        self, operands: NamedArrays, differentiated: OperandNames
    ) -> tuple[list[jax.Array], NamedArrays]:
        arrays = tuple(name for name, each in operands.items() if each.ndim)
        scalars = tuple(name for name in operands if name not in arrays)
        first_array = operands[arrays[0]]
        results = call_kernel(
            OptimizerUpdateKernel(self.expression, arrays, scalars, self.aliases),
            first_array.size,
            operands,
        )
        return [each.reshape(first_array.shape) for each in results.values()], {}

    def backward(
        self,
        operands: NamedArrays,
        residuals: NamedArrays,
        cotangents: Sequence[jax.Array],
        differentiated: OperandNames,
    ) -> NamedArrays:
        gradients: NamedArrays = jax.vjp(self.reference, operands)[1](list(cotangents))[0]
        return gradients
