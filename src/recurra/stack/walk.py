"""The order in which a stack's layers and directions run, for any back end."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

from recurra.descriptors.rnn import RNNDescriptor

Rows = TypeVar("Rows")  # a back end's array with a row for each token


class Backend(Protocol[Rows]):
    def recur(self, layer: int, direction: int, x: Rows) -> Rows: ...

    def concatenate(self, layer: int, outputs: Sequence[Rows]) -> Rows: ...

    def add(self, layer: int, outputs: Sequence[Rows]) -> Rows: ...

    def drop(self, layer: int, y: Rows) -> Rows: ...


class BackwardBackend(Protocol[Rows]):
    """None stands for a gradient that nobody wants."""

    def drop(self, layer: int, y: Rows) -> Rows: ...

    def split(self, dy: Rows) -> list[Rows]: ...

    def recur_backward(self, layer: int, direction: int, dy: Rows) -> Rows | None: ...

    def add_gradients(self, layer: int, parts: Sequence[Rows | None]) -> Rows | None: ...


def forward(descriptor: RNNDescriptor, backend: Backend[Rows], x: Rows, drops: bool) -> Rows:
    join = backend.add if descriptor.bidirectional == "sum" else backend.concatenate
    for layer in range(descriptor.num_layers):
        if layer and drops:
            x = backend.drop(layer - 1, x)
        x = join(layer, [backend.recur(layer, direction, x) for direction in range(descriptor.directions)])
    return x


def backward(descriptor: RNNDescriptor, backend: BackwardBackend[Rows], dy: Rows, drops: bool) -> None:
    for layer in reversed(range(descriptor.num_layers)):
        parts = [dy, dy] if descriptor.bidirectional == "sum" else backend.split(dy)
        dx = backend.add_gradients(layer, [backend.recur_backward(layer, *each) for each in enumerate(parts)])
        if dx is None:
            return
        dy = backend.drop(layer - 1, dx) if layer and drops else dx
