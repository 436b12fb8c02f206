"""Hashing arrays block by block, to notice that one has been written to.

    lanes = 0;  for each of the block's vectors:  lanes = mix(lanes + vector)
    hash = the sum of mix(mix(lanes)), taken as 64-bit numbers

`mix` is one-to-one and not linear: a sum of products would miss, say, a change of every sign. Each lane
has its own multiplier, so numbers that swap places are noticed too. A block of zeros hashes to 0.
"""

from typing import NamedTuple

from recurra.jit.compiler import Signature
from recurra.jit.control import Variable, local_array, loop, when
from recurra.jit.values import (
    I8,
    I32,
    I64,
    Pointer,
    Value,
    constant,
    minimum,
    select,
    vector,
)
from recurra.runtime.program import SLOT_SHIFT
from recurra.runtime.task import Task

BLOCK_BYTES = 256
CHANGED = 0xF1  # the number with which the kernel stops a job
_LANES = 8
_VECTORS = BLOCK_BYTES // (4 * _LANES)
_MULTIPLIERS = [(0x9E3779B1 * (2 * lane + 1)) % (1 << 32) for lane in range(_LANES)]  # odd, so invertible
_FOLD = 15  # multiplying carries changes up only; this shift brings them down again


class Watched(NamedTuple):
    """An array's row in the kernel's table.

    The words of a fingerprint are a count of calls and then, for each array, its anchor and its blocks'
    hashes. The anchor is a block that is always checked.
    """

    slot: int  # the argument that gives its address
    nbytes: int
    anchor_word: int
    period: int  # one block in so many is checked at a call


class _Task(Task):
    def array(self, slot: Value) -> Pointer:
        return self._frame.pointer_at(slot >> SLOT_SHIFT, I8)


def _mix(lanes: Value) -> Value:
    product = lanes * vector(_MULTIPLIERS, I32)
    return product ^ ((product >> _FOLD) & ((1 << (32 - _FOLD)) - 1))


def _hash(block: Pointer) -> Value:
    lanes = constant(0, I32, _LANES)
    for index in range(_VECTORS):
        lanes = _mix(lanes + (block + 4 * _LANES * index).cast(I32).load(_LANES))
    words = _mix(_mix(lanes)).bits_as(I64)
    while words.lanes > 1:
        half = words.lanes // 2
        words = words.slice(0, half) + words.slice(half, half)
    return words.first()


def fingerprint(signature: Signature, stores: bool) -> Value:
    """Store the blocks' hashes, or return CHANGED if one differs. Without `words`, it does nothing."""
    task = _Task(signature)
    words, tasks, differences = task.pointer("words", I64), task.integer("tasks"), Variable(0)
    padded = local_array(I8, BLOCK_BYTES)

    def visit(block: Pointer, stored: Pointer) -> None:
        if stores:
            stored.store(_hash(block))
        else:
            differences.set(differences.get() | (_hash(block) ^ stored.load()))

    with when(~words.is_null()):
        calls = words[0]
        for index in loop(task.integer("arrays")):
            row = task.pointer("table", I64) + index * len(Watched._fields)
            slot, nbytes, anchor_word, period = (row[field] for field in range(len(Watched._fields)))
            array, hashes = task.array(slot), words + anchor_word + 1
            with when((nbytes > 0) & (nbytes < BLOCK_BYTES) & task.index.equals(0)):
                padded.store(constant(0, I8, BLOCK_BYTES))
                for byte in loop(nbytes):
                    padded[byte] = array[byte]
                visit(padded, hashes)
            with when(nbytes >= BLOCK_BYTES):
                blocks, last_start = (nbytes + (BLOCK_BYTES - 1)) // BLOCK_BYTES, nbytes - BLOCK_BYTES
                first, end = (blocks * (task.index + side) // tasks for side in (0, 1))
                for block in loop(first + calls % period, end, period):
                    visit(array + minimum(block * BLOCK_BYTES, last_start), hashes + block)
                with when(period > 1):
                    anchor = words[anchor_word]
                    visit(array + minimum(anchor * BLOCK_BYTES, last_start), hashes + anchor)
        with when(tasks.equals(1)):  # a sample is always one task
            words[0] = calls + 1
    return select(differences.get().equals(0), 0, CHANGED)
