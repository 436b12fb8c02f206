"""Checking and converting the arrays that users pass. Kernels trust whatever leaves this file."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from recurra.descriptors import checks
from recurra.runtime.memory import Array

_DENSE = 0x101  # NumPy's flags for C order and alignment


def is_plain(value: Any, dtype: np.dtype[Any]) -> bool:
    """Whether kernels can read it as it lies."""
    return type(value) is np.ndarray and value.dtype is dtype and value.flags.num & _DENSE == _DENSE


def floats(name: str, value: Any, dtype: np.dtype[Any] | None = None) -> Array:
    """Real numbers as an aligned array of `dtype`, or in their own type."""
    if type(value) is np.ndarray and value.dtype is dtype and value.flags.aligned:
        return value
    array = checks.real_array(name, value)
    with np.errstate(over="ignore"):  # what is too large becomes infinite, and saturates a gate
        return np.require(array, dtype, "A")


def working_type(array: Array) -> str:
    """The type to compute in when the user names none."""
    return "float64" if array.dtype.name == "float64" else "float32"


def read_only_copy(array: Array, dtype: Any) -> Array:
    with np.errstate(over="ignore"):
        copy = np.array(array, dtype, order="C")
    copy.flags.writeable = False
    return copy


def check_shape(name: str, array: Array, shape: tuple[int, ...], meaning: str = "") -> Array:
    if array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape}; expected {shape}{meaning and ': '}{meaning}")
    return array


def states(
    name: str, value: Any, shapes: Sequence[tuple[int, ...]], dtype: np.dtype[Any]
) -> list[Array] | None:
    """One array for each state, from an array or, where the cell has several, a tuple of them."""
    if value is None:
        return None
    if len(shapes) == 1:
        value = value if type(value) is tuple and len(value) == 1 else (value,)
    elif not isinstance(value, (tuple, list)) or len(value) != len(shapes):
        found = (
            f"{len(value)} entries" if isinstance(value, (tuple, list)) else f"type {type(value).__name__}"
        )
        raise TypeError(f"{name} has {found}; expected a tuple of {len(shapes)} arrays")
    parts = [floats(name, part, dtype) for part in value]
    for index, part in enumerate(parts):
        if part.shape != shapes[index]:
            label = f"{name}[{index}]" if len(shapes) > 1 else name
            check_shape(label, part, shapes[index])
    return parts


def one_or_tuple(arrays: Sequence[Any]) -> Any:
    return arrays[0] if len(arrays) == 1 else tuple(arrays)


def lengths(value: Any, steps: int, rows: int) -> Array | None:
    if value is None:
        return None
    array = check_shape("lengths", checks.as_array("lengths", value), (rows,), "one for each row")
    if array.dtype.kind not in "iuf":
        raise TypeError(f"lengths has type {array.dtype}; expected integers")
    if array.dtype.kind != "f" and min(values := array.tolist() or [0]) >= 0 and max(values) <= steps:
        return array.astype(np.int64)  # lists check quicker
    wrong = (array < 0) | (array > steps)
    if array.dtype.kind == "f":
        wrong |= array != np.round(array)
    if np.count_nonzero(wrong):
        row = int(wrong.argmax())
        raise ValueError(f"lengths[{row}] is {array[row]}; expected an integer from 0 to {steps}")
    return array.astype(np.int64)


def flags(name: str, value: Any, shape: tuple[int, ...]) -> Array:
    """Booleans, from booleans or from zeros and ones."""
    array = check_shape(name, checks.as_array(name, value), shape)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} has type {array.dtype}; expected booleans")
    result = array.astype(bool)
    if array.dtype.kind != "b" and (array != result).any():
        raise ValueError(f"{name} holds {array[array != result][0]}; expected booleans, or 0 and 1")
    return result


def rows(value: Any, count: int) -> Array:
    """Row numbers, from one number, several, or a boolean mask."""
    array = checks.as_array("rows", value)
    if array.dtype.kind == "b":
        return np.flatnonzero(check_shape("rows", array, (count,), "a mask has one entry for each row"))
    if array.size and (array.dtype.kind not in "iu" or array.ndim > 1):
        raise TypeError(f"rows is {value!r}; expected row numbers or a boolean mask")
    if array.size and (array.min() < -count or array.max() >= count):
        raise IndexError(f"rows is {value!r}; expected numbers below the batch size, {count}")
    return array.astype(np.int64)
