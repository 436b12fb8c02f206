"""The cell graph as ordinary PyTorch operations: slow, but it runs on any device and under any transform."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from recurra.cells.graph import OPERATORS, Node, in_order
from recurra.cpu.rnn.network import BIAS_OF
from recurra.descriptors.dropout import Draw
from recurra.descriptors.rnn import weight_name
from recurra.layers.dropout import stack_mask
from recurra.stack import walk
from recurra.stack.batch import Packed
from recurra.stack.engine import Engine
from recurra.torch.bridge import Spec, Tables, check_weights, engine_of, make_call

_OPERATIONS: dict[str, Callable[..., Any]] = {
    **OPERATORS,
    "where": torch.where,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "softplus": lambda x: torch.logaddexp(x, torch.zeros_like(x)),
    "expm1": torch.expm1,
}


def _step(
    roots: Sequence[Node], weights: dict[str, Tensor], x: Tensor, state: Sequence[Tensor]
) -> list[Tensor]:
    def product(matrix: str, gate: int, width: int, operand: Tensor) -> Tensor:
        rows, bias = slice(gate * width, (gate + 1) * width), weights.get(BIAS_OF.get(matrix, ""))
        return functional.linear(operand, weights[matrix][rows], None if bias is None else bias[rows])

    value: dict[Node, Any] = {}
    for node in in_order(roots):
        arguments = [value[arg] for arg in node.args]
        if node.op == "constant":
            value[node] = node.data
        elif node.op == "state":
            value[node] = state[node.data]
        elif node.op == "vector":
            value[node] = weights[node.data[0]].narrow(0, node.data[1], node.width)
        elif node.op == "wx":
            value[node] = product("weight_ih", node.data, node.width, x)
        elif node.op == "product":
            value[node] = product(node.data[0], node.data[1], node.width, arguments[0])
        else:
            value[node] = _OPERATIONS[node.op](*arguments)
    return [value[root] for root in roots]


class _Backend:
    """Works on padded [steps, rows, width] tensors. `live` and `resets` are [steps, rows, 1]."""

    def __init__(
        self, engine: Engine, weights: Sequence[Tensor], initial: Sequence[Tensor], restart: Sequence[Tensor],
        live: Tensor, resets: Tensor, p: float, draw: Draw | None,
    ) -> None:  # fmt: skip
        self.engine, self.weights = engine, dict(zip(engine.weight_shapes, weights, strict=True))
        self.initial, self.restart, self.live, self.p, self.draw = initial, restart, live, p, draw
        self.resets = torch.cat([resets & live, torch.zeros_like(live[:1])])
        self.final: list[list[Tensor]] = []
        self.every: list[list[Tensor]] = []

    def recur(self, layer: int, direction: int, x: Tensor) -> Tensor:
        network, cell = self.engine.network, len(self.final)
        weights = {name: self.weights[weight_name(name, layer, direction)] for name in network.shapes[layer]}
        reverse = self.engine.descriptor.runs_in_reverse(direction)
        state, after = [each[cell] for each in self.initial], []
        for time, step in list(enumerate(torch.where(self.live, x, 0).unbind()))[:: -1 if reverse else 1]:
            state = [
                torch.where(self.resets[time + reverse], r[cell], s)
                for r, s in zip(self.restart, state, strict=True)
            ]
            new = _step(network.states(layer), weights, step, state)
            state = [torch.where(self.live[time], *pair) for pair in zip(new, state, strict=True)]
            after.append(state)
        self.final.append(state)
        in_time = zip(*(after[::-1] if reverse else after), strict=True)
        self.every.append([torch.where(self.live, torch.stack(each), 0) for each in in_time])
        return self.every[-1][0]

    def concatenate(self, layer: int, outputs: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(outputs), -1)

    def add(self, layer: int, outputs: Sequence[Tensor]) -> Tensor:
        return outputs[0] + outputs[1]

    def drop(self, layer: int, y: Tensor) -> Tensor:
        if self.draw is None:
            return functional.dropout(y, self.p)
        return y * torch.from_numpy(stack_mask(self.draw, layer, tuple(y.shape), self.engine.dtype))


def run(spec: Spec, tensors: Sequence[Tensor], tables: Tables) -> list[Tensor]:
    """What `bridge.forward` gives. With a seed, dropout has the kernels' masks."""
    x, initial, restart, weights = spec.split(tensors)
    engine = engine_of(spec.network, x.dtype)
    check_weights(engine, weights)
    stand_ins = [np.broadcast_to(engine.dtype.type(0), tuple(map(int, tensor.shape))) for tensor in tensors]
    is_packed, is_step = spec.form == "packed", spec.form == "step"
    # Other lengths and resets stay tensors, which vmap may have batched or a tracer may be following.
    checked = tables if is_packed else tables._replace(lengths=None, resets=None)
    batch = make_call(engine, spec._replace(reset_states=0), stand_ins, checked).inputs.batch
    unbatched = x.dim() == (1 if is_step else 2) and not is_packed
    if isinstance(batch, Packed):
        places = tuple(torch.as_tensor(index, device=x.device) for index in batch.times_and_rows())

    def sequence_in(tensor: Tensor) -> Tensor:
        if is_packed:
            return tensor.new_zeros(batch.steps, batch.rows, *tensor.shape[1:]).index_put(places, tensor)
        if is_step or unbatched:
            return tensor.reshape(batch.steps, batch.rows, -1)
        return tensor.transpose(0, 1) if spec.form == "batch_first" else tensor

    def sequence_out(tensor: Tensor) -> Tensor:
        if is_packed or is_step or unbatched:
            return tensor[places] if is_packed else tensor.reshape(*x.shape[:-1], -1)
        return sequence_in(tensor)

    def states_in(given: Sequence[Tensor]) -> list[Tensor]:
        shapes = [(engine.cells, batch.rows, width) for width in engine.state_sizes]
        return [given[i].reshape(shape) if given else x.new_zeros(shape) for i, shape in enumerate(shapes)]

    live = sequence_in(torch.ones_like(x[..., :1], dtype=torch.bool))
    if tables.lengths is not None and not is_packed:
        times = torch.arange(batch.steps, device=x.device)
        live = (times[:, None] < tables.lengths.to(x.device).reshape(batch.rows))[..., None]
    resets = torch.zeros_like(live)
    if tables.resets is not None:
        resets = sequence_in(tables.resets.to(x.device).bool().reshape(*x.shape[:-1], 1))
    backend = _Backend(
        engine, weights, states_in(initial), states_in(restart), live, resets, tables.p, tables.draw()
    )
    y = walk.forward(engine.descriptor, backend, sequence_in(x), tables.p > 0)

    if spec.all_states and is_packed:
        return [y[places], *(torch.stack(each, 2)[places] for each in zip(*backend.every, strict=True))]
    kept, axis = (backend.every, 1) if spec.all_states else (backend.final, 0)
    states = [torch.stack(each, axis) for each in zip(*kept, strict=True)]
    states = [state.squeeze(-2) for state in states] if unbatched else states
    return [sequence_out(y), *([state[0] for state in states] if is_step else states)]
