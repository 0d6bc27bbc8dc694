"""Winograd's minimal filtering (Lavin and Gray, 2016), by the Cook-Toom construction.

    F(m, r):  y = Aᵀ [(G g) ⊙ (Bᵀ d)]

gives m outputs of an r-tap filter g from m + r - 1 inputs d with m + r - 1 multiplications. The
weights' gradient is the same identity read for g:  dg = Gᵀ [(A dy) ⊙ (Bᵀ d)].
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from convolt.codegen.ir.pointers import Pointer
from convolt.codegen.ir.values import Value

Matrix = Sequence[Sequence[float]]

_POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)
MAX_POINTS = len(_POINTS) + 1
"""Per axis, including the point at infinity."""
MAX_GRID_POINTS = 36
"""The errors of the two axes multiply. More points would lose over one of float32's 7 digits."""
MAX_EXACT_POINTS = 4
"""Up to here every coefficient is a power of two, so zeros and small integers come out exact.

Only F(2, 2) and F(2, 3) are used under this limit: each output reads its receptive field alone.
"""


class WinogradTransforms(NamedTuple):
    inputs: Matrix
    """Bᵀ"""
    weights: Matrix
    """G"""
    outputs: Matrix
    """Aᵀ"""


def _make_identity(size: int) -> Matrix:
    return [[float(row == column) for column in range(size)] for row in range(size)]


@functools.cache
def build_transforms(outputs: int, kernel_size: int) -> WinogradTransforms:
    if kernel_size == 1:
        return WinogradTransforms(
            _make_identity(outputs), [[1.0]] * outputs, _make_identity(outputs)
        )
    if outputs == 1:
        return WinogradTransforms(
            _make_identity(kernel_size), _make_identity(kernel_size), [[1.0] * kernel_size]
        )
    count = outputs + kernel_size - 2
    # The points ±p share half of their arithmetic, so an even point count omits zero.
    points = _POINTS[count > 2 and count % 2 == 0 :][:count]

    def build_vandermonde(count: int, divisors: Sequence[float]) -> Matrix:
        finite = [[p**n / d for n in range(count)] for p, d in zip(points, divisors, strict=True)]
        return [*finite, _make_identity(count)[-1]]

    others = [[other for other in points if other != point] for point in points]
    divisors = [
        math.prod(point - other for other in rest)
        for point, rest in zip(points, others, strict=True)
    ]
    from_roots = np.polynomial.polynomial.polyfromroots
    inputs = [[*from_roots(rest).tolist(), 0.0] for rest in others] + [from_roots(points).tolist()]
    return WinogradTransforms(
        inputs,
        build_vandermonde(kernel_size, divisors),
        transpose(build_vandermonde(outputs, [1] * len(points))),
    )


def transpose(matrix: Matrix) -> Matrix:
    return list(zip(*matrix, strict=True))


def _dot(coefficients: Sequence[float], values: Sequence[Value]) -> Value:
    # Starting from a coefficient of 1 lets every other term be one instruction.
    terms = sorted(
        ((factor, value) for factor, value in zip(coefficients, values, strict=True) if factor),
        key=lambda term: term[0] != 1,
    )
    total = terms[0][1] * terms[0][0]
    for factor, value in terms[1:]:
        total = total - value if factor == -1 else total + value * factor
    return total


def _find_mirrored_pairs(vectors: Matrix) -> Iterator[tuple[int, int]]:
    """Yields the indices of adjacent vectors that differ only in signs, as for the points ±p."""
    for first, (left, right) in enumerate(itertools.pairwise(vectors)):
        if np.array_equal(np.abs(left), np.abs(right)) and np.count_nonzero(left) > 2:
            yield first, first + 1


def _multiply_vector(matrix: Matrix, values: Sequence[Value]) -> list[Value]:
    """Computes matrix · values. Mirrored rows or columns share their even and odd parts."""
    rows, values = np.array(matrix), list(values)
    for i, j in _find_mirrored_pairs(transpose(matrix)):
        values[i], values[j] = values[i] + values[j], values[i] - values[j]
        rows[:, i], rows[:, j] = (rows[:, i] + rows[:, j]) / 2, (rows[:, i] - rows[:, j]) / 2
    results: dict[int, Value] = {}
    for i, j in _find_mirrored_pairs(rows.tolist()):
        even, odd = (_dot((rows[i] + sign * rows[j]) / 2, values) for sign in (1, -1))
        results |= {i: even + odd, j: even - odd}
    return [
        results[i] if i in results else _dot(row, values) for i, row in enumerate(rows.tolist())
    ]


def make_grid_loader(
    start: Pointer, width: int, stride: int, lanes: int
) -> Callable[[int, int], Value]:
    """Returns a loader for a row-major tile whose vectors are `stride` floats apart."""
    return lambda y, x: (start + (y * width + x) * stride).load(lanes)


def apply_transform(
    row_matrix: Matrix, column_matrix: Matrix, load_element: Callable[[int, int], Value]
) -> Iterator[Value]:
    """Yields row_matrix · tile · column_matrixᵀ in row-major order, emitting values lazily."""
    columns = [
        _multiply_vector(row_matrix, [load_element(y, x) for y in range(len(row_matrix[0]))])
        for x in range(len(column_matrix[0]))
    ]
    for row in zip(*columns, strict=True):
        yield from _multiply_vector(column_matrix, row)
