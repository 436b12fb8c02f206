"""Deciding which nodes run on our kernels, and in which turn."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from recurra.onnx import gains, lowering
from recurra.onnx.model import Node
from recurra.onnx.regions import Shared, Trace
from recurra.onnx.survey import Seen, Survey


class Turn(NamedTuple):
    """Nodes that one side runs before the other has a turn. `read_ahead` is as in `Trace`."""

    is_ours: bool
    nodes: list[Node]
    reads: list[str]
    writes: list[str]
    read_ahead: list[str]


class Partition:
    """`turns` are in order. `reasons` say why each of the other nodes stays with ONNX Runtime.

    Arithmetic on constants and sizes has no turn of its own: each turn repeats what it needs of it.
    """

    def __init__(self, survey: Survey, seen: Seen, shared: Shared, threads: int, takes_all: bool) -> None:
        self._survey, self._model, self._seen, self._shared = survey, survey.model, seen, shared
        self._threads, self.reasons = threads, dict[Node, str]()
        self._refused, self._gains = set[Node](), dict[Node, float]()
        for node in self._model.nodes:
            if not self._model.constants.issuperset(node.writes) and (reason := self._obstacle(node)):
                self.reasons[node] = reason
        self._find_units()
        while True:
            self._schedule()
            if takes_all or not self._leave_what_loses():
                self.turns = list(self._turns())
                if not self._leave_what_fails():
                    break

    def _obstacle(self, node: Node) -> str:
        if not lowering.knows(node):
            return "it has subgraphs" if node.graphs else "there is no kernel for this operator"
        if self._survey.is_quantised(node):
            return "its inputs are quantised"
        tensors = [name for name in node.reads + node.writes if name not in self._model.constants]
        if not all(name in self._survey.elements for name in tensors):
            return "it has a value that is not a tensor of plain numbers"
        return ""

    def _find_units(self) -> None:
        """The nodes that need a turn, and for each of them those whose results it needs."""
        model = self._model
        self.sizes = self._survey.sizes_without(self.reasons.keys() & self._refused)
        self._needs: dict[Node, set[Node]] = {}
        sources: dict[str, set[Node]] = {}
        for node in model.nodes:
            needs = set[Node]().union(*[sources.get(name, ()) for name in node.reads])
            is_repeated = (
                all(name in self.sizes or name in model.constants for name in node.writes)
                and (node.operator not in lowering.MEASURES or node.input(0) not in model.producer)
                and model.results.isdisjoint(node.writes)
                and node not in self.reasons
            )
            if not is_repeated:
                self._needs[node], needs = needs, {node}
            sources |= dict.fromkeys(node.writes, needs)
        self._made = {name for node in self._needs for name in node.writes}

    def _is_ours(self, node: Node) -> bool:
        """A shape is taken where its tensor is made, so that the tensor need not be handed over."""
        if node.operator in lowering.MEASURES and node not in self.reasons:
            maker = self._model.producer.get(node.input(0))
            return maker not in self._needs or self._is_ours(maker)
        return node not in self.reasons

    def _schedule(self) -> None:
        """Turns count back from the end, and ours are the odd ones. A node runs as late as it can."""
        self._turn: dict[Node, int] = {}
        latest = dict.fromkeys(self._needs, 0)
        for node in reversed(self._needs):
            self._turn[node] = turn = latest[node] + (latest[node] % 2 != self._is_ours(node))
            for other in self._needs[node]:
                latest[other] = max(latest[other], turn)
        for node in self._needs:
            maker = self._model.producer.get(node.input(0))
            if node.operator in lowering.MEASURES and maker in self._turn and node not in self.reasons:
                self._turn[node] = self._turn[maker]

    def _groups(self) -> Iterator[list[Node]]:
        """Our nodes that are connected within one turn."""
        neighbours = defaultdict(list)
        for node, needs in self._needs.items():
            for other in needs:
                if self._turn[other] == self._turn[node]:
                    neighbours[node].append(other)
                    neighbours[other].append(node)
        left = {node: None for node, turn in self._turn.items() if turn % 2}
        while left:
            group = [left.popitem()[0]]
            for node in group:
                group += [other for other in neighbours[node] if left.pop(other, True) is None]
            yield group

    def _gain(self, node: Node) -> float:
        if node not in self._gains:
            self._gains[node] = gains.of_node(node, self._shape, self._is_constant)
        return self._gains[node]

    def _shape(self, name: str) -> tuple[int, ...]:
        constant = self._survey.constant(name) if name in self._model.constants else None
        return self._seen.shapes.get(name, ()) if constant is None else constant.shape

    def _is_constant(self, name: str) -> bool:
        return name in self._model.constants

    def _leave_what_loses(self) -> bool:
        """Whether any node was left. A group must pay for its arrays, and a turn for its hand-over."""
        crossing = {
            name
            for node in self._needs
            for name in node.reads
            if name in self._made and self._turn[self._model.producer[name]] != self._turn[node]
        }
        is_whole = len({*self._turn.values()}) == 1
        is_resized = not is_whole and self._survey.has_open_lengths
        losing, kept, totals = list[Node](), defaultdict[int, list[Node]](list), dict[int, float]()
        for group in self._groups():
            names = {name for node in group for name in node.reads + node.writes} & crossing
            gain = sum(map(self._gain, group)) - sum(
                gains.of_crossing(math.prod(self._shape(n))) for n in names
            )
            gain -= gains.of_preparing(group, self._threads) * is_resized
            if gain < 0:
                losing += group
            else:
                turn = self._turn[group[0]]
                kept[turn] += group
                totals[turn] = totals.get(turn, 0) + gain
        for turn, nodes in kept.items():
            has_layer = any(node.operator in lowering.LAYERS for node in nodes)
            if not has_layer or totals[turn] < gains.of_handing_over(self._threads) * (not is_whole):
                losing += nodes
        self.reasons |= dict.fromkeys(losing, "it would not gain at these sizes")
        return bool(losing)

    def _turns(self) -> Iterator[Turn]:
        model, units = self._model, defaultdict(list)
        for node, turn in self._turn.items():
            units[turn].append(node)
        needed, found = set(model.results), []
        for turn in sorted(units):
            is_ours = turn % 2 == 1
            wanted = (name for node in units[turn] for name in node.reads)
            given = self._made | model.constants if is_ours else self._made
            nodes = model.in_order({*units[turn], *model.ancestors(wanted, given)})
            inside = {name for node in nodes for name in node.writes} | model.constants
            reads = list(dict.fromkeys(name for node in nodes for name in node.reads if name not in inside))
            writes = [name for node in model.in_order(units[turn]) for name in node.writes if name in needed]
            needed.update(reads)
            found.append(Turn(is_ours, nodes, reads, writes, []))
        return reversed(found)

    def _leave_what_fails(self) -> bool:
        """Whether any node was left. Each of our turns is traced on the shapes seen."""
        failed: dict[Node, str] = {}
        for turn in filter(lambda turn: turn.is_ours, self.turns):
            trace = Trace(self._survey, self.sizes, self._shared, self._seen)
            for node in turn.nodes:
                try:
                    trace.add(node)
                    self._check_shapes(trace, node.writes)
                except ValueError as error:
                    failed[node] = str(error)
                    trace.forget(node)
            turn.read_ahead.extend(dict.fromkeys(trace.read_ahead))
        if failed:
            self.reasons |= failed
            self._refused |= failed.keys()
            self._find_units()
        return bool(failed)

    def _check_shapes(self, trace: Trace, names: Iterable[str]) -> None:
        for name in self._model.used.intersection(names):
            if trace.shape(name) != self._seen.shapes[name]:
                raise ValueError(
                    f"ONNX Runtime gives it shape {self._seen.shapes[name]}, not {trace.shape(name)}"
                )
