"""A step's graph, evaluated for a block of rows and units.

Every index has 64 bits. Lanes past the last row or unit, and rows that have ended, may hold anything, NaN
included. So they are selected away, and never multiplied by zero.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from recurra.cells.graph import Node, in_order
from recurra.descriptors.rnn import BIAS_OF
from recurra.gpu.scan import CARRIED, MARKS, RESTART, WX, Key, Operand, Scan, Term
from recurra.gpu.source import Source, constant, elementwise, type_name

_MARK = Node("mark")
_TF32_STEP = 1 << 13  # between neighbours, in the bits of a float32


class Units(NamedTuple):
    """A block of one head's units."""

    local: str  # within the head
    index: str  # type: ignore[assignment]  # within the row
    exists: str


def pointers(arrays: Sequence[Operand]) -> list[str]:
    return [f"array{index}" for index in range(len(arrays))]


def program(axis: int) -> str:
    return f"tl.program_id({axis}).to(tl.int64)"


def begin(name: str, arrays: Sequence[Operand]) -> Source:
    """A kernel that takes its arrays and sizes as arguments."""
    source = Source(name, pointers(arrays), ["step_count", "row_count"])
    source.line("steps = step_count.to(tl.int64)")
    source.line("rows = row_count.to(tl.int64)")
    return source


class Tile:
    """The source must have defined `steps`, `rows` and the arrays' pointers. Axis 2 is the direction."""

    stores_row = ""  # which of a block's elements store a row's one number, if several have it

    def __init__(
        self, source: Source, scan: Scan, arrays: Sequence[Operand], row: str, head: str, heads: int
    ) -> None:
        self.source, self.scan, self.head, self.heads = source, scan, head, heads
        self.arrays = {each.key: (name, each) for name, each in zip(pointers(arrays), arrays, strict=True)}
        self.direction, self.row = source.let(program(2)), source.let(row)
        self.has_row = source.let(f"{self.row} < rows")
        self.row_steps = source.let(f"tl.where({self.has_row}, steps, 0)")
        self.slot = source.let(f"{self.row} * {scan.directions} + {self.direction}")
        self.descends = source.let(f"({self.direction} == {int(not scan.descends)}).to(tl.int64)")
        self.units: dict[int, Units] = {}  # by the width of the row
        self.values: dict[Node, str] = {}
        self.is_live = self.has_token = self.step = self.time = self.restarts = ""

    def span(self, width: int, local: str) -> Units:
        share, let = width // self.heads, self.source.let
        local = let(local)
        return Units(local, let(f"{self.head} * {share} + {local}"), let(f"{local} < {share}"))

    def go_to(self, step: str) -> None:
        """The pass's `step`-th step. Past the last, nothing is loaded, stored or changed."""
        let, descends = self.source.let, self.descends
        self.step, self.time = step, let(f"{descends} * (steps - 1) + (1 - 2 * {descends}) * {step}")
        self.is_live = self.has_token = let(f"{step} < {self.row_steps}")

    def fetch(self, nodes: Sequence[Node]) -> dict[Node, str]:
        """Load, as they are stored, this step's mark and those of the nodes that are in token arrays."""
        places = {node: (("token", node.data[0]), node.data[1]) for node in nodes if node.op == "token"}
        places |= {node: (WX, node.data * node.width) for node in nodes if node.op == "wx"}
        loads = {node: self.load_as_stored(*at, self.units.get(node.width)) for node, at in places.items()}
        if MARKS in self.arrays:
            loads[_MARK] = self.load_as_stored(MARKS, 0, None)
        return {node: self.source.let(load) for node, load in loads.items()}

    def take(self, fetched: Mapping[Node, str]) -> None:
        let = self.source.let
        for node, value in fetched.items():
            if node is _MARK:
                self.is_live, self.restarts = let(f"{value} > 0"), let(f"{value} > 1")
            else:
                self.values[node] = self.with_bias(node, let(f"{value}.to(tl.float32)"))

    def _place(self, key: Key, column: int, units: Units | None, half: str) -> tuple[str, str]:
        """The addresses and the mask of a block or, without `units`, of one number for each row."""
        (pointer, array), kind = self.arrays[key], key[0]
        slots = f"rows * {self.scan.directions}"
        row, outer, mask = {
            "token": (self.slot, f"{self.time} * {slots}", [self.has_token]),
            "row": (self.slot, "0", [self.has_row]),
            "state": (self.row, f"{self.direction} * rows", [self.has_row]),
            "weight": (self.direction, "0", []),
            "scratch": (self.slot, f"({half or self.step}) % 2 * {slots}", [self.has_row]),
        }[kind]
        # What stays the same from step to step comes first, and the column last, where it costs nothing.
        start = f"{pointer} + ({row} * {array.width} + {units.index if units else 0})"
        addresses = f"{start} + {outer} * {array.width} + {column}"
        return addresses, " & ".join([*mask, units.exists] if units else mask)

    def load_as_stored(self, key: Key, column: int, units: Units | None, half: str = "") -> str:
        return "tl.load({}, {}, 0)".format(*self._place(key, column, units, half))

    def load(self, key: Key, column: int, width: int, half: str = "") -> str:
        return self.source.let(
            self.load_as_stored(key, column, self.units.get(width), half) + ".to(tl.float32)"
        )

    def store(self, key: Key, column: int, width: int, value: str, half: str = "") -> None:
        addresses, mask = self._place(key, column, self.units.get(width), half)
        if width not in self.units and self.stores_row:
            mask += f" & {self.stores_row}"
        self.source.line(f"tl.store({addresses}, {value}.to({type_name(self.arrays[key][1].dtype)}), {mask})")

    def record(self, name: str, column: int, node: Node) -> None:
        value = self.evaluate(node)
        if self.restarts:
            value = self.source.let(f"tl.where({self.is_live}, {value}, 0.0)")
        self.store(("token", name), column, node.width, value)

    def restart(self, index: int) -> str:
        width = self.scan.step.states[index].width
        return self.load(RESTART, self.scan.state_columns[index], width) if RESTART in self.arrays else "0.0"

    def next_state(self, index: int, restart: str = "") -> str:
        """What the next step starts from."""
        node = self.scan.step.states[index]
        new, old = self.evaluate(node), self.evaluate(state_leaf(index, node.width))
        if self.restarts:
            new = f"tl.where({self.restarts}, {restart or self.restart(index)}, {new})"
        return self.source.let(f"tl.where({self.is_live}, {new}, {old})")

    def matrix(self, term: Term, units: Units, depth: Units) -> str:
        """The block of the weights that a term multiplies. `units` and `depth` lie along its two axes."""
        result, operand, gate = term
        pointer, array = self.arrays["weight", result.data[0]]
        row, column, height, width = (
            (depth, units, operand.width, result.width)
            if result.op == "transposed"
            else (units, depth, result.width, operand.width)
        )
        offset = f"({gate * height} + {row.index}) * {width // self.heads} + {column.local}"
        mask = f"{depth.exists} & {units.exists}"
        return self.factor(f"tl.load({pointer} + {self.direction} * {array.width} + ({offset}), {mask}, 0.0)")

    def factor(self, value: str) -> str:
        """A value as products take it. `tl.dot` would cut it to TF32, a bias that grows with each step."""
        value = self.source.let(f"{value}.to({type_name(self.scan.dtype)})")
        if not self.scan.tf32:
            return value
        bits = f"({value}.to(tl.int32, bitcast=True) + {_TF32_STEP // 2}) & {-_TF32_STEP}"
        is_number = f"{value} == {value}"  # a NaN's bits could carry into the sign
        return self.source.let(f"tl.where({is_number}, ({bits}).to(tl.float32, bitcast=True), {value})")

    def dot(self, *operands: str) -> str:
        """Of two blocks, added to a third if there is one."""
        precision = ["input_precision='ieee'"] if self.scan.is_exact else []
        precision += ["input_precision='tf32'"] if self.scan.tf32 else []
        return f"tl.dot({', '.join([*operands, *precision])})"

    def total(self, addends: str) -> str:
        """Each row's sum over its units."""
        return f"tl.sum({addends}, 1)[:, None]"

    def biases(self, nodes: Iterable[Node]) -> list[Node]:
        """The vectors that these nodes add to their products."""
        found = []
        for node in nodes:
            if node.op in ("wx", "product"):
                matrix, gate = ("weight_ih", node.data) if node.op == "wx" else node.data[:2]
                if ("weight", name := BIAS_OF.get(matrix, "")) in self.arrays:
                    found.append(Node("vector", data=(name, gate * node.width), width=node.width))
        return found

    def with_bias(self, node: Node, sums: str) -> str:
        bias = self.biases([node])
        return self.source.let(f"{sums} + {self.evaluate(bias[0])}") if bias else sums

    def evaluate(self, root: Node) -> str:
        for node in in_order([root], stop_at=self.values.__contains__):
            if node not in self.values:
                self.values[node] = self.compute(node)
        return self.values[root]

    def compute(self, node: Node) -> str:
        """An operation on known values, or a leaf that is not fetched. Products are the kernel's matter."""
        op, data, width = node.op, node.data, node.width
        arguments = [self.values[arg] for arg in node.args]
        if op == "constant":
            return self.source.let(constant(data))
        if op == "state":
            return self.load(CARRIED, self.scan.state_columns[data], width)
        if op == "vector":
            return self.load(("weight", data[0]), data[1], width)
        if op == "row":
            return self.load(("row", data), 0, width)
        if op != "mean":
            return elementwise(self.source, op, arguments)
        if not (units := self.units.get(count := node.args[0].width)):
            return arguments[0]
        addends = f"tl.where({self.has_row} & {units.exists}, {arguments[0]}, 0.0)"
        return self.source.let(f"{self.total(addends)} * {1 / count!r}")


def state_leaf(index: int, width: int) -> Node:
    return Node("state", data=index, width=width)
