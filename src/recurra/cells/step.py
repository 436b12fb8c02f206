"""A cell's equations for one layer: at its widths, with its projection and its regularisers."""

from dataclasses import dataclass
from typing import NamedTuple

from recurra.cells.cell import Cell, RecurrentProducts
from recurra.cells.expression import Expression
from recurra.cells.graph import Node, spread
from recurra.cells.ops import where


@dataclass(frozen=True)
class Step:
    """What a step computes: the new states, and rows to record in per-token arrays, by name."""

    states: tuple[Node, ...]
    records: tuple[tuple[str, tuple[Node, ...]], ...] = ()


class Layer(NamedTuple):
    hidden_size: int
    proj_size: int = 0
    heads: int = 1
    skip_input: bool = False
    input_bias: bool = True
    zoneout: tuple[float, ...] = ()  # for each state, the share of it that inference keeps
    masks: frozenset[str] = frozenset()  # in training, those of "recurrent_dropout" and "zoneout<i>"


def new_states(cell: Cell, layer: Layer) -> tuple[Node, ...]:
    """The graph of the states after one step.

    A cell's input is the token array "input.<name>". A mask is an array of its own name, with dropout's
    factors: one row for all steps, or for zoneout, a row for each token.
    """
    hidden = layer.hidden_size

    def leaf(op: str, data: object, width: int = hidden) -> Expression:
        return Expression(Node(op, data=data, width=width))

    def vectors(name: str, count: int) -> list[Expression]:
        return [leaf("vector", (name, k * hidden)) for k in range(count)]

    widths = [layer.proj_size or hidden] + [hidden] * (cell.state_count - 1)
    state = [leaf("state", index, width) for index, width in enumerate(widths)]

    def product(gate: int, given: Node | None) -> Node:
        operand = Expression(spread(given, hidden)) if given else state[0]
        if "recurrent_dropout" in layer.masks:
            operand *= leaf("row", "recurrent_dropout", widths[0])
        return Node("product", (operand.node,), ("weight_hh", gate, layer.heads), hidden)

    if layer.skip_input:
        x = leaf("token", ("x", 0))
        wx = [x + bias if layer.input_bias else x for bias in vectors("bias_ih", cell.gates_count)]
    else:
        wx = [leaf("wx", gate) for gate in range(cell.gates_count)]
    learned = {name: vectors(name, len(values)) for name, values in cell.vectors}
    inputs = {name: leaf("token", (f"input.{name}", 0)) for name in cell.inputs}
    results = cell.apply(wx, RecurrentProducts(cell.gates_count, product), state, **learned, **inputs)
    new = [Expression(spread(result.node, hidden)) for result in results]
    if layer.proj_size:
        new[0] = Expression(Node("product", (new[0].node,), ("weight_hr", 0, 1), layer.proj_size))
    for index, (old, width) in enumerate(zip(state, widths, strict=True)):
        if f"zoneout{index}" in layer.masks:
            new[index] = where(leaf("token", (f"zoneout{index}", 0), width) > 0, new[index], old)
        elif layer.zoneout and (rate := layer.zoneout[index]):
            new[index] = rate * old + (1 - rate) * new[index]
    return tuple(each.node for each in new)
