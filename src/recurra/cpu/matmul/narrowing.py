"""`multiply` for dots whose left operand is narrow: each row is rounded, or scaled to integers, on its own.

int16 serves `allow_tf32`. Rows and columns are scaled to fixed lengths, which by the Cauchy-Schwarz
inequality no sum can overflow. A row whose error would be too large takes a float32 copy of the matrix.
"""

import dataclasses
from collections.abc import Callable, Iterator
from enum import IntEnum

import numpy as np

from recurra.cpu.matmul.multiply import Rows, multiplier
from recurra.cpu.matmul.panels import Panels
from recurra.jit.compiler import Signature, kernel
from recurra.jit.control import Variable, call, loop, when
from recurra.jit.dots import Dot, nearest_integers
from recurra.jit.shuffles import lane_maximum, lane_sums
from recurra.jit.values import (
    F32,
    I8,
    I32,
    I64,
    POINTER,
    Index,
    Pointer,
    Value,
    constant,
    fma,
    integer,
    maximum,
    minimum,
    sqrt,
    target,
)
from recurra.runtime.memory import LINE, round_up
from recurra.runtime.recording import Recording

ROW_LENGTH, COLUMN_LENGTH = 32700, 65400  # their product, with room for rounding, is below 2^31
# int16's error in a gate's sum is 1e-5 * sqrt(depth) * the sum's usual size, and gates pass on the less
# of it the more they saturate. Up to this depth * size, outputs stay within 1e-3.
_ACCURATE = 1500
_TINY, _HUGE = 1e-30, 3e38


class Details(IntEnum):
    """The table that comes with a matrix. The last three are for int16; places are from the panels' start."""

    MULTIPLY = 0
    MULTIPLY_EXACTLY = 1
    EXACT_PLACE = 2
    BALANCE_PLACE = 3


def exact_panels(panels: Panels) -> Panels:
    return dataclasses.replace(panels, dot=Dot("float32", "float32"))


def extra_places(panels: Panels, heads: int) -> tuple[int, int, int]:
    """Where an int16 matrix's float32 copy and its balance start, and where the whole ends."""
    exact = round_up(heads * panels.bytes, LINE)
    if panels.dot.right != "int16":
        return exact, exact, exact
    balance = exact + round_up(heads * exact_panels(panels).bytes, LINE)
    return exact, balance, balance + round_up(4 * panels.depth, LINE)


def arguments(recording: Recording, panels: Panels, heads: int, packed: int) -> dict[str, int]:
    """What `multiply_by` needs for a packed matrix of any dot."""
    address = multiplier(panels).address
    if panels.dot.group == 1:
        return {"multiply": address, "weights": packed, "bias": 0, "details": 0}
    exactly = multiplier(exact_panels(panels)).address if panels.dot.right == "int16" else 0
    details = recording.constant(np.array([address, exactly, *extra_places(panels, heads)[:2]], np.int64))
    address = kernel(narrow_and_multiply, panels.dot).address
    return {"multiply": address, "weights": packed, "bias": 0, "details": details}


def _row_bytes(dot: Dot, depth: Index) -> Index:
    return (depth * dot.left_size + (2 * LINE - 1)) // LINE * LINE  # a line for the scale comes first


def table_bytes(panels: Panels, rows: int) -> int:
    """The room that a table of rows needs, with the scratch that follows it."""
    if panels.dot.group == 1:
        return rows * Rows.ENTRY_BYTES
    each = _row_bytes(panels.dot, panels.depth)
    assert isinstance(each, int)
    return rows * (2 * Rows.ENTRY_BYTES + each) + LINE


def narrow_and_multiply(signature: Signature, dot: Dot) -> None:
    rows, count = Rows(signature.pointer(POINTER)), signature.integer()
    first_panel, end_panel, depth, descending = (signature.integer() for _ in range(4))
    matrix, _, details = signature.pointer(I8), signature.pointer(I8), signature.pointer(I64)
    lanes, is_balanced = 2 * target().lanes(4), dot.right == "int16"
    lanes = min(lanes, LINE // dot.left_size)
    refused = Rows(rows.table + 2 * count)
    scratch = rows.table.cast(I8) + (count * (2 * Rows.ENTRY_BYTES) + (LINE - 1) & -LINE) + LINE
    balance = (matrix + details[Details.BALANCE_PLACE]).cast(F32)

    def vectors(source: Pointer) -> Iterator[tuple[Value, Value]]:
        def load(k: Value, count: Value | None) -> Value:
            values = (source + k).load(lanes, count)
            return values * (balance + k).load(lanes, count) if is_balanced else values

        whole = depth & -lanes
        for k in loop(0, whole, lanes):
            yield k, load(k, None)
        with when(whole < depth):
            yield whole, load(whole, depth - whole)

    def write(source: Pointer, row: Pointer, convert: Callable[[Value], Value]) -> None:
        for k, values in vectors(source):
            dot.store_left(row, k, convert(values))

    kept = Variable(0)
    for index in loop(count):
        source, result = rows.source(index, 4), rows.result(index, 4)
        row = (scratch + kept.get() * _row_bytes(dot, depth)).cast(F32)
        is_kept = integer(1) > 0
        if not dot.is_integer:
            write(source, row, lambda values: values)
        else:
            top, squares = Variable(constant(0, I32, lanes)), Variable(constant(0, F32, lanes))
            for _, values in vectors(source):
                top.set(maximum(top.get(), values.bits_as(I32) & 0x7FFFFFFF))  # NaN is the largest
                squares.set(fma(values, values, squares.get()))
            size, most = lane_maximum(top.get()).bits_as(F32), 127
            if is_balanced:
                length = sqrt(lane_sums([squares.get()]).first())
                is_kept = size.equals(0) | ((length > 1e-12) & (length * depth.signed_to(F32) < _ACCURATE))
                size, most = length, ROW_LENGTH
            size = minimum(maximum(size, _TINY), _HUGE)
            row[-1], factor = size / most, size.like(most) / size
            # Clamping turns an infinity into a huge number, which saturates a gate as well.
            write(source, row, lambda v: nearest_integers(minimum(maximum(v * factor, -most), most)))  # noqa: B023
        with when(is_kept):
            rows.set(kept.get(), row, result)
            kept.add(1)
        with when(~is_kept):
            refused.set(index - kept.get(), source, result)

    panels = first_panel, end_panel, depth, descending
    call(details.pointer_at(Details.MULTIPLY, I8), rows.table, kept.get(), *panels, matrix)
    with when(kept.get() < count):
        exact = matrix + details[Details.EXACT_PLACE]
        call(
            details.pointer_at(Details.MULTIPLY_EXACTLY, I8),
            refused.table,
            count - kept.get(),
            *panels,
            exact,
        )
