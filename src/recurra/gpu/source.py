"""The text of a Triton kernel, and the graph's operations in it.

Only numbers, and names made here, go into the text: never a name that a user chose.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch

_EXPM1_TERMS, _EXPM1_RANGE = 7, 0.35  # of its series, which is within 2e-8 there
_TANH_SERIES, _TANH_RANGE = (-1 / 3, 2 / 15, -17 / 315, 62 / 2835), 0.3  # from x^3 on; within 6e-8 there


class Kernel(NamedTuple):
    text: str
    numbers: tuple[str, ...]  # parameters whose values must not cause another compilation
    warps: int


class Source:
    def __init__(self, name: str, pointers: Sequence[str], numbers: Sequence[str]) -> None:
        self._lines = [f"def {name}({', '.join([*pointers, *numbers])}):"]
        self._numbers, self._depth = tuple(numbers), 1

    def line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    def let(self, expression: str) -> str:
        name = f"v{len(self._lines)}"
        self.line(f"{name} = {expression}")
        return name

    def split(self, expression: str) -> tuple[str, str]:
        """The two halves of a block's last axis."""
        names = f"v{len(self._lines)}a", f"v{len(self._lines)}b"
        self.line(f"{', '.join(names)} = tl.split({expression})")
        return names

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(f"{header}:")
        self._depth += 1
        yield
        self._depth -= 1

    @contextmanager
    def loop(self, over: str) -> Iterator[str]:
        """Its index has 64 bits."""
        index = f"i{len(self._lines)}"
        with self.block(f"for {index} in {over}"):
            yield self.let(f"tl.full((), 0, tl.int64) + {index}")

    def finish(self, warps: int) -> Kernel:
        return Kernel("\n".join([*self._lines, ""]), self._numbers, warps)


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).replace("torch.", "tl.")


def constant(value: float) -> str:
    with np.errstate(over="ignore"):
        rounded = float(np.float32(value))
    literal = repr(rounded) if math.isfinite(rounded) else f"float('{rounded}')"
    return f"tl.full((), {literal}, tl.float32)"


# The interpreter has no libdevice. Written out, these are the same code there and on a GPU.
def _expm1(source: Source, x: str) -> str:
    series = repr(1 / math.factorial(_EXPM1_TERMS))
    for power in range(_EXPM1_TERMS - 1, 0, -1):
        series = f"({series} * {x} + {1 / math.factorial(power)!r})"
    return f"tl.where(tl.abs({x}) < {_EXPM1_RANGE}, {series} * {x}, tl.exp({x}) - 1.0)"


def _instruction(name: str, x: str) -> str:
    """A special function with no handling of subnormal numbers, which would take three more instructions."""
    return f"tl.inline_asm_elementwise('{name}.approx.ftz.f32 $0, $1;', '=f,f', [{x}], tl.float32, True, 1)"


def _logistic(source: Source, x: str, slope: float) -> str:
    """1 / (1 + e^(-slope x))"""
    power = source.let(_instruction("ex2", f"{x} * {-slope * math.log2(math.e)!r}"))
    return source.let(_instruction("rcp", f"1.0 + {power}"))


def _sigmoid(source: Source, x: str) -> str:
    return _logistic(source, x, 1)


def _tanh(source: Source, x: str) -> str:
    square, series = source.let(f"{x} * {x}"), repr(_TANH_SERIES[-1])
    for coefficient in _TANH_SERIES[-2::-1]:
        series = f"({series} * {square} + {coefficient!r})"
    far = f"2.0 * {_logistic(source, x, 2)} - 1.0"
    return f"tl.where({square} < {_TANH_RANGE**2!r}, {series} * ({square} * {x}) + {x}, {far})"


def _softplus(source: Source, x: str) -> str:
    small = source.let(f"tl.exp(-tl.abs({x}))")
    whole = source.let(f"1.0 + {small}")  # the quotient below makes up for its rounding
    log1p = f"tl.where({whole} == 1.0, {small}, tl.log({whole}) * ({small} / ({whole} - 1.0)))"
    return f"tl.where({x} < 0.0, 0.0, {x}) + {log1p}"


_ROUTINES: dict[str, Callable[[Source, str], str]] = {
    "expm1": _expm1,
    "sigmoid": _sigmoid,
    "tanh": _tanh,
    "softplus": _softplus,
}
_TEMPLATES = {
    "add": "{} + {}",
    "subtract": "{} - {}",
    "multiply": "{} * {}",
    "divide": "{} / {}",
    "negate": "-{}",
    "less": "{} < {}",
    "less_equal": "{} <= {}",
    "equal": "{} == {}",
    "and": "{} & {}",
    "or": "{} | {}",
    "not": "~{}",
    "spread": "{}",
    "where": "tl.where({}, {}, {})",
    "minimum": "tl.minimum({}, {}, propagate_nan=tl.PropagateNan.ALL)",
    "maximum": "tl.maximum({}, {}, propagate_nan=tl.PropagateNan.ALL)",
    "sqrt": "tl.sqrt_rn({})",
    **{name: f"tl.{name}({{}})" for name in ("exp", "log", "abs")},
}


def elementwise(source: Source, op: str, arguments: Sequence[str]) -> str:
    if op in _ROUTINES:
        return source.let(_ROUTINES[op](source, *arguments))
    return source.let(_TEMPLATES[op].format(*arguments))
