"""Running a cell's Python function once, on nodes, to get the graph of one step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from recurra.cells.graph import Node


@dataclass(frozen=True)
class Cell:
    """Equations `function(wx, rh, state, **vectors) -> new states`, whose first state is the output."""

    function: Callable[..., tuple[Node, ...]]
    gates: int
    states: int
    vectors: tuple[tuple[str, int], ...] = ()  # learned per-unit vectors: (name, how many)


@dataclass(frozen=True)
class Step:
    """What a step computes: the new states, and rows to record in per-token arrays, by name."""

    states: tuple[Node, ...]
    records: tuple[tuple[str, tuple[Node, ...]], ...] = ()


class RecurrentProducts:
    """`rh[k]` is R_k h + bR_k, and `rh.of(k, v)` is R_k v + bR_k."""

    def __init__(self, output: Node, hidden_size: int) -> None:
        self._output, self._width = output, hidden_size

    def __getitem__(self, gate: int) -> Node:
        return self.of(gate, self._output)

    def of(self, gate: int, operand: Node) -> Node:
        return Node("product", (operand,), ("weight_hh", gate), self._width)


def trace(
    cell: Cell, hidden_size: int, proj_size: int, skip_input: bool, input_bias: bool
) -> tuple[Node, ...]:
    """The states after one step."""

    def vectors(name: str, count: int) -> Sequence[Node]:
        return [Node("vector", data=(name, k * hidden_size), width=hidden_size) for k in range(count)]

    if skip_input:
        x = Node("token", data=("x", 0), width=hidden_size)
        wx = [x + bias if input_bias else x for bias in vectors("bias_ih", cell.gates)]
    else:
        wx = [Node("wx", data=gate, width=hidden_size) for gate in range(cell.gates)]
    widths = [proj_size or hidden_size] + [hidden_size] * (cell.states - 1)
    state = tuple(Node("state", data=index, width=width) for index, width in enumerate(widths))
    learned = {name: vectors(name, count) for name, count in cell.vectors}
    output, *others = cell.function(wx, RecurrentProducts(state[0], hidden_size), state, **learned)
    if proj_size:
        output = Node("product", (output,), ("weight_hr", 0), proj_size)
    return (output, *others)
