"""Checking and converting the arrays that users pass. Kernels trust whatever leaves this file."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from recurra.descriptors import checks
from recurra.runtime.buffers import Layout
from recurra.runtime.memory import LINE, Array, address

_DENSE = 0x101  # NumPy's flags for C order and alignment
_WORTH_ALIGNING = 32 << 10  # bytes


def is_plain(value: Any, dtype: np.dtype[Any]) -> bool:
    """Whether it is an aligned array of `dtype` in C's order."""
    return type(value) is np.ndarray and value.dtype is dtype and value.flags.num & _DENSE == _DENSE


def floats(name: str, value: Any, dtype: np.dtype[Any] | None = None) -> Array:
    """Real numbers as an aligned array of `dtype`, or in their own type, without negative strides."""
    if type(value) is np.ndarray and value.dtype is dtype and value.flags.num & _DENSE == _DENSE:
        return value
    array = checks.real_array(name, value)
    if not array.flags.aligned or (dtype is not None and array.dtype != dtype):
        with np.errstate(over="ignore"):  # what is too large becomes infinite, and saturates a gate
            array = np.require(array, dtype, "A")
    return array if min(array.strides, default=0) >= 0 else array.copy()


def layout(shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype[Any]) -> Layout:
    """Of an array as `floats` gives it. An axis of one entry may have any stride, even a negative one."""
    return Layout(shape, tuple([max(0, stride) // dtype.itemsize for stride in strides]), dtype.name)


def layout_of(array: Array) -> Layout:
    return layout(array.shape, array.strides, array.dtype)


def allocator(layout: Layout) -> Callable[[], Array]:
    """A function that returns a new, uninitialised array of a layout without gaps at each call."""
    dtype = np.dtype(layout.dtype)
    strides = tuple([stride * dtype.itemsize for stride in layout.strides])
    nbytes = layout.nbytes
    if not nbytes or (nbytes < _WORTH_ALIGNING and layout == Layout.dense(layout.shape, layout.dtype)):
        return functools.partial(np.empty, layout.shape, dtype)

    def allocate() -> Array:
        """On a cache line, or threads that write neighbouring rows would take it from each other."""
        memory = np.empty(nbytes + LINE, np.uint8)
        return np.ndarray(layout.shape, dtype, memory, -address(memory) % LINE, strides)

    return allocate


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


def states(name: str, value: Any, count: int, dtype: np.dtype[Any]) -> list[Array]:
    """One array for each of `count` states, from an array or a tuple of them; or none, from None."""
    if value is None:
        return []
    if count == 1:
        return [floats(name, value[0] if type(value) is tuple and len(value) == 1 else value, dtype)]
    if not isinstance(value, (tuple, list)) or len(value) != count:
        found = (
            f"{len(value)} entries" if isinstance(value, (tuple, list)) else f"type {type(value).__name__}"
        )
        raise TypeError(f"{name} has {found}; expected a tuple of {count} arrays")
    return [floats(name, part, dtype) for part in value]


def one_or_tuple(arrays: Sequence[Any]) -> Any:
    return arrays[0] if len(arrays) == 1 else tuple(arrays)


def integers(name: str, value: Any) -> Array:
    """A dense int64 copy of whole numbers."""
    array = checks.as_array(name, value)
    if array.dtype.kind not in "iuf":
        raise TypeError(f"{name} has type {array.dtype}; expected integers")
    if array.dtype.kind == "f" and (wrong := ~((array == np.round(array)) & (abs(array) < 2.0**62))).any():
        raise ValueError(f"{name}[{wrong.argmax()}] is {array.flat[wrong.argmax()]}; expected an integer")
    return array.astype(np.int64, order="C")


def flags(name: str, value: Any) -> Array:
    """A dense boolean copy of booleans, or of zeros and ones."""
    array = checks.as_array(name, value)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} has type {array.dtype}; expected booleans")
    result = array.astype(bool, order="C")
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
