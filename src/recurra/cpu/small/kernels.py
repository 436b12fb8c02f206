"""The small kernels. Array 0 is always the result, y."""

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence

from recurra.cells.graph import Node
from recurra.cpu.expressions import evaluate
from recurra.cpu.small.walk import Lanes, Walk, as_stored
from recurra.jit.compiler import Signature
from recurra.jit.control import Variable, local_array, loop
from recurra.jit.shuffles import transpose
from recurra.jit.values import (
    I32,
    I64,
    Pointer,
    Value,
    constant,
    fma,
    integer,
    maximum,
    minimum,
    select,
)
from recurra.runtime.task import Task

BAD_INDEX = 16  # the outcome of a job that was given one

_IDENTITIES = {"sum": 0.0, "max": -math.inf, "min": math.inf}


def _combine(kind: str, total: Value, term: Value) -> Value:
    """A NaN on either side passes."""
    if kind == "sum":
        return total + term
    return select(term.equals(term), (maximum if kind == "max" else minimum)(total, term), term)


def _value(walk: Walk, node: Node, lanes: Lanes, operands: Sequence[Pointer]) -> Value:
    def read(leaf: Node) -> Value | None:
        return (
            lanes.load(operands[leaf.data], walk.arrays[1 + leaf.data].step) if leaf.op == "operand" else None
        )

    return evaluate([node], read, walk.element, walk.lanes)[0]


def elementwise(signature: Signature, node: Node, dtypes: tuple[str, ...], rank: int) -> None:
    """y[i] = node(operands[i])"""
    walk = Walk(Task(signature), rank, dtypes)
    for line in walk.lines():
        y, *operands = (array.at(line.indices) for array in walk.arrays)
        for lanes in walk.vectors(line):
            lanes.store(y, walk.arrays[0].step, _value(walk, node, lanes, operands))


def elementwise_turned(signature: Signature, node: Node, dtypes: tuple[str, ...], rank: int) -> None:
    """y[i, j] = node(operands[i, j]), where y lies along i and the operands along j

    The axis before the last counts squares, each of which is computed row by row and then transposed.
    """
    task = Task(signature)
    walk, rows = Walk(task, rank, dtypes), task.integer("rows")
    strides = [task.integer(f"row_stride{number}") for number in range(len(dtypes) - 1)]
    square = local_array(walk.element, walk.lanes**2)
    for line in walk.lines():
        y, *operands = (array.at(line.indices) for array in walk.arrays)
        first_row = minimum(line.indices[-1] * walk.lanes, rows - walk.lanes)
        for lanes in walk.whole_vectors(line):
            for row in loop(walk.lanes):
                moved = [
                    each + (first_row + row) * stride for each, stride in zip(operands, strides, strict=True)
                ]
                square[row * walk.lanes] = _value(walk, node, lanes, moved)
            columns = transpose([(square + row * walk.lanes).load(walk.lanes) for row in range(walk.lanes)])
            for column, value in enumerate(columns):
                y[(lanes.start + column) * walk.arrays[0].step + first_row] = as_stored(y, value)


def reduce_along(signature: Signature, kind: str, node: Node, dtypes: tuple[str, ...], rank: int) -> None:
    """y[i, piece] = the total of node(operands[i, j]) over the piece's j, divided by `divisor`"""
    task = Task(signature)
    walk = Walk(task, rank, dtypes)
    for line in walk.lines():
        y, *operands = (array.at(line.indices) for array in walk.arrays)
        total = Variable(constant(_IDENTITIES[kind], walk.element, walk.lanes))
        for lanes in walk.vectors(line):
            term = select(lanes.are_new(), _value(walk, node, lanes, operands), _IDENTITIES[kind])
            total.set(_combine(kind, total.get(), term))
        result = total.get()
        while (half := result.lanes // 2) > 0:
            result = _combine(kind, result.slice(0, half), result.slice(half, half))
        result /= task.integer("divisor").signed_to(walk.element)
        y[line.piece * task.integer("piece_stride")] = as_stored(y, result)


def reduce_across(signature: Signature, kind: str, node: Node, dtypes: tuple[str, ...], rank: int) -> None:
    """y[part, i] = the total of node(operands[part * block + j, i]) over j < block, divided by `divisor`"""
    task = Task(signature)
    walk, block = Walk(task, rank, dtypes), task.integer("block")
    strides = [task.integer(f"reduced_stride{number}") for number in range(len(dtypes) - 1)]
    for line in walk.lines():
        y, *operands = (array.at(line.indices) for array in walk.arrays)
        count = minimum(task.integer("length") - line.indices[0] * block, block)
        for lanes in walk.vectors(line):
            total = Variable(constant(_IDENTITIES[kind], walk.element, walk.lanes))
            for j in loop(count):
                moved = [operand + j * stride for operand, stride in zip(operands, strides, strict=True)]
                total.set(_combine(kind, total.get(), _value(walk, node, lanes, moved)))
            lanes.store(y, walk.arrays[0].step, total.get() / task.integer("divisor").signed_to(walk.element))


def resample(signature: Signature, kind: str, taps: tuple[int, ...], dtype: str, rank: int) -> None:
    """y[.., i, c] = the total over k of weights[i, k] * x[.., indices[i, k], c], for each axis with a table

    Those axes come just before the last. `kind` is "sum", or "max" or "copy", which have no weights.
    `taps` has each table's number of columns; for a single table it may be 0, which leaves that open.
    """
    task = Task(signature)
    walk = Walk(task, rank, (dtype, dtype))

    def tap(table: int, row: Value, column: Value) -> tuple[Value, Value]:
        entry = row * task.integer(f"taps{table}") + column
        offset = task.pointer(f"indices{table}", I64)[entry] * task.integer(f"x_stride{table}")
        if kind != "sum":
            return offset, constant(1, walk.element)
        return offset, task.pointer(f"weights{table}", walk.element)[entry]

    def window(rows: Sequence[Value]) -> Iterator[tuple[Value, Value]]:
        """The offset and the weight of each number that one result takes."""
        tables = [
            [tap(table, row, integer(column)) for column in range(count)]
            for table, (row, count) in enumerate(zip(rows, taps, strict=True))
        ]
        for corner in itertools.product(*tables):
            offsets, weights = zip(*corner, strict=True)
            yield functools.reduce(operator.add, offsets), functools.reduce(operator.mul, weights)

    for line in walk.lines():
        (y, x), rows = (array.at(line.indices) for array in walk.arrays), line.indices[-len(taps) :]
        fixed = list(window(rows))
        for lanes in walk.vectors(line):
            total = Variable(constant(_IDENTITIES.get(kind, 0), walk.element, walk.lanes))
            for offset, weight in fixed or (tap(0, rows[0], k) for k in loop(task.integer("taps0"))):
                term = lanes.load(x + offset, walk.arrays[1].step)
                if kind == "sum":  # a tap without weight must not turn an infinity into NaN
                    weight = term.like(weight)
                    term = fma(select(weight.equals(0), 0.0, term), weight, total.get())
                total.set(_combine(kind, total.get(), term) if kind == "max" else term)
            lanes.store(y, walk.arrays[0].step, total.get())


def check_indices(signature: Signature, itemsize: int) -> Value:
    """table[i] = indices[i], counted from the end if it is negative. One out of range stops the job."""
    task, is_wrong = Task(signature), Variable(0)
    indices, table = task.pointer("indices", I64 if itemsize == 8 else I32), task.pointer("table", I64)
    size = task.integer("size")
    for i in loop(task.integer("count")):
        index = indices[i] if itemsize == 8 else indices[i].signed_to(I64)
        table[i] = index = select(index < 0, index + size, index)
        is_wrong.set(select((index < 0) | (index >= size), BAD_INDEX, is_wrong.get()))
    return is_wrong.get()
