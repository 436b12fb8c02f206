"""Recurrent layers that are called as `recurra.RNN` is: with x, a tuple of states or None, and lengths."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from recurra.numpy.rnn import RNN
from recurra.runtime.memory import Array

Network: TypeAlias = Callable[[Array, Any, Any], tuple[Array, Any]]


class _TwoWays:
    """Two directions with different activations."""

    def __init__(self, ways: Sequence[RNN]) -> None:
        self._ways = ways

    def __call__(self, x: Array, state: Any, lengths: Any) -> tuple[Array, Any]:
        halves = [None, None] if state is None else zip(*(np.split(each, 2) for each in state), strict=True)
        results = [rnn(x, half, lengths) for rnn, half in zip(self._ways, halves, strict=True)]
        y, final = np.concatenate([y for y, _ in results], -1), np.concatenate([s for _, s in results], -3)
        return y, tuple(final) if final.ndim == 4 else final


def network_of(ways: Sequence[RNN]) -> Network:
    """For one layer, or for one in each direction."""
    return _TwoWays(ways) if len(ways) > 1 else ways[0]
