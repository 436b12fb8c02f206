"""The CPU back end of the walk over a stack: it records a forward pass as a job.

The job's slots are "x", "y", "offsets", "resets", "calls", and for each state "initial<i>",
"final<i>", "restart<i>" and "every<i>", besides those of the weights, the masks and the cell's inputs.
"x", "y" and what passes between layers are in the descriptor's type; the rest are in the type of sums.
"""

from collections.abc import Iterator, Sequence
from enum import IntEnum

from recurra.cpu import tokens
from recurra.cpu.conversion import convert
from recurra.cpu.rnn.launch import Launch, States
from recurra.cpu.rnn.layout import StepLayout
from recurra.cpu.rnn.passes import WINDOW_BYTES, Pass
from recurra.cpu.tokens import Tokens

_PIPELINE_CYCLES = 30_000  # at least, for a layer's share of a window


class _Turn(IntEnum):
    """The rounds of a layer's window, which line up across the layers of a pipeline."""

    INPUT = 0
    INPUT_MASK = 1
    MASKS = 2
    RECURRENCE = 3


class Forward(Pass):
    """A pass in windows of steps, each through all layers, so that scratch does not grow with the steps.

    Where it pays, layers run side by side as a pipeline, each one window behind the one below.
    """

    pipelined = False
    most_tokens = _window = _first_round = 0  # `most_tokens` is a window's

    def layout(self, layer: int) -> StepLayout:
        return self.network.forward_layout(layer, self.shape.masks, self.shape.all_states)

    def windows(self) -> Iterator[Tokens]:
        """Set up each window in turn, and give its input."""
        d, steps = self.descriptor, self.window_steps()
        self._convert_states("initial", inward=True)
        self._first_round, self.most_tokens = self.recording.round, len(self.shape.tokens(range(steps)))
        starts = range(0, self.shape.steps, steps)
        for index, start in enumerate(starts[::-1] if d.reverse else starts):
            self._window, self.times = index, range(start, min(start + steps, self.shape.steps))
            yield self.callers("x", d.input_size)
        self._convert_states("final", inward=False)

    def _convert_states(self, name: str, inward: bool) -> None:
        for index, width in enumerate(self.descriptor.state_sizes) if self.shape.narrow_states else ():
            outer = self.recording.slot(f"{name}{index}"), self.descriptor.dtype
            inner = self.state_array(f"{name}{index}", width), self.sum_type
            convert(
                self.recording, inner if inward else outer, outer if inward else inner, self.state_size(width)
            )
        self.recording.next_round()

    def take_turn(self, layer: int, turn: _Turn) -> None:
        """A pipeline goes along the diagonals of (layer, window), as many at a time as it has threads for."""
        if self.pipelined:
            layers = self.descriptor.num_layers
            position = ((self._window + layer) * layers + layer) // min(layers, self.shape.threads)
            self.recording.round = self._first_round + position * len(_Turn) + turn

    def window_steps(self) -> int:
        d, steps = self.descriptor, self.shape.steps
        has_scratch = d.num_layers > 1 or self.shape.masks
        if d.bidirectional or not has_scratch or self.shape.offsets == b"":
            return steps
        most = max(16, WINDOW_BYTES // (self.shape.batch * d.output_size * self.itemsize))
        threads, layout = self.hardware.threads, self.layout(d.num_layers - 1)
        if threads > 1 and d.algo == "auto" and d.num_layers > 1:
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
            return self.callers("y", d.output_size)
        return self.between_layers(layer)

    def between_layers(self, layer: int) -> Tokens:
        name = ("output", layer, self._window % 2) if self.pipelined else ("output", layer % 2)
        return self.buffer(
            name, self.descriptor.output_size, self.times, self.most_tokens, self.descriptor.dtype
        )

    def recur(self, layer: int, direction: int, x: Tokens) -> Tokens:
        launch = self.launch(self.layout(layer), layer)
        if direction and self.descriptor.bidirectional == "sum":
            y = self.buffer("addend", self.descriptor.output_size, self.times, dtype=self.descriptor.dtype)
        else:
            y = self.output(layer).columns_from(direction * self.descriptor.state_sizes[0])
        self.begin_direction(direction, launch.plan.together)
        every = self.every_state("every", layer, direction) if self.shape.all_states else {}
        self.run_direction(launch, layer, direction, x.arguments("x") | y.arguments("y") | every)
        self.end_direction()
        return y

    def run_direction(self, launch: Launch, layer: int, direction: int, arrays: dict[str, int]) -> None:
        self.run(launch, layer, direction, self.times, arrays, self.most_tokens)

    def run(
        self,
        launch: Launch,
        layer: int,
        direction: int,
        times: range,
        arrays: dict[str, int],
        most_tokens: int,
    ) -> None:
        descending = self.descriptor.runs_in_reverse(direction)
        initial, final = (self.states(name, layer, direction) for name in ("initial", "final"))
        restart = self.states("restart", layer, direction) if self.shape.resets else []
        self.take_turn(layer, _Turn.MASKS)
        arrays = arrays | self.step_arrays(layer, direction, times, most_tokens, layer * self.pipelined)
        self.take_turn(layer, _Turn.RECURRENCE)
        launch.record(
            self.recording,
            self.steps_taken(times, descending),
            descending,
            States(initial, restart, final),
            arrays | self.weights.arguments(launch.layout, layer, direction),
            self.carried(launch, layer, direction),
            # Whatever this plan says, a backward pass that recomputes may run the directions side by side.
            lane=(layer if self.pipelined else 0, direction),
        )
        self.recording.next_round()

    def carried(self, launch: Launch, layer: int, direction: int) -> int:
        return self.recording.named(("carried", layer, direction), launch.carried_bytes)

    def concatenate(self, layer: int, outputs: Sequence[Tokens]) -> Tokens:
        return outputs[0]  # the directions wrote their halves of the same rows

    def add(self, layer: int, outputs: Sequence[Tokens]) -> Tokens:
        width = self.descriptor.output_size
        tokens.add(self.recording, outputs[0], list(outputs), self.shape.tokens(self.times), width)
        self.recording.next_round()
        return outputs[0]

    def drop(self, layer: int, y: Tokens) -> Tokens:
        self.take_turn(layer + 1, _Turn.INPUT)
        self.mask("dropout", layer, y, y, self.times, self.descriptor.output_size)
        self.recording.next_round()
        return y

    def drop_input(self, layer: int, x: Tokens) -> Tokens:
        width = self.network.input_size(layer)
        result = x if layer else self.buffer("masked x", width, self.times, self.most_tokens, x.dtype)
        self.take_turn(layer, _Turn.INPUT_MASK)
        self.mask("input_dropout", layer, result, x, self.times, width)
        self.recording.next_round()
        return result
