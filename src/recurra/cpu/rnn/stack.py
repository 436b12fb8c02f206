"""A stack of layers: its descriptor's steps, laid out for this machine."""

import functools
import itertools
import zlib
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from recurra.cells.derivative import Derivative, differentiate
from recurra.cells.graph import Node
from recurra.cells.stages import Place, Product, stage
from recurra.cells.step import Layer, Step, new_states
from recurra.cpu.matmul.panels import Panels
from recurra.cpu.rnn.layout import Matrix, StepLayout
from recurra.descriptors import checks
from recurra.descriptors.rnn import BIAS_OF, BIASES, DROPOUTS, RNNDescriptor
from recurra.jit import targets
from recurra.jit.dots import Dot
from recurra.jit.storage import ITEMSIZES
from recurra.runtime.memory import LINE, round_up

type Masks = frozenset[str]  # the kinds that a call draws, named as in `RNNDescriptor.dropouts`
NO_MASKS: Masks = frozenset()
_differentiate = functools.lru_cache(256)(differentiate)


def _operands(d: RNNDescriptor, target: targets.Target) -> str:
    if d.quantized:
        return "int8"
    keeps_type = d.dtype == "float64" or target.dot_instruction(d.dtype) or not Dot.of("int16", target)
    return "int16" if d.allow_tf32 and not keeps_type else d.dtype


class Stack:
    """States and tapes are of `sum_type`. Products take `operands`, where that pays."""

    def __init__(self, descriptor: RNNDescriptor, zoneout: tuple[float, ...] = ()) -> None:
        d = self.descriptor = descriptor
        self.target, self._cell, self._zoneout = targets.current(), d.cell.equations(), zoneout
        self.sum_type, self.operands = checks.sum_type(d.dtype), _operands(d, self.target)
        self.itemsize, self.cells = ITEMSIZES[self.sum_type], d.num_layers * d.directions
        self.shapes = [d.layer_shapes(layer) for layer in range(d.num_layers)]
        self.weight_shapes, self.state_count = d.weight_shapes, len(d.state_sizes)
        self.dtype, self.state_dtype = np.dtype(d.dtype), np.dtype(self.sum_type)
        self.summary = repr(d)
        self.digest = zlib.crc32(self.summary.encode())
        self._graph, self.layout = functools.cache(self._new_graph), functools.cache(self._layout)
        self.forward_layout = functools.cache(self._forward_layout)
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

    def _layout(self, step: Step, input_size: int, is_first: bool = False) -> StepLayout:
        return StepLayout(stage(step), input_size, self.operands, self.target, is_first)

    def _forward_layout(
        self, layer: int, masks: Masks = NO_MASKS, all_states: bool = False, taped: bool = False
    ) -> StepLayout:
        states = self.states(layer, masks)
        records = [("y", states[:1])]
        records += [(f"every{i}", (state,)) for i, state in enumerate(states) if all_states]
        if taped:
            records.append(("tape", self.derivative(layer, masks).tape))
        return self.layout(
            Step(states, tuple(records)), self.input_size(layer), self.operands == "int8" and not layer
        )

    def _input_transpose(self, layer: int) -> Matrix:
        """The matrix that takes the gradient of the input product to that of the input."""
        adjoint = next(each for each in self.derivative(layer).adjoints if each.weight == "weight_ih")
        gates, depth = (
            tuple(row // adjoint.height for row in adjoint.rows),
            len(adjoint.rows) * adjoint.height,
        )
        product = Product("weight_ih", gates, True, Place("token", "adjoint"), depth, ())
        return Matrix("dx", product, Panels.of(depth, self.input_size(layer), self.operands, self.target), 0)

    def forward_matrices(self) -> Iterator[tuple[int, int, Matrix]]:
        for layer in range(self.descriptor.num_layers):
            for direction in range(self.descriptor.directions):
                for matrix in self.forward_layout(layer).matrices:
                    yield layer, direction, matrix

    def forward_vectors(self) -> Iterator[tuple[int, int, str]]:
        for layer in range(self.descriptor.num_layers):
            names = self.forward_layout(layer).step.vectors
            yield from itertools.product([layer], range(self.descriptor.directions), names)

    @functools.cached_property
    def packed_places(self) -> dict[Hashable, int]:
        """Where packed weights have each matrix, by `matrix_key`, and each vector; under None, their end."""
        sizes: dict[Hashable, int] = {matrix_key(*each): each[2].bytes for each in self.forward_matrices()}
        sizes |= {key: self.shapes[key[0]][key[2]][0] * self.itemsize for key in self.forward_vectors()}
        starts = itertools.accumulate([round_up(size, LINE) for size in sizes.values()], initial=0)
        return dict(zip([*sizes, None], starts, strict=True))


def matrix_key(layer: int, direction: int, matrix: Matrix) -> Hashable:
    return layer, direction, matrix.product.matrix, matrix.product.gates, matrix.product.transposed


_stacks = functools.lru_cache(64)(Stack)


def stack_for(descriptor: RNNDescriptor, live: bool = False) -> Stack:
    """Layers that compute the same share one, and so their prepared calls.

    `live` weights are read at each call, and never as integers.
    """
    fields: dict[str, Any] = dict.fromkeys([*DROPOUTS, "zoneout"])
    fields |= {"allow_tf32": False, "quantized": False} if live else {}
    if descriptor.dtype == "bfloat16" and not live:  # its own rounding is ten times as large
        fields["allow_tf32"] = True
    return _stacks(descriptor.replace(**fields), descriptor.zoneout_rates)
