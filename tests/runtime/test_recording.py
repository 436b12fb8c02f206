"""Recordings that include others."""

import numpy as np

from recurra.jit.compiler import kernel
from recurra.jit.values import I64
from recurra.runtime.call import PreparedCall
from recurra.runtime.recording import Recording, Routine
from recurra.runtime.task import Arguments, Task


def amount(signature):
    return Arguments(signature).integer("amount")


def add(signature):
    task = Task(signature)
    task.pointer("y", I64)[task.index] = task.pointer("x", I64)[task.index] + task.call("amount")


def test_a_part_runs_on_the_slots_scratch_and_numbers_that_it_is_given():
    part = Recording(2)
    x, y, number, middle = part.slot("x"), part.slot("y"), part.slot("number"), part.scratch(32)
    for source, result, extra in [(x, middle, number), (middle, y, number + 1)]:
        routine = Routine(kernel(amount), {"amount": extra})
        part.add(kernel(add), {"x": source, "y": result, "amount": routine}, cycles=1e5, tasks=4)
        part.finish_rounds()
    whole = Recording(2)
    places = [whole.slot("x", 32), *(whole.scratch(32) for _ in range(3)), whole.slot("y", 40, True) + 8]
    for index in range(4):
        whole.include(part, [places[index], places[index + 1], 10**index])
    x, y, call = np.arange(4), np.zeros(5, np.int64), PreparedCall(whole)
    call.run(x.ctypes.data, y.ctypes.data)
    assert y.tolist() == [0, *(x + 2 * 1111 + 4)]
