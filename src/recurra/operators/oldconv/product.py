"""Evenly spaced rows times one panel. It is a kernel of its own so that every convolution shares it."""

from itertools import chain

from recurra.cpu.matmul.multiply import even_pieces
from recurra.cpu.matmul.tile import Sums, paced_prefetch, tile, tile_rows
from recurra.jit.compiler import Kernel, Signature, kernel
from recurra.jit.control import cases, when
from recurra.jit.dots import Dot
from recurra.jit.values import FLOATS, I8, I32, Value, constant, target
from recurra.operators.oldconv.method import Method


def product_kernel(method: Method, transposed: bool) -> Kernel:
    floats = f"float{8 * method.itemsize}"
    dot, stride = (method.dot, method.integer_row) if method.dot else (Dot(floats, floats), 0)
    return kernel(panel_product, dot, method.vectors, transposed, stride)


def panel_product(signature: Signature, dot: Dot, vectors: int, transposed: bool, fixed_stride: int) -> None:
    """result[row] (+)= the sum over k of left[row, k] * right[k]; if transposed, with left[k, row].

    Meanwhile it fetches the `following_bytes` that the next call will read. Integer operands
    have their steps with them, as `round_rows` and `integer_slabs` leave them, and k counts groups.
    """
    element, lanes = FLOATS[dot.sum_size], target().lanes(dot.sum_size)
    rows, depth = signature.integer(), signature.integer()
    left, left_stride, right = signature.pointer(element), signature.integer(), signature.pointer(element)
    result, result_stride, adds = signature.pointer(element), signature.integer(), signature.integer()
    following, following_bytes = signature.pointer(I8), signature.integer()
    width, row_stride = lanes * vectors, 1 if transposed else fixed_stride or left_stride
    most_rows = tile_rows(target(), vectors, dot.spare_registers(target()))
    fetch = paced_prefetch(following, following_bytes, rows, depth, width * dot.group * dot.right_size)
    numbers = right + width * (dot.is_integer + bool(dot.offset))

    def initial(vector: int) -> Value:
        compensation = right.cast(I32) + (width + vector * lanes)
        return compensation.load(lanes) if dot.offset else constant(0, dot.sums, lanes)

    def multiply_tile(row: Value, height: int) -> None:
        sources = [left + row * row_stride + row_stride * r for r in range(height)]
        homes = [
            [result + (row + r) * result_stride + v * lanes for v in range(vectors)] for r in range(height)
        ]

        def finish(sums: Sums) -> None:
            if dot.is_integer:
                steps = [(right + v * lanes).load(lanes) for v in range(vectors)]
                sums = [
                    [
                        total.signed_to(element) * step * source[depth]
                        for total, step in zip(totals, steps, strict=True)
                    ]
                    for source, totals in zip(sources, sums, strict=True)
                ]
            pairs = list(zip(chain(*homes), chain(*sums), strict=True))
            with when(adds > 0):  # last, so that a long sum's rounding error grows by pieces
                for home, total in pairs:
                    home.store(home.load(lanes) + total)
            with when(adds <= 0):
                for home, total in pairs:
                    home.store(total)

        tile(
            [[*map(initial, range(vectors))]] * height,
            depth,
            lambda r, k: dot.load_left(sources[r], k * left_stride if transposed else k),
            lambda v, k: dot.load_right(numbers, k * width + v * lanes, lanes),
            finish,
            4 if height >= most_rows - 2 and not dot.is_integer else 1,  # unrolled, integer sums spill
            fetch(row, height),
            dot.step,
        )

    for row, size in even_pieces(0, rows, most_rows):
        for height in cases(size, range(1, most_rows + 1)):
            multiply_tile(row, height)
