"""How a batch's steps map to tokens, the rows that kernels see.

Tokens go step by step. In a ragged batch a step has only its live rows, longest sequence first,
as in PyTorch's PackedSequence; padding is never read.
"""

import numpy as np

from recurra.runtime.memory import Array


class Batch:
    """Sequences of one length. Arrays are [steps, rows, ...], and states [layers, rows, width]."""

    offsets: Array | None = None

    def __init__(self, steps: int, rows: int) -> None:
        self.steps, self.rows, self.tokens = steps, rows, steps * rows

    def pack(self, array: Array) -> Array:
        """One contiguous row for each token."""
        return np.ascontiguousarray(array)

    def unpack(self, tokens: Array) -> Array:
        return tokens.reshape(self.steps, self.rows, *tokens.shape[1:])

    def swap_cells(self, every: Array) -> Array:
        """All states, between [steps, rows, cells, width] and [steps, cells, rows, width]."""
        return every.swapaxes(1, 2) if every.ndim == 4 else every  # packed tokens have no axis of rows

    def sort(self, state: Array) -> Array:
        return np.ascontiguousarray(state)

    def unsort(self, state: Array) -> Array:
        return state


class Packed(Batch):
    """Tokens that are already in order. `order` gives the original row of each sorted one."""

    def __init__(self, live_rows: Array, rows: int, order: Array) -> None:
        self.offsets = np.zeros(len(live_rows) + 1, np.int64)
        self.offsets[1:] = live_rows.cumsum()
        self.steps, self.rows, self.tokens = len(live_rows), rows, int(self.offsets[-1])
        self.live_rows, self.order = live_rows, order

    def times_and_rows(self) -> tuple[Array, Array]:
        """Each token's step, and its row in the original order."""
        assert self.offsets is not None
        times = np.repeat(np.arange(self.steps), self.live_rows)
        return times, self.order[np.arange(self.tokens) - self.offsets[times]]

    def unpack(self, tokens: Array) -> Array:
        return tokens

    def sort(self, state: Array) -> Array:
        return state.take(self.order, axis=1)

    def unsort(self, state: Array) -> Array:
        original = np.empty_like(state)
        original[:, self.order] = state
        return original


class Padded(Packed):
    """[steps, rows, ...] arrays in which each row has its own length."""

    def __init__(self, steps: int, lengths: Array) -> None:
        order = (-lengths).argsort(kind="stable")
        is_live = np.arange(lengths[order[0]])[:, None] < lengths[order]
        times, ranks = is_live.nonzero()
        super().__init__(np.bincount(times), len(lengths), order)
        self._padded_steps, self._places = steps, (times, order[ranks])
        self._flat = times * self.rows + self._places[1]

    def times_and_rows(self) -> tuple[Array, Array]:
        return self._places

    def pack(self, array: Array) -> Array:
        if array.flags.c_contiguous:  # the same, faster
            return array.reshape(-1, *array.shape[2:]).take(self._flat, axis=0)
        return np.ascontiguousarray(array[self._places])

    def unpack(self, tokens: Array) -> Array:
        array = np.empty((self._padded_steps, self.rows, *tokens.shape[1:]), tokens.dtype)
        array.fill(0)  # quicker than np.zeros, which asks the system for fresh pages
        array.reshape(-1, *tokens.shape[1:])[self._flat] = tokens
        return array


def batch_of(steps: int, rows: int, lengths: Array | None) -> Batch:
    """`lengths` are validated int64."""
    return (
        Batch(steps, rows)
        if lengths is None or not np.count_nonzero(lengths - steps)
        else Padded(steps, lengths)
    )
