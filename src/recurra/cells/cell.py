"""A cell's equations as plain data, for any width. It is checked whole, since it may come from a file."""

import keyword
import math
import numbers
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from recurra.cells.expression import CellError, Expression, Term, apply, number
from recurra.cells.graph import ARITIES, CONDITIONS, Node, in_order

MAX_GATES = MAX_STATES = 32
MAX_VECTORS = MAX_MEETINGS = 64
MAX_OPERATIONS = 1000
_LEAVES = ("constant", "wx", "rh", "state", "vector", "input")
# The weights, and the keywords of a call.
_RESERVED = re.compile(
    r"(weight|bias)_(ih|hh|hr)|.*_l\d+(_reverse)?|self|wx|rh|x|hx|input|inputs|state|weights|out"
    r"|lengths|resets|reset_state|batch_first|all_states|recompute"
)


class Operation(NamedTuple):
    """A leaf, with `data` saying which; one of `ARITIES`; or "of", for `rh.of(data, argument)`."""

    op: str
    args: tuple[int, ...]  # earlier operations
    data: Any


class RecurrentProducts:
    """`rh[k]` is R_k h + bR_k, and `rh.of(k, v)` is R_k v + bR_k."""

    def __init__(self, gates: int, product: Callable[[int, Node | None], Node]) -> None:
        self._gates, self._product = range(gates), product

    def __len__(self) -> int:
        return len(self._gates)

    def __getitem__(self, gate: Any) -> Any:
        chosen = self._gates[gate]
        if isinstance(chosen, range):
            return [self[each] for each in chosen]
        return Expression(self._product(chosen, None))

    def of(self, gate: int, operand: Term) -> Expression:
        return Expression(self._product(self._gates[gate], number(operand).node))


def count(name: str, value: Any, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not 1 <= int(value) <= most:
        raise CellError(f"{name} is {value!r}; expected an integer from 1 to {most}")
    return int(value)


@dataclass(frozen=True)
class Cell:
    """Made by `@recurra.cell`. Cells with the same equations are equal.

    Calling one, as its function was called, uses its equations inside another cell.
    """

    gates_count: int
    state_count: int
    vectors: tuple[tuple[str, tuple[float | None, ...]], ...]  # each one's first values; None for random
    inputs: tuple[str, ...]
    operations: tuple[Operation, ...]
    results: tuple[int, ...]
    name: str = field(default="cell", compare=False)
    recurrent: bool = True  # it has a recurrent matrix

    def __post_init__(self) -> None:
        count("gates", self.gates_count, MAX_GATES)
        count("states", self.state_count, MAX_STATES)
        count("the number of operations", len(self.operations), MAX_OPERATIONS)
        if sum(each.op in ("mean", "of") for each in self.operations) > MAX_MEETINGS:
            raise CellError(f"there are too many means and uses of rh.of; expected at most {MAX_MEETINGS}")
        check_names(self.vectors, self.inputs)
        for index, operation in enumerate(self.operations):
            self._check(index, operation)
        if len(self.results) != self.state_count or not self._are_before(self.results, len(self.operations)):
            raise CellError(f"the results are {self.results}; expected an operation for each state")
        if self.recurrent is not True and (self.recurrent is not False or self.uses("rh") or self.uses("of")):
            raise CellError(f"recurrent is {self.recurrent!r}; expected True, or False for a cell without rh")
        # This also finds a number where a condition belongs.
        nodes = in_order(template(self.apply, self), stop_at=lambda node: node.op in CONDITIONS)
        if not any(node.op == "wx" for node in nodes):
            raise CellError("no state depends on the input, except through a comparison; use wx[0]")

    @staticmethod
    def _are_before(indices: Sequence[Any], end: int) -> bool:
        return all(type(index) is int and 0 <= index < end for index in indices)

    def _check(self, index: int, operation: Operation) -> None:
        op, args, data = operation
        if op == "constant":
            is_known = type(data) is float
        elif op in ("wx", "rh", "of", "state"):
            is_known = self._are_before([data], self.state_count if op == "state" else self.gates_count)
        elif op == "vector":
            is_known = data in [(name, k) for name, values in self.vectors for k in range(len(values))]
        else:
            is_known = data in self.inputs if op == "input" else op in ARITIES and data is None
        arity = 0 if op in _LEAVES else ARITIES.get(op, 1)
        if not is_known or len(args) != arity or not self._are_before(args, index):
            raise CellError(f"operation {index} is {operation}, which is not part of a cell's graph")

    def __repr__(self) -> str:
        return f"<cell {self.name}>"

    def uses(self, op: str, data: Any = None) -> bool:
        return any(each.op == op and data in (None, each.data) for each in self.operations)

    def __call__(self, wx: Sequence[Term], *others: Any, **keywords: Any) -> tuple[Expression, ...]:
        rh_and_state: Any = others if self.recurrent else (None, *others)
        return self.apply(wx, *rh_and_state, **keywords)

    def apply(
        self, wx: Sequence[Term], rh: Any, state: Sequence[Term], **keywords: Any
    ) -> tuple[Expression, ...]:
        """The new states. It takes `rh` whether or not the cell is recurrent."""
        values: list[Any] = []
        for op, args, data in self.operations:
            arguments = [values[index] for index in args]
            if op == "constant":
                values.append(data)
            elif op == "of":
                values.append(rh.of(data, *arguments))
            elif op == "vector":
                given = keywords[data[0]]
                values.append(given[data[1]] if isinstance(given, Sequence) else given)
            elif op in _LEAVES:
                sources: dict[str, Any] = {"wx": wx, "rh": rh, "state": state, "input": keywords}
                values.append(sources[op][data])
            else:
                values.append(apply(op, *arguments))
        return tuple(number(values[index]) for index in self.results)

    def equations(self) -> "Cell":
        return self

    @staticmethod
    def from_data(fields: Mapping[str, Any]) -> "Cell":
        """From what JSON makes of `dataclasses.asdict`."""

        def frozen(value: Any, depth: int = 0) -> Any:
            is_list = isinstance(value, list | tuple) and depth < 4
            return tuple(frozen(each, depth + 1) for each in value) if is_list else value

        data = {name: frozen(value) for name, value in fields.items()}
        data["operations"] = tuple(Operation(*each) for each in data["operations"])
        data["name"] = data["name"] if str.isidentifier(data["name"]) else "cell"
        return Cell(**data)


def check_names(vectors: Sequence[tuple[Any, Sequence[Any]]], inputs: Sequence[Any]) -> None:
    if not isinstance(inputs, tuple) or not isinstance(vectors, tuple):
        raise CellError("vectors and inputs are not lists; expected lists of names")
    if sum(len(values) for _, values in vectors) + len(inputs) > MAX_VECTORS:
        raise CellError(f"there are too many vectors and inputs; expected at most {MAX_VECTORS}")
    names = [*(name for name, _ in vectors), *inputs]
    for name in names:
        if not isinstance(name, str) or not name.isidentifier() or keyword.iskeyword(name):
            raise CellError(f"a vector or an input is named {name!r}; expected a Python name")
        if _RESERVED.fullmatch(name) or names.count(name) > 1:
            raise CellError(f"a vector or an input is named {name!r}, which is taken; expected another name")
    for name, values in vectors:
        if not values or not all(v is None or (type(v) is float and math.isfinite(v)) for v in values):
            raise CellError(f"vectors[{name!r}] is {values!r}; expected first values that are finite or None")


class Signature(NamedTuple):
    gates_count: int
    state_count: int
    vectors: tuple[tuple[str, tuple[float | None, ...]], ...]
    inputs: tuple[str, ...]


def template(function: Callable[..., Any], signature: "Signature | Cell") -> list[Node]:
    """The graph of a function's results, with leaves as `Operation` has them."""

    def node(op: str, data: Any, *args: Node) -> Node:
        return Node(op, args, data, width=2)  # any width that is not a mean's

    def leaves(op: str, data: Any) -> tuple[Expression, ...]:
        return tuple(Expression(node(op, each)) for each in data)

    keywords: dict[str, Any] = dict(zip(signature.inputs, leaves("input", signature.inputs), strict=True))
    for name, values in signature.vectors:
        keywords[name] = leaves("vector", [(name, k) for k in range(len(values))])
    gates = signature.gates_count
    rh = RecurrentProducts(gates, lambda k, operand: node("of", k, operand) if operand else node("rh", k))
    state = leaves("state", range(signature.state_count))
    return [number(each).node for each in function(leaves("wx", range(gates)), rh, state, **keywords)]
