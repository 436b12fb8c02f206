"""`multiply` for a matrix that is not packed: short calls cannot repay the packing.

Each result is a dot product along a row of the matrix, so vectors run along the depth. Transposed,
the matrix's rows already lie as a panel's do.
"""

from recurra.cpu.matmul.multiply import Rows
from recurra.cpu.matmul.panels import Panels
from recurra.cpu.matmul.product import even_pieces
from recurra.cpu.matmul.tile import Sums, tile, tile_rows
from recurra.jit.compiler import Kernel, Signature, kernel
from recurra.jit.control import Variable, cases, loop, when, whole_or_part
from recurra.jit.shuffles import concatenate, lane_sums
from recurra.jit.storage import ITEMSIZES, stored
from recurra.jit.values import (
    FLOATS,
    I32,
    I64,
    POINTER,
    Index,
    Value,
    constant,
    fma,
    minimum,
    select,
    target,
)

_COLUMNS = 4  # of a tile of several rows
_ROWS_OF_WEIGHTS = 16  # read along together, as prefetchers like


def multiplier(panels: Panels, dtype: str, transposed: bool) -> Kernel:
    if transposed:
        return kernel(multiply_transposed, dtype, panels.vectors)
    return kernel(multiply_directly, dtype, panels.vectors, panels.depth % panels.lanes)


def multiply_directly(signature: Signature, dtype: str, vectors: int, tail: int) -> None:
    itemsize = max(4, ITEMSIZES[dtype])
    element, lanes = FLOATS[itemsize], target().lanes(itemsize)
    rows, count = Rows(signature.pointer(POINTER)), signature.integer()
    first_panel, end_panel, depth, descending = (signature.integer() for _ in range(4))
    matrix, bias = (stored(signature.pointer(element), dtype) for _ in range(2))
    order = signature.pointer(I32)
    order += first_panel * (lanes * vectors)
    columns = (end_panel - first_panel) * (lanes * vectors)

    def multiply_tile(row: Value, height: int, column: Value, width: int) -> None:
        sources = [rows.source(row + r, itemsize) for r in range(height)]
        numbers = [order[column + c].to(I64) for c in range(width)]
        weights = [matrix + number * depth for number in numbers]

        def finish(sums: Sums) -> None:
            biases = Variable(constant(0, element, width))
            with when(~bias.is_null()):
                biases.set(concatenate([(bias + number).load(1) for number in numbers]))
            for r, partial in enumerate(sums):
                if tail:
                    left, *right = (
                        (each + (depth - tail)).load(lanes, tail) for each in (sources[r], *weights)
                    )
                    partial = [fma(left, *pair) for pair in zip(right, partial, strict=True)]
                rows.result(row + r, itemsize)[column] = lane_sums(partial) + biases.get()

        tile(
            [[constant(0, element, lanes)] * width] * height,
            depth // lanes,
            lambda r, k: (sources[r] + k * lanes).load(lanes),
            lambda c, k: (weights[c] + k * lanes).load(lanes),
            finish,
            unroll=1,
        )

    step, most_rows = min(lanes, 8), max(3, tile_rows(target(), _COLUMNS))
    for position in loop(0, columns, step):
        column = select(descending > 0, columns - step - position, position)
        for row, size in even_pieces(0, count, most_rows):
            for height in cases(size, range(1, most_rows + 1)):
                width = step if height == 1 else min(step, _COLUMNS)
                for offset in loop(0, step, width):
                    multiply_tile(row, height, column + offset, width)


def multiply_transposed(signature: Signature, dtype: str, vectors: int) -> None:
    """There is no bias: in its place comes the number of columns."""
    itemsize = max(4, ITEMSIZES[dtype])
    element, lanes = FLOATS[itemsize], target().lanes(itemsize)
    rows, count = Rows(signature.pointer(POINTER)), signature.integer()
    first_panel, end_panel, depth, _ = (signature.integer() for _ in range(4))
    matrix, columns, order = (
        stored(signature.pointer(element), dtype),
        signature.integer(),
        signature.pointer(I32),
    )
    first, end = first_panel * (lanes * vectors), minimum(end_panel * (lanes * vectors), columns)

    def multiply_tile(
        row: Value, height: int, column: Value, left: Index | None, start: Value, size: Value
    ) -> None:
        sources = [rows.source(row + r, itemsize) + start for r in range(height)]
        homes = [rows.result(row + r, itemsize) + (column - first) for r in range(height)]

        def finish(sums: Sums) -> None:
            for home, totals in zip(homes, sums, strict=True):
                home[0] = concatenate(totals) + select(start > 0, home.load(lanes * vectors), 0)

        def weights(v: int, k: Value) -> Value:
            source = matrix + order[start + k].to(I64) * columns + column + v * lanes
            return source.load(lanes, None if left is None else left - v * lanes)

        tile(
            [[constant(0, element, lanes)] * vectors] * height,
            size,
            lambda r, k: sources[r][k],
            weights,
            finish,
            1,
        )

    most_rows = tile_rows(target(), vectors)
    for start, size in even_pieces(0, depth, _ROWS_OF_WEIGHTS):
        for row, some in even_pieces(0, count, most_rows):
            for height in cases(some, range(1, most_rows + 1)):
                for column in loop(first, end, lanes * vectors):
                    for left in whole_or_part(end - column, lanes * vectors):
                        multiply_tile(row, height, column, left, start, size)
