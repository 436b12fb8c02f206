"""Fetching images while the products run, a few cache lines at a time so that nothing waits for them."""

from recurra.jit.control import Variable, loop
from recurra.jit.system import prefetch
from recurra.jit.values import I8, Index, Pointer, Value, minimum, size_of
from recurra.operators.oldconv.strips import Images, Place
from recurra.runtime.memory import LINE

_PIECE = 4 * LINE  # bytes


class Ahead:
    """A list of pieces of images. It takes no more than `capacity`."""

    def __init__(self, table: Pointer, capacity: Value) -> None:
        self._table, self._capacity = table, capacity
        self._count, self._done, self._pace = Variable(0), Variable(0), Variable(0)

    def clear(self) -> None:
        self._count.set(0)
        self._done.set(0)

    def add(self, images: Images, place: Place, rows: Index) -> None:
        size = place.pixels * (images.channels if images.channels_last else 1) * size_of(images.start.element)
        for channel in [0] if images.channels_last else loop(place.channels):
            for row in loop(rows):
                start, count = (
                    (images.start + images.offset(place, channel, row, 0)).cast(I8),
                    self._count.get(),
                )
                pieces = minimum((size + (_PIECE - 1)) // _PIECE, self._capacity - count)
                for piece in loop(pieces):
                    self._table[count + piece] = start + piece * _PIECE
                self._count.set(count + pieces)

    def spread(self, turns: Value) -> None:
        self._pace.set((self._count.get() + turns - 1) // turns)

    def fetch_some(self) -> None:
        end = minimum(self._done.get() + self._pace.get(), self._count.get())
        for index in loop(self._done.get(), end):
            for offset in range(0, _PIECE, LINE):
                prefetch(self._table.pointer_at(index, I8) + offset)
        self._done.set(end)
