"""Rows times a packed matrix, plus its bias.

A packed matrix is a sequence of panels. A panel is a few vectors wide: a row of biases, then one row
for each position along the depth. Rows come as a table of (input, output) pointers, so they can lie
anywhere: that is how initial states, resets and ragged batches need no copies.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

from recurra.cpu.tile import Sums, paced_prefetch, tile, tile_rows, tile_vectors
from recurra.jit import targets
from recurra.jit.compiler import Kernel, Signature, kernel
from recurra.jit.control import Variable, call, cases, loop, repeat_while
from recurra.jit.values import (
    FLOATS,
    I8,
    POINTER,
    Index,
    Pointer,
    Value,
    constant,
    integer,
    maximum,
    minimum,
    select,
    select_pointer,
    target,
)
from recurra.runtime.job import Task

_SHALLOW = 64
_NEAR_BYTES = 96 << 10
_DEPTH_BLOCK = 512  # longer sums are split, which bounds their rounding error
_ROW_BLOCK_BYTES = 192 << 10  # of inputs, which stay in the second-level cache while panels pass by
_NARROW = 16  # vectors; up to this width, padding matters more than the tile's shape


@dataclass(frozen=True)
class Panels:
    """The shape of a packed matrix."""

    depth: int
    columns: int
    itemsize: int
    lanes: int
    vectors: int  # in a panel's row

    @staticmethod
    def of(depth: int, columns: int, itemsize: int, target: targets.Target) -> "Panels":
        lanes, vectors = target.lanes(itemsize), target.panel_vectors
        needed = -(-columns // lanes)
        if needed <= _NARROW:
            vectors = min({vectors, 3, 2, min(needed, 2)}, key=lambda v: (-needed % v, v != vectors, -v))
        return Panels(depth, columns, itemsize, lanes, vectors)

    @property
    def width(self) -> int:
        return self.lanes * self.vectors

    @property
    def count(self) -> int:
        return -(-self.columns // self.width)

    @functools.cached_property
    def bytes(self) -> int:
        return self.count * (self.depth + 1) * self.width * self.itemsize

    @property
    def is_shallow(self) -> bool:
        """Too small for prefetching and blocking to pay."""
        return self.depth <= _SHALLOW or (self.depth <= _DEPTH_BLOCK and self.bytes <= _NEAR_BYTES)

    def multiplier(self) -> Kernel:
        return kernel(multiply, self.itemsize, self.vectors, self.is_shallow)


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
    matrix = [task.pointer(f"{name}.{part}", I8) for part in ("weights", "bias", "order")]
    call(task.pointer(f"{name}.multiply", I8), rows.table, count, *panels, depth, descending, *matrix)


def even_pieces(start: Index, stop: Value, most: Index) -> Iterator[tuple[Value, Value]]:
    """(first, size) of pieces up to `most`. The last two share what is left, so that none is tiny."""
    position = Variable(start)
    with repeat_while(lambda: position.get() < stop):
        first = position.get()
        left = stop - first
        size = select(left > most, minimum((left + 1) // 2, most), left)
        yield first, size
        position.set(first + size)


def multiply(signature: Signature, itemsize: int, vectors: int, shallow: bool) -> None:
    """Each row's results start at its output pointer, with the first panel's; whole panels are written."""
    element = FLOATS[itemsize]
    rows, count = Rows(signature.pointer(POINTER)), signature.integer()
    first_panel, end_panel, depth, descending = (signature.integer() for _ in range(4))
    matrix = signature.pointer(element)
    lanes = target().lanes(itemsize)
    width = lanes * vectors
    panel_size = (depth + 1) * width
    panel_count = end_panel - first_panel

    # A few rows make up for their number by taking several panels at once.
    most_rows = tile_rows(target(), vectors)
    spans = {height: max(1, tile_vectors(target(), height) // vectors) for height in range(1, most_rows + 1)}
    if vectors == 1:  # only a matrix of one panel is this narrow
        spans = dict.fromkeys(spans, 1)
    most_span = integer(1)
    for height, span in spans.items():
        most_span = select(count.equals(height), span, most_span)
    shapes = [height * 16 + span for height, most in spans.items() for span in range(1, most + 1)]

    def multiply_tile(row: Value, height: int, panel: Value, span: int, start: Value, size: Value) -> None:
        sources = [rows.source(row + r, itemsize) + start for r in range(height)]
        biases = matrix + (first_panel + panel) * panel_size
        weights = [biases + p * panel_size + (start + 1) * width for p in range(span)]
        columns = [(p, v * lanes) for p in range(span) for v in range(vectors)]

        def finish(sums: Sums) -> None:
            for r in range(height):
                result = rows.result(row + r, itemsize) + panel * width
                for (p, column), total in zip(columns, sums[r], strict=True):
                    home, bias = result + (p * width + column), biases + p * panel_size + column
                    home.store(
                        total if shallow else total + select_pointer(start > 0, home, bias).load(lanes)
                    )

        next_panel = biases + select(descending > 0, 0 - panel_size, panel_size)
        following = select_pointer(start + size < depth, weights[0] + size * width, next_panel)
        fetch_ahead = paced_prefetch(following, size * (width * itemsize), block_rows, size, width * itemsize)
        initial = [
            (biases + p * panel_size + column).load(lanes) if shallow else constant(0, element, lanes)
            for p, column in columns
        ]
        tile(
            [initial] * height,
            size,
            lambda r, k: sources[r][k],
            lambda v, k: (weights[columns[v][0]] + k * width + columns[v][1]).load(lanes),
            finish,
            # Only the shapes that run at the arithmetic peak repay the time to compile them unrolled.
            1 if height < most_rows - 2 else 2 if shallow else 4,
            fetch_ahead(row - block, height) if span == 1 and not shallow else None,
        )

    row_block = maximum(integer(_ROW_BLOCK_BYTES // itemsize // most_rows) // depth, 4) * most_rows
    for block, block_rows in even_pieces(0, count, row_block):
        for position, span_ in even_pieces(0, panel_count, most_span):
            # Going down on alternate calls uses first what the last call left in the cache.
            panel = select(descending > 0, panel_count - position - span_, position)
            for start in [integer(0)] if shallow else loop(0, depth, _DEPTH_BLOCK):
                size = depth if shallow else minimum(depth - start, _DEPTH_BLOCK)
                for row, height_ in even_pieces(block, block + block_rows, most_rows):
                    for shape in cases(height_ * 16 + span_, shapes):
                        multiply_tile(row, shape // 16, panel, shape % 16, start, size)
