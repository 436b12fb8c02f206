"""Aligned blocks of memory, kept between calls because fresh pages cost more than small kernels do."""

import contextlib
import ctypes
import functools
import math
import mmap
import sys
import weakref
from typing import Any

import numpy as np

type Array = np.ndarray[Any, Any]

LINE = 64  # bytes in a cache line
_KEPT_BYTES = 256 << 20
_KEPT_BLOCKS = 16
_SMALL = 1 << 20
_WORTH_LEASING = 64 << 10
_WORTH_HUGE_PAGES = 4 << 20
_DATA_FIELD = object.__basicsize__  # NumPy's ABI puts an array's data pointer right after the header
_word_at = ctypes.c_size_t.from_address


def address(array: Array) -> int:
    """`array.ctypes.data`, at a tenth of the cost."""
    return _word_at(id(array) + _DATA_FIELD).value


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def padded_stride(width: int, itemsize: int) -> int:
    """A row stride, in elements, at which a column's elements do not compete for one cache set."""
    if width * itemsize <= LINE // 2:
        return width
    lines = round_up(width * itemsize, LINE) // LINE
    return (lines + (lines % 4 == 0)) * LINE // itemsize


def prefer_huge_pages(start: int, size: int) -> None:
    """For fresh memory of another library's, as NumPy does for its own: small pages are slow to fault in."""
    if size >= _WORTH_HUGE_PAGES and sys.platform == "linux":
        first = round_up(start, mmap.PAGESIZE)
        _madvise()(first, start + size - first, mmap.MADV_HUGEPAGE)


@functools.cache
def _madvise() -> Any:
    prototype = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)
    return prototype(("madvise", ctypes.CDLL(None)))


class Arena:
    """Offsets of several buffers in one, each a multiple of `alignment` bytes."""

    def __init__(self, alignment: int) -> None:
        self.size, self._alignment = 0, alignment
        self._offsets: dict[str, int] = {}

    def reserve(self, name: str, size: int) -> None:
        self._offsets[name] = self.size
        self.size += round_up(size, self._alignment)

    def at(self, address: int) -> dict[str, int]:
        return {name: address + offset for name, offset in self._offsets.items()}


class Block:
    """Uninitialised memory that starts on a page."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._owner = np.empty(size + 4096, np.uint8)
        self.address = round_up(address(self._owner), 4096)

    def view(self) -> Array:
        return self._owner[self.address - address(self._owner) :][: self.size]


_idle: list[Block] = []  # list operations are atomic, so this needs no lock


def borrow(size: int) -> Block:
    """The most recently used idle block that fits without much waste, or a new one."""
    for block in _idle[::-1]:
        if size <= block.size <= 2 * size + _SMALL:
            try:
                _idle.remove(block)
            except ValueError:  # another thread took it
                continue
            return block
    for block in _idle[::-1]:  # those that an input has outgrown
        if size // 2 < block.size < size:
            with contextlib.suppress(ValueError):
                _idle.remove(block)
    return Block(size + size // 8)  # room for a slightly longer input next time


def give_back(block: Block) -> None:
    _idle.append(block)
    del _idle[:-_KEPT_BLOCKS]
    while block.size > _SMALL and sum([each.size for each in _idle]) > _KEPT_BYTES:
        del _idle[:1]


def lease(size: int) -> Array:
    """Borrowed bytes, which go back when the array and all views of it are gone."""
    if size < _WORTH_LEASING:
        return np.empty(size, np.uint8)
    block = borrow(size)
    holder = (ctypes.c_uint8 * size).from_address(block.address)
    holder.block = block  # type: ignore[attr-defined]  # finalisers die at exit, while daemon threads compute
    array = np.frombuffer(memoryview(holder), np.uint8)
    weakref.finalize(holder, give_back, block).atexit = False
    return array


def lease_array(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    return lease(math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)
