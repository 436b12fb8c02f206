"""Cutting a step into stages, each some products and then an elementwise epilogue.

A product needs whole rows of its operand, so it starts a new stage. Inside a stage units are
independent, and threads can share them out.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from recurra.cells.graph import PRODUCTS, Node, in_order
from recurra.cells.trace import Step


class Place(NamedTuple):
    """Where a row of values is kept."""

    kind: str  # "state" before the step, "next" state, "token" array, or "local" to the step
    name: str | int
    column: int = 0


@dataclass(frozen=True)
class Product:
    """Some gates of one matrix, applied to one row."""

    matrix: str
    gates: tuple[int, ...]
    transposed: bool
    operand: Place
    depth: int  # the operand's width
    results: tuple[Node, ...]


@dataclass(frozen=True)
class Stage:
    width: int
    products: tuple[Product, ...]
    reads: tuple[tuple[Node, Place], ...]  # values that earlier stages computed
    writes: tuple[tuple[Node, Place], ...]


@dataclass(frozen=True)
class StagedStep:
    stages: tuple[Stage, ...]
    inputs: tuple[Node, ...]  # the "wx" nodes: they do not depend on the state, so they can be done ahead
    vectors: tuple[str, ...]  # the weights that epilogues read
    state_widths: tuple[int, ...]
    local_width: int

    @property
    def wraps_round(self) -> bool:
        """Whether a unit's first stage needs only that same unit's last stage of the step before."""
        first, last = self.stages[0], self.stages[-1]
        return len(self.stages) > 1 and not first.products and not self.inputs and first.width == last.width


def _places(kind: str, name: str, row: tuple[Node, ...], column: int = 0) -> list[tuple[Node, Place]]:
    return [(node, Place(kind, name, column + sum(n.width for n in row[:k]))) for k, node in enumerate(row)]


def _levels(nodes: list[Node]) -> dict[Node, int]:
    """How many rounds of products each node waits for. A product of a state waits for none."""
    level: dict[Node, int] = {}
    for node in nodes:
        level[node] = max((level[arg] for arg in node.args), default=0)
        if node.op in PRODUCTS and not _is_state(node.args):
            level[node] += 1
    return level


def _is_state(row: tuple[Node, ...]) -> bool:
    return len(row) == 1 and row[0].op == "state"


class _Stager:
    def __init__(self, step: Step) -> None:
        self.step = step
        self.writes = [(node, Place("next", index)) for index, node in enumerate(step.states)]
        for name, row in step.records:
            self.writes += _places("token", name, row)
        self.nodes = in_order(node for node, _ in self.writes)
        self.level = _levels(self.nodes)
        self.local_width = 0

    def keep_locally(self, row: tuple[Node, ...]) -> list[tuple[Node, Place]]:
        writes = _places("local", "", row, self.local_width)
        self.local_width += sum(node.width for node in row)
        return writes

    def operand(self, row: tuple[Node, ...]) -> Place:
        if _is_state(row):
            return Place("state", row[0].data)
        for name, recorded in self.step.records:
            if recorded == row:
                return Place("token", name)
        writes = self.keep_locally(row)
        self.writes += writes
        return writes[0][1]

    def products(self) -> list[Product]:
        shared: dict[tuple[str, str, tuple[Node, ...]], list[Node]] = defaultdict(list)
        for node in self.nodes:
            if node.op in PRODUCTS:
                shared[node.op, node.data[0], node.args].append(node)
        products = []
        for (op, matrix, row), results in shared.items():
            results.sort(key=lambda node: node.data[1])
            transposed = op == "transposed"
            gates = results[0].data[1] if transposed else tuple(node.data[1] for node in results)
            depth = sum(node.width for node in row)
            products.append(Product(matrix, gates, transposed, self.operand(row), depth, tuple(results)))
        return products

    def when(self, node: Node) -> tuple[int, int]:
        """The stage that computes a node. A plain copy can wait for any stage of its width."""
        if node.args:
            return self.level[node], node.width
        return min((self.level[n], n.width) for n in self.nodes if n.args and n.width == node.width)

    def stages(self) -> tuple[Stage, ...]:
        products = self.products()
        order = sorted({self.when(n) for n, _ in self.writes} | {self.when(p.results[0]) for p in products})
        writes = {key: [write for write in self.writes if self.when(write[0]) == key] for key in order}
        reads: dict[tuple[int, int], list[tuple[Node, Place]]] = defaultdict(list)
        computed_in: dict[Node, tuple[int, int]] = {}
        for key in order:
            roots = [node for node, _ in writes[key]]
            for node in in_order(roots, stop_at=lambda node: node.op in PRODUCTS or node in computed_in):
                if node in computed_in:  # pass it on instead of computing it again
                    earlier = writes[computed_in[node]]
                    if all(written != node for written, _ in earlier):
                        earlier += self.keep_locally((node,))
                    reads[key].append(next(write for write in earlier if write[0] == node))
                elif node.args and node.op not in (*PRODUCTS, "less", "less_equal"):
                    computed_in[node] = key
        return tuple(
            Stage(
                key[1],
                tuple(product for product in products if self.when(product.results[0]) == key),
                tuple(reads[key]),
                tuple(writes[key]),
            )
            for key in order
        )


def stage(step: Step) -> StagedStep:
    stager = _Stager(step)
    stages = stager.stages()
    inputs = sorted((node for node in stager.nodes if node.op == "wx"), key=lambda node: node.data)
    vectors = sorted({node.data[0] for node in stager.nodes if node.op == "vector"})
    widths = tuple(node.width for node in step.states)
    return StagedStep(stages, tuple(inputs), tuple(vectors), widths, stager.local_width)
