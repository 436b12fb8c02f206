"""Rounding a tile's transformed inputs to integers. Each position has its own step, in each slab.

So nothing is calibrated, no value can wrap round, and a tile's result depends on no other tile.
"""

import functools
from collections.abc import Callable

from recurra.jit.control import Variable, loop
from recurra.jit.dots import nearest_integers
from recurra.jit.shuffles import concatenate, lane_sums
from recurra.jit.values import F32, Pointer, Value, absolute, constant, fma, maximum, sqrt, target
from recurra.operators.oldconv.method import LONGEST_ROW, Method

_TOGETHER = 4  # positions, which hide each other's latencies
_LEAST_PEAK = 2.0**-110  # so that a row of zeros has a step too


def _lane_peaks(vectors: list[Value]) -> Value:
    def peak(value: Value) -> Value:
        half = value.lanes // 2
        return peak(maximum(value.slice(0, half), value.slice(half, half))) if half else value

    return concatenate([*map(peak, vectors)])


def round_rows(
    method: Method, source: Pointer, source_stride: int, depth: Value, result: Pointer, stride: Value
) -> None:
    """For each position, a row of `depth` floats becomes a row of integers, followed by their step."""
    dot, lanes = method.dot, target().lanes(4)
    assert dot

    def each_row(first: Value, combine: Callable[[int, Value, Value], Value]) -> list[Value]:
        totals = [Variable(constant(0, F32, lanes)) for _ in range(_TOGETHER)]
        for channel in loop(0, depth, lanes):
            for row, total in enumerate(totals):
                total.set(combine(row, load(first, row, channel), total.get()))
        return [total.get() for total in totals]

    def load(first: Value, row: int, channel: Value) -> Value:
        return (source + first * source_stride + channel + row * source_stride).load(lanes)

    def of_row(values: Value, row: int) -> Value:
        return values.shuffle([row] * lanes)

    def add_square(factors: Value, row: int, value: Value, total: Value) -> Value:
        scaled = value * of_row(factors, row)
        return fma(scaled, scaled, total)

    for first in loop(0, method.positions, _TOGETHER):
        peaks = _lane_peaks(each_row(first, lambda _, value, peak: maximum(absolute(value), peak)))
        steps = maximum(peaks, _LEAST_PEAK) * (1 / method.largest_integer)
        if method.is_balanced:
            squares = lane_sums(each_row(first, functools.partial(add_square, steps.like(1) / steps)))
            steps *= maximum(sqrt(squares) * (1 / LONGEST_ROW), 1)
        factors, rows = steps.like(1) / steps, [result + (first + row) * stride for row in range(_TOGETHER)]
        for channel in loop(0, depth, lanes):
            for row, home in enumerate(rows):
                dot.store_left(
                    home, channel, nearest_integers(load(first, row, channel) * of_row(factors, row))
                )
        for row, home in enumerate(rows):
            home[method.steps(depth)] = steps.slice(row, 1)
