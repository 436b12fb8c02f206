"""Checks for descriptor fields. Each returns the value in its one canonical form."""

import math
import numbers
from collections.abc import Collection
from typing import Any

import numpy as np

MAX_WIDTH = 1 << 20  # units or channels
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


def as_array(name: str, value: Any) -> np.ndarray[Any, Any]:
    if isinstance(value, np.ndarray) and type(value) is not np.ndarray and np.ma.is_masked(value):
        raise TypeError(f"{name} has masked entries; expected a plain array, as from .filled()")
    if hasattr(value, "detach"):  # a PyTorch tensor, which NumPy refuses while it has a graph or is bfloat16
        value = value.detach().cpu()
        value = (value.float() if value.is_floating_point() and value.element_size() < 4 else value).numpy()
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array: {error}") from None


def real_array(name: str, value: Any) -> np.ndarray[Any, Any]:
    array = as_array(name, value)
    if not np.can_cast(array.dtype, np.float64, "same_kind"):
        raise TypeError(f"{name} has type {array.dtype}; expected real numbers")
    return array
