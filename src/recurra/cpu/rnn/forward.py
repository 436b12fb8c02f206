"""The CPU back end of the walk over a stack: it records a forward pass as a job.

The job's slots are "x", "y", "offsets", "resets", "calls", and for each state "initial<i>",
"final<i>", "restart<i>" and "every<i>", besides those of the weights.
"""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from recurra.cpu import dropout, tokens
from recurra.cpu.rnn.launch import Launch, Sequences, States
from recurra.cpu.rnn.layout import StepLayout
from recurra.cpu.rnn.network import Weights
from recurra.cpu.rnn.plan import Hardware, Plan, plan
from recurra.cpu.tokens import Tokens
from recurra.descriptors.rnn import RNNDescriptor
from recurra.runtime import machine
from recurra.runtime.memory import padded_stride

_WINDOW_BYTES = 2 << 20  # of a layer's output, between one layer and the next
_PIPELINE_CYCLES = 30_000  # at least, for a layer's share of a window


class Shape(NamedTuple):
    """What a job is recorded for."""

    steps: int
    batch: int
    offsets: bytes | None  # if ragged, as int64: each step's first token and the total; empty for any lengths
    resets: bool
    all_states: bool
    threads: int
    live: bool = False  # the weights are not packed
    drops: bool = False
    tape: str = ""  # for training: "keep" or "recompute"

    def for_any_lengths(self, d: RNNDescriptor) -> "Shape":
        """Lengths seldom repeat. Where scratch for the padded size is small, one job serves them all."""
        is_small = self.steps * self.batch * d.output_size * 8 <= 2 * _WINDOW_BYTES
        counts_tokens = self.tape or self.drops or d.bidirectional == "sum"
        return self._replace(offsets=b"") if self.offsets and is_small and not counts_tokens else self

    def tokens(self, times: range) -> range:
        if not self.offsets:
            return range(times.start * self.batch, times.stop * self.batch)
        offsets = memoryview(self.offsets).cast("q")
        return range(offsets[times.start], offsets[times.stop])


class Pass:
    """What forward and backward passes share: plans, states, and directions side by side."""

    def __init__(self, weights: Weights, shape: Shape) -> None:
        self.weights, self.shape = weights, shape
        self.network, self.recording = weights.network, weights.recording
        self.descriptor, self.itemsize = self.network.descriptor, self.network.itemsize
        self.hardware = Hardware(shape.threads, machine.cache_bytes())
        slot = self.recording.slot
        offsets, resets = (
            (0 if shape.offsets is None else slot("offsets")),
            (slot("resets") if shape.resets else 0),
        )
        self.sequences = Sequences(shape.steps, shape.batch, offsets, resets, slot("calls"))
        self.times = range(shape.steps)
        self.recording.round = 1  # the first is for packing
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
            fixed_batch = self.descriptor.algo == "persist_dynamic"
            self._launches[layout] = Launch(layout, chosen, self.sequences, fixed_batch)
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
                self.recording.slot(f"{name}{i}") + index * self.shape.batch * width * self.itemsize, width
            )
            for i, width in enumerate(self.descriptor.state_sizes)
        ]

    def every_state(self, name: str, layer: int, direction: int) -> dict[str, int]:
        """One direction's part of the [tokens, layers * directions, width] arrays in the slots `name<i>`."""
        d, arguments = self.descriptor, dict[str, int]()
        for i, width in enumerate(d.state_sizes):
            every = Tokens(self.recording.slot(f"{name}{i}"), d.num_layers * d.directions * width)
            part = every.columns_from((layer * d.directions + direction) * width, self.itemsize)
            arguments |= part.arguments(f"{name}{i}")
        return arguments

    def buffer(self, name: Hashable, width: int, times: range, most_tokens: int = 0) -> Tokens:
        """Scratch rows for the tokens of `times`."""
        held, stride = self.shape.tokens(times), padded_stride(width, self.itemsize)
        address = self.recording.scratch(name, max(len(held), most_tokens) * stride * self.itemsize)
        return Tokens(address - held.start * stride * self.itemsize, stride)

    def steps_taken(self, times: range, descending: bool) -> range:
        return range(self.shape.steps - times.stop, self.shape.steps - times.start) if descending else times


class Forward(Pass):
    """A pass in windows of steps, each through all layers, so that scratch does not grow with the steps.

    Where it pays, layers run side by side as a pipeline, each one window behind the one below.
    """

    pipelined = False
    _window = _window_steps = _first_round = 0

    def layout(self, layer: int) -> StepLayout:
        return self.network.forward_layout(layer, self.shape.all_states)

    def windows(self) -> Iterator[Tokens]:
        """Set up each window in turn, and give its input."""
        d, self._first_round = self.descriptor, self.recording.round
        self._window_steps = self.window_steps()
        starts = range(0, self.shape.steps, self._window_steps)
        for index, start in enumerate(starts[::-1] if d.reverse else starts):
            self._window, self.times = index, range(start, min(start + self._window_steps, self.shape.steps))
            yield Tokens(self.recording.slot("x"), d.input_size)

    def window_steps(self) -> int:
        d, steps = self.descriptor, self.shape.steps
        if d.bidirectional or d.num_layers == 1 or self.shape.offsets == b"":
            return steps
        most = max(16, _WINDOW_BYTES // (self.shape.batch * d.output_size * self.itemsize))
        threads, layout = self.hardware.threads, self.layout(1)
        if threads > 1 and d.algo == "auto" and not self.shape.drops:
            share = self.hardware._replace(threads=max(1, threads // d.num_layers))
            cycles = self.plan(layout, share).step_cycles
            window = min(most, max(steps // 64, 1 << int(_PIPELINE_CYCLES // cycles).bit_length(), 16))
            side_by_side = cycles * max(1, d.num_layers / threads) * (steps + window * (d.num_layers - 1))
            if side_by_side < 0.95 * self.plan(layout, self.hardware).step_cycles * d.num_layers * steps:
                self.pipelined, self.hardware = True, share
                self.recording.notes.append(f"layers side by side, {window} steps apart")
                return window
        return min(most, steps)

    def output(self, layer: int) -> Tokens:
        d = self.descriptor
        if layer == d.num_layers - 1:
            return Tokens(self.recording.slot("y"), d.output_size)
        return self.between_layers(layer)

    def between_layers(self, layer: int) -> Tokens:
        name = ("output", layer, self._window % 2) if self.pipelined else ("output", layer % 2)
        most_tokens = len(self.shape.tokens(range(self._window_steps)))
        return self.buffer(name, self.descriptor.output_size, self.times, most_tokens)

    def recur(self, layer: int, direction: int, x: Tokens) -> Tokens:
        launch = self.launch(self.layout(layer), layer)
        if direction and self.descriptor.bidirectional == "sum":
            y = self.buffer("addend", self.descriptor.output_size, self.times)
        else:
            y = self.output(layer).columns_from(direction * self.descriptor.state_sizes[0], self.itemsize)
        if self.pipelined:
            # Go along the diagonals of (layer, window), as many at a time as there are threads for.
            layers = self.descriptor.num_layers
            position = (self._window + layer) * layers + layer
            self.recording.round = self._first_round + position // min(layers, self.shape.threads)
        self.begin_direction(direction, launch.plan.together)
        every = self.every_state("every", layer, direction) if self.shape.all_states else {}
        self.run_direction(launch, layer, direction, x.arguments("x") | y.arguments("y") | every)
        self.end_direction()
        return y

    def run_direction(self, launch: Launch, layer: int, direction: int, arrays: dict[str, int]) -> None:
        self.run(launch, layer, direction, self.times, arrays)

    def run(self, launch: Launch, layer: int, direction: int, times: range, arrays: dict[str, int]) -> None:
        descending = self.descriptor.runs_in_reverse(direction)
        initial, final = (self.states(name, layer, direction) for name in ("initial", "final"))
        restart = self.states("restart", layer, direction) if self.shape.resets else []
        launch.record(
            self.recording,
            self.steps_taken(times, descending),
            descending,
            States(initial, restart, final),
            arrays | self.weights.arguments(launch.layout, layer, direction),
            self.carried(launch, layer, direction),
            lane=(layer if self.pipelined else 0, direction if launch.plan.together else 0),
        )
        self.recording.next_round()

    def carried(self, launch: Launch, layer: int, direction: int) -> int:
        return self.recording.scratch(("carried", layer, direction), launch.carried_bytes)

    def concatenate(self, layer: int, outputs: Sequence[Tokens]) -> Tokens:
        return outputs[0]  # the directions wrote their halves of the same rows

    def add(self, layer: int, outputs: Sequence[Tokens]) -> Tokens:
        width = self.descriptor.output_size
        tokens.add(
            self.recording, outputs[0], list(outputs), self.shape.tokens(self.times), width, self.itemsize
        )
        self.recording.next_round()
        return outputs[0]

    def drop(self, layer: int, y: Tokens) -> Tokens:
        positions = self.recording.slot("positions") if self.shape.offsets else 0
        dropout.drop(
            self.recording, y, y, self.shape.tokens(self.times), self.descriptor.output_size, self.itemsize,
            mask=layer, batch=self.shape.batch, positions=positions,
        )  # fmt: skip
        self.recording.next_round()
        return y
