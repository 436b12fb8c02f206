"""A stage's elementwise work, over a range of rows and units.

Activations are long chains of dependent instructions, so each piece of work is a few vectors wide:
a block of units, or the leftover units of several rows side by side.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from recurra.cells.graph import Node, in_order
from recurra.cpu.expressions import evaluate
from recurra.cpu.rnn.layout import block_units
from recurra.jit.control import Variable, loop, when
from recurra.jit.shuffles import concatenate, lane_sums
from recurra.jit.values import FLOATS, Index, Pointer, Value, constant, minimum, target

_MOST_BUNDLED = 4  # rows


class Segment(NamedTuple):
    """One block of one row: `units` units from a head's `unit`-th."""

    row: Value
    head: Index
    unit: Index
    units: int

    @property
    def lanes(self) -> int:
        return 1 << (self.units - 1).bit_length()


type Access = Callable[[Segment], Pointer]


def epilogue(
    reads: Mapping[Node, Access],
    writes: Sequence[tuple[Node, Access]],
    rows: tuple[Value, Value],
    head: Index,
    units: tuple[Value, Value],
    width: int,
    itemsize: int,
) -> None:
    """`width` is one head's."""

    def piece(*segments: Segment) -> None:
        starts = [sum(segment.lanes for segment in segments[:index]) for index in range(len(segments) + 1)]
        lanes = max(1 << (starts[-1] - 1).bit_length(), 16 // itemsize)

        def read(node: Node) -> Value | None:
            if node not in reads:
                return None
            if node.width == 1:
                scalars = [reads[node](Segment(each.row, 0, 0, 1)).load() for each in segments]
                parts = [scalar.broadcast(each.lanes) for scalar, each in zip(scalars, segments, strict=True)]
                return concatenate(parts).slice(0, lanes)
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
                piece(Segment(row, head, unit, block))
        return

    # Leftover units go with those of other rows, or failing that, with their own row's last block.
    bundle = min(_MOST_BUNDLED, block >> (tail - 1).bit_length())
    bundled_end = end_row - (end_row - first_row) % bundle
    has_tail = end.equals(width) & (first < end)
    for row in loop(*rows) if whole else ():
        merges = has_tail & (row >= bundled_end) & (first < whole)
        for unit in loop(first, minimum(end, whole) - merges.to(row.element) * block, block):
            piece(Segment(row, head, unit, block))
        if bundle > 1:
            with when(merges):
                piece(Segment(row, head, whole - block, block), Segment(row, head, whole, tail))
    with when(has_tail):
        for row in loop(first_row, bundled_end, bundle):
            piece(*(Segment(row + offset, head, whole, tail) for offset in range(bundle)))
        if bundle > 1:
            with when(first >= whole):
                for row in loop(bundled_end, end_row):
                    piece(Segment(row, head, whole, tail))


def sweep(
    reads: Mapping[Node, Access],
    writes: Sequence[tuple[Node, Access]],
    rows: tuple[Value, Value],
    heads: int,
    width: int,
    itemsize: int,
) -> None:
    """An epilogue over whole rows, which can write their means."""
    element, block = FLOATS[itemsize], block_units(target(), itemsize)
    roots = [node.args[0] if node.op == "mean" else node for node, _ in writes]
    needed = in_order(roots, stop_at=lambda node: node in reads or node.width == 1)
    uniform = [node for node in needed if node.width == 1]

    def sweep_row(row: Value) -> None:
        whole = Segment(row, 0, 0, 1)
        scalars = evaluate(uniform, lambda n: reads[n](whole).load() if n in reads else None, element, 0)
        known = {node: scalar.broadcast(block) for node, scalar in zip(uniform, scalars, strict=True)}
        totals = {node: Variable(constant(0, element, block)) for node, _ in writes if node.op == "mean"}

        def piece(at: Segment) -> None:
            lanes = max(at.lanes, 16 // itemsize)

            def read(node: Node) -> Value | None:
                if node in known:
                    return known[node].slice(0, lanes)
                return reads[node](at).load(lanes, at.units) if node in reads else None

            for value, (node, access) in zip(evaluate(roots, read, element, lanes), writes, strict=True):
                if node in totals:
                    totals[node].add(value.slice(0, at.units).slice(0, block))
                else:
                    access(at).store(value.slice(0, at.units))

        for head in loop(heads):
            for unit in loop(0, width - width % block, block):
                piece(Segment(row, head, unit, block))
            if width % block:
                piece(Segment(row, head, width - width % block, width % block))
        halves = [
            (each.get().slice(0, block // 2), each.get().slice(block // 2, block // 2))
            for each in totals.values()
        ]
        if halves:
            sums = lane_sums([low + high for low, high in halves]) / (heads * width)
            for index, node in enumerate(totals):
                dict(writes)[node](whole).store(sums.slice(index, 1))

    for row in loop(*rows) if writes else ():
        sweep_row(row)
