"""Where a recording's kernels find the weights."""

from collections.abc import Callable, Hashable

from recurra.cpu import dropout
from recurra.cpu.conversion import convert
from recurra.cpu.matmul import narrowing, unpacked
from recurra.cpu.matmul.packing import pack
from recurra.cpu.rnn.layout import Matrix, StepLayout
from recurra.cpu.rnn.network import NO_MASKS, Masks, Network, matrix_key
from recurra.cpu.tokens import Tokens
from recurra.descriptors.rnn import BIAS_OF, weight_name
from recurra.jit.storage import ITEMSIZES
from recurra.runtime.job import Recording

_DIRECT_TOKENS = 24  # up to this many, reading live weights as they lie beats packing them
_TRANSPOSED_TOKENS = 6
_MASKING_ROUND, _PACKING_ROUND, FIRST_FREE_ROUND = range(3)


class Weights:
    """They come from the snapshot in the slot "packed" or, for a call on `live_tokens` tokens, from
    slots under PyTorch's names. The job then prepares them in its first rounds.
    """

    def __init__(
        self, network: Network, recording: Recording, live_tokens: int = 0, masks: Masks = NO_MASKS
    ) -> None:
        self.network, self.recording, self.live_tokens, self.masks = network, recording, live_tokens, masks
        self.dtype = "float32" if network.descriptor.quantized else network.descriptor.dtype
        self._prepared: dict[Hashable, int] = {}

    def _once(self, key: Hashable, size: int, round_: int, record: Callable[[int], None]) -> int:
        if key not in self._prepared:
            self._prepared[key] = self.recording.named(key, size)
            later, self.recording.round = self.recording.round, round_
            record(self._prepared[key])
            self.recording.round = later
        return self._prepared[key]

    def raw(self, name: str, layer: int, direction: int) -> int:
        """A weight in PyTorch's layout, or 0 if the layer has none of that name."""
        if name not in self.network.shapes[layer]:
            return 0
        given = self.recording.slot(weight_name(name, layer, direction))
        if name != "weight_hh" or "weight_dropout" not in self.masks:
            return given
        rows, columns = self.network.shapes[layer][name]
        return self._once(
            ("masked", layer, direction),
            rows * columns * ITEMSIZES[self.dtype],
            _MASKING_ROUND,
            lambda masked: self.drop_connections(layer, direction, masked, given, self.dtype),
        )

    def drop_connections(self, layer: int, direction: int, result: int, source: int, dtype: str) -> None:
        """Mask the recurrent matrix, or its gradient."""
        rows, columns = self.network.shapes[layer]["weight_hh"]
        cell = layer * self.network.descriptor.directions + direction
        dropout.drop(
            self.recording, Tokens(result, columns, dtype), Tokens(source, columns, dtype), range(rows),
            columns, kind="weight_dropout", mask=cell, batch=1,
        )  # fmt: skip

    def vector(self, name: str, layer: int, direction: int) -> int:
        """In the type of sums, as a snapshot's already are."""
        given, (size,) = self.raw(name, layer, direction), self.network.shapes[layer][name]
        if not (self.live_tokens and self.network.is_narrow):
            return given
        return self._once(
            ("vector", name, layer, direction),
            4 * size,
            _PACKING_ROUND,
            lambda wide: convert(self.recording, (wide, "float32"), (given, self.dtype), size),
        )

    def bias(self, layer: int, direction: int, matrix: Matrix) -> int:
        return self.raw(BIAS_OF.get(matrix.product.matrix, ""), layer, direction)

    def in_snapshot(self, layer: int, direction: int, matrix: Matrix) -> int:
        return self.recording.slot("packed") + self.network.snapshot[0][matrix_key(layer, direction, matrix)]

    def pack(self, layer: int, direction: int, matrix: Matrix, packed: int) -> None:
        assert not matrix.panels.dot.is_integer, "only a snapshot has integers"
        weights, bias = self.raw(matrix.product.matrix, layer, direction), self.bias(layer, direction, matrix)
        for head, order in enumerate(matrix.order):
            pack(
                self.recording, matrix.panels, self.dtype, matrix.product.transposed, weights=weights,
                bias=bias, order=self.recording.constant(order), packed=packed + head * matrix.panels.bytes,
            )  # fmt: skip

    def packed(self, layer: int, direction: int, matrix: Matrix) -> int:
        if not self.live_tokens:
            return self.in_snapshot(layer, direction, matrix)
        return self._once(
            matrix_key(layer, direction, matrix),
            matrix.bytes,
            _PACKING_ROUND,
            lambda packed: self.pack(layer, direction, matrix, packed),
        )

    def matrix(self, layer: int, direction: int, matrix: Matrix) -> dict[str, int]:
        """What `multiply_by` needs."""
        product, panels = matrix.product, matrix.panels
        most = min(_DIRECT_TOKENS, 1 + panels.depth // 4)
        if product.transposed:
            most = _TRANSPOSED_TOKENS if matrix.heads == 1 else 0
        if not 0 < self.live_tokens <= most:
            return narrowing.arguments(
                self.recording, panels, matrix.heads, self.packed(layer, direction, matrix)
            )
        return {
            "multiply": unpacked.multiplier(panels, self.dtype, product.transposed).address,
            "weights": self.raw(product.matrix, layer, direction),
            "bias": panels.columns if product.transposed else self.bias(layer, direction, matrix),
            "details": self.recording.constant(matrix.order),
        }

    def arguments(self, layout: StepLayout, layer: int, direction: int) -> dict[str, int]:
        """All that the recurrence kernel needs to know of one direction's weights."""
        arguments = {f"vector.{name}": self.vector(name, layer, direction) for name in layout.step.vectors}
        for matrix in layout.matrices:
            for part, argument in self.matrix(layer, direction, matrix).items():
                arguments[f"{matrix.name}.{part}"] = argument
        return arguments
