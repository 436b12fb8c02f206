"""The panel product: result[row] (+)= the sum over k of left[row][k] * panel[k].

`product_tile` is all of its arithmetic. Kernels differ in where they find their rows, and each k.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from recurra.cpu.matmul.panels import DEPTH_BLOCK, header_rows
from recurra.cpu.matmul.prefetching import PrefetchList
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


class Epilogue(NamedTuple):
    """Where `applies` holds, `finish(row, column, sum)` is stored in place of a whole sum."""

    applies: Value
    finish: Callable[[Any, int, Value], Value]


def product_tile(
    dot: Dot, vectors: int, rows: Sequence[tuple[Pointer, Pointer]], stretch: Stretch, adds: Value | None,
    unroll: int, ahead: Callable[[Value], None] | None, is_lanewise: bool = False,
    epilogue: Epilogue | None = None,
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

    def store(
        sums: Sums, earlier: Callable[[Pointer, int], Pointer] | None, last: Epilogue | None = None
    ) -> None:
        for row, ((left, result), totals) in enumerate(zip(rows, sums, strict=True)):
            scale = left.cast(F32)[-1] if dot.is_integer else None
            for index, ((panel, column), total) in enumerate(zip(columns, totals, strict=True)):
                home = result + (panel * width + column)
                if earlier and scale is not None:
                    total = total.signed_to(F32) * (headers[index] + width).load(lanes)
                    total = fma(total, scale, earlier(home, index).load(lanes))
                elif earlier:  # last, so that a long sum's rounding error grows by pieces
                    total += earlier(home, index).load(lanes)
                home.store(last.finish(row, column, total) if last else total)

    def finish(sums: Sums) -> None:
        if adds is None:
            store(sums, None if starts_with_bias else lambda _, index: headers[index])
        elif headers:
            store(sums, lambda home, index: select_pointer(adds, home, headers[index]))
        else:
            for last in [None, epilogue] if epilogue else [None]:
                is_case = integer(1) > 0 if not epilogue else epilogue.applies if last else ~epilogue.applies
                with when(is_case & adds):
                    store(sums, lambda home, _: home, last)
                with when(is_case & ~adds):
                    store(sums, None, last)

    def left(row: int, k: Value) -> Value:
        start, place = starts[row], places(k)[0]
        return (start + place).load(lanes) if is_lanewise else dot.load_left(start, place)

    def right(index: int, k: Value) -> Value:
        panel, column = columns[index]
        return dot.load_right(stretch.numbers[panel], places(k)[1] + column, lanes)

    firsts = [*map(initial, range(len(columns)))]
    tile([firsts] * len(rows), stretch.steps, left, right, finish, unroll, ahead, dot.step)


class _Call:
    """What both kernels take first. They fetch the bytes that the next call reads, and some of a list."""

    def __init__(self, signature: Signature, dot: Dot, vectors: int) -> None:
        self.dot, self.vectors, element = dot, vectors, FLOATS[dot.sum_size]
        self.rows, self.depth, self.adds = signature.integer(), signature.integer(), signature.integer() > 0
        self.left, self.panel, self.result = (signature.pointer(element) for _ in range(3))
        self.width = target().lanes(dot.sum_size) * vectors
        following, size = signature.pointer(I8), signature.integer()
        self._ahead = PrefetchList(signature.pointer(I64))
        step_bytes = self.width * dot.group * dot.right_size
        self._fetch = paced_prefetch(
            following, size, maximum(self.rows, 1), maximum(self.depth, 1), step_bytes
        )

    def tiles(self, most: int) -> Iterator[tuple[Value, int, Callable[[Value], None] | None]]:
        """(first row, rows, what to fetch at each step)."""
        for row, size in even_pieces(0, self.rows, most):
            self._ahead.fetch_for(size)
            for height in cases(size, range(1, most + 1)):
                yield row, height, self._fetch(row, height) if self.vectors > 1 else None


def strided_product(signature: Signature, dot: Dot, vectors: int, left_stride: int) -> None:
    """Rows are evenly spaced. With their stride known, the left ones need only one address register."""
    call = _Call(signature, dot, vectors)
    result_stride = signature.integer()

    stretch = Stretch([call.panel], call.depth)
    if dot.is_integer:
        stretch = Stretch([call.panel + header_rows(dot) * call.width], call.depth, [call.panel])
    most = tile_rows(target(), vectors, dot.spare_registers(target()))
    for first, height, fetch in call.tiles(most):
        left, result = call.left + first * left_stride, call.result + first * result_stride
        rows = [(left + row * left_stride, result + result_stride * row) for row in range(height)]
        unroll = 4 if height >= most - 2 and not dot.is_integer else 1  # unrolled, integer sums spill
        product_tile(dot, vectors, rows, stretch, call.adds, unroll, fetch)


def indexed_rows(host: Target, vectors: int) -> int:
    """In a tile. Each takes an address register, as do the tables and the prefetching."""
    return min(tile_rows(host, vectors), 6 if vectors > 1 else 8)


def indexed_product(
    signature: Signature, dot: Dot, vectors: int, is_lanewise: bool, epilogue: Epilogue | None = None
) -> None:
    """Tables of pairs give the offsets of each row (left, result), and of each step (left, panel).

    An epilogue knows a row by the offset of its result.
    """
    call = _Call(signature, dot, vectors)
    rows, steps = signature.pointer(I64), signature.pointer(I64)

    def multiply(start: Value, entries: Pointer, height: int, fetch: Callable[[Value], None] | None) -> None:
        table, count = steps + 2 * start, minimum(call.depth - start, DEPTH_BLOCK)
        stretch = Stretch([call.panel], count, places=lambda k: (table[2 * k], table[2 * k + 1]))
        results = [entries[2 * row + 1] for row in range(height)]
        own = [(call.left + entries[2 * row], call.result + results[row]) for row in range(height)]
        last = None
        if epilogue:
            is_whole = epilogue.applies & (start + count).equals(call.depth)
            last = Epilogue(is_whole, lambda row, column, total: epilogue.finish(results[row], column, total))
        product_tile(dot, vectors, own, stretch, call.adds | (start > 0), 1, fetch, is_lanewise, last)

    for start in loop(0, maximum(call.depth, 1), DEPTH_BLOCK):
        for first, height, fetch in call.tiles(indexed_rows(target(), vectors)):
            multiply(start, rows + 2 * first, height, fetch)
