"""A stack's forward pass: for each layer, one large input product and one scan."""

import torch
from torch import Tensor

from recurra.cells.step import Step
from recurra.gpu.passes import Call, Pass, joined, product
from recurra.gpu.scan import MARKS, RESTART, WX, Key, columns
from recurra.operators.rnn import walk


class _Forward(Pass):
    def __init__(self, call: Call, tape: Tensor | None) -> None:
        super().__init__(call, tape)
        self.states: list[list[Tensor]] = []  # for each layer

    def _marks(self, layer: int) -> Tensor | None:
        if self.resets is None:
            return self.marks(None)
        between = self.resets.clone()
        between[:1].zero_()  # a reset at step 0 changes the initial state instead
        return self.marks(self.boundaries([not each for each in self.reverses(layer)], between))

    def _first_states(self, layer: int) -> list[Tensor | None]:
        call, cells, count = self.call, self.cells(layer), len(self.descriptor.state_sizes)
        if self.resets is None or not (call.initial or call.restart) or not self.steps:
            return [each[cells] for each in call.initial] or [None] * count
        at_start = self.boundaries(self.reverses(layer), self.resets[:1])[0].transpose(0, 1)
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

    def layer(self, layer: int, x: Tensor) -> Tensor:
        weights, states = self.weights(layer), self.stack.states(layer, self.kinds)
        arrays: dict[Key, Tensor | None] = {**self.step_arrays(layer, x, weights)}
        arrays |= {MARKS: self._marks(layer), RESTART: self._restart(layer)}
        if (matrices := weights.get("weight_ih")) is not None:
            sums = product(x.flatten(0, 1), matrices.flatten(0, 1).T)
            arrays[WX] = sums.view(self.steps, self.rows, *matrices.shape[:2])

        arrays["token", "y"] = y = self.per_token(states[0].width, x.dtype)
        records, every = [("y", states[:1])], []
        for index, state in enumerate(states if self.call.all_states else ()):
            every.append(self.per_token(state.width, self.call.state_type))
            arrays["token", f"every{index}"] = every[-1]
            records.append((f"every{index}", (state,)))
        if self.tape is not None:
            arrays["token", "tape"] = self.record(layer)
            if layer:
                self.kept_input(layer).copy_(x)
            records.append(("tape", self.stack.derivative(layer, self.kinds).tape))

        step = Step(states, tuple(records))
        last_type = None if every else self.call.state_type
        final = self.scan(step, self.reverses(layer)[0], arrays, self._first_states(layer), last_type)
        self.states.append([each.transpose(1, 2) for each in every] or final)
        return y[:, :, 0] + y[:, :, 1] if self.descriptor.bidirectional == "sum" else y.flatten(2)


def forward(call: Call, tape: Tensor | None) -> tuple[Tensor, list[Tensor]]:
    """The output, and the final states or, as [steps, layers * directions, rows, width], all of them."""
    backend = _Forward(call, tape)
    y = walk.forward(backend.descriptor, backend, call.x, backend.kinds)
    return y, [joined(each, -3) for each in zip(*backend.states, strict=True)]
