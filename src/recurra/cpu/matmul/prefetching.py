"""Fetching scattered memory while products run, a few cache lines for each tile so that nothing waits."""

from recurra.jit.control import loop
from recurra.jit.system import prefetch
from recurra.jit.values import I8, I64, Pointer, Value, maximum, minimum
from recurra.runtime.memory import LINE

PIECE = 4 * LINE  # bytes
_FRACTION_BITS = 12
_COUNT, _CAPACITY, _PACE, _PROGRESS, _HEADER = range(5)


def prefetch_list_bytes(capacity: int) -> int:
    return 8 * (_HEADER + capacity)


class PrefetchList:
    """A list of pieces of memory, with how far the products have got through it."""

    def __init__(self, memory: Pointer) -> None:
        self.memory = memory.cast(I64)
        self._pieces = self.memory + _HEADER

    def clear(self, capacity: Value) -> None:
        self.memory[_COUNT], self.memory[_CAPACITY], self.memory[_PROGRESS] = 0, capacity, 0

    def add(self, start: Pointer, size: Value) -> None:
        """What does not fit is left out."""
        count = self.memory[_COUNT]
        pieces = minimum((size + (PIECE - 1)) // PIECE, self.memory[_CAPACITY] - count)
        for piece in loop(pieces):
            self._pieces[count + piece] = start.cast(I8) + piece * PIECE
        self.memory[_COUNT] = count + pieces

    def spread(self, rows: Value) -> None:
        """Over the products of that many rows."""
        self.memory[_PACE] = (self.memory[_COUNT] << _FRACTION_BITS) // maximum(rows, 1) + 1

    def fetch_for(self, rows: Value) -> None:
        start = self.memory[_PROGRESS]
        self.memory[_PROGRESS] = end = start + self.memory[_PACE] * rows
        for index in loop(start >> _FRACTION_BITS, minimum(end >> _FRACTION_BITS, self.memory[_COUNT])):
            for offset in range(0, PIECE, LINE):
                prefetch(self._pieces.pointer_at(index, I8) + offset)
