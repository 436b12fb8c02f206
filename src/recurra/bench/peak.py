"""The machine's limits, from kernels that do nothing but multiply and add, or nothing but read."""

import numpy as np

from recurra.bench.race import Contestant
from recurra.jit import targets
from recurra.jit.compiler import Signature, kernel
from recurra.jit.control import Variable, loop
from recurra.jit.values import F32, fma, select, target
from recurra.runtime.call import PreparedCall
from recurra.runtime.memory import address, round_up
from recurra.runtime.recording import Recording
from recurra.runtime.task import Task

_ITERATIONS = 20_000
_TASKS_EACH = 16
_BLOCK = 4096  # bytes that are read in order
_LEAST_READING = 16 << 20  # bytes in a call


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


def reads(signature: Signature) -> None:
    """Each task sums its own blocks, up and down in turn, so as to start with what its cache still has."""
    task, lanes = Task(signature), target().lanes(4)
    blocks, size = task.integer("blocks"), _BLOCK // 4
    own = task.pointer("values", F32) + task.index * blocks * size
    sums = [Variable((own + chain * lanes).load(lanes)) for chain in range(8)]
    for sweep in loop(task.integer("sweeps")):
        for position in loop(blocks):
            block = own + select((sweep & 1) > 0, blocks - 1 - position, position) * size
            for offset in loop(0, size, len(sums) * lanes):
                for chain, total in enumerate(sums):
                    total.add((block + (offset + chain * lanes)).load(lanes))
    for chain, total in enumerate(sums):
        (own + chain * lanes).store(total.get() * 0)


def bandwidth(threads: int, size: int) -> tuple[Contestant, float]:
    """A contestant that reads `size` bytes again and again, and the bytes in one of its calls."""
    recording, blocks = Recording(threads), -(-size // (threads * _BLOCK))
    size = threads * blocks * _BLOCK
    sweeps = 2 * -(-_LEAST_READING // size)
    values = np.ones((size + _BLOCK) // 4, np.float32)
    arguments = {"values": round_up(address(values), _BLOCK), "blocks": blocks, "sweeps": sweeps}
    recording.kept.append(values)
    recording.add(kernel(reads), arguments, cycles=size * sweeps / 32, tasks=threads)
    return Contestant("bandwidth", "", PreparedCall(recording).run), size * sweeps
