"""Placing pieces of scratch in one workspace, so that those which are never in use together share memory."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass

from recurra.runtime.memory import round_up

_PAGE = 4096


@dataclass(slots=True)
class Lifetime:
    """`size` bytes that are in use from round `first` to round `last`. At first they are in none."""

    size: int
    first: int = 1 << 62
    last: int = -1

    def include(self, round_: int) -> None:
        self.first, self.last = min(self.first, round_), max(self.last, round_)


def place(pieces: Sequence[Lifetime], sizes: Sequence[int]) -> tuple[list[int], int]:
    """Each piece's offset, and the workspace's size, if the pieces now have these `sizes`.

    A piece takes the lowest gap, which is the warmest.
    """
    offsets, total = [0] * len(pieces), 0
    in_use: list[tuple[int, int, int]] = []  # (start, end, last round), by start
    for index in sorted(range(len(pieces)), key=lambda index: pieces[index].first):
        piece, size, start = pieces[index], sizes[index], 0
        if piece.last < 0 or not size:
            continue
        in_use = [each for each in in_use if each[2] >= piece.first]
        for other_start, other_end, _ in in_use:
            if start + size <= other_start:
                break
            # Whole pages are asked for to keep threads' memory apart, so they start on one.
            start = other_end if size % _PAGE else round_up(other_end, _PAGE)
        bisect.insort(in_use, (start, start + size, piece.last))
        offsets[index], total = start, max(total, start + size)
    return offsets, total
