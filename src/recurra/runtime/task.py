"""A kernel's side of a job: its arguments, and which of the job's tasks it is running."""

from collections.abc import Iterator
from contextlib import contextmanager

from recurra.jit.compiler import Signature
from recurra.jit.control import call
from recurra.jit.values import I8, I64, Index, Pointer, Type, Value, emitter
from recurra.runtime.program import SLOT_SHIFT


class Arguments:
    """The arguments that were recorded for a kernel. It asks for them by name.

    A `Routine`'s kernel starts with `Arguments(signature)`, and then takes what its caller passes.
    """

    def __init__(self, signature: Signature) -> None:
        self._names = signature.names
        self._arguments, self._frame = signature.pointer(I64), signature.pointer(I64)

    @contextmanager
    def _on_entry(self) -> Iterator[None]:
        """Arguments are read once, before any loop, wherever the kernel first mentions them."""
        state = emitter.get()
        body, state.body = state.body, state.entry
        yield
        state.body = body

    def integer(self, name: str) -> Value:
        if name not in self._names:
            self._names.append(name)
        with self._on_entry():
            return self._arguments[self._names.index(name)]

    def pointer(self, name: str, element: Type) -> Pointer:
        argument = self.integer(name)
        with self._on_entry():
            slot = (argument + (1 << (SLOT_SHIFT - 1))) >> SLOT_SHIFT
            return (self._frame.pointer_at(slot, I8) + (argument - (slot << SLOT_SHIFT))).cast(element)

    def word(self, name: str) -> Value:
        """The 64-bit number at the address that the argument gives, as it is when the kernel starts."""
        pointer = self.pointer(name, I64)
        with self._on_entry():
            return pointer[0]

    def call(self, name: str, *passed: Pointer | Index) -> Value:
        """Run the `Routine` that the argument names."""
        routine = self.pointer(name, I64)
        return call(routine.pointer_at(0, I8), routine + 1, self._frame, *passed)


class Task(Arguments):
    """For a kernel that the scheduler calls. If it returns a positive number, the job stops with that."""

    def __init__(self, signature: Signature) -> None:
        super().__init__(signature)
        self.thread, self.group, self.phase, self.index = (signature.integer() for _ in range(4))
