"""The expression graph. A node is one value for each unit of a row, at one step."""

from __future__ import annotations

import hashlib
import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias


class Node:
    """An operation on other nodes. Nodes that compute the same thing are equal.

    Besides elementwise operations, `op` can be one of these, with `data` saying which:

    - "constant": a number
    - "state": the index of a state before the step
    - "token": (array, column), read from this row and step of a per-token array
    - "vector": (weight, column), the same for every row and step
    - "wx": a gate's input product, with its bias
    - "product": (matrix, gate): that gate's rows of the matrix times the argument, with its bias
    - "transposed": (matrix, gates): the sum of each gate's transposed rows times its argument
    """

    __slots__ = ("args", "data", "digest", "op", "width")

    def __init__(self, op: str, args: tuple[Node, ...] = (), data: Any = None, width: int = 0) -> None:
        self.op, self.args, self.data = op, args, data
        self.width: int = width or max((arg.width for arg in args), default=0)
        self.digest: str = hashlib.sha256(repr((op, args, data, self.width)).encode()).hexdigest()[:32]

    def __repr__(self) -> str:
        return f"<{self.op} {self.digest}>"  # kernels are cached under this

    def __hash__(self) -> int:
        return hash(self.digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Node) and self.digest == other.digest

    def __add__(self, other: Term) -> Node:
        return apply("add", self, other)

    def __sub__(self, other: Term) -> Node:
        return apply("subtract", self, other)

    def __rsub__(self, other: Term) -> Node:
        return apply("subtract", other, self)

    def __mul__(self, other: Term) -> Node:
        return apply("multiply", self, other)

    def __truediv__(self, other: Term) -> Node:
        return apply("divide", self, other)

    def __neg__(self) -> Node:
        return apply("negate", self)

    def __lt__(self, other: Term) -> Node:
        return apply("less", self, other)

    def __le__(self, other: Term) -> Node:
        return apply("less_equal", self, other)

    def __gt__(self, other: Term) -> Node:
        return apply("less", other, self)

    __radd__ = __add__
    __rmul__ = __mul__


Term: TypeAlias = Node | float
PRODUCTS = ("product", "transposed")
# The operations that every back end's values do with Python's own operators.
OPERATORS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negate": operator.neg,
    "less": operator.lt,
    "less_equal": operator.le,
}


def apply(op: str, *terms: Term) -> Node:
    return Node(op, tuple(t if isinstance(t, Node) else Node("constant", data=float(t)) for t in terms))


def in_order(roots: Iterable[Node], stop_at: Callable[[Node], bool] = lambda node: False) -> list[Node]:
    """Every node that `roots` need, each after its arguments. It does not look inside `stop_at` nodes."""
    seen: dict[Node, None] = {}

    def visit(node: Node) -> None:
        if node not in seen:
            for arg in () if stop_at(node) else node.args:
                visit(arg)
            seen[node] = None

    for root in roots:
        visit(root)
    return list(seen)
