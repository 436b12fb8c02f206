"""The CPU back end of a training pass: a forward walk that keeps a tape, and the backward walk.

Besides the forward job's slots, both use "tape" and those of dropout. The backward job reads "dy",
"d_final<i>", "d_every<i>" and "zeros<i>", and writes "dx", "d_initial<i>", "d_state<i>", "dinput.<name>"
and "d.<weight>".
"""

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence

from recurra.cells.derivative import Adjoint, Derivative
from recurra.cpu import tokens
from recurra.cpu.matmul import gradients
from recurra.cpu.rnn.forward import Forward
from recurra.cpu.rnn.launch import Launch, States
from recurra.cpu.rnn.layout import StepLayout
from recurra.cpu.rnn.passes import Shape
from recurra.cpu.rnn.weights import Weights
from recurra.cpu.tokens import Tokens
from recurra.descriptors.rnn import BIAS_OF, weight_name

_CHUNK_TOKENS = 512  # at least: the weights' gradients are read and written once for each chunk
_CHUNK_BYTES = 1 << 20


class Taping(Forward):
    """The tape holds each layer's input, and what each direction's backward step reads.

    To recompute, it holds instead the carried states at the start of each chunk of steps.
    """

    def __init__(self, weights: Weights, shape: Shape) -> None:
        super().__init__(weights, shape)
        self.recomputes = shape.tape == "recompute"
        self.all_times = range(shape.steps)
        self._chunks = self._cut()
        self.chunk_tokens = max(len(shape.tokens(times)) for times in self._chunks)
        self._places, per_token = self.network.tape(self.recomputes, shape.masks)
        size = per_token * len(shape.tokens(self.all_times))
        self._checkpoints: dict[tuple[int, int], int] = {}
        for cell in itertools.product(range(self.descriptor.num_layers), range(self.descriptor.directions)):
            if self.recomputes:
                self._checkpoints[cell] = size
                size += len(self.chunks(False)) * self._checkpoint_bytes(
                    self.launch(self.layout(cell[0]), cell[0])
                )
        self.recording.tape_bytes = size

    def on_tape(self, layer: int, direction: int | None = None) -> Tokens:
        """What a direction recorded or, without one, the layer's output."""
        offset, stride, dtype = self._places[layer, direction]
        return Tokens(
            self.recording.slot("tape") + offset * len(self.shape.tokens(self.all_times)), stride, dtype
        )

    def chunks(self, descending: bool) -> list[range]:
        return self._chunks[::-1] if descending else self._chunks

    def _cut(self) -> list[range]:
        """The backward pass's ranges of steps. They depend on the shape alone, as sums' order must."""
        d, steps = self.descriptor, self.shape.steps
        wanted = max(_CHUNK_TOKENS, _CHUNK_BYTES // (d.cell.gates_count * d.hidden_size * self.itemsize))
        total = len(self.shape.tokens(self.all_times))
        count = max(1, min(total // wanted, math.isqrt(steps) if self.recomputes else steps))
        cuts = {
            bisect.bisect_left(
                self.all_times, total * chunk // count, key=lambda t: self.shape.tokens(range(t)).stop
            )
            for chunk in range(count)
        }
        return [range(*pair) for pair in itertools.pairwise(sorted({*cuts, steps}))]

    def layout(self, layer: int) -> StepLayout:
        return self.network.forward_layout(
            layer, self.shape.masks, self.shape.all_states, taped=not self.recomputes
        )

    def window_steps(self) -> int:
        return self.shape.steps if self.recomputes else super().window_steps()

    def between_layers(self, layer: int) -> Tokens:
        return self.on_tape(layer)

    @staticmethod
    def _checkpoint_bytes(launch: Launch) -> int:
        return launch.plan.groups * launch.state_bytes

    def copy_checkpoint(self, launch: Launch, layer: int, direction: int, chunk: int, restore: bool) -> None:
        place = self._checkpoints[layer, direction] + chunk * self._checkpoint_bytes(launch)
        width = launch.state_bytes // self.itemsize
        saved = Tokens(self.recording.slot("tape") + place, width, self.sum_type)
        carried = launch.carried_states(self.carried(launch, layer, direction))
        result, source = (carried, saved) if restore else (saved, carried)
        tokens.add(self.recording, result, [source], range(launch.plan.groups), width)
        self.recording.next_round()

    def run_direction(self, launch: Launch, layer: int, direction: int, arrays: dict[str, int]) -> None:
        if not self.recomputes:
            super().run_direction(
                launch, layer, direction, arrays | self.on_tape(layer, direction).arguments("tape")
            )
            return
        for chunk, times in enumerate(self.chunks(self.descriptor.runs_in_reverse(direction))):
            if chunk:
                self.copy_checkpoint(launch, layer, direction, chunk, restore=False)
            self.run(launch, layer, direction, times, arrays, self.chunk_tokens)


class Backward(Taping):
    """Each direction goes back a chunk of steps at a time, and then does that chunk's large products."""

    def __init__(self, weights: Weights, shape: Shape, wanted: frozenset[str]) -> None:
        """`wanted` names the gradients: "x", "state", "reset_state", the cell's inputs and weights."""
        super().__init__(weights, shape)
        self.wanted = wanted
        layers = [
            layer
            for layer, names in enumerate(self.network.shapes)
            for direction, name in itertools.product(range(2), names)
            if weight_name(name, layer, direction) in wanted
        ]
        needs_all = wanted & {"x", "state", "reset_state", *self.descriptor.cell.inputs}
        self.lowest = 0 if needs_all else min(layers, default=0)
        self._x = self.callers("x", self.descriptor.input_size)
        if "input_dropout" in shape.masks:
            self._x = self.drop_input(0, self._x)

    def derivative(self, layer: int) -> Derivative:
        return self.network.derivative(
            layer, self.shape.masks, self.shape.all_states, "reset_state" in self.wanted
        )

    def output_gradient(self) -> Tokens:
        return self.callers("dy", self.descriptor.output_size)

    def drop_input_gradient(self, layer: int, dx: Tokens) -> None:
        self.mask("input_dropout", layer, dx, dx, self.all_times, self.network.input_size(layer))
        self.recording.next_round()

    def split(self, dy: Tokens) -> list[Tokens]:
        return [
            dy.columns_from(d * self.descriptor.state_sizes[0]) for d in range(self.descriptor.directions)
        ]

    def _wants_input(self, layer: int) -> bool:
        return layer > self.lowest or (layer == 0 and "x" in self.wanted)

    def recur_backward(self, layer: int, direction: int, dy: Tokens) -> Tokens | None:
        derivative, descending = self.derivative(layer), not self.descriptor.runs_in_reverse(direction)
        launch = self.launch(self.network.layout(derivative.step, 0), layer)
        busy = launch.plan.groups * launch.plan.parts * (2 if launch.plan.together else 1)
        # If the recurrence leaves threads idle, they do the last chunk's products beside it.
        overlaps = busy < self.shape.threads and not self.recomputes
        self.begin_direction(direction, launch.plan.together)
        lane = direction if launch.plan.together else 0

        x = self.on_tape(layer - 1) if layer else self._x
        dx = self._input_gradient(layer, direction)
        arrays = (
            x.arguments("x") | dy.arguments("dy") | self.weights.arguments(launch.layout, layer, direction)
        )
        arrays |= self.every_state("d_every", layer, direction) if self.shape.all_states else {}
        arrays |= self.every_state("d_state", layer, direction) if "reset_state" in self.wanted else {}
        arrays |= self.step_arrays(layer, direction, self.all_times, 0, "back")
        for name in self.descriptor.cell.inputs:
            arrays |= self.for_each_cell(f"dinput.{name}", self.descriptor.hidden_size, layer, direction)
        initial, final = (self.states(name, layer, direction) for name in ("d_final", "d_initial"))
        states = States(initial, self.states("zeros", layer, direction) if self.shape.resets else [], final)
        carried = self.recording.named(("carried back", lane), launch.carried_bytes)

        chunks, most = self.chunks(descending), self.chunk_tokens
        for number, times in enumerate(chunks):
            held = {
                name: self.buffer(
                    (name, lane, number % 2 * overlaps), sum(node.width for node in row), times, most
                )
                for name, row in derivative.step.records
                if name.startswith("adjoint") or name == "dx"
            }
            if "dx" in held and dx:
                held["dx"] = dx
            if self.recomputes:
                held["tape"] = self._recompute(layer, direction, x, len(chunks) - 1 - number, times, most)
            else:
                held["tape"] = self.on_tape(layer, direction)
            records = {
                key: value for name, each in held.items() for key, value in each.arguments(name).items()
            }
            steps = self.steps_taken(times, descending)
            launch.record(
                self.recording, steps, descending, states, arrays | records, carried, ("back", lane)
            )
            self.recording.next_round()
            self._large_products(layer, direction, held | {"x": x}, dx, times, is_first=number == 0)
            if not overlaps or number == len(chunks) - 1:
                self.recording.next_round()
        if (
            "weight_dropout" in self.shape.masks
            and (name := weight_name("weight_hh", layer, direction)) in self.wanted
        ):
            gradient = self.recording.slot(f"d.{name}")
            self.weights.drop_connections(layer, direction, gradient, gradient, self.network.sum_type)
        self.end_direction()
        return dx

    def _large_products(
        self,
        layer: int,
        direction: int,
        held: dict[str, Tokens],
        dx: Tokens | None,
        times: range,
        is_first: bool,
    ) -> None:
        derivative, busy = self.derivative(layer), set[tuple[str, int]]()
        for adjoint in derivative.adjoints:
            rows = {(adjoint.weight, row) for row in adjoint.rows}
            if rows & busy:  # one gate's matrix, applied to two operands
                self.recording.next_round()
            busy |= rows
            adds = not is_first or self.network.gradients_start_at_zero
            self._sum_gradients(layer, direction, adjoint, held, times, adds)
            if adjoint.weight == "weight_ih" and dx:
                matrix = self.network.input_transpose(layer)
                parts, span = self.weights.matrix(layer, direction, matrix), self.shape.tokens(times)
                gradients.input_gradient(self.recording, dx, held[adjoint.record], span, matrix.panels, parts)

    def _recompute(
        self, layer: int, direction: int, x: Tokens, chunk: int, times: range, most: int
    ) -> Tokens:
        """Run a chunk forward again from its checkpoint, with the plan that wrote it, for its tape."""
        plain = self.launch(self.layout(layer), layer)
        layout = self.network.forward_layout(layer, self.shape.masks, False, taped=True)
        launch = Launch(layout, plain.plan, self.sequences, self.descriptor)
        if chunk:
            self.copy_checkpoint(launch, layer, direction, chunk, restore=True)
        tape = self.buffer(
            ("tape", direction), sum(node.width for node in self.derivative(layer).tape), times, most
        )
        d = self.descriptor
        y = self.buffer(("unused", direction), d.state_sizes[0], times, most, d.dtype)
        self.run(
            launch,
            layer,
            direction,
            times,
            x.arguments("x") | y.arguments("y") | tape.arguments("tape"),
            most,
        )
        return tape

    def _input_gradient(self, layer: int, direction: int) -> Tokens | None:
        if not self._wants_input(layer):
            return None
        width = room = self.network.input_size(layer)
        if "weight_ih" in self.network.shapes[layer]:
            panels = self.network.input_transpose(layer).panels
            room = panels.count * panels.width
        if layer == 0 and direction == 0 and room == width and not self.network.is_narrow:
            return self.callers("dx", width)
        # With one direction a chunk of dx can overwrite that of dy, which has been read by then.
        turn = layer % 2 if self.descriptor.bidirectional else layer == 0
        return self.buffer(("dx", turn, direction), room, self.all_times)

    def _sum_gradients(
        self, layer: int, direction: int, adjoint: Adjoint, held: dict[str, Tokens], times: range, adds: bool
    ) -> None:
        span, size = self.shape.tokens(times), self.itemsize
        for column, row, rows in _contiguous(adjoint):
            left = held[adjoint.record].columns_from(column)
            vector = BIAS_OF.get(adjoint.weight, "") if adjoint.operand else adjoint.weight
            if (name := weight_name(vector, layer, direction)) in self.wanted:
                result = self.recording.slot(f"d.{name}") + row * size
                gradients.bias_gradient(self.recording, result, left, span, columns=rows, adds=adds)
            if adjoint.operand and (name := weight_name(adjoint.weight, layer, direction)) in self.wanted:
                columns = self.network.shapes[layer][adjoint.weight][1]
                # A head's rows of a gate multiplied that head's columns.
                each = rows if adjoint.heads == 1 else columns
                for first in range(0, rows, each):
                    result = self.recording.slot(f"d.{name}") + (row + first) * columns * size
                    right = held[adjoint.operand[0]].columns_from(adjoint.operand[1] + first % adjoint.height)
                    gradients.weight_gradient(
                        self.recording, result, left.columns_from(first), right, span,
                        rows=each, columns=columns, operands=self.network.operands, adds=adds,
                    )  # fmt: skip

    def add_gradients(self, layer: int, parts: Sequence[Tokens | None]) -> Tokens | None:
        terms, width = [part for part in parts if part], self.network.input_size(layer)
        if not terms:
            return None
        result = terms[0] if layer else self.callers("dx", width)
        if result.dtype != self.descriptor.dtype:
            result = self.buffer("narrow dx", width, self.all_times, dtype=self.descriptor.dtype)
        if terms != [result]:
            tokens.add(self.recording, result, terms, self.shape.tokens(self.all_times), width)
            self.recording.next_round()
        return result


def _contiguous(adjoint: Adjoint) -> Iterator[tuple[int, int, int]]:
    """(column of the record, row of the weight, count) for each run of pieces that are neighbours in both."""
    for _, run in itertools.groupby(
        enumerate(adjoint.rows), lambda piece: piece[1] - piece[0] * adjoint.height
    ):
        (index, row), *others = run
        yield index * adjoint.height, row, (1 + len(others)) * adjoint.height
