"""A finished graph, and how it emits its kernels for one set of sizes."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from recurra.graph import steps
from recurra.graph.fusion import fuse
from recurra.graph.packed import Packed
from recurra.graph.placement import Placement, Step
from recurra.graph.schedule import schedule
from recurra.graph.tensors import Input, Recurrence, Tensor
from recurra.graph.views import Memory, View, dense_strides
from recurra.runtime import tuning
from recurra.runtime.buffers import Buffer, Layout
from recurra.runtime.call import PreparedCall
from recurra.runtime.openmp import default_team
from recurra.runtime.pool import Pool
from recurra.runtime.recording import Recording
from recurra.runtime.sizes import Dim, Shape, Tape, derive, value_of

_PATIENCE = 1.0  # seconds
_MOST_PATTERNS = 16

type Around = Callable[[Recording], contextlib.AbstractContextManager[Any]]


class Builder:
    """Gives a graph its inputs and its changing sizes. Graphs that share `packed` share packed weights."""

    def __init__(self, packed: Packed | None = None) -> None:
        self._tape, self._inputs = Tape(), list[Tensor]()
        self._packed = packed or Packed()

    def size(self, example: Any) -> Any:
        """A symbol for an integer, or for a small array, that `Program.sized` is given."""
        return self._tape.given(example)

    def input(self, shape: Sequence[Dim], dtype: str, strides: Sequence[Dim] | None = None) -> Tensor:
        """An array that each run gives. Strides count elements; None means row-major."""
        shape = tuple(shape)
        self._inputs.append(Tensor(shape, dtype, Input(tuple(strides or dense_strides(shape)))))
        return self._inputs[-1]

    def finish(self, outputs: Sequence[Tensor], strides: Sequence[Shape | None] | None = None) -> Program:
        """Each output gets memory of its own, with its `strides`. The tensors cannot be used again."""
        views = [
            View(Memory("output", number), 0, y.shape, tuple(own or dense_strides(y.shape)), y.dtype)
            for number, (y, own) in enumerate(zip(outputs, strides or [None] * len(outputs), strict=True))
        ]
        fuse(list(outputs))
        placement = Placement(schedule(list(outputs)), self._inputs, list(zip(outputs, views, strict=True)))
        return Program(
            self._tape, placement, [*map(placement.view_of_input, self._inputs)], views, self._packed
        )


class _Pattern(NamedTuple):
    """A recording that was made on symbols. It serves all sizes that pass the guards on its tape."""

    tape: Tape
    recording: Recording


class Program:
    """A graph's steps. Their sizes, strides and offsets are places on the tape."""

    def __init__(
        self, tape: Tape, placement: Placement, inputs: list[View], outputs: list[View], packed: Packed
    ) -> None:
        self._tape, placed = tape, [*placement.steps()]
        self.memories: dict[Memory, int] = {}  # each one's number
        self.views: dict[steps.Places, int] = {}
        self.steps = [steps.translate(step, self._number, packed) for step in placed]
        self.inputs, self.outputs = [*map(self._number, inputs)], [*map(self._number, outputs)]
        # A recurrent layer's rounds follow from its exact steps and batch.
        self._has_patterns = not any(type(s) is Step and type(s.operation) is Recurrence for s in placed)
        self._patterns: list[_Pattern] = []
        self._variables, self._has_run = tape.variables(), False

    def _number(self, view: View) -> int:
        place = self._tape.place
        memory = self.memories.setdefault(view.memory, len(self.memories))
        places = (
            memory,
            place(view.offset),
            (*map(place, view.shape),),
            (*map(place, view.strides),),
            view.dtype,
        )
        return self.views.setdefault(places, len(self.views))

    def sized(self, given: Sequence[Any] = ()) -> Sized | None:
        """For a value of each `Builder.size`. None if they would have given another graph."""
        values = self._tape.replay(given)
        return None if values is None else Sized(self, values)

    def prepare(
        self, values: list[Any], threads: int, team: Callable[[], Pool], around: Around
    ) -> PreparedCall:
        """The first sizes are recorded as they are. Others only fill in a pattern, until they prove hot."""

        def record(recording: Recording, values: list[Any] = values) -> None:
            with around(recording):
                Sized(self, values).emit(recording)

        has_run, self._has_run = self._has_run, True
        if not (has_run and self._has_patterns):
            return tuning.prepare(record, threads, team)
        given = [values[place] for place in self._variables]
        for tape, recording in self._patterns:
            if recording.threads == threads and (replayed := tape.replay(given)) is not None:
                break
        else:
            tape, recording, symbols = Tape(), Recording(threads), values.copy()
            for place in self._variables:
                symbols[place] = tape.given(values[place])
            record(recording, symbols)
            self._patterns, replayed = (
                [_Pattern(tape, recording), *self._patterns][:_MOST_PATTERNS],
                tape.examples,
            )
        return tuning.TunedCall(record, PreparedCall(recording, team, replayed), None)


class Sized:
    """A program at one set of sizes. `outputs` are their layouts."""

    def __init__(self, program: Program, values: list[Any]) -> None:
        self._program, self._values, self._views = program, values, [*program.views]
        self.outputs = [*map(self._layout, program.outputs)]

    def _layout(self, view: int) -> Layout:
        *_, shape, strides, dtype = self._views[view]
        return Layout(
            (*map(self._values.__getitem__, shape),), (*map(self._values.__getitem__, strides),), dtype
        )

    def value(self, symbol: Any) -> Any:
        """What a size or another symbol is here. Anything else is returned as it is."""
        return value_of(symbol, self._values)

    def prepare(
        self, threads: int, team: Callable[[], Pool] = default_team, around: Around = contextlib.nullcontext
    ) -> PreparedCall:
        """A call that takes the address of each input, and then of each output.

        The graph is recorded inside `around(recording)`, which must be the same for all of a program's sizes.
        """
        return self._program.prepare(self._values, threads, team, around)

    def emit(self, recording: Recording) -> None:
        program = self._program
        slots = {
            "input": [recording.input(f"x{n}", self._layout(view)) for n, view in enumerate(program.inputs)],
            "output": [recording.output(f"y{n}", layout) for n, layout in enumerate(self.outputs)],
        }

        def address(memory: Memory) -> int:
            if memory.kind == "scratch":
                return recording.scratch(self.value(memory.detail))
            if memory.kind == "constant":
                return recording.constant(derive(np.require, self.value(memory.detail), None, "CA"))
            return slots[memory.kind][memory.detail].address

        starts, layouts = [*map(address, program.memories)], map(self._layout, range(len(self._views)))
        buffers = [
            Buffer(starts[memory] + self._values[offset] * layout.itemsize, layout)
            for (memory, offset, *_), layout in zip(self._views, layouts, strict=True)
        ]
        recording.kept.append(program.steps)  # they have the packed weights
        for step in _with_progress(program.steps):
            step(recording, buffers, self.value)


def _with_progress(emitters: Sequence[steps.Emit]) -> Iterator[steps.Emit]:
    """Emitting takes long only where it compiles. A terminal is then told how far it has got."""
    start, shown = time.perf_counter(), ""
    for number, step in enumerate(emitters):
        if time.perf_counter() - start > _PATIENCE and sys.stderr and sys.stderr.isatty():
            shown = f"recurra: preparing kernels, {number} of {len(emitters)}"
            print(shown, end="\r", file=sys.stderr, flush=True)
        yield step
    if shown:
        print(" " * len(shown), end="\r", file=sys.stderr, flush=True)
