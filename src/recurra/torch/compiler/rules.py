"""PyTorch's functions and methods, in terms of `graph/`. A rule has the parameters of what it stands for.

A call that does not fit its rule's parameters, or for which the rule raises ValueError, stays with PyTorch.
The elementwise rules are here, and the others in `moves`, `reductions` and `layers`.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from recurra import graph
from recurra.cells import ops
from recurra.graph import Symbol, Tensor, Unsupported


class Call(NamedTuple):
    """What a rule knows besides its arguments."""

    dtype: str  # of the result, after promotion and autocast
    allow_tf32: bool = False
    quantized: bool = False


Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}
VIEWS: set[str] = set()  # their result may share the first argument's memory
IN_PLACE: set[str] = set()  # they may write their result there


def rule(names: str, kind: set[str] | None = None) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        if kind is not None:
            kind.update(names.split())
        return function

    return register


def require(condition: Any, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


def cast(x: Tensor, dtype: str) -> Tensor:
    if x.dtype == dtype:
        return x
    return (
        graph.elementwise(lambda x: x, x, dtype=dtype) if x.array is None else graph.constant(x.array, dtype)
    )


def axes_of(x: Tensor, dim: Any) -> list[int]:
    given = [dim] if isinstance(dim, int) else dim or range(x.rank)
    return [range(x.rank)[axis] for axis in given]


def _clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else ops.maximum(x, min)
    return x if max is None else ops.minimum(x, max)


def _softplus(x: Any, beta: float = 1.0, threshold: float = 20.0) -> Any:
    return ops.where(x * beta > threshold, x, ops.softplus(x * beta) / beta)


def _scaled(x: Any, factor: float) -> Any:
    return x if factor == 1 else x * factor


_EXPRESSIONS: dict[str, Callable[..., Any]] = {
    "add iadd": lambda x, other, *, alpha=1: x + _scaled(other, alpha),
    "sub isub": lambda x, other, *, alpha=1: x - _scaled(other, alpha),
    "mul imul": lambda x, other: x * other,
    "div truediv itruediv": lambda x, other: x / other,
    "neg": lambda x: -x,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / ops.sqrt(x),
    **{name: getattr(ops, name) for name in "abs exp expm1 log sqrt sigmoid tanh minimum maximum".split()},  # noqa: SIM905
    **{name: getattr(graph, name) for name in ("sin", "cos", "erf", "gelu")},
    "log_sigmoid": ops.log_sigmoid,
    "softplus": _softplus,
    "clamp clip": _clamp,
    "relu": lambda x, inplace=False: ops.relu(x),
    "relu6": lambda x, inplace=False: ops.clip(x, 0, 6),
    "leaky_relu": lambda x, negative_slope=0.01, inplace=False: ops.where(x <= 0, x * negative_slope, x),
    "elu": lambda x, alpha=1.0, inplace=False: ops.elu(x, alpha),
    "silu": lambda x, inplace=False: ops.silu(x),
    "mish": lambda x, inplace=False: x * ops.tanh(ops.softplus(x)),
    "hardtanh": lambda x, min_val=-1.0, max_val=1.0, inplace=False: ops.clip(x, min_val, max_val),
    "hardsigmoid": lambda x, inplace=False: ops.hard_sigmoid(x),
    "hardswish": lambda x, inplace=False: x * ops.hard_sigmoid(x),
}


def _elementwise(expression: Callable[..., Any], call: Call, *arguments: Any, **keywords: Any) -> Tensor:
    given = [*arguments, *keywords.values()]
    given = [
        graph.constant(each, "float64" if call.dtype == "float64" else "float32")
        if isinstance(each, Symbol)
        else each
        for each in given
    ]
    places = [place for place, each in enumerate(given) if isinstance(each, Tensor)]

    def applied(*terms: Any) -> Any:
        values = [dict(zip(places, terms, strict=True)).get(place, each) for place, each in enumerate(given)]
        return expression(
            *values[: len(arguments)], **dict(zip(keywords, values[len(arguments) :], strict=True))
        )

    return graph.elementwise(applied, *[given[place] for place in places], dtype=call.dtype)


for _names, _expression in _EXPRESSIONS.items():
    _spellings = " ".join(f"{name} {name}_" for name in _names.split())
    rule(_spellings, IN_PLACE)(functools.partial(_elementwise, _expression))


@rule("pow pow_ ipow", IN_PLACE)
def _power(call: Call, x: Any, exponent: Any) -> Tensor:
    require(
        isinstance(x, Tensor) and not isinstance(exponent, Symbol), "the base or the exponent is a number"
    )
    return graph.power(cast(x, call.dtype), exponent)


@rule("prelu")
def _prelu(call: Call, x: Tensor, weight: Tensor) -> Tensor:
    slope = graph.along_channels(graph.reshape(weight, [-1]), x.rank)
    return graph.elementwise(lambda x, slope: ops.where(x <= 0, x * slope, x), x, slope, dtype=call.dtype)


@rule("glu")
def _glu(call: Call, x: Tensor, dim: int = -1) -> Tensor:
    return graph.elementwise(lambda a, b: a * ops.sigmoid(b), *graph.split(x, dim, [x.shape[dim] // 2] * 2))
