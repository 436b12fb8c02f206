"""What a node gains on our kernels, and what a hand-over costs, in seconds on a core of 3 GHz."""

import math
from collections.abc import Sequence

from recurra.jit import targets
from recurra.onnx.layers import QUANTIZED
from recurra.runtime.memory import round_up

TILES = {(3, 3): (4, 2), (5, 5): (2,)}

RAGGED = 40e-6  # sorting the rows, in NumPy
NECESSARY = 1e3  # more than any hand-over costs

_CYCLE = 1 / 3e9
_WORTH_A_THREAD = 20e-6
_THEIR_SHARE_OF_PEAK, _OUR_SHARE_OF_PEAK = 0.95, 0.8
_TRANSFORM = {4: 70, 2: 80}  # for a pixel and a channel, in multiply-adds


def _multiply_add() -> float:
    return _CYCLE / (2 * targets.current().lanes(4))


def _speedup(seconds: float, threads: int) -> float:
    return max(1, min(threads, math.sqrt(seconds / _WORTH_A_THREAD)))


def hand_over(threads: int) -> float:
    """From one side to the other: half a call of ONNX Runtime, and waking the threads that slept."""
    return 6e-6 + 20e-6 * math.log2(threads)


def _call(threads: int) -> float:
    """Of a convolution."""
    return 30e-6 + hand_over(threads)


def relayout(elements: int, threads: int) -> float:
    """Between the channels last and ONNX Runtime's blocks of channels."""
    seconds = 6 * elements * _CYCLE
    return seconds / min(2, _speedup(seconds, threads))


def remaking(weights: int) -> float:
    """Making a layer from weights that have changed."""
    return 600e-6 + 10 * weights * _CYCLE


def recurrent_gain(
    operator: str, cells: int, gates: int, weights: int, steps: int, batch: int, threads: int
) -> float:
    """ONNX Runtime pays for each node, step and row. On large products it comes close, and in int8 it wins.

    `gates` and `weights` count those of all the `cells`, which are the directions of all the layers.
    """
    products = weights * steps * (batch + 2) * _multiply_add()
    if operator == QUANTIZED:
        arithmetic = 1.5 * gates * steps * batch * _CYCLE - (0.01 + 0.14 * batch / (batch + 16)) * products
    else:
        arithmetic = (0.1 / batch + (0.03 if operator == "LSTM" else 0.1)) * products
    overheads = cells * (9e-6 + steps * (0.3e-6 + 0.04e-6 * batch))
    return overheads + arithmetic / max(1, _speedup(products / steps, threads) / 2) - 8e-6


def image_gain(shape: Sequence[int], groups: int, batch: int, height: int, width: int, threads: int) -> float:
    """`shape` is that of the weights."""
    outputs, inputs, rows, columns = shape[0] // groups, *shape[1:]
    pairs = inputs * round_up(outputs, 2 * targets.current().lanes(4)) / _OUR_SHARE_OF_PEAK
    theirs = height * width * inputs * outputs * rows * columns / _THEIR_SHARE_OF_PEAK
    ours = height * width * (1.1 * pairs * rows * columns + 8 * (inputs + outputs))
    fetching = 12 * inputs * outputs * rows * columns / max(batch, 1)  # transformed weights are larger
    for side in TILES.get((rows, columns), ()):
        each = pairs * ((side + rows - 1) / side) ** 2 + _TRANSFORM[side] * (inputs + outputs) * rows / 3
        ours = min(ours, round_up(height, side) * round_up(width, side) * each + fetching)
    seconds = batch * groups * _multiply_add()
    return (theirs - ours) * seconds / _speedup(theirs * seconds, threads) - _call(threads)


def sequence_gain(
    shape: Sequence[int], groups: int, batch: int, length: int, copies: bool, threads: int
) -> float:
    """ONNX Runtime's vectors run along a sequence, so short ones leave most of their lanes idle."""
    outputs, window = shape[0] // groups, shape[1] * shape[2]
    theirs = outputs * (max(length, 12) if length > 1 else 3) / _THEIR_SHARE_OF_PEAK
    ours = (round_up(outputs, 2 * targets.current().lanes(4)) + 8) * max(length, 3) / _OUR_SHARE_OF_PEAK
    seconds = batch * groups * window * _multiply_add()
    copying = copies * (15e-6 + 1.5 * batch * length * window * _CYCLE)
    return (theirs - ours) * seconds / _speedup(theirs * seconds, threads) - copying - _call(threads)
