"""Kernels for any width: a phase goes block by block, and leaves its values in scratch memory.

No program waits for another. Between two phases there is either the end of a launch, or a barrier in a
program that has all that the second reads. Scratch has a half for each parity of the step, so no phase
overwrites what it reads.
"""

from collections.abc import Sequence
from typing import NamedTuple

from recurra.cells.graph import Node
from recurra.gpu.phases import Phase, Phases
from recurra.gpu.plan import Launch, Plan
from recurra.gpu.scan import CARRIED, OPERANDS, ROWS, Operand, Scan, padded, terms
from recurra.gpu.source import Kernel, Source, type_name
from recurra.gpu.tile import Tile, Units, begin, pointers, program

_TERMS = 4  # in one loop over the depth; each has blocks in shared memory
_ROW_BLOCK = 1024  # values in a block of whole rows, if a row has fewer
_SIZES = ("first", "steps", "rows")  # in the table, ahead of the arrays' addresses


class _Blocks(NamedTuple):
    rows: int
    units: int
    depth: int
    warps: int


def _block(first: str, count: int, axes: str = "None, :") -> str:
    return f"{first} + tl.arange(0, {count}).to(tl.int64)[{axes}]"


class _Emitter:
    def __init__(self, scan: Scan, rows: int, warps: int) -> None:
        self.scan, self.phases = scan, Phases(scan)
        self.arrays = scan.step_arrays + self.phases.scratch
        depth = (
            16 if scan.is_exact else 128 // scan.dtype.itemsize // (1 if (rows, warps) == (ROWS, 4) else 2)
        )
        self.blocks = _Blocks(rows, 8 * warps, depth, warps)

    def rows(self, phase: Phase) -> int:
        whole = min(ROWS, max(1, _ROW_BLOCK // padded(self.scan.hidden)))
        return self.blocks.rows if phase.width else whole

    def parts(self, phase: Phase) -> int:
        """Of each head's units."""
        return -(-phase.width // self.scan.heads // self.blocks.units) if phase.width else 1

    def heads(self, phase: Phase) -> int:
        return self.scan.heads if phase.width else 1

    def emit(self, source: Source, phase: Phase, step: str, first_row: str, part: str) -> None:
        scan, phases, parts = self.scan, self.phases, self.parts(phase)
        head = source.let(f"{part} // {parts}")
        row = _block(first_row, self.rows(phase), ":, None")
        tile = Tile(source, scan, self.arrays, row, head, self.heads(phase))
        if phase.width:
            first_unit = f"{part} % {parts} * {self.blocks.units}"
            tile.units = {phase.width: tile.span(phase.width, _block(first_unit, self.blocks.units))}
        else:
            tile.units = {width: tile.span(width, _block("0", padded(width))) for width in scan.widths}
        tile.go_to(step)
        fetched = tile.fetch(phase.nodes)  # these arrive while the products run
        self.multiply(tile, phase.products)
        tile.take(fetched)
        tile.values |= {
            node: tile.load(CARRIED, phases.kept_column[node], node.width) for node in phase.loads
        }

        for node, place in phase.results:
            if place.kind == "token":
                tile.record(str(place.name), place.column, node)
            else:
                index = int(place.name)
                tile.store(
                    CARRIED, scan.state_columns[index], node.width, tile.next_state(index), f"{step} + 1"
                )
        for node in phase.keeps:
            tile.store(CARRIED, phases.kept_column[node], node.width, tile.evaluate(node))
        for node in phase.operands:
            tile.store(OPERANDS, phases.operand_column[node], node.width, tile.evaluate(node))

    def operand(self, tile: Tile, node: Node, depth: Units) -> str:
        if node.op == "state":
            loaded = tile.load_as_stored(CARRIED, self.scan.state_columns[node.data], depth)
        else:
            loaded = tile.load_as_stored(OPERANDS, self.phases.operand_column[node], depth)
        return tile.factor(loaded)

    def multiply(self, tile: Tile, products: Sequence[Node]) -> None:
        zeros = f"tl.full({self.blocks.rows, self.blocks.units}, 0.0, tl.float32)"
        sums = {product: tile.source.let(zeros) for product in products}
        every = [term for product in products for term in terms(product)]
        for width in sorted({term.operand.width for term in every}):
            alike = [term for term in every if term.operand.width == width]
            for group in (alike[start : start + _TERMS] for start in range(0, len(alike), _TERMS)):
                with tile.source.loop(f"range(0, {width // tile.heads}, {self.blocks.depth})") as first:
                    depth, down = (
                        tile.span(width, _block(first, self.blocks.depth, axes))
                        for axes in ("None, :", ":, None")
                    )
                    rows = {n: self.operand(tile, n, depth) for n in dict.fromkeys(t.operand for t in group)}
                    for term in group:
                        total, matrix = (
                            sums[term.result],
                            tile.matrix(term, tile.units[term.result.width], down),
                        )
                        tile.source.line(f"{total} = {tile.dot(rows[term.operand], matrix, total)}")
        tile.values |= {product: tile.with_bias(product, sums[product]) for product in products}


def streamed(scan: Scan) -> Plan:
    """One launch for the sequence. A program has a tile of rows, and reads the weights again at each step."""
    emitter = _Emitter(scan, ROWS, 8)
    source = begin("streamed", emitter.arrays)
    programs = 1 if scan.has_means else scan.heads  # a mean joins the heads
    with source.loop("tl.range(0, step_count, num_stages=1)") as step:  # no load may pass a barrier
        for phase in emitter.phases.all:
            parts = emitter.parts(phase) * emitter.heads(phase) // programs
            with (
                source.loop(f"range(0, {ROWS}, {emitter.rows(phase)})") as row,
                source.loop(f"range({parts})") as part,
            ):
                own = source.let(f"{program(1)} * {parts} + {part}")
                emitter.emit(source, phase, step, f"{program(0)} * {ROWS} + {row}", own)
            source.line("tl.debug_barrier()")
    return Plan("streamed", emitter.phases.scratch, (Launch(source.finish(8), ROWS, programs),))


def _fill_table(arrays: Sequence[Operand]) -> Kernel:
    source = Source("fill_table", ["table", *pointers(arrays)], _SIZES)
    for index, name in enumerate([*_SIZES, *pointers(arrays)]):
        source.line(f"tl.store(table + {index}, {name}.to(tl.int64))")
    return source.finish(1)


def _from_table(arrays: Sequence[Operand]) -> Source:
    source = Source("stepped", ["table"], ["offset"])
    for index, name in enumerate(_SIZES):
        source.line(f"{name} = tl.load(table + {index})")
    for index, (name, array) in enumerate(zip(pointers(arrays), arrays, strict=True), len(_SIZES)):
        address = f"tl.load(table + {index}).to(tl.pointer_type({type_name(array.dtype)}))"
        source.line(f"{name} = tl.multiple_of({address}, 16)")
    return source


def table_size(arrays: int) -> int:
    return len(_SIZES) + arrays


def stepped(scan: Scan, rows: int) -> Plan:
    """Launches for each step, with programs of `rows` rows.

    Sizes and addresses come from a table, so a recording of some steps serves any call and any part of it.
    A launch for a step that does not exist does nothing.
    """
    emitter = _Emitter(scan, rows, 4)
    phases, lag = emitter.phases.all, int(emitter.phases.wraps_round)
    groups = [[(phase, 0)] for phase in phases[: len(phases) - lag]]
    groups[0][:0] = [(phases[-1], 1)] * lag
    launches = []
    for group in groups:
        source = _from_table(emitter.arrays)
        for index, (phase, steps_ago) in enumerate(group):
            if index:
                source.line("tl.debug_barrier()")
            step = source.let(f"first + offset - {steps_ago}")
            with source.block(f"if ({step} >= 0) & ({step} < steps)"):
                emitter.emit(source, phase, step, f"{program(0)} * {emitter.rows(phase)}", program(1))
        warps = emitter.blocks.warps if phase.width else min(16, max(4, padded(scan.hidden) // 256))
        launches.append(
            Launch(source.finish(warps), emitter.rows(phase), emitter.parts(phase) * emitter.heads(phase))
        )
    return Plan("stepped", emitter.phases.scratch, tuple(launches), _fill_table(emitter.arrays), lag)
