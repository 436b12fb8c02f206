"""The CPU's forward pass, as a back end of the walk over a stack."""

from collections.abc import Iterator
from enum import IntEnum

from recurra.cpu import tokens
from recurra.cpu.rnn.batch import Batch, Reader
from recurra.cpu.rnn.launch import Launch
from recurra.cpu.rnn.layout import StepLayout
from recurra.cpu.rnn.passes import Pass
from recurra.cpu.rnn.stack import Stack
from recurra.cpu.tokens import Tokens

WINDOW_BYTES = 2 << 20  # of a layer's output, between one layer and the next
_FEWEST_STEPS = 16  # in a window
_PIPELINE_WINDOWS = 64  # at least, if the steps allow, so that filling the pipeline costs little
_PIPELINE_CYCLES = 30_000  # at least, for a layer's share of a window


class _Turn(IntEnum):
    """The rounds of a layer's window, which line up across the layers of a pipeline."""

    DROPOUT = 0
    INPUT_DROPOUT = 1
    MASKS = 2
    RECURRENCE = 3


class Forward(Pass):
    """A pass in *windows* of steps, each through all layers, so that scratch does not grow with the steps.

    Where it pays, layers run side by side as a pipeline, each one window behind the one below.
    """

    def __init__(self, stack: Stack, batch: Batch) -> None:
        super().__init__(stack, batch)
        d, y = self.descriptor, self.buffers.get("y")
        is_masked, is_summed = "input_dropout" in self.shape.masks, d.bidirectional == "sum"
        self._x = batch.read(self.buffers["x"], d.dtype, Reader.ANY if is_masked else Reader.SEQUENCE)
        self._y = y and batch.write(y, d.dtype, Reader.ANY if is_summed else Reader.SEQUENCE)
        self._launches: dict[int, tuple[Launch, dict[str, int], dict[str, Tokens]]] = {}
        _ = self.forward_states  # without any step, the final states are still written

    def _layout(self, layer: int) -> StepLayout:
        return self.stack.forward_layout(
            layer, self.shape.masks, self.shape.all_states, taped=self.shape.tape == "keep"
        )

    def windows(self) -> Iterator[Tokens]:
        """Set up each window in turn, and give its input."""
        if not self.shape.tokens:
            return
        steps = self._window_steps()
        starts = range(0, self.shape.steps, steps)
        for index, start in enumerate(starts[::-1] if self.descriptor.reverse else starts):
            self.window, self.times = index, range(start, min(start + steps, self.shape.steps))
            yield self._x

    def _window_steps(self) -> int:
        d, steps, layers = self.descriptor, self.shape.steps, self.descriptor.num_layers
        has_scratch = layers > 1 or self.shape.masks or not self._y
        if not (self.can_use_windows and has_scratch):
            return steps
        step_bytes = -(-self.shape.tokens // steps) * d.output_size * self.stack.itemsize
        most, layout = max(_FEWEST_STEPS, WINDOW_BYTES // step_bytes), self._layout(layers - 1)
        enough = 1 << int(_PIPELINE_CYCLES // self.step_cycles(layout, self.layer_threads)).bit_length()
        window = min(most, max(steps // _PIPELINE_WINDOWS, enough, _FEWEST_STEPS))
        return window if self.start_pipeline(layout, window) else min(most, steps)

    def _take_turn(self, layer: int, turn: _Turn) -> None:
        self.take_turn(layer, turn, len(_Turn))

    def drop(self, layer: int, kind: str, number: int, x: Tokens) -> Tokens:
        width = self.stack.input_size(layer)
        result = x if layer else self.batch.scratch(width, x.dtype, self.times)
        self._take_turn(layer, _Turn[kind.upper()])
        self.batch.drop(kind, number, result, x, self.times, width)
        self.recording.next_round()
        return result

    def layer(self, layer: int, x: Tokens) -> Tokens:
        d, is_last = self.descriptor, layer == self.descriptor.num_layers - 1
        y = self._y if is_last else self.tape and self.tape.input(layer + 1)
        y = y or self.batch.scratch(d.output_size, d.dtype, self.times)
        is_summed = d.bidirectional == "sum"
        halves = (
            y,
            self.batch.scratch(d.output_size, d.dtype) if is_summed else y.columns_from(d.state_sizes[0]),
        )
        for direction in self.directions(self.plan(self._layout(layer), layer).together):
            self._direction(layer, direction, {"x": x, "y": halves[direction]})
        if is_summed:
            tokens.add(self.recording, y, list(halves), self.batch.span(), d.output_size)
            self.recording.next_round()
        return y

    def _direction(self, layer: int, direction: int, arrays: dict[str, Tokens]) -> None:
        cell, layout, tape = self.cell(layer, direction), self._layout(layer), self.tape
        if cell not in self._launches:
            records = {
                f"every{index}": self.batch.write(buffer, self.sum_type, Reader.RECURRENCE)
                for index, buffer in self.every_state("every", cell)
            }
            records |= {"tape": tape.record(layer, direction)} if tape and not tape.recomputes else {}
            launch = self.forward_launch(layout, self.plan(layout, layer), layer, direction)
            self._launches[cell] = launch, self.weights.arguments(layout, layer, direction), records
        launch, weights, records = self._launches[cell]
        reverse = self.descriptor.runs_in_reverse(layer, direction)
        for chunk, times in enumerate(tape.chunks(reverse) if tape and tape.recomputes else [self.times]):
            if tape and chunk:
                launch.copy_states(tape.checkpoint(layer, direction, chunk), restores=False)
            self._take_turn(layer, _Turn.MASKS)
            inputs = self.step_arrays(cell, times)
            self._take_turn(layer, _Turn.RECURRENCE)
            launch.emit(times, arrays | records | inputs, weights)
