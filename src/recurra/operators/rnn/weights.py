"""Weights packed once, for inference."""

from collections.abc import Mapping

import numpy as np

from recurra.cpu.matmul.quantizing import pack_integers, to_int8
from recurra.cpu.rnn.stack import Stack, matrix_key, stack_for
from recurra.cpu.rnn.weights import pack_matrix
from recurra.descriptors.rnn import BIAS_OF, RNNDescriptor, weight_name
from recurra.operators.arrays import check_shape
from recurra.runtime import machine
from recurra.runtime.buffers import Buffer, Layout
from recurra.runtime.call import PreparedCall
from recurra.runtime.memory import Array, Block
from recurra.runtime.recording import Recording

_FIRST_MATRICES = [weight_name("weight_ih", 0, direction) for direction in (0, 1)]
_COARSEST_COLUMN = 0.1  # the error of rounding, over the size of an input's weights
_LARGEST_ERROR = 0.04  # in a gate's sum, from inputs of size 1


def _suffers_from_rounding(matrix: Array, scales: Array) -> bool:
    """For the matrix that meets the network's input, where a feature may be of any size.

    Small weights are a sign of a large feature, and large ones magnify every error.
    """
    error = np.sqrt(np.square(scales, dtype=np.float64).mean() / 12)  # of one weight
    columns = np.sqrt(np.square(matrix, dtype=np.float64).mean(axis=0))
    is_coarse = error > _COARSEST_COLUMN * columns.min(where=columns > 0, initial=np.inf)
    return bool(is_coarse or error * matrix.shape[1] ** 0.5 > _LARGEST_ERROR)


def quantize(name: str, matrix: Array) -> tuple[Array, Array] | None:
    """The matrix of that name as int8, with a scale for each row; or None if it should stay in floats."""
    if not np.isfinite(matrix).all():
        raise ValueError(f"{name} holds NaN or infinity; expected finite weights to quantise")
    integers, scales = to_int8(matrix)
    is_lossy = name in _FIRST_MATRICES and not np.array_equal(dequantize(integers, scales), matrix)
    return None if is_lossy and _suffers_from_rounding(matrix, scales) else (integers, scales)


def dequantize(integers: Array, scales: Array) -> Array:
    return integers * scales[:, None]


class PackedWeights:
    """A copy of `weights`, which are under PyTorch's names, as the kernels read them.

    `array` and `buffer` are its bytes, for the operator's input "packed".
    """

    def __init__(
        self, descriptor: RNNDescriptor | Stack, weights: Mapping[str, Array], threads: int = 0
    ) -> None:
        stack = self.stack = descriptor if isinstance(descriptor, Stack) else stack_for(descriptor)
        d, places = stack.descriptor, stack.packed_places
        dtype = "float32" if d.quantized else d.dtype
        arrays = {
            name: np.require(check_shape(name, weights[name], shape), dtype, ["C", "A"])
            for name, shape in stack.weight_shapes.items()
        }
        rounded = {n: quantize(n, each) for n, each in arrays.items() if d.quantized and each.ndim == 2}
        arrays |= {name: dequantize(*parts) for name, parts in rounded.items() if parts}
        block, recording = Block(places[None]), Recording(threads or machine.get_num_threads())
        self.array = block.view()
        self.buffer = Buffer(block.address, Layout.dense([block.size], "uint8"))
        for key, (layer, direction, matrix) in {matrix_key(*m): m for m in stack.forward_matrices()}.items():
            name = matrix.product.matrix
            values = arrays[weight_name(name, layer, direction)]
            bias = arrays.get(weight_name(BIAS_OF.get(name, ""), layer, direction))
            if matrix.panels.dot.is_integer:
                rows = matrix.order.ravel()
                biases = np.zeros(len(rows), np.float32) if bias is None else bias[rows].astype(np.float32)
                values = values[rows].astype(np.float32, copy=False)
                stays_exact = not rounded.get(weight_name(name, layer, direction))
                pack_integers(
                    matrix.panels, matrix.heads, values, biases, self.array[places[key] :], stays_exact
                )
            else:
                sources = recording.constant(values), 0 if bias is None else recording.constant(bias)
                pack_matrix(recording, matrix, dtype, *sources, block.address + places[key])
        for layer, direction, name in stack.forward_vectors():
            vector = arrays[weight_name(name, layer, direction)].astype(stack.sum_type).view(np.uint8)
            self.array[places[layer, direction, name] :][: len(vector)] = vector
        PreparedCall(recording).run()
