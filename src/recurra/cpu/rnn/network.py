"""A descriptor's steps, laid out for this machine, and where their kernels find the weights."""

import functools
from collections.abc import Iterator
from typing import TypeAlias

from recurra.cells.derivative import Derivative, differentiate
from recurra.cells.graph import Node
from recurra.cells.stages import Place, Product, stage
from recurra.cells.trace import Step, trace
from recurra.cpu import direct
from recurra.cpu.multiply import Panels
from recurra.cpu.packing import pack
from recurra.cpu.rnn.layout import Matrix, StepLayout
from recurra.descriptors.rnn import BIASES, RNNDescriptor, weight_name
from recurra.jit import targets
from recurra.runtime.job import Recording
from recurra.runtime.memory import LINE, padded_stride, round_up

BIAS_OF = {"weight_ih": "bias_ih", "weight_hh": "bias_hh"}
_DIRECT_TOKENS = 24  # up to this many, reading live weights as they lie beats packing them
_differentiate = functools.lru_cache(256)(differentiate)
_Key: TypeAlias = tuple[int, int, str, tuple[int, ...], bool]


class Network:
    def __init__(self, descriptor: RNNDescriptor) -> None:
        self.descriptor = descriptor
        self.itemsize = 4 if descriptor.dtype == "float32" else 8
        self.target = targets.current()
        # All layers after the first are alike.
        self._states = [self._trace(layer) for layer in range(min(2, descriptor.num_layers))]
        self.shapes = [descriptor.layer_shapes(layer) for layer in range(descriptor.num_layers)]
        self.layout, self.forward_layout = (
            functools.cache(self._layout),
            functools.cache(self._forward_layout),
        )
        self.input_transpose, self.tape = functools.cache(self._input_transpose), functools.cache(self._tape)

    def _trace(self, layer: int) -> tuple[Node, ...]:
        d = self.descriptor
        skip = layer == 0 and d.input_mode == "skip"
        return trace(d.cell.equations(), d.hidden_size, d.proj_size, skip, "bias_ih" in BIASES[d.bias])

    def input_size(self, layer: int) -> int:
        return self.descriptor.output_size if layer else self.descriptor.input_size

    def _layout(self, step: Step, input_size: int) -> StepLayout:
        return StepLayout(stage(step), input_size, self.itemsize, self.target)

    def _forward_layout(self, layer: int, all_states: bool = False, taped: bool = False) -> StepLayout:
        states = self.states(layer)
        records = [
            ("y", states[:1]),
            *((f"every{i}", (state,)) for i, state in enumerate(states) if all_states),
        ]
        if taped:
            records.append(("tape", self.derivative(layer).tape))
        return self.layout(Step(states, tuple(records)), self.input_size(layer))

    def states(self, layer: int) -> tuple[Node, ...]:
        """The graph of a layer's step."""
        return self._states[min(layer, 1)]

    def derivative(self, layer: int, all_states: bool = False, state_gradients: bool = False) -> Derivative:
        return _differentiate(self.states(layer), all_states, state_gradients)

    def _input_transpose(self, layer: int) -> Matrix:
        """The matrix that takes the gradient of the input product to that of the input."""
        inputs, width = self.forward_layout(layer).step.inputs, self.input_size(layer)
        gates, depth = tuple(node.data for node in inputs), sum(node.width for node in inputs)
        product = Product("weight_ih", gates, True, Place("token", "adjoint"), depth, ())
        return Matrix("dx", product, Panels.of(depth, width, self.itemsize, self.target), 0)

    def _tape(self, recompute: bool) -> tuple[dict[tuple[int, int | None], tuple[int, int]], int]:
        """For each array of a tape, the bytes a token before it and its stride; and all the bytes a token.

        (layer, direction) names what that direction records, and (layer, None) the layer's output.
        """
        d, places, size = self.descriptor, {}, 0
        for layer in range(d.num_layers):
            widths: dict[int | None, int] = {None: d.output_size} if layer < d.num_layers - 1 else {}
            if not recompute:
                widths |= dict.fromkeys(
                    range(d.directions), sum(n.width for n in self.derivative(layer).tape)
                )
            for direction, width in widths.items():
                stride = padded_stride(width, self.itemsize)
                places[layer, direction] = size, stride
                size += stride * self.itemsize
        return places, size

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
    """Gives a recording's kernels their weights.

    These come from the snapshot in the slot "packed" or, for a call on `live_tokens` tokens, from
    slots under PyTorch's names. The job then packs them in its first round.
    """

    def __init__(self, network: Network, recording: Recording, live_tokens: int = 0) -> None:
        self.network, self.recording, self.live_tokens = network, recording, live_tokens
        self._packed: dict[_Key, int] = {}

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
            bias=self.bias(layer, direction, matrix),
            order=self.recording.constant(matrix.order),
            packed=packed,
        )

    def bias(self, layer: int, direction: int, matrix: Matrix) -> int:
        return self.raw(BIAS_OF.get(matrix.product.matrix, ""), layer, direction)

    def packed(self, layer: int, direction: int, matrix: Matrix) -> int:
        if not self.live_tokens:
            return self.in_snapshot(layer, direction, matrix)
        key, recording = _key(layer, direction, matrix), self.recording
        if key not in self._packed:
            self._packed[key] = recording.scratch(key, matrix.panels.bytes)
            later, recording.round = recording.round, 0
            self.pack(layer, direction, matrix, self._packed[key])
            recording.round = later
        return self._packed[key]

    def matrix(self, layer: int, direction: int, matrix: Matrix) -> dict[str, int]:
        product = matrix.product
        if product.transposed or not 0 < self.live_tokens <= min(_DIRECT_TOKENS, 1 + product.depth // 4):
            return {
                "multiply": matrix.multiplier,
                "weights": self.packed(layer, direction, matrix),
                "bias": 0,
                "order": 0,
            }
        return {
            "multiply": direct.multiplier(matrix.panels).address,
            "weights": self.raw(product.matrix, layer, direction),
            "bias": self.bias(layer, direction, matrix),
            "order": self.recording.constant(matrix.order),
        }

    def arguments(self, layout: StepLayout, layer: int, direction: int) -> dict[str, int]:
        """All that the recurrence kernel needs to know of one direction's weights."""
        arguments = {name: self.raw(name, layer, direction) for name in layout.step.vectors}
        for matrix in layout.matrices:
            for part, argument in self.matrix(layer, direction, matrix).items():
                arguments[f"{matrix.name}.{part}"] = argument
        return arguments
