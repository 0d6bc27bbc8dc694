"""Emits an epilogue: from vectors of z to the results and the buffers saved for backward."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from convolt.codegen.expression import RELU
from convolt.codegen.ir.pointers import Pointer
from convolt.codegen.ir.values import BYTE, WORD, Index, Value, concatenate_vectors
from convolt.kernels.common.base import TaskBuilder
from convolt.kernels.common.prefetch import PrefetchStream
from convolt.kernels.common.sizes import ceil_div
from convolt.kernels.epilogue.spec import NO_GRADIENT_INDEX, Epilogue, iterate_window_indices

# An activation is a long dependency chain; interleaving four vectors hides its latency.
_INTERLEAVED_VECTORS = 4


class WindowElement(NamedTuple):
    """A vector of z, and its pixel's flat index in the batch."""

    z: Value
    pixel: Value
    bounds_checks: Sequence[Value] = ()


class PoolWindow(NamedTuple):
    """A pooling window, and the flat index of its output pixel."""

    elements: Sequence[WindowElement]
    pixel: Value


@dataclass(frozen=True)
class EpilogueEmitter:
    builder: TaskBuilder
    epilogue: Epilogue

    def emit_row(
        self,
        image: Value,
        row: Value,
        get_z_address: Callable[[Index, Index], Pointer],
        streams: Sequence[PrefetchStream] = (),
    ) -> None:
        """Emits one output row. `get_z_address(y, x)` returns the address of a pixel of z.

        Each of `streams` advances by one unit per stored vector.
        """
        builder, epilogue = self.builder, self.epilogue
        (height, width, channels), count = epilogue.input_shape, epilogue.width_axis.output_size
        rows = list(iterate_window_indices(builder, epilogue.height_axis, row))
        target_vectors = _INTERLEAVED_VECTORS if epilogue.needs_derivative else 1
        group_size = min(count, ceil_div(target_vectors, epilogue.window_size))

        def load_window(column: Index, channel: Index, lanes: int) -> PoolWindow:
            window = itertools.product(
                rows, iterate_window_indices(builder, epilogue.width_axis, column)
            )
            elements = [
                WindowElement(
                    (get_z_address(y, x) + channel).load(lanes),
                    (image * height + y) * width + x,
                    [check for check in (y_inside, x_inside) if check is not None],
                )
                for (y, y_inside), (x, x_inside) in window
            ]
            return PoolWindow(
                elements, (image * epilogue.height_axis.output_size + row) * count + column
            )

        for first in builder.range(0, count, group_size):
            # The last group of columns overlaps the previous one, so that it ends with the row.
            first = (
                builder.to_index(first).clamp_max(count - group_size)
                if count % group_size
                else first
            )
            for channel, lanes in builder.iterate_vectors(channels):
                for stream in streams:
                    stream.emit_prefetch(group_size)
                outputs = [
                    load_window(first + column, channel, lanes) for column in range(group_size)
                ]
                self.emit_pixels(outputs, channel, lanes)

    def emit_pixels(self, outputs: Sequence[PoolWindow], channel: Index, lanes: int) -> None:
        """Emits `lanes` channels of each of `outputs`, in order."""
        channel_slice = _ChannelSlice(self.builder, self.epilogue.channels, channel, lanes)
        size = channel_slice.group_size if self.epilogue.needs_derivative else 1
        for group in itertools.batched(outputs, size, strict=False):
            self._emit_group(channel_slice, group)

    def _emit_group(self, channel_slice: _ChannelSlice, outputs: Sequence[PoolWindow]) -> None:
        epilogue, activation = self.epilogue, self.epilogue.activation
        zs = [
            self._compute_preactivation(channel_slice, element)
            for output in outputs
            for element in output.elements
        ]
        # ReLU is monotonic, so it is applied only to the maximum.
        activates_last = activation == RELU and not self._has_dropout_before_pool
        values = (
            channel_slice.map_vectors(activation.value, zs)
            if activation and not activates_last
            else zs
        )
        pairs = zip(values, zs, strict=True)
        maxima = [self._apply_max_pool(channel_slice, output.elements, pairs) for output in outputs]
        if epilogue.saves_for_backward and activation and epilogue.needs_derivative:
            derivatives = channel_slice.map_vectors(
                activation.derivative, [z for _, z, _ in maxima]
            )
            for output, derivative in zip(outputs, derivatives, strict=True):
                channel_slice.store("derivative", output.pixel, derivative)
        for output, (y, z, argmax_index) in zip(outputs, maxima, strict=True):
            if activates_last:
                y = RELU.value(z := y)
            if epilogue.drops_after_pool:
                y, argmax_index = self._apply_dropout(
                    channel_slice.load("keep", output.pixel), y, argmax_index
                )
            channel_slice.store("y", output.pixel, y)
            if epilogue.saves_for_backward and activation and epilogue.has_binary_derivative:
                argmax_index = (
                    activation.derivative(z).equals(0).select(NO_GRADIENT_INDEX, argmax_index)
                )
            if epilogue.saves_for_backward and epilogue.needs_argmax_index:
                channel_slice.store("argmax", output.pixel, argmax_index.cast_to(BYTE))

    @property
    def _has_dropout_before_pool(self) -> bool:
        return self.epilogue.keep_rate is not None and not self.epilogue.drops_after_pool

    def _compute_preactivation(self, channel_slice: _ChannelSlice, element: WindowElement) -> Value:
        epilogue, z = self.epilogue, element.z.resize(channel_slice.width)
        z = z * channel_slice.constants["scale"] if epilogue.scale else z
        z = z + channel_slice.constants["shift"] if epilogue.shift else z
        return z + channel_slice.load("residual", element.pixel) if epilogue.residual else z

    def _apply_dropout(self, keep: Value, value: Value, argmax_index: Value) -> tuple[Value, Value]:
        rate, dropped = self.epilogue.keep_rate, keep.cast_to(WORD).equals(0)
        assert rate is not None
        return dropped.select(0, value * (1 / rate)), dropped.select(
            NO_GRADIENT_INDEX, argmax_index
        )

    def _apply_max_pool(
        self,
        channel_slice: _ChannelSlice,
        elements: Sequence[WindowElement],
        pairs: Iterator[tuple[Value, Value]],
    ) -> tuple[Value, Value, Value]:
        """Returns the maximum, its z and its index. `pairs` yields each (value, z)."""
        candidates = []
        for index, (element, (value, z)) in enumerate(zip(elements, pairs, strict=False)):
            argmax_index = z.builder.make_constant(index, WORD, z.lanes)
            if self._has_dropout_before_pool:
                value, argmax_index = self._apply_dropout(
                    channel_slice.load("keep", element.pixel), value, argmax_index
                )
            for check in element.bounds_checks:
                value = check.select(value, -math.inf)
            candidates.append((value, z, argmax_index))
        return _select_maximum(candidates)


class _ChannelSlice:
    """Accesses one range of channels at any pixel of any buffer."""

    def __init__(self, builder: TaskBuilder, channels: int, first: Index, lanes: int) -> None:
        self._builder, self._channels, self._first, self._lanes = builder, channels, first, lanes
        self.width = builder.make_zeros(lanes).lanes
        self.group_size = _INTERLEAVED_VECTORS * builder.isa.lanes // self.width
        self.constants = {
            name: self.load(name, 0) for name in ("scale", "shift") if name in builder.buffers
        }

    def _get_address(self, name: str, pixel: Index) -> Pointer:
        return self._builder.buffers[name] + self._first + pixel * self._channels

    def load(self, name: str, pixel: Index) -> Value:
        return self._get_address(name, pixel).load(self._lanes)

    def store(self, name: str, pixel: Index, value: Value) -> None:
        self._get_address(name, pixel).store(value, self._lanes)

    def map_vectors(
        self, function: Callable[[Value], Value], values: Sequence[Value]
    ) -> list[Value]:
        """Applies `function` to `values` concatenated, which also fills partial registers."""
        results = []
        for group in itertools.batched(values, self.group_size, strict=False):
            results += function(concatenate_vectors(group)).split_vector(self.width)[: len(group)]
        return results


def _select_maximum(candidates: list[tuple[Value, Value, Value]]) -> tuple[Value, Value, Value]:
    """Returns the maximum candidate. As in XLA, ties go to the first and NaN propagates."""
    if len(candidates) == 1:
        return candidates[0]
    best, z, argmax_index = candidates[0]
    for value, candidate_z, candidate_index in candidates[1:]:
        is_greater = value > best
        best = is_greater.select(value, best)
        z = is_greater.select(candidate_z, z)
        argmax_index = is_greater.select(candidate_index, argmax_index)
    values = [value for value, _, _ in candidates]
    has_nan = values[0].is_unordered(values[-1])
    for left, right in zip(values[1:-1:2], values[2::2], strict=True):
        has_nan |= left.is_unordered(right)
    return has_nan.select(math.nan, best), z, argmax_index
