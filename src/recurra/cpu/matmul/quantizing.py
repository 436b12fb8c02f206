"""Packing a matrix as integers, for a snapshot. It happens once, so NumPy does it."""

import numpy as np

from recurra.cpu.matmul.narrowing import COLUMN_LENGTH, exact_panels, extra_places
from recurra.cpu.matmul.panels import Panels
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


def _to_int16(matrix: Array) -> tuple[Array, Array, Array]:
    """Also the balance: each input's usual weight, by which rows are multiplied and the matrix divided.

    Inputs of very different sizes then still get the precision that their contributions need.
    """
    balance = np.sqrt(np.square(matrix, dtype=np.float64).mean(axis=0)).astype(np.float32)
    even = matrix / np.where(balance, balance, 1)
    scales = np.maximum(np.linalg.norm(even, axis=1) / COLUMN_LENGTH, np.abs(even).max(axis=1) / 32767)
    return np.rint(_divided(even, scales)).astype(np.int16), scales, balance


def _panels(panels: Panels, headers: list[Array], matrix: Array) -> Array:
    group, count = panels.dot.group, len(matrix) // panels.width
    groups = np.pad(matrix, ((0, 0), (0, -panels.depth % group))).reshape(count, panels.width, -1, group)
    parts = [np.ascontiguousarray(each).reshape(count, -1) for each in (*headers, groups.swapaxes(1, 2))]
    return np.concatenate([each.view(np.uint8) for each in parts], axis=1).ravel()


def pack_integers(panels: Panels, heads: int, matrix: Array, bias: Array, packed: Array) -> None:
    """`matrix` and `bias` are float32, with a row for each of the panels' columns. `packed` is bytes."""

    def put(place: int, values: Array) -> None:
        packed[place : place + values.nbytes] = values.view(np.uint8)

    if panels.dot.right == "int8":
        integers, scales = to_int8(matrix)
    else:
        # With a weight that is not finite, no row is small enough, and all take the float32 copy.
        with np.errstate(all="ignore"):
            integers, scales, balance = _to_int16(matrix)
        exact_place, balance_place, _ = extra_places(panels, heads)
        put(exact_place, _panels(exact_panels(panels), [bias], matrix))
        put(balance_place, balance)
    first_sums = -panels.dot.offset * integers.sum(axis=1, dtype=np.int32)
    put(0, _panels(panels, [bias, scales, first_sums], integers))
