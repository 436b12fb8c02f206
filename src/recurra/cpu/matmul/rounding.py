"""Rounding rows of floats to a dot's integers. Each row has a scale of its own, which lies just before it.

int8 uses the whole range. int16 rows and columns have bounded lengths instead, so that by the
Cauchy-Schwarz inequality no sum can overflow.
"""

from collections.abc import Callable, Iterator, Sequence

from recurra.jit.control import Variable, loop, when
from recurra.jit.dots import Dot, nearest_integers
from recurra.jit.shuffles import lane_sums
from recurra.jit.values import F32, I32, Pointer, Value, constant, fma, maximum, minimum, sqrt, target

LONGEST = 46_300  # by norm; even after rounding, the product of two such lengths is below 2^31
_TINY, _HUGE = 1e-30, 3e38


def largest_integer(dtype: str) -> int:
    return 32767 if dtype == "int16" else 127


def round_rows(
    dot: Dot, load: Callable[[int, Value, Value | None], Value], depth: Value, rows: Sequence[Pointer],
    is_whole: bool = False,
) -> Value:  # fmt: skip
    """`load(row, k, count)` gives a vector of floats. If `is_whole`, the depth is a multiple of the lanes.

    Returns each row's length if it became int16, and otherwise its largest size, one in each lane.
    """
    lanes, most = target().lanes(4), largest_integer(dot.right)

    def vectors() -> Iterator[tuple[int, Value, Value]]:
        whole = depth & -lanes
        for k in loop(0, whole, lanes):
            yield from ((row, k, load(row, k, None)) for row in range(len(rows)))
        if not is_whole:
            with when(whole < depth):
                yield from ((row, whole, load(row, whole, depth - whole)) for row in range(len(rows)))

    def of_row(values: Value, row: int) -> Value:
        return values.shuffle([row] * lanes)

    peaks = [Variable(constant(0, I32, lanes)) for _ in rows]
    for row, _, values in vectors():
        peaks[row].set(maximum(peaks[row].get(), values.bits_as(I32) & 0x7FFFFFFF))  # NaN is the largest
    sizes = lane_sums([peak.get() for peak in peaks], maximum).bits_as(F32)
    scales = minimum(maximum(sizes, _TINY), _HUGE) * (1 / most)
    if dot.right == "int16":
        factors, squares = scales.like(1) / scales, [Variable(constant(0, F32, lanes)) for _ in rows]
        for row, _, values in vectors():
            values *= of_row(factors, row)
            squares[row].set(fma(values, values, squares[row].get()))
        lengths = sqrt(lane_sums([total.get() for total in squares]))
        sizes, scales = scales * lengths, scales * maximum(lengths * (1 / LONGEST), 1)
    factors = scales.like(1) / scales
    for row, k, values in vectors():
        values *= of_row(factors, row)
        # Clamping turns an infinity into a huge number, which saturates a gate as well.
        values = values if is_whole else minimum(maximum(values, -most), most)
        dot.store_left(rows[row], k, nearest_integers(values))
    for row, home in enumerate(rows):
        home.cast(F32)[-1] = scales.slice(row, 1)
    return sizes
