"""What the forward and backward passes share: states, masks, plans, and directions side by side.

x, y and what passes between layers are in the descriptor's type; all other rows are in the type of sums.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property

from recurra.cpu.rnn.batch import Batch, Reader
from recurra.cpu.rnn.launch import Boundaries, Launch, plans_for
from recurra.cpu.rnn.layout import StepLayout
from recurra.cpu.rnn.plan import Plan
from recurra.cpu.rnn.stack import Stack
from recurra.cpu.rnn.tape import Tape
from recurra.cpu.rnn.weights import Weights
from recurra.cpu.tokens import Tokens
from recurra.runtime.buffers import Buffer, Layout

_PIPELINE_GAIN = 0.95  # of the time without one, which a pipeline's estimate must beat
_PIPELINE_DOUBT = 1.5  # within this factor, the estimate may well be wrong

States = list[tuple[Tokens, ...]]  # for each cell, the rows of each state


class Pass:
    def __init__(self, stack: Stack, batch: Batch) -> None:
        self.stack, self.descriptor, self.sum_type = stack, stack.descriptor, stack.sum_type
        self.batch, self.shape, self.buffers = batch, batch.shape, batch.buffers
        self.recording, self.threads = batch.recording, batch.recording.threads
        self.weights = Weights(stack, batch)
        tape = self.buffers.get("tape")
        self.tape = Tape(stack, self.shape, self.threads, tape.address) if tape else None
        self.resets = batch.read(self.buffers["resets"], "bool") if "resets" in self.buffers else None
        self.window, self.times = 0, range(self.shape.steps)  # the steps that now go through the layers
        self._plans: dict[StepLayout, Plan] = {}
        self._pipeline_start: int | None = None  # a round
        # Windows need all layers to go the same way, and a checkpoint needs its chunk to be run whole.
        d = self.descriptor
        self.can_use_windows = not (
            d.bidirectional or d.reverse == "alternate" or self.shape.tape == "recompute"
        )

    def cell(self, layer: int, direction: int) -> int:
        return layer * self.descriptor.directions + direction

    def _choose[Option](self, subject: str, options: Sequence[Option]) -> Option:
        """Checkpoints have the layout of one plan, so a pass that recomputes keeps to the first guess."""
        steps, rows, *_ = self.shape
        if self.shape.tape == "recompute":
            return options[0]
        problem = (
            type(self).__name__,
            self.stack.digest,
            steps.bit_length(),
            rows,
            self.shape.tape,
            self.threads,
        )
        return self.recording.choose(f"{subject} {problem}", options)

    def plan(self, layout: StepLayout, layer: int) -> Plan:
        if layout not in self._plans:
            plans = {
                each.split: each for each in plans_for(layout, self.descriptor, self.shape, self.threads)
            }
            self._plans[layout] = plans[self._choose(f"layer {layer}", [*plans])]
            self.recording.notes.append(f"from layer {layer}: {self._plans[layout]}")
        return self._plans[layout]

    def start_pipeline(self, layout: StepLayout, window: int) -> bool:
        """Whether layers run side by side from now on, each a window of steps behind the one before it."""
        d, steps, layers = self.descriptor, self.shape.steps, self.descriptor.num_layers
        if self.threads == 1 or layers == 1 or d.algo != "auto" or window >= steps:
            return False
        apart, together = (
            self.step_cycles(layout, threads) for threads in (self.layer_threads, self.threads)
        )
        ratio = (
            apart
            * max(1, layers / self.threads)
            * (steps + window * (layers - 1))
            / (together * layers * steps)
        )
        is_worth_trying = 1 / _PIPELINE_DOUBT < ratio < _PIPELINE_DOUBT
        if self._choose("pipeline", [ratio < _PIPELINE_GAIN, ratio >= _PIPELINE_GAIN][: 1 + is_worth_trying]):
            self._pipeline_start, self.threads = self.recording.round, self.layer_threads
            self.recording.notes.append(f"layers side by side, {window} steps apart")
        return self._pipeline_start is not None

    @property
    def layer_threads(self) -> int:
        return max(1, self.recording.threads // self.descriptor.num_layers)

    def step_cycles(self, layout: StepLayout, threads: int) -> float:
        return plans_for(layout, self.descriptor, self.shape, threads)[0].step_cycles

    def take_turn(self, stage: int, turn: int, turns: int) -> None:
        """In a pipeline, go to one of the `turns` rounds that its `stage`-th layer has for this window.

        It goes along the diagonals of (stage, window), as many at a time as it has threads for.
        """
        if self._pipeline_start is not None:
            layers = self.descriptor.num_layers
            position = ((self.window + stage) * layers + stage) // min(layers, self.recording.threads)
            self.recording.round = self._pipeline_start + position * turns + turn

    def directions(self, side_by_side: bool) -> Iterator[int]:
        """Each direction in turn, with the recording in the round in which that one starts."""
        start = end = self.recording.round
        for direction in range(self.descriptor.directions):
            self.recording.round = start if side_by_side else end
            yield direction
            end = max(end, self.recording.round)
        self.recording.round = end

    def _given_states(self, name: str) -> list[Buffer]:
        """The buffers `name<i>`. Those that are absent are zeros."""
        return [
            self.buffers.get(f"{name}{index}") or self.batch.zeros(self.stack.cells, width, self.sum_type)
            for index, width in enumerate(self.descriptor.state_sizes)
        ]

    def read_states(self, name: str) -> States:
        each = [self.batch.read_state(buffer, self.sum_type) for buffer in self._given_states(name)]
        return list(zip(*each, strict=True))

    def write_states(self, name: str, first: str, is_partial: bool = False) -> States:
        """As `Batch.write_state`, for the buffers `name<i>`. Those that are absent go to scratch."""
        each = []
        for index, start in enumerate(self._given_states(first)):
            result = self.buffers.get(f"{name}{index}")
            result = result or self.recording.temporary(Layout.dense(start.layout.shape, self.sum_type))
            each.append(self.batch.write_state(result, self.sum_type, start, is_partial))
        return list(zip(*each, strict=True))

    def every_state(self, name: str, cell: int) -> Iterator[tuple[int, Buffer]]:
        """With all states: a cell's sequence in each [cells, steps, rows, width] buffer `name<i>`."""
        for index, width in enumerate(self.descriptor.state_sizes) if self.shape.all_states else ():
            if every := self.buffers.get(f"{name}{index}"):
                (_, *shape), (stride, *strides), dtype = every.layout
                start = every.address + cell * stride * every.layout.itemsize
                yield index, Buffer(start, Layout(tuple(shape), tuple(strides), dtype))
            else:
                yield index, self.batch.zeros(self.shape.steps, width, self.sum_type)

    @cached_property
    def forward_states(self) -> tuple[States, States, States]:
        final = self.write_states("final", "state")
        return self.read_states("state"), self.read_states("reset_state"), final

    def forward_launch(self, layout: StepLayout, plan: Plan, layer: int, direction: int) -> Launch:
        initial, restart, final = (each[self.cell(layer, direction)] for each in self.forward_states)
        reverse = self.descriptor.runs_in_reverse(layer, direction)
        boundaries = Boundaries(initial, restart, final, self.resets, replaces_initial=not reverse)
        return Launch(self.batch, self.descriptor, layout, plan, reverse, boundaries)

    @cached_property
    def _cell_inputs(self) -> dict[str, Tokens]:
        names = [f"input.{name}" for name in self.descriptor.cell.inputs]
        return {name: self.batch.read(self.buffers[name], self.sum_type, Reader.RECURRENCE) for name in names}

    def step_arrays(self, cell: int, times: range | None) -> dict[str, Tokens]:
        """The cell's inputs and its masks, which take a round. Going back, the masks are drawn again."""
        widths = self.descriptor.state_sizes
        kinds = [("recurrent_dropout", widths[0], range(1))]
        masks = {}
        for kind, width, span in [*kinds, *((f"zoneout{i}", each, times) for i, each in enumerate(widths))]:
            if kind in self.shape.masks:
                masks[kind] = self.batch.scratch(width, self.sum_type, span)
                self.batch.drop(kind, cell, masks[kind], None, span, width)
        self.recording.round += bool(masks)
        return self._cell_inputs | masks
