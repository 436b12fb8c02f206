"""The prepared call: a finished recording, which runs on new buffers as one foreign call."""

import copy
import functools
import logging
import struct
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from recurra.runtime import memory
from recurra.runtime.openmp import default_team
from recurra.runtime.pool import Pool, own_team
from recurra.runtime.program import PAUSED, Frame
from recurra.runtime.recording import Recording
from recurra.runtime.sizes import value_of

log = logging.getLogger("recurra")
_is_logging = log.isEnabledFor

_SMALL_WORKSPACE = 512 << 10  # bytes; such workspaces are all alike, so that finding one takes no search
_small_workspaces: list[memory.Block] = []


class PreparedCall:
    """Runs a recording. It keeps nothing from run to run, so any number of threads can share it.

    `team` gives the pool whose threads should run it. `values` are as for `Recording.finish`.
    """

    def __init__(
        self, recording: Recording, team: Callable[[], Pool] = default_team, values: Sequence[Any] = ()
    ) -> None:
        self._team, self._most_threads = team, recording.threads
        self._program, self.workspace_bytes = recording.finish(values)
        self.threads, self.cycles, self.notes = (
            recording.useful_threads,
            int(recording.cycles),
            recording.notes,
        )
        self.slots = [slot._replace(nbytes=value_of(slot.nbytes, values)) for slot in recording.slots]
        self._address, self._kept = memory.address(self._program), (recording.kept, values)
        self._pack_frame = struct.Struct(f"{len(Frame) + len(self.slots)}Q").pack
        self._alone = own_team()  # it needs no workers for one thread, so it serves a forked child too

    def run(self, *values: int, stop: Callable[[], bool] | None = None) -> int:
        """Run with an address or a number for each slot. The caller keeps that memory alive.

        Returns 0, or the number with which a kernel stopped the job. A long job pauses now and then, and
        if `stop()` is true at that time, it ends there with PAUSED.
        """
        if _is_logging(logging.INFO):
            self.explain()
        is_small = self.workspace_bytes <= _SMALL_WORKSPACE
        try:
            workspace = _small_workspaces.pop() if is_small else memory.borrow(self.workspace_bytes)
        except IndexError:
            workspace = memory.Block(_SMALL_WORKSPACE)
        team, threads = self._alone, self.threads
        if threads > 1:
            team = self._team().stand_in()
            threads = team.hire(threads, self.cycles)
        # No thread is inside the job while it is paused, so an interrupt here leaves nothing running.
        outcome = team.launch(
            self._pack_frame(0, workspace.address, self._address, threads, team.address, 0, *values)
        )
        while outcome == PAUSED and not (stop and stop()):
            outcome = team.launch(
                self._pack_frame(0, workspace.address, self._address, threads, team.address, 1, *values)
            )
        if is_small:
            _small_workspaces.append(workspace)
        else:
            memory.give_back(workspace)
        return outcome

    def bind(self, *values: int) -> Callable[[], int]:
        """`run` with these values, for a stream. To look for another library's threads would slow a step."""
        bound = copy.copy(self)
        bound._team = own_team
        return functools.partial(bound.run, *values)

    def explain(self) -> None:
        if self.notes:
            log.info("%d of %d thread(s): %s", self.threads, self._most_threads, "; ".join(self.notes))


class Signatures[Prepared](dict[Hashable, Prepared]):
    """What a front end has prepared, by all that its checks and its recording depend on."""

    MOST = 512

    def keep(self, signature: Hashable, prepared: Prepared) -> Prepared:
        if len(self) >= self.MOST:
            self.clear()
        self[signature] = prepared
        return prepared
