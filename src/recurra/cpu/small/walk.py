"""Walking over several arrays of one shape, whatever their strides.

The last axis is read a vector at a time, and is cut into pieces. A line is one piece at one index of the
other axes, and each task has a range of lines. Sizes and strides are arguments, so a kernel fits any shape.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from recurra.jit.compiler import Kernel
from recurra.jit.control import Variable, loop, repeat_while, when
from recurra.jit.shuffles import concatenate
from recurra.jit.storage import ITEMSIZES, stored
from recurra.jit.values import (
    F32,
    F64,
    FLOATS,
    I8,
    I32,
    Pointer,
    Type,
    Value,
    builder,
    constant,
    minimum,
    target,
    type_of,
    vector,
)
from recurra.runtime.recording import Recording
from recurra.runtime.sizes import example
from recurra.runtime.task import Task

SHORT = 8  # numbers; a shorter axis does not fill a vector
_FEWEST_AXES = 4  # shapes are padded to this, so that most share a kernel
_PIECE, _STRIDED_PIECE = 2048, 64  # numbers; the cache lines of a strided piece wait for the next rows

Axis = tuple[int, ...]  # its size, and then each array's stride


def _as(element: Type, value: Value) -> Value:
    if value.element == element:
        return value
    convert = builder().fpext if element == F64 else builder().fptrunc
    return Value(convert(value.raw, type_of(element, value.lanes)))


def as_stored(pointer: Pointer, value: Value) -> Value:
    """A kernel computes in float64 if any of its arrays has that type."""
    return _as(F64 if pointer.element == F64 else F32, value)


class Array:
    """One of the arrays, inside a kernel."""

    def __init__(self, task: Task, number: int, dtype: str, rank: int) -> None:
        self._start = stored(task.pointer(f"array{number}", I8), dtype)
        *self.strides, self.step = (task.integer(f"stride{number}.{axis}") for axis in range(rank))

    def at(self, indices: Sequence[Value]) -> Pointer:
        pointer = self._start
        for index, stride in zip(indices, self.strides, strict=False):
            pointer += index * stride
        return pointer


class Line(NamedTuple):
    indices: list[Value]
    piece: Value


class Lanes:
    """One vector's worth of places along the last axis.

    The last vector of a line starts early, or repeats its last place, so it never leaves the array.
    """

    def __init__(self, walk: "Walk", first: Value, is_simple: bool) -> None:
        self._count, self._element, self._is_simple = walk.lanes, walk.element, is_simple
        self._first, self._size = first, walk.sizes[-1]
        self.start = minimum(first, self._size - self._count) if is_simple else first

    def are_new(self) -> Value:
        """Which lanes hold a place that no other lane has held."""
        lanes = vector(range(self._count), I32)
        if self._is_simple:
            return lanes >= (self._first - self.start).to(I32)
        return lanes < minimum(self._size - self._first, self._count).to(I32)

    def _places(self) -> list[Value]:
        return [minimum(self.start + lane, self._size - 1) for lane in range(self._count)]

    def _is_adjacent(self, step: Value) -> Value:
        return step.equals(1) & (self.start + self._count <= self._size)

    def load(self, line: Pointer, step: Value) -> Value:
        found = Variable(constant(0, self._element, self._count))
        is_adjacent = step > 0 if self._is_simple else self._is_adjacent(step)
        with when(is_adjacent):
            found.set(_as(self._element, (line + self.start).load(self._count)))
        with when(~is_adjacent):
            if self._is_simple:
                found.set(_as(self._element, line.load(1)).shuffle([0] * self._count))
            else:
                numbers = [(line + place * step).load(1) for place in self._places()]
                found.set(_as(self._element, concatenate(numbers)))
        return found.get()

    def store(self, line: Pointer, step: Value, value: Value) -> None:
        value = as_stored(line, value)
        if self._is_simple:
            line[self.start] = value
            return
        with when(self._is_adjacent(step)):
            line[self.start] = value
        with when(~self._is_adjacent(step)):
            for lane, place in enumerate(self._places()):
                line[place * step] = value.slice(lane, 1)


class Walk:
    """A kernel's loops. The first of `dtypes` is the result's."""

    def __init__(self, task: Task, rank: int, dtypes: Sequence[str]) -> None:
        itemsize = max(4, *(ITEMSIZES[dtype] for dtype in dtypes))
        self._task, self.element, self.lanes = task, FLOATS[itemsize], target().lanes(itemsize)
        self.sizes = [task.integer(f"size{axis}") for axis in range(rank)]
        self.arrays = [Array(task, number, dtype, rank) for number, dtype in enumerate(dtypes)]

    def lines(self) -> Iterator[Line]:
        """The task's lines. The axis before the last, the rows, changes fastest, and the piece next."""
        task, (*outer, rows, _) = self._task, self.sizes
        lines, tasks, pieces = (task.integer(name) for name in ("lines", "tasks", "pieces"))
        line, end = Variable(lines * task.index // tasks), lines * (task.index + 1) // tasks
        with repeat_while(lambda: line.get() < end):
            rest, place = line.get(), list[Value]()
            for size in (rows, pieces, *reversed(outer)):
                rest, place = rest // size, [rest % size, *place]
            *indices, piece, first_row = place
            count = minimum(rows - first_row, end - line.get())
            line.add(count)
            for row in loop(first_row, first_row + count):
                yield Line([*indices, row], piece)

    def _firsts(self, line: Line) -> Iterator[Value]:
        width = self._task.integer("width")
        return loop(line.piece * width, minimum((line.piece + 1) * width, self.sizes[-1]), self.lanes)

    def whole_vectors(self, line: Line) -> Iterator[Lanes]:
        """For a last axis that fills a vector, and arrays whose strides along it are 1 or 0."""
        return (Lanes(self, first, is_simple=True) for first in self._firsts(line))

    def vectors(self, line: Line) -> Iterator[Lanes]:
        """The body is emitted twice: for whole vectors, and for any strides."""
        is_simple = self._task.integer("is_strided").equals(0) & (self.sizes[-1] >= self.lanes)
        with when(is_simple):
            yield from self.whole_vectors(line)
        with when(~is_simple):
            yield from (Lanes(self, first, is_simple=False) for first in self._firsts(line))


def merged(axes: Sequence[Axis], leader: int = 0) -> list[Axis]:
    """As few axes as reach the same places, the outermost of array `leader` first."""
    found: list[Axis] = []
    for axis in sorted([axis for axis in axes if axis[0] != 1], key=lambda axis: -axis[1 + leader]):
        size, *strides = axis
        if found and found[-1][1:] == tuple([size * stride for stride in strides]):
            found[-1] = (found[-1][0] * size, *strides)
        else:
            found.append(axis)
    return found


def with_long_axis_last(axes: list[Axis], arrays: int) -> list[Axis]:
    """Gathering along a long axis beats part of a vector along a short one."""
    if not axes:
        return [(1, *[0] * arrays)]
    if axes[-1][0] < SHORT:
        longest = max(range(len(axes)), key=lambda place: (min(axes[place][0], _STRIDED_PIECE), place))
        axes.append(axes.pop(longest))
    return axes


def padded(axes: list[Axis]) -> list[Axis]:
    return [(1, *[0] * (len(axes[0]) - 1))] * (_FEWEST_AXES - len(axes)) + axes


@functools.cache
def _names(rank: int, arrays: int) -> list[str]:
    def of_axis(axis: int) -> list[str]:
        return [f"size{axis}", *(f"stride{number}.{axis}" for number in range(arrays))]

    return [f"array{number}" for number in range(arrays)] + [n for axis in range(rank) for n in of_axis(axis)]


def record(
    recording: Recording,
    kernel: Kernel,
    addresses: Sequence[int],
    axes: Sequence[Axis],
    cycles_each: float,
    width: int = 0,
    **arguments: int,
) -> None:
    """One round that walks over `axes`. A piece has `width` numbers, if that matters to the kernel."""
    size, *steps = axes[-1]
    is_strided = max(steps) > 1
    width = width or (_STRIDED_PIECE if is_strided else _PIECE)
    pieces, rows = -(-size // width), math.prod([axis[0] for axis in axes[:-1]])
    is_gathered = is_strided or example(size) < SHORT
    cycles = example(rows) * max(example(size), SHORT) * (cycles_each + len(steps) * is_gathered)
    tasks = recording.tasks_for(cycles, example(rows * pieces))
    values = [*addresses, *[number for axis in axes for number in axis]]
    arguments.update(zip(_names(len(axes), len(addresses)), values, strict=True))
    arguments.update(lines=rows * pieces, tasks=tasks, pieces=pieces, width=width, is_strided=int(is_strided))
    recording.add(kernel, arguments, cycles=cycles, tasks=tasks)
    recording.finish_rounds()
