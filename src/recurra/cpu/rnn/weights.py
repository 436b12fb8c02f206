"""Where a recording's kernels find the weights."""

from collections.abc import Callable, Hashable

from recurra.cpu import dropout
from recurra.cpu.conversion import convert
from recurra.cpu.matmul import narrowing, unpacked
from recurra.cpu.matmul.packing import pack
from recurra.cpu.rnn.batch import Batch, Prelude
from recurra.cpu.rnn.layout import Matrix, StepLayout
from recurra.cpu.rnn.stack import Stack, matrix_key
from recurra.cpu.tokens import Tokens
from recurra.descriptors.rnn import BIAS_OF, weight_name
from recurra.jit.storage import ITEMSIZES
from recurra.runtime.recording import Recording

DIRECT_TOKENS = (
    64  # up to this many, and two for each register, reading live weights as they lie beats packing
)


def pack_matrix(
    recording: Recording, matrix: Matrix, dtype: str, weights: int, bias: int, packed: int
) -> None:
    """Emit the packing of a matrix of floats, and of its bias unless that is 0."""
    for head, order in enumerate(matrix.order):
        pack(
            recording, matrix.panels, dtype, matrix.product.transposed, weights=weights,
            bias=bias, order=recording.constant(order), packed=packed + head * matrix.panels.bytes,
        )  # fmt: skip


class Weights:
    """They come from the buffer "packed" or, *live*, from buffers under PyTorch's names.

    Live weights are masked and packed in the prelude, unless the call is short.
    """

    def __init__(self, stack: Stack, batch: Batch) -> None:
        self._stack, self._batch, self._recording = stack, batch, batch.recording
        self._packed, self._dtype = batch.buffers.get("packed"), stack.descriptor.dtype
        self._prepared: dict[Hashable, int] = {}

    def _once(self, key: Hashable, size: int, round_: Prelude, emit: Callable[[int], None]) -> int:
        if key not in self._prepared:
            self._prepared[key] = self._recording.scratch(size)
            with self._batch.beforehand(round_):
                emit(self._prepared[key])
        return self._prepared[key]

    def _live(self, name: str, layer: int, direction: int) -> int:
        """A weight in PyTorch's layout, or 0 if the layer has none of that name."""
        if (given := self._batch.buffers.get(weight_name(name, layer, direction))) is None:
            return 0
        if name != "weight_hh" or "weight_dropout" not in self._batch.shape.masks:
            return given.address
        return self._once(
            ("masked", layer, direction),
            given.layout.size * ITEMSIZES[self._dtype],
            Prelude.ORDER_ROWS_AND_MASK_WEIGHTS,
            lambda masked: self.drop_connections(layer, direction, masked, given.address, self._dtype),
        )

    def drop_connections(self, layer: int, direction: int, result: int, source: int, dtype: str) -> None:
        """Emit the mask of the recurrent matrix, or of its gradient."""
        rows, columns = self._stack.shapes[layer]["weight_hh"]
        cell = layer * self._stack.descriptor.directions + direction
        dropout.drop(
            self._recording, Tokens(result, columns, dtype), Tokens(source, columns, dtype), range(rows),
            columns, draw=self._batch.draw("weight_dropout"), mask=cell, rows=1,
        )  # fmt: skip

    def _vector(self, name: str, layer: int, direction: int) -> int:
        """In the type of sums."""
        if self._packed:
            return self._packed.address + self._stack.packed_places[layer, direction, name]
        given, (size,) = self._live(name, layer, direction), self._stack.shapes[layer][name]
        if self._dtype == self._stack.sum_type:
            return given
        return self._once(
            (layer, direction, name),
            4 * size,
            Prelude.GATHER_AND_PACK,
            lambda wide: convert(self._recording, (wide, "float32"), (given, self._dtype), size),
        )

    def matrix(self, layer: int, direction: int, matrix: Matrix) -> dict[str, int]:
        """What `multiply_by` needs."""
        product, panels, key = matrix.product, matrix.panels, matrix_key(layer, direction, matrix)
        if self._packed:
            packed = self._packed.address + self._stack.packed_places[key]
            return narrowing.arguments(self._recording, panels, matrix.heads, packed)
        weights, bias = (
            self._live(n, layer, direction) for n in (product.matrix, BIAS_OF.get(product.matrix, ""))
        )
        most = min(DIRECT_TOKENS, 2 * self._stack.target.registers, 1 + panels.depth // 4)
        if self._batch.shape.tokens <= most and not (product.transposed and matrix.heads > 1):
            return {
                "multiply": unpacked.multiplier(panels, self._dtype, product.transposed).address,
                "weights": weights,
                "bias": panels.columns if product.transposed else bias,
                "details": self._recording.constant(matrix.order),
            }
        packed = self._once(
            key,
            matrix.bytes,
            Prelude.GATHER_AND_PACK,
            lambda packed: pack_matrix(self._recording, matrix, self._dtype, weights, bias, packed),
        )
        return narrowing.arguments(self._recording, panels, matrix.heads, packed)

    def arguments(self, layout: StepLayout, layer: int, direction: int) -> dict[str, int]:
        """All that the recurrence kernel needs to know of one direction's weights."""
        arguments = {f"vector.{name}": self._vector(name, layer, direction) for name in layout.step.vectors}
        for matrix in layout.matrices:
            for part, argument in self.matrix(layer, direction, matrix).items():
                arguments[f"{matrix.name}.{part}"] = argument
        return arguments
