"""Fingerprints of arrays, which a job checks before it uses a packed copy of them."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from recurra.cpu.fingerprint import BLOCK_BYTES, CHANGED, Watched, fingerprint
from recurra.jit.compiler import kernel
from recurra.runtime import memory
from recurra.runtime.call import PreparedCall
from recurra.runtime.recording import Recording

__all__ = ["CHANGED", "Fingerprint", "checking", "is_always_whole"]

_CYCLES_A_BLOCK = 48  # from the last cache or beyond, which is where weights lie that no product reads
_FREE_BLOCKS = 64  # so many cost well under a microsecond
_WHOLE_SHARE = 0.04  # of a call's cycles, up to which every block is checked
_SAMPLE_SHARE = 0.005
_FEWEST_SAMPLES = 3  # in each array, besides its anchor


def _blocks(nbytes: int) -> int:
    return -(-nbytes // BLOCK_BYTES)


def _anchor_words(sizes: Sequence[int]) -> list[int]:
    """Where each array's words start, and then where the last one's end."""
    return list(itertools.accumulate([1 + _blocks(size) for size in sizes], initial=1))


def is_always_whole(sizes: Sequence[int]) -> bool:
    """Whether arrays of these sizes in bytes are too small ever to be sampled."""
    return sum(map(_blocks, sizes)) <= _FREE_BLOCKS


def _declare(recording: Recording, sizes: Sequence[int]) -> list[int]:
    number = len(recording.slots)  # a recording may check several fingerprints
    return [
        recording.slot(f"fingerprint{number}", 8 * _anchor_words(sizes)[-1], is_written=True),
        *(recording.slot(f"fingerprint{number}.{index}", size) for index, size in enumerate(sizes)),
    ]


def _emit(recording: Recording, slots: list[int], sizes: Sequence[int], period: int, stores: bool) -> None:
    periods = [max(1, min(period, _blocks(size) // _FEWEST_SAMPLES)) for size in sizes]
    table = [*map(Watched, slots[1:], sizes, _anchor_words(sizes), periods)]
    blocks = sum(_blocks(row.nbytes) // row.period for row in table)
    cycles = blocks * _CYCLES_A_BLOCK
    tasks = 1 if period > 1 or is_always_whole(sizes) else recording.tasks_for(cycles, blocks)
    arguments = {
        "words": slots[0],
        "table": recording.constant(np.array(table, np.int64)),
        "arrays": len(table),
        "tasks": tasks,
    }
    recording.add(kernel(fingerprint, stores), arguments, cycles=cycles, tasks=tasks)


@contextlib.contextmanager
def checking(recording: Recording, sizes: Sequence[int], may_sample: bool) -> Iterator[None]:
    """What is recorded inside runs only if some arrays, of `sizes` bytes, still have their fingerprint.

    Otherwise the job stops with `CHANGED`, having written nothing. On entry this declares its slots: one
    for `Fingerprint.address`, where 0 skips the check, and one for each array.

    With `may_sample`, a check that would slow the job covers evenly spread blocks of every array, and
    other ones at each call.
    """
    slots = _declare(recording, sizes)
    recording.finish_rounds()
    own_round = recording.round
    recording.next_round()
    yield
    period, blocks = 1, sum(map(_blocks, sizes))
    if (
        may_sample
        and not is_always_whole(sizes)
        and blocks * _CYCLES_A_BLOCK > _WHOLE_SHARE * recording.cycles
    ):
        duration = recording.cycles / recording.useful_threads
        period = int(blocks / max(1, _SAMPLE_SHARE * duration / _CYCLES_A_BLOCK))
    recording.round = own_round
    _emit(recording, slots, sizes, period, stores=False)
    recording.finish_rounds()


@functools.lru_cache(512)
def _whole(sizes: tuple[int, ...], threads: int, stores: bool) -> PreparedCall:
    recording = Recording(threads)
    _emit(recording, _declare(recording, sizes), sizes, 1, stores)
    return PreparedCall(recording)


class Fingerprint:
    """Of the bytes now at `addresses`. Take it before packing them, so that no write can fall between."""

    def __init__(self, addresses: Sequence[int], sizes: Sequence[int], threads: int) -> None:
        self._sizes, starts = tuple(sizes), _anchor_words(sizes)
        self._words = np.zeros(starts[-1], np.int64)
        self.address = memory.address(self._words)
        _whole(self._sizes, threads, stores=True).run(self.address, *addresses)
        # Scaling a sparse array leaves most blocks as they were, so its anchor is one that is not all zeros.
        for start, end in itertools.pairwise(starts):
            if end - start > 2:
                self._words[start] = np.argmax(self._words[start + 1 : end] != 0)

    def matches(self, addresses: Sequence[int], threads: int) -> bool:
        """Whether every byte of the arrays at `addresses` is as it was."""
        return not _whole(self._sizes, threads, stores=False).run(self.address, *addresses)
