"""Checks for descriptor fields. Each returns the value in its one canonical form."""

import math
import numbers
from collections.abc import Collection
from typing import Any

import ml_dtypes
import numpy as np

MAX_WIDTH = 1 << 20  # units or channels
NARROW = ("float16", "bfloat16")
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)  # importing it also teaches NumPy the name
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
    return choice(name, value, ("float32", "float64", *NARROW))


def sum_type(dtype: str) -> str:
    """The type of the sums and states of a layer that stores `dtype`."""
    return "float64" if dtype == "float64" else "float32"


def math_type(value: Any, dtype: str) -> str | None:
    """A narrow type's own arithmetic may be asked for, as in cuDNN, and is done in float32."""
    options = dict.fromkeys([sum_type(dtype), dtype])
    if value is not None and (value := float_type("math_dtype", value)) not in options:
        raise ValueError(f"math_dtype is {value!r}; expected {' or '.join(options)} for dtype {dtype!r}")
    return value


def as_array(name: str, value: Any) -> np.ndarray[Any, Any]:
    if isinstance(value, np.ndarray) and type(value) is not np.ndarray and np.ma.is_masked(value):
        raise TypeError(f"{name} has masked entries; expected a plain array, as from .filled()")
    if hasattr(value, "detach"):  # a PyTorch tensor, which NumPy refuses while it has a graph or is bfloat16
        value = value.detach().to("cpu", copy=True)  # a storage that NumPy has seen can never be resized
        if str(value.dtype) == "torch.bfloat16":
            return value.float().numpy().astype(BFLOAT16)
        value = value.numpy()
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array: {error}") from None


def real_array(name: str, value: Any) -> np.ndarray[Any, Any]:
    array = as_array(name, value)
    if not np.can_cast(array.dtype, np.float64, "same_kind"):
        raise TypeError(f"{name} has type {array.dtype}; expected real numbers")
    return array
