"""What a job is recorded for, and what its forward and backward passes share."""

from collections.abc import Hashable
from typing import NamedTuple

from recurra.cpu import dropout
from recurra.cpu.rnn.launch import Launch, Sequences
from recurra.cpu.rnn.layout import StepLayout
from recurra.cpu.rnn.network import NO_MASKS, Masks
from recurra.cpu.rnn.plan import Hardware, Plan, plan
from recurra.cpu.rnn.weights import FIRST_FREE_ROUND, Weights
from recurra.cpu.tokens import Tokens
from recurra.descriptors.rnn import RNNDescriptor
from recurra.jit.storage import ITEMSIZES
from recurra.runtime import machine
from recurra.runtime.memory import padded_stride

WINDOW_BYTES = 2 << 20  # of a layer's output, between one layer and the next


class Shape(NamedTuple):
    """What a job is recorded for."""

    steps: int
    batch: int
    offsets: bytes | None  # if ragged, as int64: each step's first token and the total; empty for any lengths
    resets: bool
    all_states: bool
    threads: int
    live: bool = False  # the weights are not packed
    masks: Masks = NO_MASKS
    tape: str = ""  # for training: "keep" or "recompute"
    narrow_states: bool = False  # the initial and final states are in the descriptor's type
    padded: bool = False  # the job sorts and packs the rows, for any lengths

    def for_any_lengths(self, d: RNNDescriptor) -> "Shape":
        """Lengths seldom repeat. Where scratch for the padded size is small, one job serves them all."""
        is_small = self.steps * self.batch * d.output_size * 8 <= 2 * WINDOW_BYTES
        counts_tokens = self.tape or self.masks or d.bidirectional == "sum"
        return self._replace(offsets=b"") if self.offsets and is_small and not counts_tokens else self

    def tokens(self, times: range) -> range:
        if not self.offsets:
            return range(times.start * self.batch, times.stop * self.batch)
        offsets = memoryview(self.offsets).cast("q")
        return range(offsets[times.start], offsets[times.stop])


class Pass:
    """What forward and backward passes share: plans, states, masks, and directions side by side."""

    def __init__(self, weights: Weights, shape: Shape) -> None:
        self.weights, self.shape = weights, shape
        self.network, self.recording = weights.network, weights.recording
        self.descriptor, self.itemsize = self.network.descriptor, self.network.itemsize
        self.sum_type = self.network.sum_type
        self.hardware = Hardware(shape.threads, machine.cache_bytes())
        slot = self.recording.slot
        offsets, resets = (
            (0 if shape.offsets is None or shape.padded else slot("offsets")),
            (slot("resets") if shape.resets else 0),
        )
        self.sequences = Sequences(shape.steps, shape.batch, offsets, resets, slot("calls"))
        self.times = range(shape.steps)
        self.recording.round = FIRST_FREE_ROUND
        self._launches: dict[StepLayout, Launch] = {}
        self._layer_start = self._layer_end = 0

    def plan(self, layout: StepLayout, hardware: Hardware) -> Plan:
        d, steps = self.descriptor, self.shape.steps
        return plan(
            layout, d.directions, steps, -(-len(self.shape.tokens(range(steps))) // steps), d.algo, hardware
        )

    def launch(self, layout: StepLayout, layer: int) -> Launch:
        if layout not in self._launches:
            chosen = self.plan(layout, self.hardware)
            self._launches[layout] = Launch(layout, chosen, self.sequences, self.descriptor)
            self.recording.notes.append(f"from layer {layer}: {chosen}")
        return self._launches[layout]

    def begin_direction(self, direction: int, together: bool) -> None:
        if direction == 0:
            self._layer_start = self.recording.round
        self._layer_end = self.recording.round
        if together:
            self.recording.round = self._layer_start

    def end_direction(self) -> None:
        self.recording.round = max(self.recording.round, self._layer_end)

    def states(self, name: str, layer: int, direction: int) -> list[Tokens]:
        """One direction's part of the [layers * directions, batch, width] arrays in the slots `name<i>`."""
        index = layer * self.descriptor.directions + direction
        return [
            Tokens(
                self.state_array(f"{name}{i}", width) + index * self.shape.batch * width * self.itemsize,
                width,
                self.sum_type,
            )
            for i, width in enumerate(self.descriptor.state_sizes)
        ]

    def state_array(self, name: str, width: int) -> int:
        if not self.shape.narrow_states:
            return self.recording.slot(name)
        return self.recording.named(name, self.state_size(width) * self.itemsize)

    def state_size(self, width: int) -> int:
        return self.descriptor.num_layers * self.descriptor.directions * self.shape.batch * width

    def every_state(self, name: str, layer: int, direction: int) -> dict[str, int]:
        """One direction's part of the [tokens, layers * directions, width] arrays in the slots `name<i>`."""
        arguments: dict[str, int] = {}
        for i, width in enumerate(self.descriptor.state_sizes):
            arguments |= self.for_each_cell(f"{name}{i}", width, layer, direction)
        return arguments

    def for_each_cell(self, name: str, width: int, layer: int, direction: int) -> dict[str, int]:
        d = self.descriptor
        every = Tokens(self.recording.slot(name), d.num_layers * d.directions * width, self.sum_type)
        return every.columns_from((layer * d.directions + direction) * width).arguments(name)

    def mask(
        self, kind: str, number: int, result: Tokens, source: Tokens | None, times: range, width: int
    ) -> None:
        dropout.drop(
            self.recording, result, source, self.shape.tokens(times), width,
            kind=kind, mask=number, batch=self.shape.batch, by_step=kind != "input_dropout",
            positions=self.recording.slot("positions") if self.shape.offsets else 0,
        )  # fmt: skip

    def step_arrays(
        self, layer: int, direction: int, times: range, most_tokens: int, lane: Hashable
    ) -> dict[str, int]:
        """The cell's inputs and its masks, which take a round. Going back, the masks are drawn again."""
        d, arguments = self.descriptor, dict[str, int]()
        for name in d.cell.inputs:
            arguments |= Tokens(self.recording.slot(f"input.{name}"), d.hidden_size, self.sum_type).arguments(
                f"input.{name}"
            )
        wanted = [("recurrent_dropout", d.state_sizes[0], range(1), 0)]
        wanted += [(f"zoneout{i}", width, times, most_tokens) for i, width in enumerate(d.state_sizes)]
        wanted = [each for each in wanted if each[0] in self.shape.masks]
        for kind, width, span, most in wanted:
            factors = self.buffer((kind, lane, direction), width, span, most)
            self.mask(kind, layer * d.directions + direction, factors, None, span, width)
            arguments |= factors.arguments(kind)
        self.recording.round += bool(wanted)
        return arguments

    def callers(self, name: str, width: int) -> Tokens:
        """The rows of "x", "y" or their gradients."""
        return Tokens(self.recording.slot(name), width, self.descriptor.dtype)

    def buffer(
        self, name: Hashable, width: int, times: range, most_tokens: int = 0, dtype: str = ""
    ) -> Tokens:
        """Scratch rows for the tokens of `times`, by default in the type of sums."""
        held, itemsize = self.shape.tokens(times), ITEMSIZES[dtype or self.sum_type]
        stride = padded_stride(width, itemsize)
        address = self.recording.named(name, max(len(held), most_tokens) * stride * itemsize)
        return Tokens(address - held.start * stride * itemsize, stride, dtype or self.sum_type)

    def steps_taken(self, times: range, descending: bool) -> range:
        return range(self.shape.steps - times.stop, self.shape.steps - times.start) if descending else times
