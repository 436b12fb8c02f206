"""A stage's elementwise work, over a range of rows and units.

Activations are long chains of dependent instructions, so each piece of work is a few vectors wide:
a block of units, or the leftover units of several rows side by side.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from recurra.cells.graph import Node
from recurra.cpu.rnn.expressions import evaluate
from recurra.cpu.rnn.layout import block_units
from recurra.jit.control import loop, when
from recurra.jit.shuffles import concatenate
from recurra.jit.values import FLOATS, Index, Pointer, Value, minimum, target

_MOST_BUNDLED = 4  # rows


class Segment(NamedTuple):
    """One block of one row: `units` units from `unit`."""

    row: Value
    unit: Index
    units: int

    @property
    def lanes(self) -> int:
        return 1 << (self.units - 1).bit_length()


Access: TypeAlias = Callable[[Segment], Pointer]


def epilogue(
    reads: Mapping[Node, Access],
    writes: Sequence[tuple[Node, Access]],
    rows: tuple[Value, Value],
    units: tuple[Value, Value],
    width: int,
    itemsize: int,
) -> None:
    def piece(*segments: Segment) -> None:
        starts = [sum(segment.lanes for segment in segments[:index]) for index in range(len(segments) + 1)]
        lanes = max(1 << (starts[-1] - 1).bit_length(), 16 // itemsize)

        def read(node: Node) -> Value | None:
            if node not in reads:
                return None
            return concatenate([reads[node](each).load(each.lanes, each.units) for each in segments]).slice(
                0, lanes
            )

        values = evaluate([node for node, _ in writes], read, FLOATS[itemsize], lanes)
        for value, (_, access) in zip(values, writes, strict=True):
            for segment, start in zip(segments, starts, strict=False):
                access(segment).store(value.slice(start, segment.units))

    block, (first_row, end_row), (first, end) = block_units(target(), itemsize), rows, units
    whole, tail = width - width % block, width % block
    if not tail:
        for row in loop(*rows):
            for unit in loop(first, end, block):
                piece(Segment(row, unit, block))
        return

    # Leftover units go with those of other rows, or failing that, with their own row's last block.
    bundle = min(_MOST_BUNDLED, block >> (tail - 1).bit_length())
    bundled_end = end_row - (end_row - first_row) % bundle
    has_tail = end.equals(width) & (first < end)
    for row in loop(*rows) if whole else ():
        merges = has_tail & (row >= bundled_end) & (first < whole)
        for unit in loop(first, minimum(end, whole) - merges.to(row.element) * block, block):
            piece(Segment(row, unit, block))
        if bundle > 1:
            with when(merges):
                piece(Segment(row, whole - block, block), Segment(row, whole, tail))
    with when(has_tail):
        for row in loop(first_row, bundled_end, bundle):
            piece(*(Segment(row + offset, whole, tail) for offset in range(bundle)))
        if bundle > 1:
            with when(first >= whole):
                for row in loop(bundled_end, end_row):
                    piece(Segment(row, whole, tail))
