"""Packing a matrix as integers, for a snapshot. It happens once, so NumPy does it."""

import numpy as np

from recurra.cpu.matmul.narrowing import WIDEST_SPREAD, exact_panels, extra_places
from recurra.cpu.matmul.panels import Panels
from recurra.cpu.matmul.rounding import LONGEST, largest_integer
from recurra.jit.dots import Dot
from recurra.runtime.memory import Array

_SCALE_MASK = np.uint32(0xFFFFFF00)  # with 16 bits in a scale, every scaled int8 is exactly a float32


def to_int8(matrix: Array) -> tuple[Array, Array]:
    """Each row as integers, and its scale. Their product quantises to the same again."""
    matrix = matrix.astype(np.float32, copy=False)
    scales = (np.abs(matrix).max(axis=1) / np.float32(127)).view(np.uint32) & _SCALE_MASK
    scales = np.where(scales.view(np.float32) < 1e-30, np.float32(0), scales.view(np.float32))
    exact = _divided(matrix, scales).clip(-127, 127)
    integers = np.rint(exact)
    # The closest calls go the other way until a row's errors cancel, or inputs with a mean would add them up.
    for row, errors in zip(integers, exact - integers, strict=True):
        if excess := round(float(errors.sum())):
            row[np.argpartition(-excess * errors, abs(excess) - 1)[: abs(excess)]] += np.sign(excess)
    return integers.astype(np.int8), scales


def _divided(matrix: Array, scales: Array) -> Array:
    return matrix / np.where(scales, scales, np.inf)[:, None]


def int16_scales(rows: Array) -> Array:
    """For each row along the last axis, the finest scale at which no product with it can overflow."""
    return np.maximum(np.linalg.norm(rows, axis=-1) / LONGEST, abs(rows).max(-1) / largest_integer("int16"))


def _to_int16(matrix: Array) -> tuple[Array, Array, Array]:
    """Also the balance: each input's usual weight, by which rows are multiplied and the matrix divided.

    Inputs of very different sizes then still get the precision that their contributions need.
    """
    balance = np.sqrt(np.square(matrix, dtype=np.float64).mean(axis=0)).astype(np.float32)
    even = matrix / np.where(balance, balance, 1)
    scales = int16_scales(even)
    return np.rint(_divided(even, scales)).astype(np.int16), scales, balance


def _panels(dot: Dot, width: int, headers: list[Array], matrix: Array) -> Array:
    count, padding = len(matrix) // width, -matrix.shape[1] % dot.group
    groups = np.pad(matrix, ((0, 0), (0, padding))).reshape(count, width, -1, dot.group)
    parts = [np.ascontiguousarray(each).reshape(count, -1) for each in (*headers, groups.swapaxes(1, 2))]
    return np.concatenate([each.view(np.uint8) for each in parts], axis=1).ravel()


def integer_panels(dot: Dot, width: int, integers: Array, scales: Array, bias: Array) -> Array:
    """The bytes of whole panels, from a row of `integers` and float32 numbers for each of their columns."""
    first_sums = -dot.offset * integers.sum(axis=1, dtype=np.int32)
    return _panels(dot, width, [bias, scales, first_sums], integers)


def pack_integers(
    panels: Panels, heads: int, matrix: Array, bias: Array, packed: Array, stays_exact: bool = False
) -> None:
    """`matrix` and `bias` are float32, with a row for each of the panels' columns. `packed` is bytes.

    If an int8 matrix `stays_exact`, every row takes its float32 copy.
    """

    def put(place: int, values: Array) -> None:
        packed[place : place + values.nbytes] = values.view(np.uint8)

    if panels.dot.right == "int8":
        (integers, scales), balance = (
            to_int8(matrix),
            np.array([0 if stays_exact else WIDEST_SPREAD], np.float32),
        )
    else:
        # With a weight that is not finite, no row is small enough, and all take the float32 copy.
        with np.errstate(all="ignore"):
            integers, scales, balance = _to_int16(matrix)
    if panels.has_exact_copy:
        exact_place, balance_place, _ = extra_places(panels, heads)
        put(exact_place, _panels(exact_panels(panels).dot, panels.width, [bias], matrix))
        put(balance_place, balance)
    put(0, integer_panels(panels.dot, panels.width, integers, scales, bias))
