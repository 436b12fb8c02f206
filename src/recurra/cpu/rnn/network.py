"""A descriptor's steps, laid out for this machine, and where their kernels find the weights."""

import functools
from collections.abc import Iterator
from typing import TypeAlias

from recurra.cells.graph import Node
from recurra.cells.stages import stage
from recurra.cells.trace import Step, trace
from recurra.cpu.packing import pack
from recurra.cpu.rnn.layout import Matrix, StepLayout
from recurra.descriptors.rnn import BIASES, RNNDescriptor, weight_name
from recurra.jit import targets
from recurra.runtime.job import Recording
from recurra.runtime.memory import LINE, round_up

_BIAS_OF = {"weight_ih": "bias_ih", "weight_hh": "bias_hh"}
_Key: TypeAlias = tuple[int, int, str, tuple[int, ...], bool]


class Network:
    def __init__(self, descriptor: RNNDescriptor) -> None:
        self.descriptor = descriptor
        self.itemsize = 4 if descriptor.dtype == "float32" else 8
        self.target = targets.current()
        # All layers after the first are alike.
        self._states = [self._trace(layer) for layer in range(min(2, descriptor.num_layers))]
        self.shapes = [descriptor.layer_shapes(layer) for layer in range(descriptor.num_layers)]
        self.layout = functools.cache(self._layout)

    def _trace(self, layer: int) -> tuple[Node, ...]:
        d = self.descriptor
        skip = layer == 0 and d.input_mode == "skip"
        return trace(d.cell.equations(), d.hidden_size, d.proj_size, skip, "bias_ih" in BIASES[d.bias])

    def step(self, layer: int, all_states: bool) -> Step:
        states = self._states[min(layer, 1)]
        every = [(f"every{index}", (state,)) for index, state in enumerate(states) if all_states]
        return Step(states, (("y", states[:1]), *every))

    def input_size(self, layer: int) -> int:
        return self.descriptor.output_size if layer else self.descriptor.input_size

    def _layout(self, step: Step, input_size: int) -> StepLayout:
        return StepLayout(stage(step), input_size, self.itemsize, self.target)

    def forward_layout(self, layer: int, all_states: bool = False) -> StepLayout:
        return self.layout(self.step(layer, all_states), self.input_size(layer))

    def forward_matrices(self) -> Iterator[tuple[int, int, Matrix]]:
        for layer in range(self.descriptor.num_layers):
            for direction in range(self.descriptor.directions):
                for matrix in self.forward_layout(layer).matrices:
                    yield layer, direction, matrix

    @functools.cached_property
    def snapshot(self) -> tuple[dict[_Key, int], int]:
        """The offset of each matrix in a packed snapshot of the weights, and its size."""
        offsets, size = {}, 0
        for layer, direction, matrix in self.forward_matrices():
            offsets[_key(layer, direction, matrix)] = size
            size += round_up(matrix.panels.bytes, LINE)
        return offsets, size


def _key(layer: int, direction: int, matrix: Matrix) -> _Key:
    return layer, direction, matrix.product.matrix, matrix.product.gates, matrix.product.transposed


class Weights:
    """Gives a recording's kernels their weights, from the snapshot in the slot "packed"."""

    def __init__(self, network: Network, recording: Recording) -> None:
        self.network, self.recording = network, recording

    def raw(self, name: str, layer: int, direction: int) -> int:
        """A weight in PyTorch's layout, or 0 if the layer has none of that name."""
        return (
            self.recording.slot(weight_name(name, layer, direction))
            if name in self.network.shapes[layer]
            else 0
        )

    def in_snapshot(self, layer: int, direction: int, matrix: Matrix) -> int:
        return self.recording.slot("packed") + self.network.snapshot[0][_key(layer, direction, matrix)]

    def pack(self, layer: int, direction: int, matrix: Matrix, packed: int) -> None:
        name, transposed = matrix.product.matrix, matrix.product.transposed
        pack(
            self.recording,
            matrix.panels,
            transposed,
            weights=self.raw(name, layer, direction),
            bias=self.raw(_BIAS_OF.get(name, ""), layer, direction),
            order=self.recording.constant(matrix.order),
            packed=packed,
        )

    def matrix(self, layer: int, direction: int, matrix: Matrix) -> dict[str, int]:
        packed = self.in_snapshot(layer, direction, matrix)
        return {"multiply": matrix.multiplier, "weights": packed, "bias": 0, "order": 0}

    def arguments(self, layout: StepLayout, layer: int, direction: int) -> dict[str, int]:
        """All that the recurrence kernel needs to know of one direction's weights."""
        arguments = {name: self.raw(name, layer, direction) for name in layout.step.vectors}
        for matrix in layout.matrices:
            for part, argument in self.matrix(layer, direction, matrix).items():
                arguments[f"{matrix.name}.{part}"] = argument
        return arguments
