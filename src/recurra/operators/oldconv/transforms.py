"""Winograd's matrices for F(m, r), m outputs of a filter of r taps, in exact arithmetic.

The outputs are A^T [(G w) * (B^T d)] for a filter w and m + r - 1 inputs d.
"""

import functools
import math
from collections.abc import Iterable
from fractions import Fraction
from typing import NamedTuple, TypeAlias

Matrix: TypeAlias = tuple[tuple[Fraction, ...], ...]

# By tile side; infinity is always one more. These points lose less than the textbook 0, 1, -1, 2, -2.
_POINTS = {4: ("0", "1", "-1"), 6: ("0", "5/8", "-5/8", "3/2", "-3/2")}


class Transforms(NamedTuple):
    weights: Matrix  # G
    inputs: Matrix  # B^T
    outputs: Matrix  # A^T


def transposed(matrix: Matrix) -> Matrix:
    return tuple(zip(*matrix, strict=True))


def _with_roots(roots: Iterable[Fraction]) -> list[Fraction]:
    """A monic polynomial's coefficients, lowest power first."""
    polynomial, zero = [Fraction(1)], [Fraction(0)]
    for root in roots:
        polynomial = [up - root * same for up, same in zip(zero + polynomial, polynomial + zero, strict=True)]
    return polynomial


@functools.cache
def transforms(m: int, r: int, monic: bool = False) -> Transforms:
    """With `monic`, G's rows are plain powers, and B^T has their scale factors instead."""
    points = [Fraction(point) for point in _POINTS[m + r - 1]]
    weights, inputs = [], []
    for point in points:
        others = _with_roots(other for other in points if other != point)
        value = math.prod((point - other for other in points if other != point), start=Fraction(1))
        sign = Fraction(-1 if point == 0 and value < 0 else 1)  # MKL-DNN's choice; either is right
        scale, rest = (Fraction(1), 1 / value) if monic else (sign / value, sign)
        weights.append(tuple(scale * point**power for power in range(r)))
        inputs.append((*(rest * coefficient for coefficient in others), Fraction(0)))
    weights.append(tuple(Fraction(power == r - 1) for power in range(r)))
    inputs.append(tuple(_with_roots(points)))
    outputs = [(*(point**power for point in points), Fraction(power == m - 1)) for power in range(m)]
    return Transforms(tuple(weights), tuple(inputs), tuple(outputs))
