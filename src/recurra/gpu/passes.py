"""What a stack's forward and backward passes share. Sequences are padded: [steps, rows, width]."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from recurra.cells.step import Step
from recurra.cpu.rnn.stack import Stack
from recurra.cpu.rnn.tape import Part, tape_layout
from recurra.descriptors.rnn import reset_lag, weight_name
from recurra.gpu import runner
from recurra.gpu.dropout import Masks
from recurra.gpu.launch import dense
from recurra.gpu.scan import Key, Scan, first_state, last_state


class Call(NamedTuple):
    """Validated tensors on one device. States are [layers * directions, rows, width], or absent."""

    stack: Stack
    x: Tensor
    initial: Sequence[Tensor]
    restart: Sequence[Tensor]
    inputs: Mapping[str, Tensor]  # the cell's, of width 1 or the hidden size
    weights: Mapping[str, Tensor]
    live: Tensor | None  # [steps, rows, 1]
    resets: Tensor | None  # likewise
    masks: Masks
    all_states: bool
    state_type: torch.dtype  # of the states that a forward pass returns
    tf32: bool


def product(a: Tensor, b: Tensor) -> Tensor:
    """Of two matrices or two batches of them, summed and returned in float32."""
    multiply = torch.mm if a.dim() == 2 else torch.bmm
    return multiply(a, b) if a.dtype is torch.float32 else multiply(a, b, out_dtype=torch.float32)


def joined(each: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Along an axis of layers. One layer needs no copy."""
    return torch.cat([*each], axis) if len(each) > 1 else each[0]


def stacked(each: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Along an axis of directions. One direction needs no copy."""
    return torch.stack([*each], axis) if len(each) > 1 else each[0].unsqueeze(axis)


class Pass:
    def __init__(self, call: Call, tape: Tensor | None) -> None:
        self.call, self.tape, self.stack, self.descriptor = call, tape, call.stack, call.stack.descriptor
        self.steps, self.rows = call.x.shape[:2]
        self.directions, self.kinds = self.descriptor.directions, frozenset(call.masks.draws)
        self.resets = call.resets if call.resets is None or call.live is None else call.resets & call.live

    def reverses(self, layer: int) -> list[bool]:
        return [self.descriptor.runs_in_reverse(layer, each) for each in range(self.directions)]

    def drop(self, layer: int, kind: str, number: int, x: Tensor) -> Tensor:
        return self.call.masks.drop(kind, number, x, by_step=kind != "input_dropout")

    def cells(self, layer: int) -> slice:
        return slice(layer * self.directions, (layer + 1) * self.directions)

    def per_token(self, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.call.x.new_empty(self.steps, self.rows, self.directions, width, dtype=dtype)

    def for_each_direction(self, sequence: Tensor, width: int = -1) -> Tensor:
        return sequence[:, :, None].expand(-1, -1, self.directions, width)

    def _on_tape(self, part: Part, *shape: int) -> Tensor:
        assert self.tape is not None
        dtype, tokens = getattr(torch, part.dtype), self.steps * self.rows
        size = math.prod(shape) * part.stride * dtype.itemsize
        rows = self.tape.narrow(0, part.start * tokens, size * tokens).view(dtype)
        return rows.view(self.steps, self.rows, *shape, part.stride)

    def kept_input(self, layer: int) -> Tensor:
        """Of any layer but the first."""
        part = tape_layout(self.stack, self.kinds).inputs[layer]
        return self._on_tape(part)[..., : self.descriptor.output_size]

    def record(self, layer: int) -> Tensor:
        return self._on_tape(tape_layout(self.stack, self.kinds).records[layer], self.directions)

    def drop_weights(self, layer: int, matrices: Tensor) -> Tensor:
        """DropConnect, on [directions, rows, columns]."""
        if "weight_dropout" not in self.kinds:
            return matrices
        numbered = enumerate(matrices, layer * self.directions)
        return stacked([self.call.masks.drop("weight_dropout", n, m[:, None])[:, 0] for n, m in numbered])

    def weights(self, layer: int) -> dict[str, Tensor]:
        """With an axis of directions in front."""
        found = {
            name: stacked([self.call.weights[weight_name(name, layer, d)] for d in range(self.directions)])
            for name in self.stack.shapes[layer]
        }
        return {name: self.drop_weights(layer, w) if name == "weight_hh" else w for name, w in found.items()}

    def _factors(self, kind: str, layer: int, steps: int, width: int) -> Tensor:
        ones = self.call.x.new_ones(steps, self.rows, width, dtype=torch.float32)
        numbers = range(layer * self.directions, (layer + 1) * self.directions)
        return stacked([self.call.masks.drop(kind, number, ones) for number in numbers], 2)

    def step_arrays(self, layer: int, x: Tensor, weights: Mapping[str, Tensor]) -> dict[Key, Tensor]:
        """What the steps of both passes read."""
        d = self.descriptor
        arrays = {("weight", name): each.flatten(1) for name, each in weights.items() if name != "weight_ih"}
        for name, values in self.call.inputs.items():
            arrays["token", f"input.{name}"] = self.for_each_direction(values, d.hidden_size)
        if "weight_ih" not in weights:
            arrays["token", "x"] = self.for_each_direction(x)
        if (kind := "recurrent_dropout") in self.kinds:
            arrays["row", kind] = self._factors(kind, layer, 1, d.state_sizes[0])[0]
        for index, width in enumerate(d.state_sizes):
            if (kind := f"zoneout{index}") in self.kinds:
                arrays["token", kind] = self._factors(kind, layer, self.steps, width)
        return arrays

    def boundaries(self, reverses: Sequence[bool], resets: Tensor) -> Tensor:
        """For each token and direction: whether a pass that goes that way starts it from the reset state."""
        padded = functional.pad(resets, (0, 0, 0, 0, 0, 1))
        return torch.stack([padded[reset_lag(each) :][: len(resets)] for each in reverses], 2)

    def marks(self, restarts: Tensor | None) -> Tensor | None:
        """As in `scan.MARKS`, from where a pass's state restarts."""
        live = None if self.call.live is None else self.for_each_direction(self.call.live).to(torch.int8)
        return live if restarts is None else restarts.to(torch.int8) + (1 if live is None else live)

    def scan(
        self, step: Step, descends: bool, given: Mapping[Key, Tensor | None], states: Sequence[Tensor | None],
        last_type: torch.dtype | None,
    ) -> list[Tensor]:  # fmt: skip
        """From the first states, None being zeros, to the last, if they have a type.

        They are [directions, rows, width]. Arrays that the step records must be dense already.
        """
        d, x = self.descriptor, self.call.x
        given = {**given, **{first_state(index): each for index, each in enumerate(states)}}
        arrays = {key: dense(each) for key, each in given.items() if each is not None and each.shape[-1]}
        widths = d.state_sizes if last_type else ()
        last = [x.new_empty(self.directions, self.rows, width, dtype=last_type) for width in widths]
        arrays |= {last_state(index): each for index, each in enumerate(last)}
        scan = Scan(
            step,
            d.hidden_size,
            d.heads,
            self.directions,
            descends,
            x.dtype,
            self.call.tf32,
            runner.operands(arrays),
        )
        runner.run(scan, d.algo, arrays, self.steps, self.rows)
        return last
