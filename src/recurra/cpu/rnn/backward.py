"""The CPU's backward pass, as a back end of the walk over a stack.

Each direction goes back a chunk of steps at a time, recording the *adjoints* of its products. Then come that
chunk's large products:

    d weight += adjoint^T operand        d bias += the adjoint's sum over tokens        dx = adjoint weight_ih
"""

import itertools
from collections.abc import Iterator
from functools import cached_property

from recurra.cells.derivative import Adjoint, Derivative
from recurra.cpu import tokens
from recurra.cpu.conversion import convert
from recurra.cpu.matmul import gradients
from recurra.cpu.rnn.batch import Batch, Prelude, Reader
from recurra.cpu.rnn.launch import Boundaries, Launch
from recurra.cpu.rnn.layout import StepLayout
from recurra.cpu.rnn.passes import Pass
from recurra.cpu.rnn.resets import gradient_at_resets
from recurra.cpu.rnn.stack import Stack
from recurra.cpu.rnn.tape import Tape
from recurra.cpu.tokens import Tokens
from recurra.descriptors.rnn import BIAS_OF, input_names, weight_name

_OTHER_ROUNDS = 6  # of a layer's window, besides its products: four for masks, the recurrence, and dx's sum


class Backward(Pass):
    """It writes each "d.<input>" among the buffers, and reads "d.y" and "d.final<i>" or "d.every<i>"."""

    tape: Tape

    def __init__(self, stack: Stack, batch: Batch) -> None:
        super().__init__(stack, batch)
        d, buffers = self.descriptor, self.buffers
        inputs = input_names(d, stack.state_count, stack.state_count)
        self._wanted = {name for name in inputs if f"d.{name}" in buffers}
        self._sums_resets = any(f"reset_state{index}" in self._wanted for index in range(stack.state_count))
        self._d_final, self._zeros = self.read_states("d.final"), self.read_states("zeros")
        self._d_initial = self.write_states("d.state", "d.final")
        self._d_restart = self.write_states("d.reset_state", "zeros", True) if self._sums_resets else None
        # A chunk of a ragged batch may be empty, and so write nothing.
        self._accumulates = (
            stack.gradients_start_at_zero or bool(batch.tables.offsets) or not self.shape.tokens
        )
        self._d_weights = {name: self._sums(name) for name in stack.weight_shapes if name in self._wanted}
        self._d_inputs: dict[str, list[Tokens]] = {
            name: [] for name in d.cell.inputs if f"input.{name}" in self._wanted
        }
        self._launches: dict[int, tuple[Launch, dict[str, Tokens]]] = {}
        self._dx = batch.write(buffers["d.x"], d.dtype) if "x" in self._wanted else None
        layers = [
            layer
            for layer, names in enumerate(stack.shapes)
            for direction, name in itertools.product(range(d.directions), names)
            if weight_name(name, layer, direction) in self._wanted
        ]
        self._lowest_layer = 0 if self._wanted - self._d_weights.keys() else min(layers, default=0)

    def _sums(self, weight: str) -> int:
        """Where a weight's gradient is summed."""
        result = self.buffers[f"d.{weight}"]
        if result.layout.dtype != self.sum_type:
            result = self.recording.temporary(result.layout._replace(dtype=self.sum_type))
        if self._accumulates:
            with self.batch.beforehand(Prelude.GATHER_AND_PACK):
                convert(self.recording, (result.address, self.sum_type), None, result.layout.size)
        return result.address

    def windows(self) -> Iterator[Tokens]:
        """Set up each window in turn, and give its output's gradient. A pipeline's windows are the chunks."""
        if not self.shape.tokens:
            return
        d, chunks = self.descriptor, self.tape.chunks(not self.descriptor.reverse)
        given = self.buffers.get("d.y") or self.batch.zeros(self.shape.steps, d.output_size, d.dtype)
        dy, layout = self.batch.read(given, d.dtype, Reader.SEQUENCE), self._layout(d.num_layers - 1)
        is_pipelined = self.can_use_windows and self.start_pipeline(layout, len(chunks[0]))
        for window in enumerate(chunks if is_pipelined else [self.times]):
            self.window, self.times = window
            yield dy

    def _derivative(self, layer: int) -> Derivative:
        return self.stack.derivative(layer, self.shape.masks, self.shape.all_states, self._sums_resets)

    def _layout(self, layer: int) -> StepLayout:
        return self.stack.layout(self._derivative(layer).step, 0)

    def drop(self, layer: int, kind: str, number: int, x: Tokens) -> Tokens:
        self.batch.drop(kind, number, x, x, self.times, self.stack.input_size(layer))
        self.recording.next_round()
        return x

    @cached_property
    def _x(self) -> Tokens:
        return self.batch.read(self.buffers["x"], self.descriptor.dtype)

    def _input(self, layer: int) -> Tokens:
        """As the forward pass multiplied it."""
        if layer or "input_dropout" not in self.shape.masks:
            return self.tape.input(layer) if layer else self._x
        masked = self.batch.scratch(width := self.descriptor.input_size, self._x.dtype, self.times)
        self.batch.drop("input_dropout", 0, masked, self._x, self.times, width)
        return masked

    def _room_for_dx(self, layer: int, direction: int) -> Tokens:
        d, width = self.descriptor, self.stack.input_size(layer)
        if "weight_ih" in self.stack.shapes[layer]:
            panels = self.stack.input_transpose(layer).panels
            width = panels.count * panels.width  # whole panels are written
        if self._dx and (layer, direction, width, d.dtype) == (0, 0, d.input_size, self.sum_type):
            return self._dx
        return self.batch.scratch(width, self.sum_type, self.times)

    def layer(self, layer: int, dy: Tokens) -> Tokens | None:
        d, width = self.descriptor, self.stack.input_size(layer)
        rounds = _OTHER_ROUNDS + max(len(self._derivative(each).adjoints) for each in (0, d.num_layers - 1))
        self.take_turn(d.num_layers - 1 - layer, 0, rounds)
        x, wants_dx = self._input(layer), layer > self._lowest_layer or "x" in self._wanted
        self.recording.next_round()
        terms = [self._room_for_dx(layer, each) for each in range(d.directions * wants_dx)]
        for direction in self.directions(self.plan(self._layout(layer), layer).together):
            half = dy.columns_from(direction * d.state_sizes[0] * (d.bidirectional != "sum"))
            self._direction(layer, direction, {"x": x, "dy": half}, terms[direction] if terms else None)
        if not terms:
            return None
        dx = terms[0] if terms[0].dtype == d.dtype else self.batch.scratch(width, d.dtype, self.times)
        dx = self._dx if self._dx and not layer else dx
        if terms != [dx]:
            tokens.add(self.recording, dx, terms, self.batch.span(self.times), width)
        self.recording.next_round()
        return dx

    def _new_launch(self, layer: int, direction: int) -> tuple[Launch, dict[str, Tokens]]:
        """Also the arrays that last from one window to the next."""
        d, cell, layout = self.descriptor, self.cell(layer, direction), self._layout(layer)
        arrays = {
            f"d_every{index}": self.batch.read(buffer, self.sum_type, Reader.RECURRENCE)
            for index, buffer in self.every_state("d.every", cell)
        }
        for name, parts in self._d_inputs.items():
            if f"dinput.{name}" in dict(self._derivative(layer).step.records):
                parts.append(
                    arrays.setdefault(f"dinput.{name}", self.batch.scratch(d.hidden_size, self.sum_type))
                )
        states = self._d_final[cell], self._zeros[cell], self._d_initial[cell]
        boundaries, descending = (
            Boundaries(*states, self.resets, False),
            not d.runs_in_reverse(layer, direction),
        )
        return Launch(self.batch, d, layout, self.plan(layout, layer), descending, boundaries), arrays

    def _direction(self, layer: int, direction: int, arrays: dict[str, Tokens], dx: Tokens | None) -> None:
        cell, reverse = self.cell(layer, direction), self.descriptor.runs_in_reverse(layer, direction)
        if cell not in self._launches:
            self._launches[cell] = self._new_launch(layer, direction)
        launch, lasting = self._launches[cell]
        plan, weights = launch.plan, self.weights.arguments(launch.layout, layer, direction)
        # If the recurrence leaves threads idle, they do the last chunk's products beside it.
        overlaps = plan.groups * plan.parts * (1 + plan.together) < self.threads and not self.tape.recomputes
        arrays |= lasting | self.step_arrays(cell, self.times) | ({"dx": dx} if dx else {})
        chunks = self.tape.chunks(not reverse) if len(self.times) == self.shape.steps else [self.times]
        for number, times in enumerate(chunks, self.window):
            held = arrays | {
                name: self.batch.scratch(sum(node.width for node in row), self.sum_type, times)
                for name, row in self._derivative(layer).step.records
                if name not in arrays
            }
            if self.tape.recomputes:
                held["tape"] = self._recompute(layer, direction, arrays, len(chunks) - 1 - number, times)
            else:
                held["tape"] = self.tape.record(layer, direction)
            launch.emit(times, held, weights)
            self._at_resets(cell, reverse, held, times)
            self._large_products(layer, direction, held, dx, times, adds=number > 0 or self._accumulates)
            self.recording.round += not overlaps
        self.recording.round += overlaps

    def _recompute(
        self, layer: int, direction: int, arrays: dict[str, Tokens], chunk: int, times: range
    ) -> Tokens:
        """Run a chunk forward again from its checkpoint, with the plan that wrote it, for its record."""
        d, masks = self.descriptor, self.shape.masks
        plan = self.plan(self.stack.forward_layout(layer, masks, self.shape.all_states), layer)
        layout = self.stack.forward_layout(layer, masks, False, taped=True)
        launch = self.forward_launch(layout, plan, layer, direction)
        if chunk:
            launch.copy_states(self.tape.checkpoint(layer, direction, chunk), restores=True)
        record = self.batch.scratch(self._derivative(layer).tape_width, self.sum_type, times)
        results = {"y": self.batch.scratch(d.state_sizes[0], d.dtype, times), "tape": record}
        launch.emit(times, arrays | results, self.weights.arguments(layout, layer, direction))
        return record

    def _at_resets(self, cell: int, reverse: bool, held: dict[str, Tokens], times: range) -> None:
        if self.resets and (self._d_restart or not (times.start or reverse)):
            for index, width in enumerate(self.descriptor.state_sizes):
                arrays = {"resets": self.resets, "d_initial": self._d_initial[cell][index]}
                if self._d_restart:
                    arrays |= {"d_restart": self._d_restart[cell][index], "d_state": held[f"d_state{index}"]}
                gradient_at_resets(self.batch, arrays, times, reverse, width)

    def _large_products(
        self, layer: int, direction: int, held: dict[str, Tokens], dx: Tokens | None, times: range, adds: bool
    ) -> None:
        span, busy = self.batch.span(times), set[tuple[str, int]]()
        for adjoint in self._derivative(layer).adjoints:
            rows = {(adjoint.weight, row) for row in adjoint.rows}
            if rows & busy:  # one gate's matrix, applied to two operands
                self.recording.next_round()
            busy |= rows
            self._sum_gradients(layer, direction, adjoint, held, span, adds)
            if adjoint.weight == "weight_ih" and dx:
                matrix = self.stack.input_transpose(layer)
                parts = self.weights.matrix(layer, direction, matrix)
                gradients.input_gradient(self.recording, dx, held[adjoint.record], span, matrix.panels, parts)

    def _sum_gradients(
        self, layer: int, direction: int, adjoint: Adjoint, held: dict[str, Tokens], span: tokens.Span,
        adds: bool,
    ) -> None:  # fmt: skip
        vector = BIAS_OF.get(adjoint.weight, "") if adjoint.operand else adjoint.weight
        d_vector, d_matrix = (
            self._d_weights.get(weight_name(name, layer, direction), 0) for name in (vector, adjoint.weight)
        )
        itemsize = self.stack.itemsize
        for column, row, rows in _contiguous(adjoint):
            record = held[adjoint.record].columns_from(column)
            if not adjoint.operand:
                if d_vector:
                    result = d_vector + row * itemsize
                    gradients.bias_gradient(self.recording, result, record, span, columns=rows, adds=adds)
                continue
            inputs = self.stack.shapes[layer][adjoint.weight][1]
            outputs = rows if adjoint.heads == 1 else inputs  # a head's rows multiplied that head's columns
            for first in range(0, rows, outputs):
                matrix = d_matrix and d_matrix + (row + first) * inputs * itemsize
                bias = d_vector and d_vector + (row + first) * itemsize
                operand = held[adjoint.operand[0]].columns_from(adjoint.operand[1] + first % adjoint.height)
                gradients.weight_gradient(
                    self.recording, matrix, bias, record.columns_from(first), operand, span,
                    outputs=outputs, inputs=inputs, operands=self.stack.operands, adds=adds,
                )  # fmt: skip

    def finish(self) -> None:
        """Emit the last touches to the gradients of the weights and of the cell's inputs."""
        d = self.descriptor
        self.recording.finish_rounds()
        for layer, direction in itertools.product(range(d.num_layers), range(d.directions)):
            gradient = self._d_weights.get(weight_name("weight_hh", layer, direction))
            if gradient and "weight_dropout" in self.shape.masks:
                self.weights.drop_connections(layer, direction, gradient, gradient, self.sum_type)
        for parts in self._d_inputs.values():
            if len(parts) > 1:
                tokens.add(self.recording, parts[0], parts, self.batch.span(), d.hidden_size)
        self.recording.finish_rounds()
        for name, sums in self._d_weights.items():
            if (result := self.buffers[f"d.{name}"]).address != sums:
                size = result.layout.size
                convert(self.recording, (result.address, result.layout.dtype), (sums, self.sum_type), size)
        for name, parts in self._d_inputs.items():
            zeros = self.batch.zeros(self.shape.steps, self.descriptor.hidden_size, self.sum_type)
            total = parts[0] if parts else self.batch.read(zeros, self.sum_type)
            self.batch.deliver(total, self.buffers[f"d.input.{name}"])


def _contiguous(adjoint: Adjoint) -> Iterator[tuple[int, int, int]]:
    """(column of the record, row of the weight, count) for each run of pieces that are neighbours in both."""
    for _, run in itertools.groupby(
        enumerate(adjoint.rows), lambda piece: piece[1] - piece[0] * adjoint.height
    ):
        (index, row), *others = run
        yield index * adjoint.height, row, (1 + len(others)) * adjoint.height
