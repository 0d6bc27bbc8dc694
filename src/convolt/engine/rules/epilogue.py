"""Matches the stages of an epilogue after an array, and the rule for a per-channel scale.

Only values with a single consumer are fused, because any other must be materialized anyway.
"""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from convolt.engine.graph import GraphNode, GraphValue
from convolt.engine.operations.epilogue import EpilogueOperation
from convolt.engine.patterns import Capture, Constant, Equation, PatternMatch, find_matches
from convolt.engine.rules.activation import match_activation
from convolt.engine.rules.base import Replacement, Rule, ValueReader
from convolt.engine.rules.window_geometry import (
    expand_to_nhwc,
    get_image_shape,
    get_pooling_axes,
    is_image_batch,
)
from convolt.engine.runtime.custom_call import NamedArrays
from convolt.kernels.epilogue.spec import MAX_WINDOW_SIZE, Epilogue

_DROPOUT = Equation(
    "select_n",
    Capture("keep", lambda keep: keep.aval.dtype == "bool"),
    0,
    Equation("div", Capture("x"), Constant(lambda rate: 0 < rate <= 1, name="rate")),
)


def find_per_channel_source(value: GraphValue, channels: int) -> GraphValue | None:
    """`value` or the array that it was broadcast from, if that varies only along the channels."""
    while value.is_static_float32:
        if math.prod(value.shape[:-1]) == 1 and value.shape[-1:] in ((), (1,), (channels,)):
            return value
        node = value.get_producer("broadcast_in_dim")
        keeps_channels_last = ((), (len(value.shape) - 1,))
        if (
            node is None
            or node.is_matched
            or node.params["broadcast_dimensions"][-1:] not in keeps_channels_last
        ):
            break
        value = node.inputs[0]
    return None


def match_dropout(division: GraphNode | None) -> PatternMatch | None:
    """Matches `where(keep, x / rate, 0)`, given its first equation."""
    select = division.output.get_single_consumer() if division and division.name == "div" else None
    for match in find_matches(_DROPOUT, select) if select else ():
        if match.nodes[0] is division and match["keep"].shape == division.output.shape:
            return match
    return None


class EpilogueMatcher:
    """Greedily matches an epilogue of `start`, from the consumer `first` or else its only one."""

    def __init__(
        self, start: GraphValue, first: GraphNode | None = None, *, tiled_pools_only: bool
    ) -> None:
        self.output = start
        self.nodes: list[GraphNode] = []
        self.epilogue = Epilogue.create_identity(*get_image_shape(start))
        self._first_node = first
        self._affine_terms: list[tuple[str, GraphValue]] = []
        self._image_operands: dict[str, GraphValue] = {}

        while self._match_affine():
            pass
        self._match_residual()
        self._match_activation()
        self._match_dropout()
        if self._match_max_pool(tiled_pools_only) and self.epilogue.keep_rate is None:
            self._match_dropout()

    @property
    def stage_names(self) -> list[str]:
        """The names of the matched stages, for `explain`."""
        epilogue = self.epilogue
        present = {
            "scale": epilogue.scale,
            "bias": epilogue.shift,
            "residual": epilogue.residual,
            "activation": epilogue.activation,
            "max-pool": epilogue.window_size > 1,
            "dropout": epilogue.keep_rate,
        }
        return [name for name, is_present in present.items() if is_present]

    def read_operands(self, read: ValueReader) -> NamedArrays:
        affine: NamedArrays = {}
        for name, value in self._affine_terms:
            term = jnp.broadcast_to(read(value).reshape(-1), (self.epilogue.channels,))
            if name in ("add", "sub"):
                affine["shift"] = affine.get("shift", 0) + (term if name == "add" else -term)
            else:
                factor = term if name == "mul" else 1 / term
                affine = {"scale": factor} | {key: array * factor for key, array in affine.items()}
        return affine | {
            name: expand_to_nhwc(read(value)) for name, value in self._image_operands.items()
        }

    def reshape_output(self, result: jax.Array) -> jax.Array:
        return result.reshape(self.output.shape)

    def _get_next_node(self, *names: str) -> GraphNode | None:
        node = (
            self._first_node
            if self._first_node and not self.nodes
            else self.output.get_single_consumer()
        )
        return node if node and node.name in names and node.output.is_static_float32 else None

    def _append_nodes(self, *nodes: GraphNode, **changes: Any) -> bool:
        self.nodes += nodes
        self.output = nodes[-1].output
        self.epilogue = replace(self.epilogue, **changes)
        return True

    def _match_affine(self) -> bool:
        node = self._get_next_node("add", "mul", "sub", "div")
        if node is None or match_dropout(node) or node.output.shape != self.output.shape:
            return False
        term = find_per_channel_source(node.get_other_input(self.output), self.epilogue.channels)
        if (
            term is None
            or term is self.output
            or (node.name in ("sub", "div") and node.inputs[0] is not self.output)
        ):
            return False
        self._affine_terms.append((node.name, term))
        return self._append_nodes(
            node, **{"shift" if node.name in ("add", "sub") else "scale": True}
        )

    def _match_residual(self) -> None:
        node = self._get_next_node("add")
        if (
            node
            and (other := node.get_other_input(self.output)) is not self.output
            and other.shape == self.output.shape
        ):
            self._image_operands["residual"] = other
            self._append_nodes(node, residual=True)

    def _match_activation(self) -> None:
        if self._first_node and not self.nodes:
            return
        if match := match_activation(self.output, match_dropout):
            self._append_nodes(*match.nodes, activation=match.activation)

    def _match_dropout(self) -> None:
        if match := match_dropout(self._get_next_node("div")):
            self._image_operands["keep"] = match["keep"]
            self._append_nodes(
                *match.nodes,
                keep_rate=match["rate"].constant,
                drops_after_pool=self.epilogue.window_size > 1,
            )

    def _match_max_pool(self, tiled_only: bool) -> bool:
        node = self._get_next_node("reduce_window_max")
        if node is None or (axes := get_pooling_axes(node)) is None:
            return False
        height_axis, width_axis = axes
        if height_axis.kernel_size * width_axis.kernel_size > MAX_WINDOW_SIZE or (
            tiled_only and not (height_axis.is_tiled and width_axis.is_tiled)
        ):
            return False
        return self._append_nodes(node, height_axis=height_axis, width_axis=width_axis)


def build_standalone_epilogue(x: GraphValue, matcher: EpilogueMatcher) -> Replacement:
    def compute_output(read: ValueReader) -> list[jax.Array]:
        operation = EpilogueOperation(matcher.epilogue)
        return [
            matcher.reshape_output(
                *operation(x=expand_to_nhwc(read(x)), **matcher.read_operands(read))
            )
        ]

    return Replacement(
        " + ".join(matcher.stage_names), matcher.nodes, [matcher.output], compute_output
    )


def _get_image_rank(value: GraphValue) -> int:
    """The rank of `value`, or 0 if it has a single pixel."""
    return len(value.shape) if value.is_static_float32 and math.prod(value.shape[:-1]) > 1 else 0


def _build_channel_scale(match: PatternMatch) -> Replacement | None:
    """An epilogue that starts with a per-channel scale, as batch normalization does."""
    x, factor = sorted(match.root.inputs, key=_get_image_rank, reverse=True)
    if not is_image_batch(x) or math.prod(x.shape[:-1]) == 1 or factor.constant is not None:
        return None
    scale = find_per_channel_source(factor, x.shape[-1])
    if scale is None or scale.shape[-1:] != x.shape[-1:]:
        return None
    matcher = EpilogueMatcher(x, match.root, tiled_pools_only=False)
    return build_standalone_epilogue(x, matcher) if matcher.nodes else None


CHANNEL_SCALE_RULE = Rule(Equation("mul"), _build_channel_scale)
