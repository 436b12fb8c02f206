"""Checks for descriptor fields. Each returns the value in its one canonical form."""

import math
import numbers
from collections.abc import Collection
from typing import Any

import numpy as np

_BOOLEANS = (bool, np.bool_)


def integer(name: str, value: Any, low: int, high: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} is {value!r}; expected an integer")
    if not low <= int(value) <= high:
        raise ValueError(f"{name} is {value}; expected {low} to {high}")
    return int(value)


def number(name: str, value: Any, finite: bool = True) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} is {value!r}; expected a number")
    if math.isnan(value) or (finite and math.isinf(value)):
        raise ValueError(f"{name} is {value}; expected a {'finite ' * finite}number")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, _BOOLEANS):
        raise TypeError(f"{name} is {value!r}; expected True or False")
    return bool(value)


def choice(name: str, value: Any, options: Collection[str]) -> str:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} is {value!r}; expected one of {', '.join(map(repr, options))}")
    return str(value)


def float_type(name: str, value: Any) -> str:
    if isinstance(value, type | np.dtype):
        value = np.dtype(value).name
    return choice(name, value, ("float32", "float64"))
