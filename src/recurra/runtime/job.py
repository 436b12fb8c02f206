"""Binding a prepared call's slots by name."""

from collections.abc import Hashable, Mapping

from recurra.runtime import memory, recording
from recurra.runtime.call import PreparedCall
from recurra.runtime.pool import Pool
from recurra.runtime.recording import LONGEST_TASK as LONGEST_TASK
from recurra.runtime.task import Task as Task


class Job:
    def __init__(self, recorded: "Recording") -> None:
        self.call = PreparedCall(recorded)
        self.workspace_bytes, self.threads = self.call.workspace_bytes, self.call.threads
        self.notes, self.tape_bytes = recorded.notes, recorded.tape_bytes

    def bind(self, numbers: Mapping[str, int], arrays: Mapping[str, memory.Array]) -> bytes:
        names = [slot.name for slot in self.call.slots]
        values = [memory.address(arrays[name]) if name in arrays else numbers[name] for name in names]
        return b"".join([value.to_bytes(8, "little") for value in values])

    def run(self, team: Pool, slots: bytes, workspace: memory.Block | None = None) -> None:
        self.call.run(*memoryview(slots).cast("Q"))


class Recording(recording.Recording):
    tape_bytes = 0

    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        self._named: dict[Hashable, tuple[int, int]] = {}

    def named(self, name: Hashable, size: int) -> int:
        if name not in self._named or self._named[name][1] < size:
            self._named[name] = self.scratch(size), size
        return self._named[name][0]

    def job(self) -> Job:
        return Job(self)
