"""The `Operation` interface, and its three JAX primitives: forward, tangent and backward.

On a CPU, forward and backward lower to the operation's kernels. Every other use (forward mode, a
second derivative, `vmap`, another backend) falls back to its reference implementation in plain
JAX. `custom_vjp` would raise in those cases.
"""

import abc
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import AbstractMesh

from convolt.engine.runtime.control_dependencies import add_control_dependency
from convolt.engine.runtime.custom_call import NamedArrays
from convolt.engine.sharding import find_data_parallel_mesh, map_over_shards

OperandNames = tuple[str, ...]


class Operation(abc.ABC):
    """A function of named arrays. Subclasses are frozen dataclasses, since JAX hashes them."""

    batched_operands: ClassVar[OperandNames] = ()
    """The operands whose first axis is the batch. If there are any, all outputs are batched."""

    gradient_dependencies: ClassVar[Mapping[str, str]] = {}
    """Maps a weight operand to the operand whose gradient kernel reads it. The optimizer updates
    weights in place, and XLA copies them unless that kernel is ordered before their gradient."""

    def __call__(self, **operands: jax.Array) -> list[jax.Array]:
        if mesh := find_data_parallel_mesh(operands):
            return self.apply_sharded(mesh, operands)
        outputs: list[jax.Array] = _forward_p.bind(
            *operands.values(), operation=self, names=tuple(operands), differentiated=()
        )
        return outputs

    def apply_sharded(self, mesh: AbstractMesh, operands: NamedArrays) -> list[jax.Array]:
        """Computes the outputs when the batch is sharded over `mesh`."""
        axes = dict.fromkeys(self.batched_operands, 0)
        return map_over_shards(mesh, self, operands, axes, 0 if axes else None)

    @abc.abstractmethod
    def reference(self, operands: NamedArrays) -> list[jax.Array]: ...

    @abc.abstractmethod
    def forward(
        self, operands: NamedArrays, differentiated: OperandNames
    ) -> tuple[list[jax.Array], NamedArrays]:
        """Returns the outputs, and the residuals for the gradients of `differentiated`."""

    @abc.abstractmethod
    def backward(
        self,
        operands: NamedArrays,
        residuals: NamedArrays,
        cotangents: Sequence[jax.Array],
        differentiated: OperandNames,
    ) -> NamedArrays:
        """Returns the gradients of at least the operands in `differentiated`."""


# Each primitive's arguments begin with the operands. In the tangent and backward primitives the
# residuals follow, and then the operands' tangents or the outputs' cotangents.


def _zip_names(names: OperandNames, arrays: Sequence[Any]) -> dict[str, Any]:
    return dict(zip(names, arrays, strict=False))


@functools.lru_cache(maxsize=1024)
def _infer_shapes(
    operation: Operation, names: OperandNames, differentiated: OperandNames, *types: Any
) -> tuple[list[Any], dict[str, Any]]:
    arrays = [jax.ShapeDtypeStruct(*each) for each in types]
    outputs, residuals = jax.eval_shape(
        lambda *each: operation.forward(_zip_names(names, each), differentiated), *arrays
    )
    return outputs, residuals


def _infer_forward_shapes(
    arguments: Sequence[Any],
    operation: Operation,
    names: OperandNames,
    differentiated: OperandNames,
) -> tuple[list[Any], dict[str, Any]]:
    return _infer_shapes(
        operation,
        names,
        differentiated,
        *((each.shape, each.dtype) for each in arguments[: len(names)]),
    )


def _infer_forward_types(*operands: Any, **params: Any) -> list[Any]:
    return jax.tree.leaves(_infer_forward_shapes(operands, **params))


def _lower_forward(
    *operands: jax.Array, operation: Operation, names: OperandNames, differentiated: OperandNames
) -> list[jax.Array]:
    return jax.tree.leaves(operation.forward(_zip_names(names, operands), differentiated))


def _compute_forward_reference(*operands: jax.Array, **params: Any) -> list[jax.Array]:
    # If the forward pass falls back to the reference, so does the backward pass, which takes the
    # same operands. So these residuals are never read.
    residuals = [
        jnp.zeros(each.shape, each.dtype)
        for each in _infer_forward_shapes(operands, **params)[1].values()
    ]
    return [*params["operation"].reference(_zip_names(params["names"], operands)), *residuals]


def _bind_reference(
    arguments: Sequence[jax.Array],
    operation: Operation,
    names: OperandNames,
    differentiated: OperandNames,
) -> tuple[Callable[..., Any], list[jax.Array]]:
    """The reference as a function of only the `differentiated` operands, and their values."""
    operands = _zip_names(names, arguments)

    def compute_outputs(*primals: jax.Array) -> list[jax.Array]:
        return operation.reference(operands | _zip_names(differentiated, primals))

    return compute_outputs, [operands[name] for name in differentiated]


def _infer_tangent_types(*arguments: Any, **params: Any) -> list[Any]:
    return _infer_forward_shapes(arguments, **params)[0]


def _compute_tangent_reference(*arguments: jax.Array, **params: Any) -> list[jax.Array]:
    function, values = _bind_reference(arguments, **params)
    return list(jax.jvp(function, values, list(arguments[-len(values) :]))[1])


def _infer_backward_types(
    *arguments: Any, operation: Operation, names: OperandNames, differentiated: OperandNames
) -> list[Any]:
    return [arguments[names.index(name)] for name in differentiated]


def _lower_backward(
    *arguments: jax.Array, operation: Operation, names: OperandNames, differentiated: OperandNames
) -> list[jax.Array]:
    outputs, residuals = _infer_forward_shapes(arguments, operation, names, differentiated)
    gradients = operation.backward(
        _zip_names(names, arguments),
        _zip_names(tuple(residuals), arguments[len(names) :]),
        arguments[-len(outputs) :],
        differentiated,
    )
    for name, dependency in operation.gradient_dependencies.items():
        if name in differentiated and dependency in differentiated:
            gradients[name] = add_control_dependency(gradients[name], gradients[dependency])
    return [gradients[name] for name in differentiated]


def _compute_backward_reference(*arguments: jax.Array, **params: Any) -> list[jax.Array]:
    function, values = _bind_reference(arguments, **params)
    outputs, pullback = jax.vjp(function, *values)
    return list(pullback(list(arguments[-len(outputs) :])))


def _find_nonzero_tangents(tangents: Sequence[Any]) -> list[int]:
    return [
        index
        for index, tangent in enumerate(tangents)
        if not isinstance(tangent, ad.Zero) and tangent.dtype != jax.dtypes.float0
    ]


def _build_jvp_rule(reference: Callable[..., list[jax.Array]]) -> Callable[..., Any]:
    def compute_jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
        indices = _find_nonzero_tangents(tangents)

        def compute_outputs(*varied_primals: jax.Array) -> list[jax.Array]:
            replaced = dict(enumerate(primals)) | dict(zip(indices, varied_primals, strict=True))
            return reference(*replaced.values(), **params)

        return jax.jvp(
            compute_outputs,
            [primals[index] for index in indices],
            [tangents[index] for index in indices],
        )

    return compute_jvp


def _compute_forward_jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    indices = _find_nonzero_tangents(tangents)
    jvp_params: dict[str, Any] = params | {
        "differentiated": tuple(params["names"][index] for index in indices)
    }
    if params["differentiated"]:
        # A second derivative. The backward pass of the first may still run on the kernels, so its
        # residuals must come from the forward kernel.
        results = _forward_p.bind(*primals, **params)
        return results, _build_jvp_rule(_compute_forward_reference)(primals, tangents, **params)[1]
    results = _forward_p.bind(*primals, **jvp_params)
    output_count = len(_infer_forward_shapes(primals, **jvp_params)[0])
    nonzero_tangents = [tangents[index] for index in indices]
    return results[:output_count], _tangent_p.bind(
        *primals, *results[output_count:], *nonzero_tangents, **jvp_params
    )


def _transpose_tangent(cotangents: Sequence[Any], *arguments: Any, **params: Any) -> list[Any]:
    primals, tangents = (
        arguments[: -len(params["differentiated"])],
        arguments[-len(params["differentiated"]) :],
    )
    gradients = _backward_p.bind(*primals, *map(ad.instantiate_zeros, cotangents), **params)
    linear_cotangents = [
        each if ad.is_undefined_primal(tangent) else None
        for each, tangent in zip(gradients, tangents, strict=True)
    ]
    return [None] * len(primals) + linear_cotangents


def _define_primitive(
    name: str,
    infer_types: Callable[..., list[Any]],
    reference: Callable[..., list[jax.Array]],
    lower_on_cpu: Callable[..., list[jax.Array]],
) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = True

    def evaluate_abstractly(*arguments: Any, **params: Any) -> list[jax.core.ShapedArray]:
        return [
            jax.core.ShapedArray(each.shape, each.dtype)
            for each in infer_types(*arguments, **params)
        ]

    compiled = jax.jit(primitive.bind, static_argnames=("operation", "names", "differentiated"))

    def evaluate_eagerly(*arguments: Any, **params: Any) -> Any:
        # Kernels exist only inside compiled programs.
        with jax.disable_jit(False):
            return compiled(*arguments, **params)

    def apply_batched(arguments: Sequence[Any], axes: Sequence[int | None], **params: Any) -> Any:
        results = jax.vmap(functools.partial(reference, **params), tuple(axes))(*arguments)
        return results, [0] * len(results)

    primitive.def_abstract_eval(evaluate_abstractly)
    primitive.def_impl(evaluate_eagerly)
    mlir.register_lowering(primitive, mlir.lower_fun(reference))
    mlir.register_lowering(primitive, mlir.lower_fun(lower_on_cpu), platform="cpu")
    batching.primitive_batchers[primitive] = apply_batched
    ad.primitive_jvps[primitive] = _build_jvp_rule(reference)
    return primitive


_forward_p = _define_primitive(
    "convolt_forward", _infer_forward_types, _compute_forward_reference, _lower_forward
)
_tangent_p = _define_primitive(
    "convolt_tangent", _infer_tangent_types, _compute_tangent_reference, _compute_tangent_reference
)
_backward_p = _define_primitive(
    "convolt_backward", _infer_backward_types, _compute_backward_reference, _lower_backward
)
ad.primitive_jvps[_forward_p] = _compute_forward_jvp
ad.primitive_transposes[_tangent_p] = _transpose_tangent


def is_forward_equation(equation: Any) -> bool:
    return equation.primitive is _forward_p
