"""Tensors as kernels see them: describing, viewing and allocating one.

`Tensor.numpy()` and `torch.from_numpy` both leave a storage that can never be resized again, which breaks
`fully_shard` and `resize_`. So nothing here calls them.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch._C._dynamo.guards import _empty_strided_cpu  # type: ignore[attr-defined]

from recurra.descriptors.checks import NARROW
from recurra.runtime.buffers import Layout
from recurra.runtime.memory import Array, prefer_huge_pages

TYPES = {getattr(torch, name): name for name in ("float32", "float64", *NARROW)}

_WORTH_RECYCLING = 1 << 20  # bytes; below this, malloc seldom returns pages to the system
_RECYCLED_BYTES = 256 << 20
_RECYCLED_STORAGES = 32

_address = Tensor.data_ptr
_type_name = functools.cache(lambda dtype: str(dtype).removeprefix("torch."))


def layout_of(tensor: Tensor) -> Layout:
    return Layout(tuple(tensor.shape), tensor.stride(), _type_name(tensor.dtype))


def addresses(*tensors: Tensor) -> list[int]:
    """Of tensors that are not empty."""
    found = [*map(_address, tensors)]
    if not all(found):
        raise ValueError("a tensor's storage has been freed; expected it in memory")
    return found


class _Exposed:
    """Shows NumPy a tensor's bytes, and keeps them alive."""

    def __init__(self, tensor: Tensor, nbytes: int) -> None:
        self._storage = tensor.untyped_storage()
        data = *addresses(tensor), False
        self.__array_interface__ = {"version": 3, "shape": (nbytes,), "typestr": "|u1", "data": data}


def to_array(tensor: Tensor) -> Array:
    """A view of a CPU tensor's memory, good until its storage is resized."""
    tensor = tensor.resolve_neg()
    layout = layout_of(tensor)
    if not layout.size:
        return np.empty(layout.shape, layout.dtype)
    strides = [stride * layout.itemsize for stride in layout.strides]
    return np.ndarray(layout.shape, layout.dtype, np.asarray(_Exposed(tensor, layout.nbytes)), 0, strides)


def allocator(layout: Layout) -> Callable[[], Tensor]:
    """A function that returns a new, uninitialised CPU tensor of this layout at each call."""
    dtype = getattr(torch, layout.dtype)
    if layout.nbytes < _WORTH_RECYCLING:
        return functools.partial(_empty_strided_cpu, tuple(layout.shape), tuple(layout.strides), dtype)
    return functools.partial(_recycled, layout.nbytes, layout.shape, layout.strides, dtype)


class _Lent(NamedTuple):
    """The storage of a large output. Fresh pages can cost as much as the kernel that fills them."""

    storage: Any
    address: int
    nbytes: int

    def is_idle(self) -> bool:
        """No tensor uses it and nobody else holds it."""
        return torch._C._storage_Use_Count(self.storage._cdata) == 1 and sys.getrefcount(self.storage) == 2

    def is_intact(self) -> bool:
        """It has not been resized, locked by NumPy, or moved to memory that another process shares."""
        storage = self.storage
        return (storage.data_ptr(), storage.nbytes()) == (self.address, self.nbytes) and storage.resizable()


_lent: dict[int, _Lent] = {}  # the most recent last; popping an entry claims it, so this needs no lock


def _recycled(nbytes: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """The size must be exact: `torch.save` writes a whole storage."""
    for key, each in reversed(_lent.copy().items()):
        if each.nbytes == nbytes and each.is_idle() and _lent.pop(key, None) is each:  # noqa: SIM102
            if each.is_idle() and each.is_intact():  # another thread may have had it in between
                tensor = _empty_strided_cpu((0,), (1,), dtype).set_(each.storage, 0, shape, strides)
                _lent[key] = each
                return tensor
    tensor = _empty_strided_cpu(tuple(shape), tuple(strides), dtype)
    storage, address = tensor.untyped_storage(), tensor.data_ptr()
    prefer_huge_pages(address, nbytes)
    if nbytes <= _RECYCLED_BYTES:
        _lent[storage._cdata] = _Lent(storage, address, nbytes)
    total = 0
    for count, (key, each) in enumerate(reversed(_lent.copy().items())):
        total += each.nbytes
        if total > _RECYCLED_BYTES or count >= _RECYCLED_STORAGES:
            _lent.pop(key, None)
    return tensor
