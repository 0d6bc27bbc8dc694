"""A standalone epilogue, whose input is an array and not a fused convolution."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax import lax

from convolt.codegen.expression import OPCODE_EMITTERS, ActivationSpec, Expression
from convolt.engine.primitives import OperandNames, Operation
from convolt.engine.runtime.custom_call import NamedArrays, call_kernel
from convolt.kernels.common.geometry import WindowAxis
from convolt.kernels.epilogue.spec import Epilogue
from convolt.kernels.epilogue.standalone import EpilogueBackwardKernel, EpilogueForwardKernel

LAX_FUNCTIONS = {name: getattr(lax, name) for name in OPCODE_EMITTERS}


def _evaluate_expression(expression: Expression, x: jax.Array) -> jax.Array:
    return expression.evaluate({"x": x}, LAX_FUNCTIONS, functools.partial(jnp.full_like, x))[0]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _apply_activation(activation: ActivationSpec, x: jax.Array) -> jax.Array:
    return _evaluate_expression(activation.value, x)


@_apply_activation.defjvp
def _compute_activation_jvp(
    activation: ActivationSpec, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    return _apply_activation(activation, *primals), tangents[0] * _evaluate_expression(
        activation.derivative, *primals
    )


def compute_padding(axis: WindowAxis) -> tuple[int, int]:
    """The (low, high) padding of `axis` for XLA. It is negative where inputs are not read."""
    input_span = (axis.output_size - 1) * axis.stride + (axis.kernel_size - 1) * axis.dilation + 1
    return axis.padding_before, input_span - axis.padding_before - (
        (axis.input_size - 1) * axis.input_dilation + 1
    )


@dataclass(frozen=True)
class EpilogueOperation(Operation):
    """Takes "x" and the epilogue's operands."""

    epilogue: Epilogue

    batched_operands = ("x", "residual", "keep")

    def reference(self, operands: NamedArrays) -> list[jax.Array]:
        epilogue = self.epilogue

        def apply_dropout(x: jax.Array) -> jax.Array:
            rate = epilogue.keep_rate
            return jnp.where(operands["keep"], x / rate, 0) if rate else x

        x = operands["x"] * operands.get("scale", 1) + operands.get("shift", 0)
        x += operands.get("residual", 0)
        x = _apply_activation(epilogue.activation, x) if epilogue.activation else x
        x = x if epilogue.drops_after_pool else apply_dropout(x)
        axes = (WindowAxis(1, 1), epilogue.height_axis, epilogue.width_axis, WindowAxis(1, 1))
        if epilogue.window_size > 1:
            pads = [(before, max(0, after)) for before, after in map(compute_padding, axes)]
            window_shape, strides = (
                [axis.kernel_size for axis in axes],
                [axis.stride for axis in axes],
            )
            x = lax.reduce_window(x, -jnp.inf, lax.max, window_shape, strides, pads)
        return [apply_dropout(x) if epilogue.drops_after_pool else x]

    def forward(
        self, operands: NamedArrays, differentiated: OperandNames
    ) -> tuple[list[jax.Array], NamedArrays]:
        kernel = EpilogueForwardKernel(
            replace(self.epilogue, saves_for_backward=bool(differentiated))
        )
        residuals = call_kernel(kernel, len(operands["x"]), operands)
        return [residuals.pop("y")], residuals

    def backward(
        self,
        operands: NamedArrays,
        residuals: NamedArrays,
        cotangents: Sequence[jax.Array],
        differentiated: OperandNames,
    ) -> NamedArrays:
        (dy,) = cotangents
        results = call_kernel(
            EpilogueBackwardKernel(self.epilogue), len(dy), operands | residuals | {"dy": dy}
        )
        dshift, dscale = results["sums"].sum(axis=0)
        dresidual = results.get("dresidual", results["dx"])
        return {"x": results["dx"], "scale": dscale, "shift": dshift, "residual": dresidual}
