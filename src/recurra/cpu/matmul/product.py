"""The panel product: result[row] (+)= the sum over k of left[row][k] * panel[k].

`product_tile` is all of its arithmetic. Kernels differ in where they find their rows, and each k.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from recurra.cpu.matmul.ahead import Ahead
from recurra.cpu.matmul.panels import DEPTH_BLOCK, header_rows
from recurra.cpu.matmul.tile import Sums, paced_prefetch, tile, tile_rows
from recurra.jit.compiler import Signature
from recurra.jit.control import Variable, cases, loop, repeat_while, when
from recurra.jit.dots import Dot
from recurra.jit.targets import Target
from recurra.jit.values import (
    F32,
    FLOATS,
    I8,
    I32,
    I64,
    Index,
    Pointer,
    Value,
    constant,
    fma,
    integer,
    maximum,
    minimum,
    select,
    select_pointer,
    target,
)


def even_pieces(start: Index, stop: Value, most: Index) -> Iterator[tuple[Value, Value]]:
    """(first, size) of pieces up to `most`. The last two share what is left, so that none is tiny."""
    position = Variable(start)
    with repeat_while(lambda: position.get() < stop):
        first = position.get()
        left = stop - first
        size = select(left > most, minimum((left + 1) // 2, most), left)
        yield first, size
        position.set(first + size)


class Stretch(NamedTuple):
    """`steps` along the depth of some panels. Those of integers, and those with a bias, have headers."""

    numbers: Sequence[Pointer]
    steps: Value
    headers: Sequence[Pointer] = ()
    start: Index = 0  # the steps before it, in each row and panel
    places: Callable[[Value], tuple[Value, Value]] | None = None  # of step k, in a row and in a panel


def product_tile(
    dot: Dot, vectors: int, rows: Sequence[tuple[Pointer, Pointer]], stretch: Stretch, adds: Value | None,
    unroll: int, ahead: Callable[[Value], None] | None, is_lanewise: bool = False,
) -> None:  # fmt: skip
    """Multiply `rows`, which are (left, result) pairs. Just before a row of integers lies its scale.

    Where `adds` holds, the sums join the results; otherwise they join the headers' biases.
    If `is_lanewise`, each column has a left operand of its own.
    """
    lanes, element = target().lanes(dot.sum_size), FLOATS[dot.sum_size]
    width = lanes * vectors
    columns = [(panel, v * lanes) for panel in range(len(stretch.numbers)) for v in range(vectors)]
    headers = [stretch.headers[p].cast(element) + column for p, column in columns if stretch.headers]
    places = functools.cache(stretch.places or (lambda k: (k, k * width)))
    starts = [left + stretch.start for left, _ in rows]
    starts_with_bias = bool(headers) and adds is None and not dot.is_integer

    def initial(index: int) -> Value:
        if dot.offset:
            first_sums = (headers[index].cast(I32) + 2 * width).load(lanes)
            return select(integer(stretch.start) > 0, 0, first_sums)
        return headers[index].load(lanes) if starts_with_bias else constant(0, dot.sums, lanes)

    def store(sums: Sums, earlier: Callable[[Pointer, int], Pointer] | None) -> None:
        for (left, result), totals in zip(rows, sums, strict=True):
            scale = left.cast(F32)[-1] if dot.is_integer else None
            for index, ((panel, column), total) in enumerate(zip(columns, totals, strict=True)):
                home = result + (panel * width + column)
                if earlier and scale is not None:
                    total = total.signed_to(F32) * (headers[index] + width).load(lanes)
                    total = fma(total, scale, earlier(home, index).load(lanes))
                elif earlier:  # last, so that a long sum's rounding error grows by pieces
                    total += earlier(home, index).load(lanes)
                home.store(total)

    def finish(sums: Sums) -> None:
        if adds is None:
            store(sums, None if starts_with_bias else lambda _, index: headers[index])
        elif headers:
            store(sums, lambda home, index: select_pointer(adds, home, headers[index]))
        else:
            with when(adds):
                store(sums, lambda home, _: home)
            with when(~adds):
                store(sums, None)

    def left(row: int, k: Value) -> Value:
        start, place = starts[row], places(k)[0]
        return (start + place).load(lanes) if is_lanewise else dot.load_left(start, place)

    def right(index: int, k: Value) -> Value:
        panel, column = columns[index]
        return dot.load_right(stretch.numbers[panel], places(k)[1] + column, lanes)

    firsts = [*map(initial, range(len(columns)))]
    tile([firsts] * len(rows), stretch.steps, left, right, finish, unroll, ahead, dot.step)


_Row: TypeAlias = Callable[[Value, int], tuple[Pointer, Pointer]]  # from a tile's first row, and one in it


class _Call:
    """What both kernels take first. They fetch the bytes that the next call reads, and some of a list."""

    def __init__(self, signature: Signature, dot: Dot, vectors: int) -> None:
        self.dot, self.vectors, element = dot, vectors, FLOATS[dot.sum_size]
        self.rows, self.depth, self.adds = signature.integer(), signature.integer(), signature.integer() > 0
        self.left, self.panel, self.result = (signature.pointer(element) for _ in range(3))
        self.width = target().lanes(dot.sum_size) * vectors
        following, size = signature.pointer(I8), signature.integer()
        self._ahead = Ahead(signature.pointer(I64))
        step_bytes = self.width * dot.group * dot.right_size
        self._fetch = paced_prefetch(
            following, size, maximum(self.rows, 1), maximum(self.depth, 1), step_bytes
        )

    def multiply(
        self, row_at: _Row, most: int, stretch: Stretch, adds: Value, unroll: int, is_lanewise: bool = False
    ) -> None:
        for row, size in even_pieces(0, self.rows, most):
            self._ahead.fetch_for(size)
            for height in cases(size, range(1, most + 1)):
                fetch = self._fetch(row, height) if self.vectors > 1 else None
                product_tile(
                    self.dot, self.vectors, [row_at(row, r) for r in range(height)], stretch, adds,
                    unroll if height >= most - 2 else 1, fetch, is_lanewise,
                )  # fmt: skip


def strided_product(signature: Signature, dot: Dot, vectors: int, left_stride: int) -> None:
    """Rows are evenly spaced. With their stride known, the left ones need only one address register."""
    call = _Call(signature, dot, vectors)
    result_stride = signature.integer()

    def row_at(first: Value, row: int) -> tuple[Pointer, Pointer]:
        return call.left + first * left_stride + row * left_stride, call.result + (
            first + row
        ) * result_stride

    stretch = Stretch([call.panel], call.depth)
    if dot.is_integer:
        stretch = Stretch([call.panel + header_rows(dot) * call.width], call.depth, [call.panel])
    most = tile_rows(target(), vectors, dot.spare_registers(target()))
    call.multiply(row_at, most, stretch, call.adds, 1 if dot.is_integer else 4)  # unrolled, integers spill


def indexed_rows(host: Target, vectors: int) -> int:
    """In a tile. Each takes an address register, as do the tables and the prefetching."""
    return min(tile_rows(host, vectors), 6 if vectors > 1 else 8)


def indexed_product(signature: Signature, dot: Dot, vectors: int, is_lanewise: bool) -> None:
    """Tables of pairs give the offsets of each row (left, result), and of each step (left, panel)."""
    call = _Call(signature, dot, vectors)
    rows, steps = signature.pointer(I64), signature.pointer(I64)

    def row_at(first: Value, row: int) -> tuple[Pointer, Pointer]:
        entry = rows + 2 * first + 2 * row
        return call.left + entry[0], call.result + entry[1]

    def from_step(start: Value) -> Stretch:
        table, count = steps + 2 * start, minimum(call.depth - start, DEPTH_BLOCK)
        return Stretch([call.panel], count, places=lambda k: (table[2 * k], table[2 * k + 1]))

    for start in loop(0, maximum(call.depth, 1), DEPTH_BLOCK):
        adds = call.adds | (start > 0)
        call.multiply(row_at, indexed_rows(target(), vectors), from_step(start), adds, 1, is_lanewise)
