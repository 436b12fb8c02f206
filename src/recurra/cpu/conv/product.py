"""Evenly spaced rows times one panel. It is a kernel of its own so that every convolution shares it."""

from itertools import chain

from recurra.cpu.multiply import even_pieces
from recurra.cpu.tile import Sums, paced_prefetch, tile, tile_rows
from recurra.jit.compiler import Signature
from recurra.jit.control import cases, when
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

        def finish(sums: Sums) -> None:
            pairs = list(zip(chain(*homes), chain(*sums), strict=True))
            with when(adds > 0):  # last, so that a long sum's rounding error grows by pieces
                for home, total in pairs:
                    home.store(home.load(lanes) + total)
            with when(adds <= 0):
                for home, total in pairs:
                    home.store(total)

        tile(
            [[constant(0, element, lanes)] * vectors] * height,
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
