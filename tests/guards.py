"""Guard pages: every buffer that a kernel sees lies against memory that faults when touched."""

import ctypes
import itertools
import mmap

import numpy as np

from recurra.runtime import memory
from recurra.runtime.call import PreparedCall
from recurra.runtime.recording import Recording
from recurra.runtime.sizes import derive

_libc = ctypes.CDLL(None)
_sides = itertools.count()


def guarded_bytes(size):
    """Bytes of 0xFF, which are NaN as floats. Most end at a guard page; every third starts at one."""
    inside = memory.round_up(max(size, 1), mmap.PAGESIZE)
    whole = np.frombuffer(mmap.mmap(-1, inside + 2 * mmap.PAGESIZE), np.uint8)
    whole[:] = 0xFF
    for start in (0, mmap.PAGESIZE + inside):
        assert (
            _libc.mprotect(ctypes.c_void_p(whole.ctypes.data + start), ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
        )
    start = mmap.PAGESIZE + (inside - size if next(_sides) % 3 else 0)
    return whole[start : start + size]


def guarded(array):
    copy = np.ndarray(
        array.shape, array.dtype, guarded_bytes(array.nbytes), strides=array.strides if array.size else None
    )
    copy[...] = array
    return copy


def _bytes_at(address, size):
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))


def install(monkeypatch):
    """Give jobs guarded copies of their arrays, and guarded scratch."""
    run_call = PreparedCall.run

    def guarded_call(self, *values, **options):
        """An array that is given twice is still one array."""
        sizes, written = {}, set()
        for slot, value in zip(self.slots, values, strict=True):
            if slot.nbytes and value:
                sizes[value] = max(slot.nbytes, sizes.get(value, 0))
                written |= {value} if slot.is_written else set()
        copies = {address: guarded(_bytes_at(address, size)) for address, size in sizes.items()}
        moved = [
            copies[value].ctypes.data if slot.nbytes and value else value
            for slot, value in zip(self.slots, values, strict=True)
        ]
        outcome = run_call(self, *moved, **options)
        for address, copy in copies.items():
            if address in written:
                _bytes_at(address, len(copy))[:] = copy
        return outcome

    def guarded_scratch(self, size):
        return self.constant(derive(lambda size: guarded_bytes(memory.round_up(size, 8)), size))

    def guarded_block(self, size):
        self.size, self._owner = size, guarded_bytes(memory.round_up(size, 8))
        self.address = self._owner.ctypes.data

    monkeypatch.setattr(PreparedCall, "run", guarded_call)
    monkeypatch.setattr(Recording, "scratch", guarded_scratch)
    monkeypatch.setattr(memory.Block, "__init__", guarded_block)
    monkeypatch.setattr(memory, "_idle", [])
    monkeypatch.setattr(memory, "_WORTH_LEASING", 0)
