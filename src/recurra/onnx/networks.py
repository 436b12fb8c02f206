"""Recurrent layers that are called as `recurra.RNN` is: with x, a tuple of states or None, and lengths."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from recurra.numpy.rnn import RNN
from recurra.numpy.stream import Stream
from recurra.runtime.memory import Array

Network: TypeAlias = Callable[[Array, Any, Any], tuple[Array, Any]]

_STREAMED_ROWS = 16  # with more, a call's own cost does not matter


class _TwoWays:
    """Two directions with different activations."""

    def __init__(self, ways: Sequence[RNN]) -> None:
        self._ways = ways

    def __call__(self, x: Array, state: Any, lengths: Any) -> tuple[Array, Any]:
        halves = [None, None] if state is None else zip(*(np.split(each, 2) for each in state), strict=True)
        results = [rnn(x, half, lengths) for rnn, half in zip(self._ways, halves, strict=True)]
        y, final = np.concatenate([y for y, _ in results], -1), np.concatenate([s for _, s in results], -3)
        return y, tuple(final) if final.ndim == 4 else final


def _streaming(rnn: RNN) -> Network:
    """A single step with given states goes through a stream, which has all its addresses bound."""
    idle: dict[int, list[Stream]] = defaultdict(list)  # by batch size; pop and append are atomic

    def call(x: Array, state: Any, lengths: Any) -> tuple[Array, Any]:
        steps, batch, _ = x.shape
        if steps != 1 or state is None or lengths is not None or not 0 < batch <= _STREAMED_ROWS:
            return rnn(x, state, lengths)
        streams = idle[batch]
        try:
            stream = streams.pop()
        except IndexError:
            stream = rnn.stream(batch)
        y, final = stream.step_from(x[0], state)
        streams.append(stream)
        return y[None], final

    return call


def network_of(ways: Sequence[RNN]) -> Network:
    """For one layer, or for one in each direction."""
    if len(ways) > 1:
        return _TwoWays(ways)
    descriptor = ways[0].descriptor
    return ways[0] if descriptor.bidirectional or descriptor.reverse else _streaming(ways[0])
