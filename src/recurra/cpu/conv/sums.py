"""Where the weights' gradient adds up, in packed panels. Each share of the patches has its own."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from recurra.cpu.conv.geometry import Channels
from recurra.cpu.conv.patches import Blocking, Work
from recurra.cpu.conv.weights import move_all, panel_sizes
from recurra.jit.control import when
from recurra.jit.values import Pointer, Type, Value
from recurra.runtime.recording import Named, Recording, Routine


class Sums(NamedTuple):
    """`squares` has a number for each panel and `exposure` one for each task, which start as zeros."""

    channels: Channels
    blocking: Blocking
    unpack: Routine
    squares: int
    exposure: int
    address: int

    @staticmethod
    def of(
        recording: Recording, c: Channels, blocking: Blocking, unpack: Routine, squares: int, exposure: int
    ) -> "Sums":
        """If one patch is all there is, a thread needs only the panel that it is working on."""
        one_each = recording.threads * c.panel_size * c.itemsize
        size = one_each if blocking.patches == 1 else blocking.shares * c.packed_bytes
        return Sums(c, blocking, unpack, squares, exposure, recording.scratch(size))

    def arguments(self) -> Named:
        c, is_kept = self.channels, self.blocking.patches > 1
        return {
            **panel_sizes(c),
            "sums": self.address,
            "sums.thread": c.panel_size * (not is_kept),
            "sums.panel": c.panel_size * is_kept,
            "sums.share": c.groups * c.panels * c.panel_size * is_kept,
            "unpack": self.unpack if self.blocking.shares == 1 else 0,
            "shares": self.blocking.shares,
            "squares": self.squares,
            "exposure": self.exposure,
        }

    def finish(self, recording: Recording) -> None:
        if self.blocking.shares > 1:
            move_all(recording, self.channels, self.unpack, self.address, self.blocking.shares, self.squares)


@contextmanager
def panel_of_sums(work: Work, element: Type, width: int, output: Value) -> Iterator[Pointer]:
    """The sums from `output` on. A single share's go to the caller as soon as they are whole."""
    index = work.group * work.integer("panels") + output // width
    panel = work.arguments.pointer("sums", element) + index * work.integer("sums.panel")
    panel += work.thread * work.integer("sums.thread") + work.share * work.integer("sums.share")
    yield panel
    with when(work.integer("shares").equals(1) & work.left.equals(0)):
        squares = work.arguments.pointer("squares", element) + index
        work.arguments.call("unpack", panel, work.group, output, 0, work.inputs, squares)
