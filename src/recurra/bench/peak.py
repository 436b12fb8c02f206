"""The machine's multiply-add peak, from a kernel that does nothing else."""

from recurra.bench.race import Contestant
from recurra.jit import targets
from recurra.jit.compiler import Signature, kernel
from recurra.jit.control import Variable, loop
from recurra.jit.values import F32, fma, target
from recurra.runtime.call import PreparedCall
from recurra.runtime.recording import Recording
from recurra.runtime.task import Task

_ITERATIONS = 20_000
_TASKS_EACH = 16


def _chains(registers: int) -> int:
    return registers * 3 // 4


def multiply_adds(signature: Signature) -> None:
    task, lanes = Task(signature), target().lanes(4)
    values = task.pointer("values", F32) + task.thread * 1024
    factor = values.load(lanes)
    homes = [values + (chain + 1) * lanes for chain in range(_chains(target().registers))]
    sums = [Variable(home.load(lanes)) for home in homes]
    for _ in loop(_ITERATIONS):
        for total in sums:
            total.set(fma(total.get(), factor, factor))
    for home, total in zip(homes, sums, strict=True):
        home.store(total.get())


def peak(threads: int) -> tuple[Contestant, float]:
    """A contestant that runs at the float32 peak, and the operations in one of its calls."""
    host, recording, tasks = targets.current(), Recording(threads), threads * _TASKS_EACH
    count = tasks * _ITERATIONS * _chains(host.registers)
    arguments = {"values": recording.scratch(4096 * threads)}
    recording.add(kernel(multiply_adds), arguments, cycles=count / 2, tasks=tasks)
    return Contestant("peak", "", PreparedCall(recording).run), 2 * count * host.lanes(4)
