"""A descriptor's steps, laid out for this machine."""

import functools
from collections.abc import Iterator
from typing import TypeAlias

from recurra.cells.derivative import Derivative, differentiate
from recurra.cells.graph import Node
from recurra.cells.stages import Place, Product, stage
from recurra.cells.step import Layer, Step, new_states
from recurra.cpu.matmul.panels import Panels
from recurra.cpu.rnn.layout import Matrix, StepLayout
from recurra.descriptors import checks
from recurra.descriptors.rnn import BIAS_OF, BIASES, RNNDescriptor
from recurra.jit import targets
from recurra.jit.dots import Dot
from recurra.jit.storage import ITEMSIZES
from recurra.runtime.memory import LINE, padded_stride, round_up

Masks: TypeAlias = frozenset[str]  # the kinds that a call draws, named as in `RNNDescriptor.dropouts`
MatrixKey: TypeAlias = tuple[int, int, str, tuple[int, ...], bool]
NO_MASKS: Masks = frozenset()
_differentiate = functools.lru_cache(256)(differentiate)


def _operands(d: RNNDescriptor, target: targets.Target) -> str:
    if d.quantized:
        return "int8"
    keeps_type = d.dtype == "float64" or target.dot_instruction(d.dtype) or not Dot.of("int16", target)
    return "int16" if d.allow_tf32 and not keeps_type else d.dtype


class Network:
    """States and tapes are of `sum_type`. Products take `operands`, where that pays."""

    def __init__(self, descriptor: RNNDescriptor, zoneout: tuple[float, ...] = ()) -> None:
        self.descriptor, self._zoneout = descriptor, zoneout
        self.sum_type, self.operands = (
            checks.sum_type(descriptor.dtype),
            _operands(descriptor, targets.current()),
        )
        self.itemsize, self.is_narrow = (
            8 if self.sum_type == "float64" else 4,
            descriptor.dtype in checks.NARROW,
        )
        self.target, self._cell = targets.current(), descriptor.cell.equations()
        self.shapes = [descriptor.layer_shapes(layer) for layer in range(descriptor.num_layers)]
        self._graph, self.layout = functools.cache(self._new_graph), functools.cache(self._layout)
        self.forward_layout, self.tape = functools.cache(self._forward_layout), functools.cache(self._tape)
        self.input_transpose = functools.cache(self._input_transpose)

    def _new_graph(self, skips: bool, masks: Masks) -> tuple[Node, ...]:
        d = self.descriptor
        has_bias = "bias_ih" in BIASES[d.bias]
        layer = Layer(d.hidden_size, d.proj_size, d.heads, skips, has_bias, self._zoneout, masks)
        return new_states(self._cell, layer)

    def states(self, layer: int, masks: Masks = NO_MASKS) -> tuple[Node, ...]:
        """The graph of a layer's step."""
        return self._graph(layer == 0 and self.descriptor.input_mode == "skip", masks)

    def derivative(
        self, layer: int, masks: Masks = NO_MASKS, all_states: bool = False, state_gradients: bool = False
    ) -> Derivative:
        return _differentiate(self.states(layer, masks), all_states, state_gradients)

    @functools.cached_property
    def gradients_start_at_zero(self) -> bool:
        """Kernels add to the weights' gradients, unless the cell uses each row of each weight just once."""
        for layer, shapes in enumerate(self.shapes[:2]):
            adjoints = self.derivative(layer).adjoints
            pieces = [(each.weight, row, each.height) for each in adjoints for row in each.rows]
            for name in shapes.keys() - set(BIAS_OF.values() if "weight_ih" in shapes else ["bias_hh"]):
                if sum(height for weight, _, height in pieces if weight == name) != shapes[name][0]:
                    return True
            if len(set(pieces)) < len(pieces):
                return True
        return False

    def input_size(self, layer: int) -> int:
        return self.descriptor.output_size if layer else self.descriptor.input_size

    def _layout(self, step: Step, input_size: int) -> StepLayout:
        return StepLayout(stage(step), input_size, self.operands, self.target)

    def _forward_layout(
        self, layer: int, masks: Masks = NO_MASKS, all_states: bool = False, taped: bool = False
    ) -> StepLayout:
        states = self.states(layer, masks)
        records = [("y", states[:1])]
        records += [(f"every{i}", (state,)) for i, state in enumerate(states) if all_states]
        if taped:
            records.append(("tape", self.derivative(layer, masks).tape))
        return self.layout(Step(states, tuple(records)), self.input_size(layer))

    def _input_transpose(self, layer: int) -> Matrix:
        """The matrix that takes the gradient of the input product to that of the input."""
        adjoint = next(each for each in self.derivative(layer).adjoints if each.weight == "weight_ih")
        gates, depth = (
            tuple(row // adjoint.height for row in adjoint.rows),
            len(adjoint.rows) * adjoint.height,
        )
        product = Product("weight_ih", gates, True, Place("token", "adjoint"), depth, ())
        return Matrix("dx", product, Panels.of(depth, self.input_size(layer), self.operands, self.target), 0)

    def _tape(
        self, recompute: bool, masks: Masks
    ) -> tuple[dict[tuple[int, int | None], tuple[int, int, str]], int]:
        """For each array of a tape, the bytes a token before it, its stride and its type; and their total.

        (layer, direction) names what that direction records, and (layer, None) the layer's output.
        """
        d, places, size = self.descriptor, {}, 0
        for layer in range(d.num_layers):
            widths: dict[int | None, int] = {None: d.output_size} if layer < d.num_layers - 1 else {}
            if not recompute:
                recorded = sum(node.width for node in self.derivative(layer, masks).tape)
                widths |= dict.fromkeys(range(d.directions), recorded)
            for direction, width in widths.items():
                dtype = d.dtype if direction is None else self.sum_type
                stride = padded_stride(width, ITEMSIZES[dtype])
                places[layer, direction] = size, stride, dtype
                size += round_up(stride * ITEMSIZES[dtype], self.itemsize)
        return places, size

    def forward_matrices(self) -> Iterator[tuple[int, int, Matrix]]:
        for layer in range(self.descriptor.num_layers):
            for direction in range(self.descriptor.directions):
                for matrix in self.forward_layout(layer).matrices:
                    yield layer, direction, matrix

    @functools.cached_property
    def snapshot(self) -> tuple[dict[MatrixKey, int], int]:
        """The offset of each matrix in a packed snapshot of the weights, and its size."""
        offsets, size = {}, 0
        for layer, direction, matrix in self.forward_matrices():
            offsets[matrix_key(layer, direction, matrix)] = size
            size += round_up(matrix.bytes, LINE)
        return offsets, size


def matrix_key(layer: int, direction: int, matrix: Matrix) -> MatrixKey:
    return layer, direction, matrix.product.matrix, matrix.product.gates, matrix.product.transposed
