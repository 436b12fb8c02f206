"""A small ragged batch, sorted and packed by the job itself, as NumPy would take longer than the layers do.

The slots "x", "y" and those of the states are as the caller has them, and "lengths" is int64.
"""

from collections.abc import Iterator

from recurra.cpu.conversion import copy
from recurra.cpu.rnn.forward import Forward
from recurra.cpu.rnn.launch import Launch
from recurra.cpu.tokens import Tokens, over_tokens, share_of_tokens
from recurra.jit.compiler import Signature, kernel
from recurra.jit.control import Variable, loop, when
from recurra.jit.storage import ITEMSIZES
from recurra.jit.values import I16, I32, I64, select, select_pointer
from recurra.runtime.job import Task


def sort_rows(signature: Signature) -> None:
    """A counting sort, longest first. It also gives each step's first token."""
    task = Task(signature)
    lengths, order, offsets = (task.pointer(name, I64) for name in ("lengths", "order", "offsets"))
    steps, batch = task.integer("steps"), task.integer("batch")
    counts = offsets  # by length, until the rows are placed
    for length in loop(steps + 1):
        counts[length] = 0
    for row in loop(batch):
        counts[lengths[row]] += 1
    longer = Variable(0)
    for index in loop(steps + 1):
        count = counts[steps - index]
        counts[steps - index] = longer.get()
        longer.add(count)
    for row in loop(batch):
        order[counts[lengths[row]]] = row
        counts[lengths[row]] += 1
    offsets[0] = 0
    for step in loop(steps):  # an entry now counts the rows of at least that length
        offsets[step + 1] += offsets[step]


def move_rows(signature: Signature, itemsize: int) -> None:
    """Between the caller's [steps, batch] rows and sorted ones. Without `offsets`, every row is live."""
    task, element = Task(signature), I16 if itemsize == 2 else I32
    callers, ours = task.pointer("callers", element), task.pointer("ours", element)
    order, offsets = task.pointer("order", I64), task.pointer("offsets", I64)
    batch, size, inward = task.integer("batch"), task.integer("size"), task.integer("inward") > 0
    for step in loop(*share_of_tokens(task)):
        first, live = Variable(step * batch), Variable(batch)
        with when(~offsets.is_null()):
            first.set(offsets[step])
            live.set(offsets[step + 1] - offsets[step])
        for rank in loop(select(inward, live.get(), batch)):
            outer, inner = callers + (step * batch + order[rank]) * size, ours + (first.get() + rank) * size
            with when(rank < live.get()):
                copy(select_pointer(inward, inner, outer), select_pointer(inward, outer, inner), size)
            with when(rank >= live.get()):
                copy(outer, None, size)


class PaddedForward(Forward):
    def callers(self, name: str, width: int) -> Tokens:
        if name == "x" and self.descriptor.input_mode == "linear":  # the input product finds its rows
            return super().callers(name, width)
        size = self.shape.steps * self.shape.batch * width * ITEMSIZES[self.descriptor.dtype]
        return Tokens(self.recording.named(name, size), width, self.descriptor.dtype)

    def state_array(self, name: str, width: int) -> int:
        return self.recording.named(name, self.state_size(width) * self.itemsize)

    @property
    def _order(self) -> int:
        return self.recording.named("order", 8 * self.shape.batch)

    def run_direction(self, launch: Launch, layer: int, direction: int, arrays: dict[str, int]) -> None:
        super().run_direction(launch, layer, direction, arrays | {"x.order": 0 if layer else self._order})

    def windows(self) -> Iterator[Tokens]:
        d, (steps, batch, *_), recording = self.descriptor, self.shape, self.recording
        order, offsets = self._order, recording.named("offsets", 8 * steps + 8)
        self.sequences = self.sequences._replace(offsets=offsets)

        def move(slot: str, ours: Tokens, count: int, inward: bool) -> None:
            itemsize = ITEMSIZES[ours.dtype]
            arguments = {
                "callers": recording.slot(slot),
                "ours": ours.address,
                "order": order,
                "batch": batch,
            }
            arguments |= {"size": ours.stride * itemsize // min(itemsize, 4), "inward": inward}
            arguments["offsets"] = offsets if slot in ("x", "y") else 0
            cycles = batch * (6 + ours.stride * itemsize / 16)
            over_tokens(recording, move_rows, (min(itemsize, 4),), arguments, range(count), cycles)

        def move_states(slot: str, name: str, inward: bool) -> None:
            for index, width in enumerate(d.state_sizes):
                ours = Tokens(self.state_array(f"{name}{index}", width), width, self.sum_type)
                move(f"{slot}{index}", ours, d.num_layers * d.directions, inward)

        tables = {"lengths": recording.slot("lengths"), "order": order, "offsets": offsets}
        recording.add(
            kernel(sort_rows), tables | {"steps": steps, "batch": batch}, cycles=4 * (steps + batch)
        )
        recording.next_round()
        if d.input_mode == "skip":
            move("x", self.callers("x", d.input_size), steps, inward=True)
        move_states("initial", "initial", inward=True)
        move_states("initial", "final", inward=True)  # a row of length 0 keeps its state
        recording.next_round()
        yield from super().windows()
        move("y", self.callers("y", d.output_size), steps, inward=False)
        move_states("final", "final", inward=False)
