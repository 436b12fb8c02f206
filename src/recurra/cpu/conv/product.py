"""Evenly spaced rows times one panel. It is a kernel of its own so that every convolution shares it."""

from itertools import chain

from recurra.cpu.multiply import even_pieces
from recurra.cpu.tile import Sums, paced_prefetch, tile, tile_rows
from recurra.jit.compiler import Signature
from recurra.jit.control import Variable, cases, when
from recurra.jit.values import FLOATS, I8, Value, constant, target


def panel_product(signature: Signature, itemsize: int, vectors: int, transposed: bool) -> None:
    """result[row] (+)= the sum over k of left[row, k] * right[k]; if transposed, with left[k, row].

    Meanwhile it fetches the `following_bytes` that the next call will read.
    """
    element, lanes = FLOATS[itemsize], target().lanes(itemsize)
    rows, depth = signature.integer(), signature.integer()
    left, left_stride, right = signature.pointer(element), signature.integer(), signature.pointer(element)
    result, result_stride, adds = signature.pointer(element), signature.integer(), signature.integer()
    following, following_bytes = signature.pointer(I8), signature.integer()
    width, most_rows = lanes * vectors, tile_rows(target(), vectors)
    fetch = paced_prefetch(following, following_bytes, rows, depth, width * itemsize)

    def multiply_tile(row: Value, height: int) -> None:
        sources = [left + (row + r) * (1 if transposed else left_stride) for r in range(height)]
        homes = [
            [result + (row + r) * result_stride + v * lanes for v in range(vectors)] for r in range(height)
        ]
        initial = [[Variable(constant(0, element, lanes)) for _ in line] for line in homes]
        with when(adds > 0):
            for home, start in zip(chain(*homes), chain(*initial), strict=True):
                start.set(home.load(lanes))

        def finish(sums: Sums) -> None:
            for home, total in zip(chain(*homes), chain(*sums), strict=True):
                home.store(total)

        tile(
            [[start.get() for start in line] for line in initial],
            depth,
            lambda r, k: sources[r][k * left_stride if transposed else k],
            lambda v, k: (right + k * width + v * lanes).load(lanes),
            finish,
            4 if height >= most_rows - 2 else 1,
            fetch(row, height),
        )

    for row, size in even_pieces(0, rows, most_rows):
        for height in cases(size, range(1, most_rows + 1)):
            multiply_tile(row, height)
