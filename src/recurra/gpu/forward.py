"""A stack's forward pass: for each layer, one large input product and one scan."""

from collections.abc import Sequence

import torch
from torch import Tensor

from recurra.cells.step import Step
from recurra.gpu.passes import Call, Pass, product
from recurra.gpu.scan import MARKS, RESTART, WX, Key, columns
from recurra.operators.rnn import walk


class _Forward(Pass):
    def __init__(self, call: Call, tape: Tensor | None) -> None:
        super().__init__(call, tape)
        self.states: list[list[Tensor]] = []  # for each layer
        restarts = None
        if self.resets is not None:
            between = self.resets.clone()
            between[:1] = False  # a reset at step 0 changes the initial state instead
            restarts = self.boundaries([not each for each in self.reverses], between)
        self._marks = self.marks(restarts)

    def _first_states(self, layer: int) -> list[Tensor | None]:
        call, cells, count = self.call, self.cells(layer), len(self.descriptor.state_sizes)
        if self.resets is None or not (call.initial or call.restart) or not self.steps:
            return [each[cells] for each in call.initial] or [None] * count
        at_start = self.boundaries(self.reverses, self.resets[:1])[0].transpose(0, 1)
        restart, initial = call.restart, call.initial
        return [
            torch.where(
                at_start, restart[i][cells] if restart else 0.0, initial[i][cells] if initial else 0.0
            )
            for i in range(count)
        ]

    def _restart(self, layer: int) -> Tensor | None:
        if not self.call.restart:
            return None
        *starts, width = columns(self.descriptor.state_sizes)
        joined = self.call.restart[0].new_zeros(self.rows, self.directions, width)
        for start, state in zip(starts, self.call.restart, strict=True):
            joined.narrow(-1, start, state.shape[-1]).copy_(state[self.cells(layer)].transpose(0, 1))
        return joined

    def _layer(self, layer: int, x: Tensor) -> Tensor:
        weights, states = self.weights(layer), self.network.states(layer, self.kinds)
        arrays: dict[Key, Tensor | None] = {**self.step_arrays(layer, x, weights)}
        arrays |= {MARKS: self._marks, RESTART: self._restart(layer)}
        if (matrices := weights.get("weight_ih")) is not None:
            sums = product(x.flatten(0, 1), matrices.flatten(0, 1).T)
            arrays[WX] = sums.view(self.steps, self.rows, *matrices.shape[:2])

        arrays["token", "y"] = y = self.per_token(states[0].width, x.dtype)
        records, every = [("y", states[:1])], []
        for index, state in enumerate(states if self.call.all_states else ()):
            every.append(self.per_token(state.width))
            arrays["token", f"every{index}"] = every[-1]
            records.append((f"every{index}", (state,)))
        if self.tape is not None:
            kept_input, arrays["token", "tape"] = self.on_tape(layer)
            # Padding may hold NaN, which the weights' gradient must not meet.
            kept_input.copy_(x if layer or self.call.live is None else torch.where(self.call.live, x, 0))
            records.append(("tape", self.network.derivative(layer, self.kinds).tape))

        final = self.scan(Step(states, tuple(records)), self.reverses[0], arrays, self._first_states(layer))
        self.states.append([each.transpose(1, 2) for each in every] or final)
        return y

    def recur(self, layer: int, direction: int, x: Tensor) -> Tensor:
        if not direction:  # one launch does them all
            self._outputs = self._layer(layer, x)
        return self._outputs[:, :, direction]

    def concatenate(self, layer: int, outputs: Sequence[Tensor]) -> Tensor:
        return self._outputs.flatten(2)

    def add(self, layer: int, outputs: Sequence[Tensor]) -> Tensor:
        return outputs[0] + outputs[1]


def forward(call: Call, tape: Tensor | None) -> tuple[Tensor, list[Tensor]]:
    """The output, and the final states or, as [steps, layers * directions, rows, width], all of them."""
    backend = _Forward(call, tape)
    y = walk.forward(backend.descriptor, backend, call.x, backend.kinds)
    return y, [torch.cat(each, -3) for each in zip(*backend.states, strict=True)]
