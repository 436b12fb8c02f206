"""The cell graph as ordinary PyTorch operations: slow, but it runs on any device and under any transform."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from recurra.cells.graph import FUNCTIONS, OPERATORS, Node, in_order
from recurra.cpu.rnn.stack import Stack
from recurra.descriptors.dropout import Draw
from recurra.descriptors.rnn import BIAS_OF, reset_lag, weight_name
from recurra.numpy.dropout import stack_mask
from recurra.operators.rnn import walk
from recurra.torch.padding import Padding
from recurra.torch.spec import Spec, Tables, stack_of

_OPERATIONS: dict[str, Callable[..., Any]] = {
    **OPERATORS,
    **{
        name: getattr(torch, name)
        for name in (*FUNCTIONS, "where", "minimum", "maximum")
        if name != "softplus"
    },
    "softplus": lambda x: torch.logaddexp(x, torch.zeros_like(x)),
    "equal": torch.eq,
    "mean": lambda x: x.mean(-1, keepdim=True),
}


def _step(nodes: Sequence[Node], arrays: Mapping[str, Tensor], state: Sequence[Tensor]) -> dict[Node, Tensor]:
    """`arrays` has the weights, and this step's rows of x, of the cell's inputs and of the masks."""
    x = arrays["x"]

    def product(matrix: str, gate: int, heads: int, width: int, operand: Tensor) -> Tensor:
        rows, bias = slice(gate * width, (gate + 1) * width), arrays.get(BIAS_OF.get(matrix, ""))
        if heads == 1:
            return functional.linear(operand, arrays[matrix][rows], None if bias is None else bias[rows])
        blocks = arrays[matrix][rows].unflatten(0, (heads, -1))
        sums = torch.einsum("rhk,huk->rhu", operand.unflatten(-1, (heads, -1)), blocks).flatten(1)
        return sums if bias is None else sums + bias[rows]

    value: dict[Node, Tensor] = {}
    for node in nodes:
        arguments = [value[arg] for arg in node.args]
        if node.op == "constant":
            value[node] = torch.full((), node.data, dtype=torch.float64).to(x)
        elif node.op == "state":
            value[node] = state[node.data]
        elif node.op in ("token", "row"):
            value[node] = arrays[node.data[0] if node.op == "token" else node.data]
        elif node.op == "vector":
            value[node] = arrays[node.data[0]].narrow(0, node.data[1], node.width)
        elif node.op == "wx":
            value[node] = product("weight_ih", node.data, 1, node.width, x)
        elif node.op == "product":
            matrix, gate, heads = node.data
            value[node] = product(
                matrix, gate, heads, node.width, arguments[0].expand(len(x), node.args[0].width)
            )
        else:
            value[node] = _OPERATIONS[node.op](*arguments)
    return value


class _Backend:
    """Works on padded [steps, rows, width] tensors. `live` and `resets` are [steps, rows, 1]."""

    def __init__(
        self, stack: Stack, weights: Sequence[Tensor], initial: Sequence[Tensor], restart: Sequence[Tensor],
        inputs: Sequence[Tensor], live: Tensor, resets: Tensor,
        rates: Mapping[str, float], draws: Mapping[str, Draw],
    ) -> None:  # fmt: skip
        self.stack, self.weights = stack, dict(zip(stack.weight_shapes, weights, strict=True))
        self.initial, self.restart, self.live, self.rates, self.draws = initial, restart, live, rates, draws
        self.inputs = {
            f"input.{name}": each for name, each in zip(stack.descriptor.cell.inputs, inputs, strict=True)
        }
        self.resets = torch.cat([resets & live, torch.zeros_like(live[:1])])
        self.final: list[list[Tensor]] = []
        self.every: list[list[Tensor]] = []

    def factors(self, kind: str, number: int, shape: Sequence[int], like: Tensor) -> Tensor:
        """A [steps, rows, width] mask: with a seed, that of the kernels."""
        if kind not in self.draws:
            return functional.dropout(like.new_ones(shape), self.rates[kind])
        mask = stack_mask(self.draws[kind], number, tuple(shape), self.stack.state_dtype)
        return torch.tensor(mask, dtype=like.dtype, device=like.device)

    def _direction(self, layer: int, direction: int, x: Tensor) -> Tensor:
        stack, cell, widths = self.stack, len(self.final), self.stack.descriptor.state_sizes
        fixed = {name: self.weights[weight_name(name, layer, direction)] for name in stack.shapes[layer]}
        by_step = {name: torch.where(self.live, each, 0) for name, each in {"x": x, **self.inputs}.items()}
        if "weight_dropout" in self.rates:
            rows, columns = stack.shapes[layer]["weight_hh"]
            fixed["weight_hh"] = (
                fixed["weight_hh"] * self.factors("weight_dropout", cell, (rows, 1, columns), x)[:, 0]
            )
        if "recurrent_dropout" in self.rates:
            fixed["recurrent_dropout"] = self.factors(
                "recurrent_dropout", cell, (1, x.shape[1], widths[0]), x
            )[0]
        for index, width in enumerate(widths):
            if (kind := f"zoneout{index}") in self.rates:
                by_step[kind] = self.factors(kind, cell, (*x.shape[:2], width), x)
        roots = stack.states(layer, frozenset(self.rates))
        reverse = stack.descriptor.runs_in_reverse(layer, direction)
        nodes, state, after = in_order(roots), [each[cell] for each in self.initial], []
        steps = zip(*(each.unbind() for each in by_step.values()), strict=True)
        for time, step in list(enumerate(steps))[:: -1 if reverse else 1]:
            state = [
                torch.where(self.resets[time + reset_lag(reverse)], r[cell], s)
                for r, s in zip(self.restart, state, strict=True)
            ]
            # A row that has ended is cut off, so that no NaN comes back from a step that it does not take.
            given = [torch.where(self.live[time], each, each.detach()) for each in state]
            value = _step(nodes, fixed | dict(zip(by_step, step, strict=True)), given)
            state = [
                torch.where(self.live[time], value[root], old) for root, old in zip(roots, state, strict=True)
            ]
            after.append(state)
        self.final.append(state)
        in_time = zip(*(after[::-1] if reverse else after), strict=True)
        self.every.append([torch.where(self.live, torch.stack(each), 0) for each in in_time])
        return self.every[-1][0]

    def layer(self, layer: int, x: Tensor) -> Tensor:
        d = self.stack.descriptor
        halves = [self._direction(layer, direction, x) for direction in range(d.directions)]
        return halves[0] + halves[1] if d.bidirectional == "sum" else torch.cat(halves, -1)

    def drop(self, layer: int, kind: str, number: int, x: Tensor) -> Tensor:
        return x * self.factors(kind, number, (1 if kind == "input_dropout" else len(x), *x.shape[1:]), x)


def run(spec: Spec, tables: Tables, *tensors: Tensor) -> list[Tensor]:
    """The output and the states. With a seed, dropout has the kernels' masks."""
    dtype = tensors[0].dtype
    if tensors[0].is_floating_point():
        tensors = tuple(each.float() if each.element_size() < 4 else each for each in tensors)
    x, initial, restart, inputs, weights = spec.split(tensors)
    stack = stack_of(spec.network, x.dtype)
    padding, rates = Padding(stack, spec, tensors, tables), spec.rates(tables.p)
    shapes = [(stack.cells, padding.rows, width) for width in stack.descriptor.state_sizes]

    def states_in(given: Sequence[Tensor]) -> list[Tensor]:
        return [given[i].reshape(shape) if given else x.new_zeros(shape) for i, shape in enumerate(shapes)]

    live, resets = padding.live(), padding.resets()
    live = padding.all_live() if live is None else live
    shape = padding.steps, padding.rows, stack.descriptor.hidden_size
    backend = _Backend(
        stack,
        weights,
        states_in(initial),
        states_in(restart),
        [padding.column_in(each).expand(shape) for each in inputs],
        live,
        torch.zeros_like(live) if resets is None else resets,
        rates,
        tables.draws(spec),
    )
    y = walk.forward(stack.descriptor, backend, padding.sequence_in(x), rates).to(dtype)
    kept, axis = (backend.every, 1) if spec.all_states else (backend.final, 0)
    return padding.results_out(y, [torch.stack(each, axis) for each in zip(*kept, strict=True)])
