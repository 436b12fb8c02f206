"""The values that a cell's function computes with. Their operators build the graph."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from typing import Any, NoReturn

from recurra.cells.graph import CONDITIONS, Node

_LARGEST_POWER = 64  # done by multiplying
_UFUNCS = {"add": "add", "subtract": "sub", "multiply": "mul", "divide": "truediv", "power": "pow"}
_COMPARISONS = {"less": "gt", "less_equal": "ge", "greater": "lt", "greater_equal": "le"}
_REFLECTED = {name: f"__r{method}__" for name, method in _UFUNCS.items()} | {
    name: f"__{method}__" for name, method in (_COMPARISONS | {"equal": "eq", "not_equal": "ne"}).items()
}


class CellError(TypeError, ValueError):
    """A mistake in a cell's equations. Its message points at the line.

    >>> import recurra
    >>> try:
    ...     recurra.cell(gates=1)(lambda wx, rh, state: (wx[1],))
    ... except CellError as error:
    ...     print("gates=1" in str(error))
    True
    """


def _operator(op: str, reflected: bool = False) -> Callable[[Expression, Term], Expression]:
    return lambda self, other: apply(op, other, self) if reflected else apply(op, self, other)


def _foreign(call: str) -> NoReturn:
    raise CellError(
        f"{call} cannot take a cell's values; use recurra.ops, such as ops.tanh(x) or ops.mean(x)"
    )


class Expression:
    """A number or a condition for each unit. It has no value while the cell's function runs."""

    __slots__ = ("node",)

    def __init__(self, node: Node) -> None:
        self.node = node

    __add__, __radd__ = _operator("add"), _operator("add")
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply")
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)
    __lt__, __gt__ = _operator("less"), _operator("less", reflected=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", reflected=True)
    __and__, __or__ = _operator("and"), _operator("or")

    def __eq__(self, other: Term) -> Expression:  # type: ignore[override]
        return apply("equal", self, other)

    def __ne__(self, other: Term) -> Expression:  # type: ignore[override]
        return ~(self == other)

    def __invert__(self) -> Expression:
        return apply("not", self)

    def __neg__(self) -> Expression:
        return apply("negate", self)

    def __pos__(self) -> Expression:
        return self

    def __abs__(self) -> Expression:
        return apply("abs", self)

    def __pow__(self, exponent: Term) -> Expression:
        """Other exponents than small whole numbers and halves need a positive base."""
        if not isinstance(exponent, numbers.Real) or abs(exponent) > _LARGEST_POWER or exponent % 0.5:
            return apply("exp", apply("log", self) * exponent)
        power = float(exponent)
        if power < 0:
            return 1 / self**-power
        if power % 1:
            return apply("sqrt", self) ** (2 * power)
        if power < 2:
            return self if power else Expression(_number(1))
        half = self ** (power // 2)
        return half * half * self if power % 2 else half * half

    def __rpow__(self, base: Term) -> Expression:
        return apply("exp", self * apply("log", base))

    def __repr__(self) -> str:
        return "<a cell's value for each unit>"

    def __bool__(self) -> NoReturn:
        raise CellError(
            "a cell's values are not known while its function runs, so Python cannot branch on them. "
            "For `if`, write ops.where(condition, a, b); for `and`, `or` and `not`, write &, | and ~; "
            "for max and min, write ops.maximum and ops.minimum"
        )

    def __float__(self) -> NoReturn:
        _foreign("float(), or a function of the math module,")

    def __array__(self, *arguments: Any, **keywords: Any) -> NoReturn:
        _foreign("NumPy")

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **keywords: Any) -> Expression:
        if ufunc.__name__ in _REFLECTED and method == "__call__" and inputs[0] is not self:
            return getattr(self, _REFLECTED[ufunc.__name__])(inputs[0])  # as in np.sqrt(2) * x
        _foreign(f"numpy.{ufunc.__name__}")

    def __array_function__(self, function: Any, *arguments: Any) -> NoReturn:
        _foreign(f"numpy.{function.__name__}")

    @classmethod
    def __torch_function__(cls, function: Any, *arguments: Any, **keywords: Any) -> NoReturn:
        _foreign(f"PyTorch's {function.__name__}")

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"a cell's value has no .{name}; use a function of recurra.ops, as in ops.tanh(x)"
        )

    def __getitem__(self, index: Any) -> NoReturn:
        raise CellError(
            "a cell's value cannot be indexed or unpacked, as every unit is treated alike. "
            "Units meet only through rh.of(gate, value) and ops.mean(value)"
        )

    def __matmul__(self, other: Any) -> NoReturn:
        raise CellError("a cell has no `@`; write rh.of(gate, value) for that gate's matrix times a value")

    __rmatmul__ = __matmul__


type Term = Expression | float


def _number(term: Any) -> Node:
    """A condition counts as 1 or 0."""
    if isinstance(term, Expression):
        return apply("where", term, 1, 0).node if term.node.op in CONDITIONS else term.node
    if getattr(term, "shape", None) == () and not getattr(term, "requires_grad", False):
        term = term.item()
    if not isinstance(term, numbers.Real):
        raise CellError(
            f"a value has type {type(term).__name__}; expected a number, or one of the cell's values. "
            "Declare an array of learned numbers in vectors=, and one that changes by step in inputs="
        )
    if math.isnan(term):
        raise CellError("a constant is NaN; expected a number")
    return Node("constant", data=float(term))


def _condition(term: Any) -> Node:
    if not isinstance(term, Expression) or term.node.op not in CONDITIONS:
        raise CellError(f"a condition is {term!r}; expected a comparison, such as x > 0 or (x > 0) & (y > 0)")
    return term.node


def number(term: Term) -> Expression:
    return Expression(_number(term))


def apply(op: str, *terms: Term) -> Expression:
    conditions = 1 if op == "where" else len(terms) * (op in ("and", "or", "not"))
    args = (*map(_condition, terms[:conditions]), *map(_number, terms[conditions:]))
    if op == "mean":
        return Expression(Node(op, args, width=1) if args[0].width > 1 else args[0])
    if op == "divide" and args[0].width > args[1].width == 1:  # one division a row
        return Expression(args[0]) * (1 / Expression(args[1]))
    return Expression(Node(op, args))
