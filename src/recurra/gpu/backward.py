"""A stack's backward pass: for each layer, one scan, and then large products over all of its tokens."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from recurra.cells.derivative import Adjoint
from recurra.descriptors.rnn import BIAS_OF, weight_name
from recurra.gpu.passes import Call, Pass, joined, product, stacked
from recurra.gpu.scan import MARKS, Key
from recurra.operators.rnn import walk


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
        self.states: dict[str, list[Tensor]] = defaultdict(list)  # for each layer, from the last
        self.found: dict[str, Tensor] = {}

    def _scan(
        self, layer: int, x: Tensor, tape: Tensor, dy: Tensor, weights: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        """The backward steps' records."""
        d, cells = self.descriptor, self.cells(layer)
        is_every = self.call.all_states and any(each is not None for each in self.given)
        restarts = None if self.resets is None else self.boundaries(self.reverses(layer), self.resets)
        sums_resets = any(f"reset_state{index}" in self.wanted for index in range(len(d.state_sizes)))
        derivative = self.stack.derivative(layer, self.kinds, is_every, sums_resets)
        factors = {each.record for each in derivative.adjoints if each.operand}  # of products, in x's type
        records = {
            name: self.per_token(
                sum(node.width for node in row), x.dtype if name in factors else torch.float32
            )
            for name, row in derivative.step.records
        }
        arrays: dict[Key, Tensor | None] = {
            **self.step_arrays(layer, x, weights),
            MARKS: self.marks(restarts),
        }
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
        first_type = torch.float32 if any(name.startswith("state") for name in self.wanted) else None
        initial = self.scan(derivative.step, not self.reverses(layer)[0], arrays, last, first_type)
        for index in range(len(d.state_sizes)):
            self.states[f"state{index}"] += initial[index : index + 1]
            if restarts is not None and sums_resets:
                total = torch.where(restarts, records[f"d_state{index}"], 0).sum(0)
                self.states[f"reset_state{index}"].append(total.transpose(0, 1))
        for name in self.wanted:
            if name.startswith("input.") and (record := records.get(f"d{name}")) is not None:
                self.found[name] = record.sum(2) + self.found.get(name, 0)
        return records

    def _input(self, layer: int) -> Tensor:
        """As the forward pass multiplied it. Padding may hold NaN, which no gradient must meet."""
        if layer:
            return self.kept_input(layer)
        x = self.call.x if self.call.live is None else torch.where(self.call.live, self.call.x, 0)
        return self.drop(0, "input_dropout", 0, x) if "input_dropout" in self.kinds else x

    def layer(self, layer: int, dy: Tensor) -> Tensor | None:
        shapes, weights = self.stack.shapes[layer], self.weights(layer)
        x, tape = self._input(layer), self.record(layer)
        records = self._scan(layer, x, tape, dy, weights)
        names = {name: [weight_name(name, layer, d) for d in range(self.directions)] for name in shapes}
        wanted = {name for name in shapes if any(each in self.wanted for each in names[name])}
        totals: dict[str, Tensor] = {}
        sums: dict[str, Tensor] = {}

        def add(name: str, adjoint: Adjoint, pieces: Tensor) -> None:
            whole = _in_place(adjoint, pieces, shapes[name][0], 1)
            totals[name] = totals[name] + whole if name in totals else whole

        wants_dx = layer > 0 or "x" in self.wanted
        dx = records["dx"].sum(2) if wants_dx and "dx" in records else None
        for adjoint in self.stack.derivative(layer, self.kinds).adjoints:
            weight, key, record = adjoint.weight, adjoint.record, records[adjoint.record].flatten(0, 1)
            if (vector := BIAS_OF.get(weight) if adjoint.operand else weight) in wanted:
                # No two gradients share memory.
                sums[key] = sums[key].clone() if key in sums else record.sum(0, dtype=torch.float32)
                add(vector, adjoint, sums[key])
            if not adjoint.operand:
                continue
            if weight == "weight_ih" and wants_dx:
                every_gate = _in_place(adjoint, record, shapes[weight][0], 2)
                multiply = product if layer or "input_dropout" in self.kinds else torch.mm  # nothing follows
                dx = multiply(every_gate.flatten(1), weights[weight].flatten(0, 1)).view(x.shape)
            if weight in wanted:
                if weight == "weight_ih":
                    operand = self.for_each_direction(x)
                else:
                    operand = tape.narrow(-1, adjoint.operand[1], shapes[weight][1] * adjoint.heads).to(
                        x.dtype
                    )
                add(weight, adjoint, _outer_products(adjoint, record, operand.flatten(0, 1)))

        for name, total in totals.items():
            each = self.drop_weights(layer, total) if name == "weight_hh" else total
            self.found.update(zip(names[name], each, strict=True))
        return dx


def backward(
    call: Call, tape: Tensor, dy: Tensor, dstates: Sequence[Tensor | None], wanted: Collection[str]
) -> dict[str, Tensor]:
    """Gradients under the operator's names, laid out as in `Call`. What is missing is zero.

    Those of the cell's inputs have the hidden size.
    """
    backend = _Backward(call, tape, dstates, wanted)
    dx = walk.backward(backend.descriptor, backend, dy, backend.kinds)
    states = {name: joined(layers[::-1]) for name, layers in backend.states.items() if name in wanted}
    return backend.found | states | ({} if dx is None else {"x": dx})
