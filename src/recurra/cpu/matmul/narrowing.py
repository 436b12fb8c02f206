"""`multiply` for dots whose left operand is narrow: each row is rounded, or scaled to integers, on its own.

int16 serves `allow_tf32`. A row whose error would be too large takes a float32 copy of the matrix, which
int8 has only for a network's input.
"""

import dataclasses
from enum import IntEnum

import numpy as np

from recurra.cpu.matmul.multiply import Rows, multiplier
from recurra.cpu.matmul.panels import Panels
from recurra.cpu.matmul.rounding import round_rows
from recurra.jit.compiler import Signature, kernel
from recurra.jit.control import Variable, call, loop, when, whole_or_part
from recurra.jit.dots import Dot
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
    absolute,
    constant,
    integer,
    maximum,
    select,
    target,
)
from recurra.runtime.memory import LINE, round_up
from recurra.runtime.recording import Recording

# int16's error in a gate's sum is 1e-5 * sqrt(depth) * the sum's usual size, and gates pass on the less
# of it the more they saturate. Up to this depth * size, outputs stay within 1e-3.
_ACCURATE = 1500
# In int8, a row's largest number may be this many times its usual one. It is 4 for normal random numbers.
WIDEST_SPREAD = 16


class Details(IntEnum):
    """The table that comes with a matrix. The last three are for its exact copy, by place from its start."""

    MULTIPLY = 0
    MULTIPLY_EXACTLY = 1
    EXACT_PLACE = 2
    BALANCE_PLACE = 3  # for int8, there is the widest spread instead


def exact_panels(panels: Panels) -> Panels:
    return dataclasses.replace(panels, dot=Dot("float32", "float32"))


def extra_places(panels: Panels, heads: int) -> tuple[int, int, int]:
    """Where a matrix's float32 copy and its balance start, and where the whole ends."""
    exact = round_up(heads * panels.bytes, LINE)
    if not panels.has_exact_copy:
        return exact, exact, exact
    balance = exact + round_up(heads * exact_panels(panels).bytes, LINE)
    return exact, balance, balance + round_up(4 * panels.depth, LINE)


def arguments(recording: Recording, panels: Panels, heads: int, packed: int) -> dict[str, int]:
    """What `multiply_by` needs for a packed matrix of any dot."""
    address = multiplier(panels).address
    if panels.dot.group == 1:
        return {"multiply": address, "weights": packed, "bias": 0, "details": 0}
    exactly = multiplier(exact_panels(panels)).address if panels.has_exact_copy else 0
    details = recording.constant(np.array([address, exactly, *extra_places(panels, heads)[:2]], np.int64))
    address = kernel(narrow_and_multiply, panels.dot, panels.has_exact_copy).address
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


def _is_spread(source: Pointer, depth: Value, widest: Value) -> Value:
    """Whether the largest size is over `widest` times the mean of those that are not zero, and is finite."""
    lanes = target().lanes(4)
    peak, total, count = (Variable(constant(0, F32, lanes)) for _ in range(3))
    for k in loop(0, depth, lanes):
        for left in whole_or_part(depth - k, lanes):
            sizes = absolute((source + k).load(lanes, left))
            peak.set(maximum(peak.get(), sizes))
            total.add(sizes)
            count.add(select(sizes > 0, sizes.like(1), 0))
    sums = lane_sums([total.get(), count.get()])
    largest = lane_maximum(peak.get().bits_as(I32)).bits_as(F32)
    return largest * sums.slice(1, 1).first() > widest * sums.first()


def narrow_and_multiply(signature: Signature, dot: Dot, has_exact_copy: bool) -> None:
    rows, count = Rows(signature.pointer(POINTER)), signature.integer()
    first_panel, end_panel, depth, descending = (signature.integer() for _ in range(4))
    matrix, _, details = signature.pointer(I8), signature.pointer(I8), signature.pointer(I64)
    lanes, is_balanced = target().lanes(4), dot.right == "int16"
    refused = Rows(rows.table + 2 * count)
    scratch = rows.table.cast(I8) + (count * (2 * Rows.ENTRY_BYTES) + (LINE - 1) & -LINE) + LINE
    balance = (matrix + details[Details.BALANCE_PLACE]).cast(F32)

    def narrow(source: Pointer, row: Pointer) -> Value:
        """Returns whether that was accurate enough."""

        def load(_: int, k: Value, count: Index | None) -> Value:
            values = (source + k).load(lanes, count)
            return values * (balance + k).load(lanes, count) if is_balanced else values

        if dot.is_integer:
            length = round_rows(dot, load, depth, [row]).first()
        else:
            for k in loop(0, depth, lanes):
                for count in whole_or_part(depth - k, lanes):
                    dot.store_left(row, k, load(0, k, count))
        if not is_balanced:
            return ~_is_spread(source, depth, balance[0]) if has_exact_copy else integer(1) > 0
        return length.equals(0) | ((length > 1e-12) & (length * depth.signed_to(F32) < _ACCURATE))

    kept = Variable(0)
    for index in loop(count):
        source, result = rows.source(index, 4), rows.result(index, 4)
        row = (scratch + kept.get() * _row_bytes(dot, depth)).cast(F32)
        is_kept = narrow(source, row)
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
