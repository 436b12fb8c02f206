"""The backward step, derived from the forward one.

The forward pass keeps each token's gate sums and incoming states on a tape. The backward step
recomputes the elementwise work from those, which is cheap beside the products and suits any cell.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from recurra.cells.graph import Node, in_order
from recurra.cells.ops import sigmoid, where
from recurra.cells.trace import Step

# From (adjoint of the result, result, *arguments) to the adjoint of each argument, or None.
_RULES: dict[str, Callable[..., tuple[Node | None, ...]]] = {
    "add": lambda d, y, a, b: (d, d),
    "subtract": lambda d, y, a, b: (d, -d),
    "multiply": lambda d, y, a, b: (d * b, d * a),
    "divide": lambda d, y, a, b: (d / b, -(d * y / b)),
    "negate": lambda d, y, a: (-d,),
    "where": lambda d, y, condition, a, b: (None, where(condition, d, 0), where(condition, 0, d)),
    "sigmoid": lambda d, y, a: (d * (y * (1 - y)),),
    "tanh": lambda d, y, a: (d * (1 - y * y),),
    "softplus": lambda d, y, a: (d * sigmoid(a),),
    "expm1": lambda d, y, a: (d * (y + 1),),
}


@dataclass(frozen=True)
class Adjoint:
    """A record of the backward step from which a weight's gradient is summed over the tokens."""

    weight: str
    rows: tuple[int, ...]  # the weight's first row for each piece of the record
    height: int  # of a piece
    record: str
    operand: tuple[str, int] | None  # the token array and column that a matrix multiplied


@dataclass(frozen=True)
class Derivative:
    """The backward step reads the token arrays "tape", "dy" and, if asked, "d_every<i>".

    Its states are the gradients of the forward states. With skip input it records "dx".
    """

    tape: tuple[Node, ...]  # what the forward step must record
    step: Step
    adjoints: tuple[Adjoint, ...]


def _rebuild(roots: list[Node], replacements: dict[Node, Node]) -> dict[Node, Node]:
    rebuilt = dict(replacements)
    for node in in_order(roots, stop_at=replacements.__contains__):
        if node not in rebuilt:
            rebuilt[node] = Node(node.op, tuple(rebuilt[arg] for arg in node.args), node.data, node.width)
    return rebuilt


def _kept(nodes: list[Node]) -> list[Node]:
    """What cannot be recomputed. Two products that are only ever added are kept as their sum."""
    uses = Counter(arg for node in nodes for arg in node.args)
    products = [node for node in nodes if node.op in ("wx", "product")]
    sums = [n for n in nodes if n.op == "add" and all(arg in products and uses[arg] == 1 for arg in n.args)]
    return [*sums, *products, *(node for node in nodes if node.op == "state")]


def _token(name: str, width: int) -> Node:
    return Node("token", data=(name, 0), width=width)


_X = _token("x", 0)  # stands for the operand of the input product


def _backpropagate(
    nodes: list[Node], uses: list["_Use"], value: dict[Node, Node], seeds: list[tuple[Node, Node]]
) -> dict[Node, Node]:
    adjoint: dict[Node, Node] = {}

    def add(node: Node, term: Node) -> None:
        adjoint[node] = adjoint[node] + term if node in adjoint else term

    for seed in seeds:
        add(*seed)
    for node in reversed(nodes):
        for matrix, operand, members in uses:
            if operand == node:  # all of a matrix's gates come back in one product
                products = members.values()
                gates = tuple(product.data[1] for product in products)
                add(
                    node, Node("transposed", tuple(adjoint[p] for p in products), (matrix, gates), node.width)
                )
        if node in adjoint and node.op in _RULES:
            terms = _RULES[node.op](adjoint[node], value[node], *(value[arg] for arg in node.args))
            for arg, term in zip(node.args, terms, strict=True):
                if term is not None and arg.op != "constant":
                    add(arg, term)
    return adjoint


class _Use(NamedTuple):
    """The nodes that apply one weight to one operand, by the weight's row at which each starts."""

    weight: str
    operand: Node | None  # None for a vector
    members: dict[int, Node]


def _uses(nodes: list[Node]) -> list[_Use]:
    found: dict[tuple[str, Node | None], dict[int, Node]] = defaultdict(dict)
    for node in nodes:
        if node.op == "product":
            found[node.data[0], node.args[0]][node.data[1] * node.width] = node
        elif node.op == "wx":
            found["weight_ih", _X][node.data * node.width] = node
        elif node.op == "vector":
            found[node.data[0], None][node.data[1]] = node
    return [_Use(*key, dict(sorted(members.items()))) for key, members in found.items()]


def differentiate(states: tuple[Node, ...], all_states: bool, state_gradients: bool) -> Derivative:
    """With `state_gradients`, each token's gradient of its incoming states is recorded as "d_state<i>"."""
    nodes = in_order(states)
    uses = _uses(nodes)
    kept = {node: Node("kept", data=index, width=node.width) for index, node in enumerate(_kept(nodes))}
    incoming = [Node("state", data=index, width=state.width) for index, state in enumerate(states)]
    seeds = [*zip(states, incoming, strict=True), (states[0], _token("dy", states[0].width))]
    seeds += [(state, _token(f"d_every{i}", state.width)) for i, state in enumerate(states) if all_states]
    adjoint = _backpropagate(nodes, uses, _rebuild(nodes, kept), seeds)
    new_states = [adjoint.get(state) or Node("constant", data=0.0, width=state.width) for state in incoming]

    rows = [tuple(adjoint[node] for node in use.members.values()) for use in uses]
    names = [f"adjoint{rows.index(row)}" for row in rows]  # an LSTM's two products share one record
    records = dict(zip(names, rows, strict=True))
    records |= {f"d{node.data[0]}": (adjoint[node],) for node in nodes if node.op == "token"}
    records |= {f"d_state{index}": (state,) for index, state in enumerate(new_states) if state_gradients}

    # Keep only what the backward step turns out to read, and the operands of the weights' gradients.
    roots = [*new_states, *(node for row in records.values() for node in row)]
    read = set(in_order(roots))
    operands = [use.operand for use in uses if use.operand and use.operand != _X]
    tape = list(dict.fromkeys([*(node for node in kept if kept[node] in read), *operands]))
    places = {node: ("tape", sum(each.width for each in tape[:index])) for index, node in enumerate(tape)}
    on_tape = {
        kept[node]: Node("token", data=places[node], width=node.width) for node in tape if node in kept
    }
    placed = _rebuild(roots, on_tape)

    step = Step(
        tuple(placed[state] for state in new_states),
        tuple((name, tuple(placed[node] for node in row)) for name, row in records.items()),
    )
    adjoints = [
        Adjoint(
            use.weight,
            tuple(use.members),
            row[0].width,
            name,
            places.get(use.operand, _X.data) if use.operand else None,
        )
        for use, row, name in zip(uses, rows, names, strict=True)
    ]
    return Derivative(tuple(tape), step, tuple(adjoints))
