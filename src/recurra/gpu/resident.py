"""One launch for a whole sequence, with the weights and the states on chip.

A program has a tile of rows, a head and a direction. It never reads what it or another program writes, so
it needs no barrier.
"""

from recurra.cells.graph import PRODUCTS, Node
from recurra.gpu.plan import Launch, Plan
from recurra.gpu.scan import CARRIED, ROWS, Scan, Term, padded, terms
from recurra.gpu.tile import Tile, begin, program, state_leaf

_WEIGHT_BYTES = 128 << 10  # in shared memory, of which an A100 gives a program 163 KiB
_EXACT_WEIGHT_BYTES = 16 << 10  # without tensor cores, several threads hold each weight
_MOST_UNITS = 256


def _identity(term: Term) -> tuple[str, str, int]:
    return term.result.op, term.result.data[0], term.gate


def _matrices(scan: Scan) -> dict[tuple[str, str, int], Term]:
    return {_identity(term): term for node in scan.nodes if node.op in PRODUCTS for term in terms(node)}


def fits(scan: Scan) -> bool:
    sides = {width: padded(width // scan.heads) for width in scan.widths}
    weights = sum(sides[term.result.width] * sides[term.operand.width] for term in _matrices(scan).values())
    return (
        weights * scan.dtype.itemsize <= (_EXACT_WEIGHT_BYTES if scan.is_exact else _WEIGHT_BYTES)
        and max(sides.values()) <= _MOST_UNITS
        and not (scan.has_means and scan.heads > 1)
    )


class _ResidentTile(Tile):
    def load_weights(self) -> None:
        self.matrices = {
            name: self.matrix(term, self.units[term.operand.width])
            for name, term in _matrices(self.scan).items()
        }
        self.operands: dict[Node, str] = {}
        for node in [
            *self.biases(self.scan.nodes),
            *(n for n in self.scan.nodes if n.op in ("vector", "row")),
        ]:
            self.evaluate(node)

    def operand(self, node: Node) -> str:
        if node not in self.operands:
            clean = f"tl.where({self.has_row} & {self.units[node.width].exists}, {self.values[node]}, 0.0)"
            self.operands[node] = self.factor(clean)
        return self.operands[node]

    def compute(self, node: Node) -> str:
        if node.op not in PRODUCTS:
            return super().compute(node)
        sums = self.zeros(node.width)
        for term in terms(node):
            self.multiply(sums, self.operand(term.operand), self.matrices[_identity(term)])
        return self.with_bias(node, sums)


def plan(scan: Scan) -> Plan:
    scratch, states = scan.scratch(scan.state_columns[-1]), scan.step.states
    source = begin("resident", arrays := scan.arrays + scratch)
    tile = _ResidentTile(source, scan, arrays, f"{program(0)} * {ROWS}", ROWS, program(1), scan.heads)
    tile.units = {width: tile.span(width, "0", padded(width // scan.heads)) for width in scan.widths}
    tile.load_weights()
    carried = [tile.load(CARRIED, scan.state_columns[i], state.width, "0") for i, state in enumerate(states)]
    restarts = [tile.restart(index) for index in range(len(states))]
    tile.values |= {state_leaf(index, state.width): carried[index] for index, state in enumerate(states)}
    tile.go_to("0")
    fetched = tile.fetch(scan.nodes)

    with source.loop("range(step_count)") as step:
        tile.go_to(source.let(f"tl.minimum({step} + 1, steps - 1)"))  # loads run a step ahead
        ahead = tile.fetch(scan.nodes)
        tile.go_to(step)
        tile.take(fetched)
        following = [tile.next_state(index, restart) for index, restart in enumerate(restarts)]
        for name, row in scan.step.records:
            for index, node in enumerate(row):
                tile.record(name, sum(each.width for each in row[:index]), node)
        for variable, value in zip([*carried, *fetched.values()], [*following, *ahead.values()], strict=True):
            source.line(f"{variable} = {value}")

    for index, state in enumerate(states):
        tile.store(CARRIED, scan.state_columns[index], state.width, carried[index], "1")
    warps = min(16, tile.units[scan.hidden].count // 8)  # a warp's product is 8 units wide
    return Plan("resident", scratch, (Launch(source.finish(warps), ROWS, scan.heads),))
