"""The one matrix-product tile: a block of sums held in registers."""

from collections.abc import Callable, Sequence

from recurra.jit.control import Variable, loop
from recurra.jit.system import prefetch
from recurra.jit.targets import Target
from recurra.jit.values import I8, Index, Pointer, Value, fma, integer, minimum
from recurra.runtime.memory import LINE

type Sums = list[list[Value]]  # [row][vector]

_MOST_ROWS = 8  # each row takes an address register
_BUSY_SUMS = 12


def tile_rows(target: Target, vectors: int, spare: int = 0) -> int:
    """The most rows that fit in the registers beside a row of `vectors` and one broadcast."""
    return min(_MOST_ROWS, (target.registers - spare - vectors - 1) // vectors)


def tile_vectors(target: Target, rows: int, spare: int = 0) -> int:
    """Enough vectors to keep the multipliers busy, if they fit beside `rows` broadcasts and one more."""
    return min(_BUSY_SUMS, target.registers - spare - rows - 1) // rows


def tile(
    initial: Sequence[Sequence[Value]],
    depth: Index,
    left: Callable[[int, Value], Value],
    right: Callable[[int, Value], Value],
    epilogue: Callable[[Sums], None],
    unroll: int = 4,
    ahead: Callable[[Value], None] | None = None,
    step: Callable[[Value, Value, Value], Value] = fma,
) -> None:
    """Add left(row, k) * right(vector, k) to `initial` for each k below `depth`, in order.

    Every sum has the same order whatever the tile's shape, so how rows are shared out changes no bit.
    `ahead(k)` may prefetch. `step(right, left, total)` may be a `Dot`'s, whose k counts groups of numbers.
    """
    sums = [[Variable(value) for value in row] for row in initial]
    rows, vectors = range(len(sums)), range(len(sums[0]))

    def accumulate(k: Value) -> None:
        if ahead:
            ahead(k)
        # The shorter side stays in registers while the longer one passes by.
        if len(rows) < len(vectors):
            scalars = [left(row, k) for row in rows]
            for vector in vectors:
                weights = right(vector, k)
                for row in rows:
                    sums[row][vector].set(step(weights, scalars[row], sums[row][vector].get()))
        else:
            columns = [right(vector, k) for vector in vectors]
            for row in rows:
                scalar = columns[0].like(left(row, k))
                for vector in vectors:
                    sums[row][vector].set(step(columns[vector], scalar, sums[row][vector].get()))

    unrolled = integer(depth) & -unroll
    for k in loop(0, unrolled, unroll):
        for offset in range(unroll):
            accumulate(k + offset)
    for k in loop(unrolled, depth) if unroll > 1 else ():
        accumulate(k)
    epilogue([[total.get() for total in row] for row in sums])


def paced_prefetch(
    following: Pointer, size: Value, rows: Value, depth: Value, step_bytes: int
) -> Callable[[Value, int], Callable[[Value], None]]:
    """For the tile at (row, height) of `rows`, an `ahead` that fetches its share of `size` bytes.

    The pace is even, so that memory is busy all the time, and at most `step_bytes` for each k.
    """
    fraction_bits = 8
    for_one_row = ((size << fraction_bits) + rows * depth - 1) // (rows * depth)

    def for_tile(row: Value, height: int) -> Callable[[Value], None]:
        share = following.cast(I8) + (for_one_row * row * depth >> fraction_bits)
        pace = minimum((for_one_row * height >> fraction_bits) + 1, step_bytes)

        def fetch(k: Value) -> None:
            for offset in range(0, step_bytes, LINE):
                prefetch(share + k * pace + offset)

        return fetch

    return for_tile
