"""A finished graph, and how it emits its kernels for one set of sizes."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from recurra.graph import steps
from recurra.graph.fusion import fuse
from recurra.graph.placement import Placement
from recurra.graph.schedule import schedule
from recurra.graph.sizes import Dim, Shape, Symbol, Tape
from recurra.graph.tensors import Input, Tensor
from recurra.graph.views import Memory, View, dense_strides
from recurra.runtime.buffers import Buffer, Layout
from recurra.runtime.recording import Recording

_PATIENCE = 1.0  # seconds


class Builder:
    """Gives a graph its inputs and its changing sizes. Graphs that share `packed` share packed weights."""

    def __init__(self, packed: steps.Packed | None = None) -> None:
        self._tape, self._inputs = Tape(), list[Tensor]()
        self._packed = {} if packed is None else packed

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
        return Program(self._tape, placement, views, self._packed)


class Program:
    """A graph's steps. Their sizes, strides and offsets are places on the tape."""

    def __init__(self, tape: Tape, placement: Placement, outputs: list[View], packed: steps.Packed) -> None:
        self._tape = tape
        self.memories: dict[Memory, int] = {}  # each one's number
        self.views: dict[steps.Places, int] = {}
        self.steps = [steps.translate(step, self._number, packed) for step in placement.steps()]
        self.outputs = [*map(self._number, outputs)]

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


class Sized:
    """A program at one set of sizes. `outputs` are their layouts."""

    def __init__(self, program: Program, values: list[Any]) -> None:
        self._program, self._values, at = program, values, values.__getitem__
        self._layouts = [
            Layout((*map(at, shape),), (*map(at, strides),), dtype)
            for *_, shape, strides, dtype in program.views
        ]
        self.outputs = [self._layouts[number] for number in program.outputs]

    def value(self, symbol: Any) -> Any:
        """What a size or another symbol is here. Anything else is returned as it is."""
        return self._values[symbol.place] if isinstance(symbol, Symbol) else symbol

    def emit(self, recording: Recording, inputs: Sequence[int], outputs: Sequence[int]) -> None:
        """Record the graph, given the address of each input and output."""

        def address(memory: Memory) -> int:
            if memory.kind == "scratch":
                return recording.scratch(self.value(memory.detail))
            if memory.kind == "constant":
                return recording.constant(np.require(self.value(memory.detail), requirements=["C", "A"]))
            return (inputs if memory.kind == "input" else outputs)[memory.detail]

        starts = [*map(address, self._program.memories)]
        buffers = [
            Buffer(starts[memory] + (self._values[offset] and self._values[offset] * layout.itemsize), layout)
            for (memory, offset, *_), layout in zip(self._program.views, self._layouts, strict=True)
        ]
        recording.kept.append(self._program)  # it has the packed weights
        for step in _with_progress(self._program.steps):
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
