"""Weights packed once, for inference."""

from collections.abc import Mapping

import numpy as np

from recurra.cpu.matmul.quantizing import pack_integers, to_int8
from recurra.cpu.rnn.network import Network, matrix_key
from recurra.cpu.rnn.weights import Weights
from recurra.descriptors.rnn import BIAS_OF, weight_name
from recurra.runtime.job import Recording
from recurra.runtime.memory import Array, Block, address
from recurra.runtime.pool import Pool


def quantize(name: str, matrix: Array) -> tuple[Array, Array]:
    """A matrix as int8, and a scale for each row."""
    if not np.isfinite(matrix).all():
        raise ValueError(f"{name} holds NaN or infinity; expected finite weights to quantise")
    return to_int8(matrix)


def dequantize(integers: Array, scales: Array) -> Array:
    return integers * scales[:, None]


class Snapshot:
    """`slots` binds the packed matrices, and the vectors, which are read as they lie.

    It copies what it needs of `arrays`, which are contiguous and in the descriptor's type, unless that
    is quantised.
    """

    def __init__(self, network: Network, arrays: Mapping[str, Array], team: Pool, threads: int) -> None:
        if network.descriptor.quantized:
            arrays = {
                name: dequantize(*quantize(name, array)) if array.ndim == 2 else array.astype(np.float32)
                for name, array in arrays.items()
            }
        self._block, recording = Block(network.snapshot[1]), Recording(threads)
        weights = Weights(network, recording)
        for layer, direction, matrix in {
            matrix_key(*each): each for each in network.forward_matrices()
        }.values():
            if not matrix.panels.dot.is_integer:
                weights.pack(layer, direction, matrix, weights.in_snapshot(layer, direction, matrix))
                continue
            name, rows = matrix.product.matrix, matrix.order.ravel()
            values, bias = (
                arrays.get(weight_name(n, layer, direction)) for n in (name, BIAS_OF.get(name, ""))
            )
            assert values is not None
            biases = np.zeros(len(rows), np.float32) if bias is None else bias[rows].astype(np.float32)
            packed = self._block.view()[network.snapshot[0][matrix_key(layer, direction, matrix)] :]
            pack_integers(
                matrix.panels, matrix.heads, values[rows].astype(np.float32, copy=False), biases, packed
            )
        job = recording.job()
        job.run(team, job.bind({"packed": self._block.address}, arrays))
        self._vectors = {
            name: each.astype(network.sum_type) for name, each in arrays.items() if each.ndim == 1
        }
        self.slots = {"packed": self._block.address} | {n: address(each) for n, each in self._vectors.items()}
        self.addresses = tuple(self.slots.values())
