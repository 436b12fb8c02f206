"""Dropout on its own."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from recurra.cpu import dropout as kernels
from recurra.cpu.tokens import Tokens
from recurra.descriptors.dropout import Draw, DropoutDescriptor
from recurra.operators import arrays
from recurra.runtime import machine
from recurra.runtime.call import PreparedCall
from recurra.runtime.memory import Array, address
from recurra.runtime.recording import Recording

_WIDTH = 4096  # an array counts as one sequence, with this many of its values at each step


@functools.lru_cache(256)
def _prepared(size: int, rows: int, width: int, mask: int, dtype: str, threads: int) -> PreparedCall:
    recording, nbytes = Recording(threads), size * np.dtype(dtype).itemsize
    source, result = (Tokens(recording.slot(name, nbytes, name == "y"), width, dtype) for name in "xy")
    draw, (count, rest) = recording.slot("draw", 8 * kernels.DRAW_WORDS), divmod(size, width)
    for tokens, units in ((range(count), width), (range(count, count + 1), rest)):
        if tokens and units:
            kernels.drop(recording, result, source, tokens, units, draw=draw, mask=mask, rows=rows)
    return PreparedCall(recording)


def _masked(x: Array, draw: Draw | None, rows: int = 1, width: int = _WIDTH, mask: int = 0) -> Array:
    if draw is None:
        return x.copy()
    given = np.ascontiguousarray(x), np.empty(x.shape, x.dtype), kernels.table({"": draw}, x.itemsize)
    _prepared(x.size, rows, width, mask, x.dtype.name, machine.get_num_threads()).run(*map(address, given))
    return given[1]


def stack_mask(draw: Draw, mask: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """The factors of a draw's `mask`-th mask, for a [steps, rows, width] array."""
    return _masked(np.ones(shape, dtype), draw, shape[1], shape[2], mask)


def dropout(x: Any, descriptor: DropoutDescriptor) -> tuple[Array, Callable[[Any], Array]]:
    """`x` with values dropped, and the function that takes its gradient back through the same mask.

    The result is float64 if `x` is, and otherwise float32. Using the descriptor advances its state.

    >>> y, backward = dropout([1.0] * 8, DropoutDescriptor(0.5, seed=1))
    >>> bool((y == backward([1.0] * 8)).all()), sorted(set(y.tolist()))
    (True, [0.0, 2.0])
    """
    if not isinstance(descriptor, DropoutDescriptor):
        raise TypeError(f"descriptor has type {type(descriptor).__name__}; expected a DropoutDescriptor")
    x = arrays.floats("x", x)
    dtype, shape = np.dtype(arrays.working_type(x)), x.shape
    x, draw = arrays.floats("x", x, dtype), descriptor.reserve(1)

    def backward(dy: Any) -> Array:
        return _masked(arrays.check_shape("dy", arrays.floats("dy", dy, dtype), shape), draw)

    return _masked(x, draw), backward
