"""Transforms as code: a program for each axis, applied in turn to a box of vectors."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from recurra.descriptors.linear import Program
from recurra.jit.control import local_array, loop
from recurra.jit.values import Index, Type, Value, fma, integer

_UNROLLED = 64  # vectors; a larger box goes through the stack, an axis at a time

type Place = tuple[Index, ...]


def run(program: Program, inputs: Sequence[Value]) -> list[Value]:
    """A sum's first factor is put off, and rides on later sums, so that most steps are one operation."""
    values: list[tuple[Any, Value]] = [(1, value) for value in inputs]
    for terms in program.sums:
        scaled = [(factor * values[name][0], values[name][1]) for factor, name in terms]
        (scale, total), *others = sorted(scaled, key=lambda term: (term[0] != 1, -abs(term[0])))
        for factor, value in others:
            ratio = float(factor / scale)
            if math.isclose(abs(ratio), 1, rel_tol=1e-15):
                total = total + value if ratio > 0 else total - value
            else:
                total = fma(value, ratio, total)
        values.append((scale, total))
    outputs = [values[name] for name in program.outputs]
    return [value if scale == 1 else value * float(scale) for scale, value in outputs]


def places(sides: Sequence[int]) -> list[tuple[int, ...]]:
    return list(itertools.product(*map(range, sides)))


def offset(place: Place, strides: Sequence[Index]) -> Value:
    return sum((integer(stride) * index for index, stride in zip(place, strides, strict=True)), integer(0))


def dense_strides(sides: Sequence[int]) -> list[int]:
    return [math.prod(sides[axis + 1 :]) for axis in range(len(sides))]


def transform(
    programs: Sequence[Program], load: Callable[[Place], Value], store: Callable[[Place, Value], None],
    element: Type, lanes: int,
) -> None:  # fmt: skip
    """Load each vector of the box once, and store each of the transformed box once."""
    first, *rest = programs
    rest_sides = [program.inputs for program in rest]
    largest = [max(program.inputs, len(program.outputs)) for program in programs]
    if largest[0] == 1 and rest:
        transform(
            rest, lambda place: load((0, *place)), lambda place, v: store((0, *place), v), element, lanes
        )
    elif not rest:
        for index, value in enumerate(run(first, [load((index,)) for index in range(first.inputs)])):
            store((index,), value)
    elif math.prod(largest) <= _UNROLLED:
        lines = {
            place: run(first, [load((index, *place)) for index in range(first.inputs)])
            for place in places(rest_sides)
        }
        for row in range(len(first.outputs)):
            transform(rest, lambda p: lines[p][row], lambda p, v: store((row, *p), v), element, lanes)  # type: ignore[index]  # noqa: B023
    else:
        size, strides = math.prod(rest_sides), [stride * lanes for stride in dense_strides(rest_sides)]
        stack = local_array(element, len(first.outputs) * size * lanes)

        def first_axis(place: Place) -> None:
            if len(place) < len(rest):
                for index in loop(rest_sides[len(place)]):
                    first_axis((*place, index))
                return
            for row, value in enumerate(run(first, [load((index, *place)) for index in range(first.inputs)])):
                (stack + offset(place, strides))[row * size * lanes] = value

        def other_axes(row: Value) -> None:
            start = stack + row * (size * lanes)
            transform(
                rest, lambda p: (start + offset(p, strides)).load(lanes), lambda p, v: store((row, *p), v),
                element, lanes,
            )  # fmt: skip

        first_axis(())
        for plane in loop(len(first.outputs)):
            other_axes(plane)
