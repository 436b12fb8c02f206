"""Copying contiguous numbers from one type to another."""

from recurra.jit.compiler import Signature, kernel
from recurra.jit.control import loop
from recurra.jit.storage import stored
from recurra.jit.values import F32, I8, I16, Pointer, Value, constant, minimum, target
from recurra.runtime.memory import round_up
from recurra.runtime.recording import Recording
from recurra.runtime.task import Task

_PIECE = 64  # numbers that go to one task together
_FEWEST = 1024  # numbers in a task


def zero_for(pointer: Pointer, lanes: int = 0) -> Value:
    """Zero, in the type that is stored through this pointer."""
    return constant(0, F32 if pointer.element == I16 else pointer.element, lanes)


def copy(result: Pointer, source: Pointer | None, size: Value) -> None:
    """Without a source, write zeros."""
    lanes = target().lanes(4)
    for start, stop, count in ((0, size & -lanes, lanes), (size & -lanes, size, 1)):
        for index in loop(start, stop, count):
            result[index] = (source + index).load(count) if source else zero_for(result, count)


def conversion(signature: Signature, result_type: str, source_type: str | None) -> None:
    task = Task(signature)
    size, each = task.integer("size"), task.integer("each")
    first = minimum(task.index * each, size)
    source = stored(task.pointer("source", I8), source_type) + first if source_type else None
    copy(stored(task.pointer("result", I8), result_type) + first, source, minimum(size - first, each))


def convert(recording: Recording, result: tuple[int, str], source: tuple[int, str] | None, size: int) -> None:
    """Emit a copy of `size` contiguous numbers. Each side is (address, type). No source means zeros."""
    tasks = recording.tasks_for(size / 4, max(recording.threads, size // _FEWEST))
    arguments = {"result": result[0], "source": source[0] if source else 0, "size": size}
    arguments["each"] = round_up(-(-size // tasks), _PIECE)
    recording.add(
        kernel(conversion, result[1], source and source[1]), arguments, cycles=size / 4, tasks=tasks
    )
