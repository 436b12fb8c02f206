"""Lowering an expression's elementwise operations to vector instructions."""

from collections.abc import Callable

from recurra.cells.graph import OPERATORS, Node, in_order
from recurra.jit import maths
from recurra.jit.values import Type, Value, absolute, constant, fma, maximum, minimum, select, sqrt

_OPERATIONS: dict[str, Callable[..., Value]] = {
    **OPERATORS,
    **{name: getattr(maths, name) for name in ("sigmoid", "tanh", "softplus", "exp", "expm1", "log")},
    **{name: getattr(maths, name) for name in ("sin", "cos", "erf", "power")},  # in graphs, but not in cells
    "sqrt": sqrt,
    "abs": absolute,
    "where": select,
    "equal": Value.equals,
    "minimum": lambda a, b: select(b.equals(b), minimum(a, b), b),
    "maximum": lambda a, b: select(b.equals(b), maximum(a, b), b),
}


def evaluate(
    roots: list[Node], read: Callable[[Node], Value | None], element: Type, lanes: int
) -> list[Value]:
    """The values of `roots`. `read` gives those of the nodes that are in memory, and None for the rest."""
    known: dict[Node, Value | None] = {}

    def stored(node: Node) -> Value | None:
        if node not in known:
            known[node] = constant(node.data, element, lanes) if node.op == "constant" else read(node)
        return known[node]

    def compute(node: Node) -> Value:
        if node.op == "add":
            for product, other in (node.args, node.args[::-1]):
                if product.op == "multiply" and stored(product) is None:
                    return fma(value(product.args[0]), value(product.args[1]), value(other))
        return _OPERATIONS[node.op](*map(value, node.args))

    def value(node: Node) -> Value:
        result = stored(node)
        if result is None:
            result = known[node] = compute(node)
        return result

    for node in in_order(roots, stop_at=lambda node: stored(node) is not None):
        if node.op != "multiply":  # in order, so that a long chain needs no deep recursion
            value(node)
    return [value(root) for root in roots]
