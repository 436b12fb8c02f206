"""A stack's backward pass: for each layer, one scan, and then large products over all of its tokens."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from recurra.cells.derivative import Adjoint
from recurra.descriptors.rnn import BIAS_OF, weight_name
from recurra.gpu.passes import Call, Pass, product, stacked
from recurra.gpu.scan import MARKS, Key
from recurra.operators.rnn import walk


class Gradients(NamedTuple):
    """Laid out as in `Call`, and in float32. What is missing is zero, or was not wanted."""

    x: Tensor | None
    initial: list[Tensor]
    restart: list[Tensor]
    inputs: dict[str, Tensor]  # of the hidden size
    weights: dict[str, Tensor]


def _in_place(adjoint: Adjoint, pieces: Tensor, height: int, axis: int) -> Tensor:
    """A record's pieces among all of a weight's `height` rows, along an axis."""
    if adjoint.rows == tuple(range(0, height, adjoint.height)):
        return pieces
    whole = pieces.new_zeros(*pieces.shape[:axis], height, *pieces.shape[axis + 1 :])
    for row, piece in zip(adjoint.rows, pieces.split(adjoint.height, axis), strict=True):
        whole.narrow(axis, row, adjoint.height).copy_(piece)
    return whole


def _outer_products(adjoint: Adjoint, record: Tensor, operand: Tensor) -> Tensor:
    """From [tokens, directions, width] factors to [directions, record's width, a head's operand]."""
    if adjoint.heads == 1:
        return stacked([product(a.T, b) for a, b in zip(record.unbind(1), operand.unbind(1), strict=True)])
    pieces, directions = len(adjoint.rows), record.shape[1]
    left = record.unflatten(2, (pieces, adjoint.heads, -1)).permute(1, 3, 2, 4, 0).flatten(2, 3).flatten(0, 1)
    right = operand.unflatten(2, (adjoint.heads, -1)).flatten(1, 2).transpose(0, 1)
    blocks = product(left, right).unflatten(1, (pieces, -1)).unflatten(0, (directions, adjoint.heads))
    return blocks.transpose(1, 2).flatten(1, 3)


class _Backward(Pass):
    def __init__(
        self, call: Call, tape: Tensor, given: Sequence[Tensor | None], wanted: Collection[str]
    ) -> None:
        super().__init__(call, tape)
        self.given, self.wanted = given, wanted
        self.restarts = None if self.resets is None else self.boundaries(self.reverses, self.resets)
        self._marks = self.marks(self.restarts)
        self.x: Tensor | None = None
        self.initial: list[list[Tensor]] = []  # for each layer, from the last
        self.restart: list[list[Tensor]] = []
        self.inputs: dict[str, Tensor] = {}
        self.found: dict[str, Tensor] = {}

    def _scan(
        self, layer: int, x: Tensor, tape: Tensor, dy: Tensor, weights: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        """The backward steps' records."""
        d, cells = self.descriptor, self.cells(layer)
        is_every = self.call.all_states and any(each is not None for each in self.given)
        step = self.network.derivative(layer, self.kinds, is_every, "reset_state" in self.wanted).step
        records = {name: self.per_token(sum(node.width for node in row)) for name, row in step.records}
        arrays: dict[Key, Tensor | None] = {**self.step_arrays(layer, x, weights), MARKS: self._marks}
        arrays |= {("token", name): each for name, each in (records | {"tape": tape}).items()}
        is_shared = d.bidirectional == "sum"
        arrays["token", "dy"] = (
            self.for_each_direction(dy) if is_shared else dy.unflatten(2, (d.directions, -1))
        )
        for index, (each, width) in enumerate(
            zip(self.given, d.state_sizes, strict=True) if is_every else ()
        ):
            every = self.per_token(width).zero_() if each is None else each[:, cells].transpose(1, 2)
            arrays["token", f"d_every{index}"] = every

        last = [None if each is None or is_every else each[cells] for each in self.given]
        self.initial.append(self.scan(step, not self.reverses[0], arrays, last))
        if self.restarts is not None and "reset_state" in self.wanted:
            incoming = [records[f"d_state{index}"] for index in range(len(last))]
            self.restart.append(
                [torch.where(self.restarts, each, 0).sum(0).transpose(0, 1) for each in incoming]
            )
        for name in self.call.inputs:
            if name in self.wanted and (record := records.get(f"dinput.{name}")) is not None:
                self.inputs[name] = record.sum(2) + self.inputs.get(name, 0)
        return records

    def _layer(self, layer: int, dy: Tensor) -> Tensor | None:
        shapes, weights, (x, tape) = self.network.shapes[layer], self.weights(layer), self.on_tape(layer)
        records = self._scan(layer, x, tape, dy, weights)
        names = {name: [weight_name(name, layer, d) for d in range(self.directions)] for name in shapes}
        wanted = {name for name in shapes if any(each in self.wanted for each in names[name])}
        totals: dict[str, Tensor] = {}
        rounded: dict[str, Tensor] = {}  # records, as operands of products
        sums: dict[str, Tensor] = {}

        def add(name: str, adjoint: Adjoint, pieces: Tensor) -> None:
            whole = _in_place(adjoint, pieces, shapes[name][0], 1)
            totals[name] = totals[name] + whole if name in totals else whole

        wants_dx = layer > 0 or "x" in self.wanted
        dx = records["dx"].sum(2) if wants_dx and "dx" in records else None
        for adjoint in self.network.derivative(layer, self.kinds).adjoints:
            weight, key, record = adjoint.weight, adjoint.record, records[adjoint.record].flatten(0, 1)
            if (vector := BIAS_OF.get(weight) if adjoint.operand else weight) in wanted:
                sums[key] = (
                    sums[key].clone() if key in sums else record.sum(0)
                )  # no two gradients share memory
                add(vector, adjoint, sums[key])
            if not adjoint.operand:
                continue
            if key not in rounded:
                rounded[key] = record.to(x.dtype)
            if weight == "weight_ih" and wants_dx:
                every_gate = _in_place(adjoint, rounded[key], shapes[weight][0], 2)
                dx = product(every_gate.flatten(1), weights[weight].flatten(0, 1)).view(x.shape)
            if weight in wanted:
                if weight == "weight_ih":
                    operand = self.for_each_direction(x)
                else:
                    operand = tape.narrow(-1, adjoint.operand[1], shapes[weight][1] * adjoint.heads).to(
                        x.dtype
                    )
                add(weight, adjoint, _outer_products(adjoint, rounded[key], operand.flatten(0, 1)))

        for name, total in totals.items():
            each = self.drop_weights(layer, total) if name == "weight_hh" else total
            self.found.update(zip(names[name], each, strict=True))
        return dx

    def split(self, dy: Tensor) -> list[Tensor]:
        return [dy] * self.directions

    def recur_backward(self, layer: int, direction: int, dy: Tensor) -> Tensor | None:
        return None if direction else self._layer(layer, dy)  # one launch does them all

    def add_gradients(self, layer: int, parts: Sequence[Tensor | None]) -> Tensor | None:
        self.x = parts[0]
        return self.x

    def drop_input_gradient(self, layer: int, dx: Tensor) -> None:
        dx.copy_(self.drop_input(layer, dx))


def backward(
    call: Call, tape: Tensor, dy: Tensor, dstates: Sequence[Tensor | None], wanted: Collection[str]
) -> Gradients:
    """`wanted` has "x", "state", "reset_state", and names of the cell's inputs and of weights."""
    backend = _Backward(call, tape, dstates, wanted)
    walk.backward(backend.descriptor, backend, dy, backend.kinds)
    initial, restart = (
        [torch.cat(each) for each in zip(*layers[::-1], strict=True)] if name in wanted else []
        for name, layers in (("state", backend.initial), ("reset_state", backend.restart))
    )
    return Gradients(backend.x, initial, restart, backend.inputs, backend.found)
