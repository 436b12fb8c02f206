"""Preparing a call from a function that records it."""

from collections.abc import Callable

from recurra.runtime.call import PreparedCall
from recurra.runtime.openmp import default_team
from recurra.runtime.pool import Pool
from recurra.runtime.recording import Recording


def prepare(
    record: Callable[[Recording], None], threads: int, team: Callable[[], Pool] = default_team
) -> PreparedCall:
    """`record` declares the slots and emits the kernels. It must be repeatable."""
    recording = Recording(threads)
    record(recording)
    return PreparedCall(recording, team)
