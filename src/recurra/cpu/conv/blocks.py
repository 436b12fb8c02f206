"""Copying a two-dimensional block between an array and scratch memory, transposed or not."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from recurra.jit.control import local_array, loop, when
from recurra.jit.shuffles import transpose
from recurra.jit.system import opaque
from recurra.jit.values import Index, Pointer, Value, constant, minimum


class Block(NamedTuple):
    """The array has `lines` of `length` neighbouring numbers.

    In scratch memory, those that are `stride` apart are its lines or, if it `transposes`, its columns.
    Vectors there are read and written whole.
    """

    lines: Value
    length: Value
    scratch: Pointer
    stride: Value
    lanes: int
    transposes: bool
    unrolls: bool = True  # the array's side is short enough to be emitted for each lane

    def vectors(self) -> Iterator[tuple[Value, Value | None]]:
        """(column, count) along a line. The count is None for a whole vector."""
        whole = self.length & -self.lanes
        for column in loop(0, whole, self.lanes):
            yield column, None
        with when(whole < self.length):
            yield whole, self.length - whole

    def transpose_square(
        self,
        load: Callable[[Index], Value],
        loads: Index,
        store: Callable[[Index, Value], None],
        stores: Index,
    ) -> None:
        """A side whose count is known now stays in registers. The other goes through the stack."""
        lanes, element = self.lanes, self.scratch.element
        stack = local_array(element, lanes * lanes)
        if isinstance(loads, int):
            rows = [*map(load, range(lanes))]
        else:
            for row in loop(loads):
                stack[row * lanes] = load(row)
            for row in loop(loads, lanes):
                stack[row * lanes] = constant(0, element, lanes)
            rows = [(stack + row * lanes).load(lanes) for row in range(lanes)]
        for index, value in enumerate(transpose(rows)):
            if isinstance(stores, int):
                store(index, value)
            else:
                stack[index * lanes] = value
        for column in () if isinstance(stores, int) else loop(stores):
            store(column, (stack + column * lanes).load(lanes))

    def squares(self) -> Iterator[tuple[Value, Index, Value, Value | None]]:
        """(first line, lines, column, count)."""
        for line in loop(0, self.lines, self.lanes):
            lines = minimum(self.lines - line, self.lanes)
            for column, count in self.vectors():
                if self.unrolls:
                    with when(lines.equals(self.lanes)):
                        yield line, self.lanes, column, count
                    with when(lines < self.lanes):
                        yield line, lines, column, count
                else:
                    yield line, lines, column, count


def copy_in(block: Block, load: Callable[[Value, Value, Value | None], Value]) -> None:
    """`load(line, column, count)` gives a vector of the array. Lanes that no line fills become zero."""

    def square(line: Value, lines: Index, column: Value, count: Value | None) -> None:
        corner = opaque(block.scratch + (column * block.stride + line))
        block.transpose_square(
            lambda row: load(line + row, column, count),
            lines,
            lambda row, value: (corner + block.stride * row).store(value),
            block.lanes if count is None else count,
        )

    if block.transposes:
        for place in block.squares():
            square(*place)
    else:
        for line in loop(block.lines):
            for column, count in block.vectors():
                block.scratch[line * block.stride + column] = load(line, column, count)


def copy_out(block: Block, store: Callable[[Value, Value, Value | None, Value], None]) -> None:
    """`store(line, column, count, vector)` writes a vector of the array."""

    def square(line: Value, lines: Index, column: Value, count: Value | None) -> None:
        corner = opaque(block.scratch + (column * block.stride + line))
        block.transpose_square(
            lambda row: (corner + block.stride * row).load(block.lanes),
            block.lanes if count is None else count,
            lambda row, value: store(line + row, column, count, value),
            lines,
        )

    if block.transposes:
        for place in block.squares():
            square(*place)
    else:
        for line in loop(block.lines):
            for column, count in block.vectors():
                store(line, column, count, (block.scratch + (line * block.stride + column)).load(block.lanes))
