"""One launch for a whole sequence, with the weights and the states on chip.

A program has two rows, a head and a direction, and a thread for each of those rows' units. A step's time is
then that of one unit's chain of operations, and a batch spreads over as many multiprocessors as it can. A
program never reads what it or another program writes, so it needs no barrier.

A warp multiplies 16 units' weights, from its registers, by an operand of 8 columns: the least that a tensor
core takes. The columns are four copies of the two rows. A tensor core leaves the same four sums with each of
four neighbouring threads, and each keeps another one.

The shapes below are chosen so that Triton's layouts make all of that free, except one exchange of the
operands through shared memory. Other layouts would be slower, but as right.
"""

from collections.abc import Sequence

from recurra.cells.graph import PRODUCTS, Node
from recurra.gpu.plan import Launch, Plan
from recurra.gpu.scan import Scan, Term, first_state, last_state, padded, terms
from recurra.gpu.source import Source, type_name
from recurra.gpu.tile import Tile, begin, program, state_leaf

_ROWS, _COPIES = 2, 4
_WARP_UNITS = 16
_MOST_UNITS = 256
_REGISTER_BYTES = 128 << 10  # of weights: half of a multiprocessor's registers
_THREAD_BYTES = 512  # and half of a thread's
_SHARED_BYTES = 128 << 10  # of the other weights; an A100 gives a program 163 KiB
_AHEAD = 4  # steps by which loads run ahead, as memory takes longer than a step


def _identity(term: Term) -> tuple[str, str, int]:
    return term.result.op, term.result.data[0], term.gate


def _matrices(scan: Scan) -> dict[tuple[str, str, int], Term]:
    return {_identity(term): term for node in scan.nodes if node.op in PRODUCTS for term in terms(node)}


def _side(scan: Scan) -> int:
    """Of every matrix, and the units of a program."""
    return padded(max(scan.widths) // scan.heads)


def _in_registers(scan: Scan) -> int:
    """How many matrices they have room for."""
    side = _side(scan)
    room = 0 if scan.is_exact else min(_REGISTER_BYTES, _THREAD_BYTES * _ROWS * side)
    return room // (side * side * scan.dtype.itemsize)


def fits(scan: Scan) -> bool:
    shared = (len(_matrices(scan)) - _in_registers(scan)) * _side(scan) ** 2 * scan.dtype.itemsize
    return shared <= _SHARED_BYTES and _side(scan) <= _MOST_UNITS and not (scan.has_means and scan.heads > 1)


class _ResidentTile(Tile):
    """A value is a flat block: thread `2 * unit + row` has its own element."""

    def __init__(self, source: Source, scan: Scan) -> None:
        self.side = _side(scan)
        self.warps = self.side // _WARP_UNITS
        thread = source.let(f"tl.arange(0, {_ROWS * self.side}).to(tl.int64)")
        row = f"{program(0)} * {_ROWS} + {thread} % {_ROWS}"
        super().__init__(source, scan, scan.arrays, row, program(1), scan.heads)
        self.units = {width: self.span(width, f"{thread} // {_ROWS}") for width in scan.widths}
        self.stores_row = source.let(f"{thread} < {_ROWS}")
        self.neighbour = source.let(f"tl.arange(0, {_COPIES})[None, None, :]")
        self.matrices = {
            name: self._weights(term, stays=index < _in_registers(scan))
            for index, (name, term) in enumerate(_matrices(scan).items())
        }
        for node in [*self.biases(scan.nodes), *(n for n in scan.nodes if n.op in ("vector", "row"))]:
            self.evaluate(node)
        self.constants = dict(self.values)

    def _weights(self, term: Term, stays: bool) -> str:
        """[warps, 16, depth]. A thread gets the sums of rows r and r + 8, so those are neighbouring units."""
        let, side, warps = self.source.let, self.side, self.warps
        every = f"tl.arange(0, {side}).to(tl.int64)"
        units = self.span(term.result.width, f"{every}[:, None]")
        matrix = self.matrix(term, units, self.span(term.operand.width, f"{every}[None, :]"))
        if self.scan.is_exact:
            return matrix
        shape = warps, _WARP_UNITS, side
        if not stays:
            return let(_rearranged(matrix, (warps, 8, 2, side), (0, 2, 1, 3), shape))
        # Triton keeps a product's result in registers, but puts anything loaded in shared memory. So the
        # weights are added to a product of zeros.
        # Of each 8 columns, a thread gets 2 t and 2 t + 1; with TF32 it must supply t and t + 4.
        columns = (side // 8, 2, 4) if self.scan.tf32 else (side // 8, 1, 8)
        matrix = let(_rearranged(matrix, (warps, 8, 2, *columns), (0, 2, 1, 3, 5, 4), shape))
        dtype = type_name(self.scan.dtype)
        zeros = ", ".join(f"tl.full({each}, 0.0, tl.float16)" for each in ((warps, 16, 16), shape))
        matrix = let(f"tl.dot({zeros}, {matrix}.to(tl.float32)).to({dtype})")
        if not self.scan.tf32:
            return matrix
        return let(_rearranged(matrix, (warps, 16, side // 8, 4, 2), (0, 1, 2, 4, 3), shape))

    def begin_step(self, step: str, states: Sequence[str]) -> None:
        self.go_to(step)
        leaves = [state_leaf(index, node.width) for index, node in enumerate(self.scan.step.states)]
        self.values = self.constants | dict(zip(leaves, states, strict=True))
        self.operands: dict[Node, str] = {}

    def _operand(self, node: Node) -> str:
        """A row of values as every warp multiplies it: [warps, depth, 8]."""
        let, side = self.source.let, self.side
        clean = self.factor(f"tl.where({self.units[node.width].exists}, {self.values[node]}, 0.0)")
        if self.scan.is_exact:
            return let(f"tl.reshape({clean}, ({side}, {_ROWS}))")
        copies = f"tl.broadcast_to(tl.reshape({clean}, ({side}, 1, {_ROWS})), ({side}, {_COPIES}, {_ROWS}))"
        return let(f"tl.broadcast_to(tl.reshape({copies}, ({side}, 8))[None], ({self.warps}, {side}, 8))")

    def _own_sum(self, sums: str) -> str:
        """From [warps, 16, 8], the element of each thread."""
        let, which = self.source.let, self.neighbour
        if self.scan.is_exact:
            return let(f"tl.reshape({sums}, ({_ROWS * self.side},))")
        held = f"tl.permute(tl.reshape({sums}, ({self.warps}, 2, 8, {_COPIES}, {_ROWS})), (0, 2, 3, 4, 1))"
        by_unit = [self.source.split(each) for each in self.source.split(held)]
        first, second = (let(f"tl.where({which} % 2 == 0, {a}, {b})") for a, b in by_unit)
        return let(f"tl.reshape(tl.where({which} < 2, {first}, {second}), ({_ROWS * self.side},))")

    def total(self, addends: str) -> str:
        shape = self.side, _ROWS
        sums = self.source.let(f"tl.sum(tl.reshape({addends}, {shape}), 0)[None, :]")
        return f"tl.reshape(tl.broadcast_to({sums}, {shape}), ({_ROWS * self.side},))"

    def compute(self, node: Node) -> str:
        if node.op not in PRODUCTS:
            return super().compute(node)
        self.operands |= {each: self._operand(each) for each in node.args if each not in self.operands}
        # Each term has sums of its own, so that none waits for another.
        sums = [
            self._own_sum(self.dot(self.matrices[_identity(term)], self.operands[term.operand]))
            for term in terms(node)
        ]
        return self.with_bias(node, self.source.let(" + ".join(sums)))


def _rearranged(block: str, axes: tuple[int, ...], order: tuple[int, ...], shape: tuple[int, ...]) -> str:
    return f"tl.reshape(tl.permute(tl.reshape({block}, {axes}), {order}), {shape})"


def plan(scan: Scan) -> Plan:
    source, widths = begin("resident", scan.arrays), [state.width for state in scan.step.states]
    tile = _ResidentTile(source, scan)
    carried = [
        tile.load(first_state(index), 0, width)
        if first_state(index) in tile.arrays
        else source.let(f"tl.full(({_ROWS * tile.side},), 0.0, tl.float32)")
        for index, width in enumerate(widths)
    ]
    restarts = [tile.restart(index) for index in range(len(widths))]

    def fetch(step: str) -> dict[Node, str]:
        tile.go_to(step)
        return tile.fetch(scan.nodes)

    lead = _AHEAD if len(tile.matrices) <= _in_registers(scan) else 1  # other steps are slow enough
    fetched = [fetch(str(offset)) for offset in range(lead)]
    # If the loop might not run, LLVM would round the weights after that test, and spill them until then.
    with source.loop(f"tl.range(0, tl.maximum(steps, 1), {lead}, num_stages=1)") as first:
        for offset, loaded in enumerate(fetched):
            ahead = fetch(f"({first} + {offset + lead})")
            tile.begin_step(f"({first} + {offset})", carried)
            tile.take(loaded)
            following = [tile.next_state(index, restart) for index, restart in enumerate(restarts)]
            for name, row in scan.step.records:
                for index, node in enumerate(row):
                    tile.record(name, sum(each.width for each in row[:index]), node)
            for variable, value in zip(
                [*carried, *loaded.values()], [*following, *ahead.values()], strict=True
            ):
                source.line(f"{variable} = {value}")

    for index, width in enumerate(widths):
        if last_state(index) in tile.arrays:
            tile.store(last_state(index), 0, width, carried[index])
    return Plan("resident", (), (Launch(source.finish(tile.warps), _ROWS, scan.heads),))
