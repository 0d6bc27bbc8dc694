"""A convolution with its epilogue, and the selection of its gradient kernels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import lax

from convolt.engine.operations.epilogue import EpilogueOperation, compute_padding
from convolt.engine.primitives import OperandNames, Operation
from convolt.engine.runtime.custom_call import NamedArrays, call_kernel
from convolt.kernels.common.base import Kernel
from convolt.kernels.common.geometry import ConvolutionGeometry
from convolt.kernels.common.row_blocks import BufferRowProducer, RowProducer
from convolt.kernels.common.schedule import NOMINAL_BATCH
from convolt.kernels.convolution.forward import ConvolutionKernel
from convolt.kernels.convolution.sparse.base import is_sparse_gradient
from convolt.kernels.convolution.sparse.input_gradient import SparseInputGradientKernel
from convolt.kernels.convolution.sparse.weight_gradient import SparseWeightGradientKernel
from convolt.kernels.convolution.weight_gradient import WeightGradientKernel
from convolt.kernels.convolution.winograd import transforms
from convolt.kernels.epilogue.backward import EpilogueGradientProducer
from convolt.kernels.epilogue.spec import Epilogue


def _is_cheaper(sparse: Kernel, dense: Kernel) -> bool:
    return sparse.build_schedule(NOMINAL_BATCH).cycles < dense.build_schedule(NOMINAL_BATCH).cycles


@dataclass(frozen=True)
class ErrorSensitivity:
    """What the consumers of a convolution depend on, beyond a small relative L2 error."""

    positions: bool = True
    """Each output on its own: it must not depend on inputs outside its receptive field."""
    zeros: bool = True
    """Exact zeros, which determine the subgradient of a piecewise activation."""
    ties: bool = True
    """Equal outputs for equal patches, which determine the argmax of a max-pool."""
    taps: bool = False
    """Masked taps, whose inputs every Winograd transform would read."""
    live_shape: tuple[int, int] | None = None
    """The (height, width) beyond which no output is read. Inputs of the rest must be cropped."""


@dataclass(frozen=True)
class ConvolutionOperation(Operation):
    """Takes "x", "weights" and the epilogue's operands.

    When it is differentiated, a scale is folded into the weights: its gradient would otherwise
    need z, which is never stored.
    """

    geometry: ConvolutionGeometry
    epilogue: Epilogue
    sensitivity: ErrorSensitivity = ErrorSensitivity()

    batched_operands = EpilogueOperation.batched_operands
    gradient_dependencies: ClassVar = {"weights": "x"}

    def reference(self, operands: NamedArrays) -> list[jax.Array]:
        geometry = self.geometry
        axes = (geometry.height_axis, geometry.width_axis)
        z = lax.conv_general_dilated(
            operands["x"],
            operands["weights"],
            window_strides=[axis.stride for axis in axes],
            padding=[compute_padding(axis) for axis in axes],
            lhs_dilation=[axis.input_dilation for axis in axes],
            rhs_dilation=[axis.dilation for axis in axes],
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            feature_group_count=geometry.channels if geometry.depthwise else 1,
        )
        return EpilogueOperation(self.epilogue).reference(operands | {"x": z})

    def forward(
        self, operands: NamedArrays, differentiated: OperandNames
    ) -> tuple[list[jax.Array], NamedArrays]:
        epilogue = self.epilogue
        if differentiated:
            operands, epilogue = (
                self._fold_scale(operands),
                replace(epilogue, scale=False, saves_for_backward=True),
            )
        batch_size = len(operands["x"])
        is_single_image = batch_size == 1 and not differentiated
        kernel = ConvolutionKernel(
            self.geometry,
            self._input_producer,
            epilogue,
            self._get_forward_point_limit(differentiated),
            is_single_image,
        )
        residuals = call_kernel(kernel, batch_size, operands)
        return [residuals.pop("y")], residuals

    def _get_forward_point_limit(self, differentiated: OperandNames) -> int:
        """Rounding must not change an argmax: flat backgrounds have many ties and exact zeros."""
        sensitivity = self.sensitivity
        # A tie between equal patches changes the input gradient, but not the weight gradient.
        if differentiated and sensitivity.ties and "weights" not in differentiated:
            return 0
        return self._get_point_limit(needs_zeros=bool(differentiated) and sensitivity.zeros)

    def _get_point_limit(self, *, needs_zeros: bool = False) -> int:
        if self.sensitivity.taps:
            return 0
        is_exact = needs_zeros or self.sensitivity.positions
        return transforms.MAX_EXACT_POINTS if is_exact else transforms.MAX_POINTS

    @property
    def _input_producer(self) -> BufferRowProducer:
        return BufferRowProducer("x", self.geometry.input_shape)

    def _fold_scale(self, operands: NamedArrays) -> NamedArrays:
        if not self.epilogue.scale:
            return operands
        return operands | {"weights": operands["weights"] * operands["scale"]}

    def backward(
        self,
        operands: NamedArrays,
        residuals: NamedArrays,
        cotangents: Sequence[jax.Array],
        differentiated: OperandNames,
    ) -> NamedArrays:
        epilogue = replace(self.epilogue, scale=False)
        arrays = self._fold_scale(operands) | residuals | {"dy": cotangents[0]}
        needs_weights = "weights" in differentiated or "scale" in differentiated
        dz: RowProducer = EpilogueGradientProducer(epilogue)
        gradients: NamedArrays = {}
        has_fused_shift_gradient = needs_weights and not self._is_weight_gradient_transposed
        if "residual" in differentiated or (
            "shift" in differentiated and not has_fused_shift_gradient
        ):
            gradients = EpilogueOperation(epilogue).backward(
                operands, residuals, cotangents, differentiated
            )
            arrays["dy"] = gradients["x"]
        if gradients or not epilogue.describe_saved_buffers(1):
            dz = BufferRowProducer("dy", epilogue.input_shape)

        if needs_weights:
            dweights, dshift = self._compute_weight_gradient(dz, arrays)
            gradients["weights"] = dweights * operands.get("scale", 1)
            gradients["scale"] = (dweights * operands["weights"]).sum(axis=(0, 1, 2))
            gradients.setdefault("shift", dshift)
        if "x" in differentiated:
            gradients["x"] = self._compute_input_gradient(dz, arrays, differentiated)
        return gradients

    @property
    def _is_weight_gradient_transposed(self) -> bool:
        """Whether to compute the weight gradient of the transposed convolution, from dz to x.

        That turns an input dilation into a stride, and vectorizes over the channels when there are
        too few filters.
        """
        geometry = self.geometry
        if geometry.height_axis.stride * geometry.width_axis.stride > 1:
            return False
        has_few_filters = geometry.filters * 8 <= min(geometry.channels, 32)
        return (
            geometry.height_axis.input_dilation * geometry.width_axis.input_dilation > 1
            or has_few_filters
        )

    def _transpose_weights(self, weights: jax.Array) -> jax.Array:
        """Converts between the weights of a convolution and those of its transpose."""
        flipped = weights[::-1, ::-1]
        return flipped if self.geometry.depthwise else flipped.swapaxes(2, 3)

    def _compute_weight_gradient(
        self, dz: RowProducer, arrays: NamedArrays
    ) -> tuple[jax.Array, jax.Array]:
        """Also returns the bias gradient, which is invalid if the computation is transposed."""
        geometry, batch_size = self.geometry, len(arrays["x"])

        def call_gradient_kernel(
            kernel: Kernel, shape: tuple[int, ...]
        ) -> tuple[jax.Array, jax.Array]:
            total = call_kernel(kernel, batch_size, arrays)["total"]
            return total[: math.prod(shape)].reshape(shape), total[math.prod(shape) :]

        if self._is_weight_gradient_transposed:
            transposed_geometry = geometry.transpose()
            # Transposed, a Winograd transform mixes neighbouring pixels of x across zeros of dz.
            max_points = 0 if self.sensitivity.positions else self._get_point_limit()
            kernel = WeightGradientKernel(transposed_geometry, dz, self._input_producer, max_points)
            dweights, sums = call_gradient_kernel(kernel, transposed_geometry.weights_shape)
            return self._transpose_weights(dweights), sums
        dense = WeightGradientKernel(geometry, self._input_producer, dz, self._get_point_limit())
        if is_sparse_gradient(dz, geometry) and _is_cheaper(
            sparse := SparseWeightGradientKernel(geometry, dz), dense
        ):
            patches, dbias = call_gradient_kernel(sparse, (geometry.filters, *sparse.patch_shape))
            return jnp.moveaxis(patches[..., : geometry.channels], 0, -1), dbias
        return call_gradient_kernel(dense, geometry.weights_shape)

    def _compute_input_gradient(
        self, dz: RowProducer, arrays: NamedArrays, differentiated: OperandNames
    ) -> jax.Array:
        geometry, batch_size, weights = self.geometry, len(arrays["x"]), arrays["weights"]
        # Outside training the gradient is itself the result, as in a saliency map.
        max_points = self._get_point_limit(needs_zeros="weights" not in differentiated)
        epilogue = Epilogue.create_identity(*geometry.input_shape)
        dense = ConvolutionKernel(geometry.transpose(), dz, epilogue, max_points)
        if is_sparse_gradient(dz, geometry) and _is_cheaper(
            sparse := SparseInputGradientKernel(geometry, dz), dense
        ):
            channel_padding = [(0, 0)] * 3 + [(0, sparse.pixel_stride - geometry.channels)]
            patches = jnp.pad(jnp.moveaxis(weights, -1, 0), channel_padding)
            return call_kernel(sparse, batch_size, arrays | {"weights": patches})["dx"]
        return call_kernel(
            dense, batch_size, arrays | {"weights": self._transpose_weights(weights)}
        )["y"]
