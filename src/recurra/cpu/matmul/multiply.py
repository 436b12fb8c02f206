"""Rows times a packed matrix, plus its bias.

Rows come as a table of (input, output) pointers, so they can lie anywhere: that is how initial states,
resets and ragged batches need no copies.
"""

from typing import Any

from recurra.cpu.matmul.panels import DEPTH_BLOCK, Panels, header_rows, panel_bytes
from recurra.cpu.matmul.product import Stretch, even_pieces, product_tile
from recurra.cpu.matmul.tile import paced_prefetch, tile_rows, tile_vectors
from recurra.jit.compiler import Kernel, Signature, kernel
from recurra.jit.control import call, cases, loop
from recurra.jit.dots import Dot
from recurra.jit.values import (
    FLOATS,
    I8,
    POINTER,
    Index,
    Pointer,
    Value,
    integer,
    maximum,
    minimum,
    select,
    select_pointer,
    target,
)
from recurra.runtime.task import Task

_ROW_BLOCK_BYTES = 192 << 10  # of inputs, which stay in the second-level cache while panels pass by
_MOST_PANELS = 16  # more than a tile ever spans


class Rows:
    """The table of rows to multiply."""

    ENTRY_BYTES = 16

    def __init__(self, table: Pointer) -> None:
        self.table = table.cast(POINTER)

    def set(self, row: Index, source: Pointer, result: Pointer) -> None:
        self.table[2 * row] = source
        self.table[2 * row + 1] = result

    def source(self, row: Index, itemsize: int) -> Pointer:
        return self.table.pointer_at(2 * row, FLOATS[itemsize])

    def result(self, row: Index, itemsize: int) -> Pointer:
        return self.table.pointer_at(2 * row + 1, FLOATS[itemsize])


def multiply_by(task: Task, name: str, rows: Rows, count: Index, panels: tuple[Index, Index], depth: Index,
                descending: Index = 0) -> None:  # fmt: skip
    """From inside a task: multiply by a range of panels of the matrix that arguments `name.*` give."""
    matrix = [task.pointer(f"{name}.{part}", I8) for part in ("weights", "bias", "details")]
    call(task.pointer(f"{name}.multiply", I8), rows.table, count, *panels, depth, descending, *matrix)


def _shape(rows: Any, panels: Any) -> Any:
    """One number for a tile's shape, to switch on."""
    return rows * _MOST_PANELS + panels


def multiplier(panels: Panels) -> Kernel:
    return kernel(multiply, panels.dot, panels.vectors, panels.is_shallow)


def multiply(signature: Signature, dot: Dot, vectors: int, shallow: bool) -> None:
    """Each row's results start at its output pointer, with the first panel's; whole panels are written.

    Inputs are in the dot's left type. Just before a row of integers lies its scale.
    """
    itemsize, lanes = dot.sum_size, target().lanes(dot.sum_size)
    rows, count = Rows(signature.pointer(POINTER)), signature.integer()
    first_panel, end_panel, positions, descending = (signature.integer() for _ in range(4))
    matrix = signature.pointer(I8)
    width, depth = lanes * vectors, dot.steps(positions)
    step_bytes, header_bytes = width * dot.group * dot.right_size, header_rows(dot) * width * itemsize
    panel_size, panel_count = panel_bytes(dot, width, positions), end_panel - first_panel

    # A few rows make up for their number by taking several panels at once.
    spare = dot.spare_registers(target())
    most_rows = tile_rows(target(), vectors, spare)
    spans = {rows: max(1, tile_vectors(target(), rows, spare) // vectors) for rows in range(1, most_rows + 1)}
    if vectors == 1:  # only a matrix of one panel is this narrow
        spans = dict.fromkeys(spans, 1)
    most_span = integer(1)
    for height, span in spans.items():
        most_span = select(count.equals(height), span, most_span)
    shapes = {
        _shape(height, span): (height, span) for height, most in spans.items() for span in range(1, most + 1)
    }

    def multiply_tile(row: Value, panel: Value, height: int, span: int, start: Value, size: Value) -> None:
        first = matrix + (first_panel + panel) * panel_size
        headers = [first + p * panel_size for p in range(span)]
        numbers = [header + header_bytes + start * step_bytes for header in headers]
        next_panel = first + select(descending > 0, 0 - panel_size, panel_size)
        following = select_pointer(start + size < depth, numbers[0] + size * step_bytes, next_panel)
        fetch_ahead = paced_prefetch(following, size * step_bytes, block_rows, size, step_bytes)
        own = [(rows.source(row + r, itemsize), rows.result(row + r, itemsize)) for r in range(height)]
        product_tile(
            dot,
            vectors,
            [(source, result + panel * width) for source, result in own],
            Stretch(numbers, size, headers, start),
            None if shallow else start > 0,
            # Only the shapes that run at the arithmetic peak repay the time to compile them unrolled.
            1 if height < most_rows - 2 else 2 if shallow or spare else 4,
            fetch_ahead(row - block, height) if span == 1 and not shallow else None,
        )

    row_block = maximum(integer(_ROW_BLOCK_BYTES // itemsize // most_rows) // depth, 4) * most_rows
    for block, block_rows in even_pieces(0, count, row_block):
        for position, span_ in even_pieces(0, panel_count, most_span):
            # Going down on alternate calls uses first what the last call left in the cache.
            panel = select(descending > 0, panel_count - position - span_, position)
            for start in [integer(0)] if shallow else loop(0, depth, DEPTH_BLOCK):
                size = depth if shallow else minimum(depth - start, DEPTH_BLOCK)
                for row, height_ in even_pieces(block, block + block_rows, most_rows):
                    for shape in cases(_shape(height_, span_), shapes):
                        multiply_tile(row, panel, *shapes[shape], start, size)
