"""The backward step, derived from the forward one.

The forward pass keeps each token's gate sums and incoming states on a tape. The backward step
recomputes the elementwise work from those, which is cheap beside the products and suits any cell.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from recurra.cells.expression import Expression, apply
from recurra.cells.graph import CONDITIONS, Node, in_order, rebuild, spread
from recurra.cells.ops import mean, sigmoid, where
from recurra.cells.step import Step


def _share(d: Expression, ours: Expression, theirs: Expression) -> Expression:
    """Of a maximum's adjoint."""
    return where(ours < theirs, 0, where(ours == theirs, 0.5 * d, d))


# From (adjoint of the result, result, *arguments) to the adjoint of each argument, or None.
_RULES: dict[str, Callable[..., tuple[Expression | None, ...]]] = {
    "add": lambda d, y, a, b: (d, d),
    "subtract": lambda d, y, a, b: (d, -d),
    "multiply": lambda d, y, a, b: (d * b, d * a),
    "divide": lambda d, y, a, b: (d / b, -(d / b * y)),
    "negate": lambda d, y, a: (-d,),
    "where": lambda d, y, condition, a, b: (None, where(condition, d, 0), where(condition, 0, d)),
    "maximum": lambda d, y, a, b: (_share(d, a, b), _share(d, b, a)),
    "minimum": lambda d, y, a, b: (_share(d, b, a), _share(d, a, b)),
    "abs": lambda d, y, a: (where(a < 0, -d, where(a > 0, d, 0)),),
    "sigmoid": lambda d, y, a: (d * (y * (1 - y)),),
    "tanh": lambda d, y, a: (d * (1 - y * y),),
    "softplus": lambda d, y, a: (d * sigmoid(a),),
    "exp": lambda d, y, a: (d * y,),
    "expm1": lambda d, y, a: (d * (y + 1),),
    "log": lambda d, y, a: (d / a,),
    "sqrt": lambda d, y, a: (d / (2 * y),),
    "mean": lambda d, y, a: (d * (1 / a.node.width),),
    "spread": lambda d, y, a: (d,),
}


@dataclass(frozen=True)
class Adjoint:
    """A record of the backward step from which a weight's gradient is summed over the tokens."""

    weight: str
    rows: tuple[int, ...]  # the weight's first row for each piece of the record
    height: int  # of a piece
    record: str
    operand: tuple[str, int] | None  # the token array and column that a matrix multiplied
    heads: int


@dataclass(frozen=True)
class Derivative:
    """The backward step reads the token arrays "tape", "dy" and, if asked, "d_every<i>".

    It also reads the forward step's own token and row arrays. Its states are the gradients of the forward
    states. For a token array that has a gradient, such as "x" with skip input, it records "d<name>".
    """

    tape: tuple[Node, ...]  # what the forward step must record
    step: Step
    adjoints: tuple[Adjoint, ...]

    @property
    def tape_width(self) -> int:
        return sum(node.width for node in self.tape)


def _kept(nodes: list[Node]) -> list[Node]:
    """What cannot be recomputed unit by unit. Two products that are only ever added are kept as their sum."""
    uses = Counter(arg for node in nodes for arg in node.args)
    products = [node for node in nodes if node.op in ("wx", "product")]
    sums = [n for n in nodes if n.op == "add" and all(arg in products and uses[arg] == 1 for arg in n.args)]
    return [*sums, *products, *(node for node in nodes if node.op in ("state", "mean"))]


def _token(name: str, width: int) -> Node:
    return Node("token", data=(name, 0), width=width)


_X = _token("x", 0)  # stands for the operand of the input product


def _means_in_turn(value: Expression) -> int:
    depth: dict[Node, int] = {}
    for node in in_order([value.node]):
        depth[node] = max((depth[arg] for arg in node.args), default=0) + (node.op == "mean")
    return depth[value.node]


def _early_mean(term: Expression, reach: int = 6) -> Expression:
    """A mean passes through sums and through scaling. Where that saves a sweep over the row, it does.

    Layer norm's two means then go back together.
    """
    node, plain = term.node, mean(term)
    is_scaling = node.op == "multiply" and min(arg.width for arg in node.args) <= 1
    if not reach or node.width <= 1 or not (is_scaling or node.op in ("add", "subtract", "negate")):
        return plain
    passed = apply(node.op, *(_early_mean(Expression(arg), reach - 1) for arg in node.args))
    return passed if _means_in_turn(passed) < _means_in_turn(plain) else plain


def _backpropagate(
    nodes: list[Node], uses: list["_Use"], value: dict[Node, Node], seeds: list[tuple[Node, Node]]
) -> dict[Node, Node]:
    adjoint: dict[Node, Expression] = {}

    def add(node: Node, term: Expression) -> None:
        adjoint[node] = adjoint[node] + term if node in adjoint else term

    def whole(node: Node) -> Node:
        return spread(adjoint[node].node, node.width)

    for node, seed in seeds:
        add(node, Expression(seed))
    for node in reversed(nodes):
        for use in uses:
            if use.operand == node:
                # All of a matrix's gates come back in one product, unless heads cut them into pieces.
                members = list(use.members.values())
                for products in [members] if use.heads == 1 else [[each] for each in members]:
                    data = use.weight, tuple(product.data[1] for product in products), use.heads
                    add(node, Expression(Node("transposed", tuple(map(whole, products)), data, node.width)))
        if node in adjoint and node.op in _RULES:
            terms = _RULES[node.op](adjoint[node], *(Expression(value[each]) for each in (node, *node.args)))
            for arg, term in zip(node.args, terms, strict=True):
                if term is not None and arg.width:
                    add(arg, _early_mean(term) * node.width if arg.width < node.width else term)
    return {node: whole(node) for node in adjoint}


class _Use(NamedTuple):
    """The nodes that apply one weight to one operand, by the weight's row at which each starts."""

    weight: str
    operand: Node | None  # None for a vector
    members: dict[int, Node]

    @property
    def heads(self) -> int:
        return max(node.data[2] if node.op == "product" else 1 for node in self.members.values())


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
    smooth = in_order(states, stop_at=lambda node: node.op in CONDITIONS)  # no gradient enters a condition
    uses = _uses(smooth)
    kept = {node: Node("kept", data=index, width=node.width) for index, node in enumerate(_kept(nodes))}
    incoming = [Node("state", data=index, width=state.width) for index, state in enumerate(states)]
    seeds = [*zip(states, incoming, strict=True), (states[0], _token("dy", states[0].width))]
    seeds += [(state, _token(f"d_every{i}", state.width)) for i, state in enumerate(states) if all_states]
    adjoint = _backpropagate(smooth, uses, rebuild(nodes, kept), seeds)
    new_states = [adjoint.get(state) or spread(Node("constant", data=0.0), state.width) for state in incoming]

    rows = [tuple(adjoint[node] for node in use.members.values()) for use in uses]
    names = [f"adjoint{rows.index(row)}" for row in rows]  # an LSTM's two products share one record
    records = dict(zip(names, rows, strict=True))
    records |= {f"d{node.data[0]}": (adjoint[node],) for node in smooth if node.op == "token"}
    records |= {f"d_state{index}": (state,) for index, state in enumerate(new_states) if state_gradients}

    # Keep only what the backward step turns out to read, and the operands of the weights' gradients.
    roots = [*new_states, *(node for row in records.values() for node in row)]
    read = set(in_order(roots))
    operands = [use.operand for use in uses if use.operand and use.operand != _X]
    tape = list(dict.fromkeys([*(node for node in kept if kept[node] in read), *operands]))
    tape.sort(key=lambda node: node.op == "mean")  # so that whole rows stay aligned
    places = {node: ("tape", sum(each.width for each in tape[:index])) for index, node in enumerate(tape)}
    on_tape = {
        kept[node]: Node("token", data=places[node], width=node.width) for node in tape if node in kept
    }
    placed = rebuild(roots, on_tape)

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
            use.heads,
        )
        for use, row, name in zip(uses, rows, names, strict=True)
    ]
    return Derivative(tuple(tape), step, tuple(adjoints))
