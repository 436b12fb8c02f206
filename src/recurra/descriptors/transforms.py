"""Winograd's transforms for one axis, generated from their points.

A filter w correlates with a tile of inputs d as  y = A^T [(G w) * (B^T d)].  G and A evaluate a polynomial
at the points. B^T has each point's Lagrange polynomial as a row, without its divisor, which G takes.
"""

import cmath
import functools
import math
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import NamedTuple

from recurra.descriptors.linear import Draft, Name, Program

# By the tile's inputs: the points p that come with -p. Infinity is one more, and 0 makes up an even count.
# Those for six inputs lose less than the textbook 1 and 2.
REAL_POINTS = {1: (), 4: ("1",), 6: ("5/8", "3/2"), 7: ("5/16", "7/8", "7/4"), 8: ("1/2", "1", "2")}
# Longer tiles have the roots of z^N = -1 as their points, which stay accurate at any N.
COMPLEX_SIZES = (16, 32, 64)

type _Complex = tuple[Name, Name]


class Transforms(NamedTuple):
    weights: Program  # G
    inputs: Program  # B^T
    outputs: Program  # A^T


@functools.cache
def transforms(m: int, r: int) -> Transforms:
    """F(m, r): m outputs of a filter of r taps."""
    size = m + r - 1
    if size in COMPLEX_SIZES:
        return _complex_transforms(size, m, r)
    pairs, has_zero = [Fraction(point) for point in REAL_POINTS[size]], size % 2 == 0
    points = [Fraction(0)] * has_zero + [sign * point for point in pairs for sign in (1, -1)]
    divisors = [Fraction(math.prod(point - other for other in points if other != point)) for point in points]
    draft, rows = Draft(size), []

    def lagrange(point: Fraction | None, sign: int = 1, shift: int = 0) -> Name:
        """The inputs from `shift` on, weighted by the polynomial whose roots are the points but +-point."""
        roots = [other for other in points if abs(other) != point]
        return draft.sum(*((sign * factor, shift + power) for power, factor in enumerate(_with_roots(roots))))

    if has_zero:  # MKL-DNN makes this divisor positive, and its packed weights depend on that
        rows.append(lagrange(points[0], sign=1 if divisors[0] > 0 else -1))
        divisors[0] = abs(divisors[0])
    for point in pairs:  # the polynomials for p and -p are (z + p) and (z - p) times a common one
        shifted, common = lagrange(point, shift=1), lagrange(point)
        rows += [draft.sum((1, shifted), (sign * point, common)) for sign in (1, -1)]
    return Transforms(
        _at_real_points(r, points, [1 / divisor for divisor in divisors]),
        draft.finish([*rows, lagrange(None)]),
        _at_real_points(m, points, [Fraction(1)] * len(points)).transposed,
    )


def _with_roots(roots: Iterable[Fraction]) -> list[Fraction]:
    """A monic polynomial's coefficients, lowest power first."""
    polynomial, zero = [Fraction(1)], [Fraction(0)]
    for root in roots:
        polynomial = [up - root * same for up, same in zip(zero + polynomial, polynomial + zero, strict=True)]
    return polynomial


def _at_real_points(count: int, points: Sequence[Fraction], scales: Sequence[Fraction]) -> Program:
    """From `count` coefficients to scaled values. p and -p share the sums of even and of odd powers."""
    draft = Draft(count)

    @functools.cache
    def powers(point: Fraction, first: int) -> Name:
        return draft.sum(*((point**power, power) for power in range(first, count, 2)))

    values = [
        draft.sum((scale, powers(abs(point), 0)), (scale if point > 0 else -scale, powers(abs(point), 1)))
        for point, scale in zip(points, scales, strict=True)
    ]
    return draft.finish([*values, count - 1])


def _remainders(draft: Draft, polynomial: Sequence[_Complex], w: complex) -> list[_Complex]:
    """The polynomial's values at the roots of z^n = w, by splitting that into z^(n/2) = +-sqrt(w)."""
    if (half := len(polynomial) // 2) == 0:
        return list(polynomial)
    root = cmath.sqrt(w)
    turned = [
        (draft.sum((root.real, re), (-root.imag, im)), draft.sum((root.imag, re), (root.real, im)))
        for re, im in polynomial[half:]
    ]
    values = []
    for sign in (1, -1):
        remainder = [
            (draft.sum((1, low[0]), (sign, high[0])), draft.sum((1, low[1]), (sign, high[1])))
            for low, high in zip(polynomial[:half], turned, strict=True)
        ]
        values += _remainders(draft, remainder, sign * root)
    return values


def _complex_transforms(size: int, m: int, r: int) -> Transforms:
    """Real data needs only one of each pair of conjugate points: the roots of z^(N/2) = i.

    There, the product of a - ib and c + id takes three real ones:
    its real part is a(c + d) + (b - a)d, and its imaginary part a(c + d) - (a + b)c.
    """

    def evaluated(count: int, mixes: Sequence[tuple[float, float]]) -> Program:
        draft, given = Draft(count), [*range(count), *[None] * (size - count)]
        values = _remainders(draft, list(zip(given[: size // 2], given[size // 2 :], strict=True)), 1j)
        return draft.finish([draft.sum((a, re), (b, im)) for re, im in values for a, b in mixes])

    scale = 2 / size
    return Transforms(
        evaluated(r, [(scale, 0), (-scale, scale), (-scale, -scale)]),
        evaluated(size, [(1, 1), (0, 1), (1, 0)]),
        evaluated(m, [(1, 1), (1, 0), (0, 1)]).transposed,
    )
