"""The order in which a stack's layers and directions run, for any back end."""

from collections.abc import Collection, Sequence
from typing import Protocol, TypeVar

from recurra.descriptors.rnn import RNNDescriptor

Rows = TypeVar("Rows")  # a back end's array with a row for each token


class Backend(Protocol[Rows]):
    def recur(self, layer: int, direction: int, x: Rows) -> Rows: ...

    def concatenate(self, layer: int, outputs: Sequence[Rows]) -> Rows: ...

    def add(self, layer: int, outputs: Sequence[Rows]) -> Rows: ...

    def drop(self, layer: int, y: Rows) -> Rows: ...

    def drop_input(self, layer: int, x: Rows) -> Rows: ...


class BackwardBackend(Protocol[Rows]):
    """None stands for a gradient that nobody wants."""

    def drop(self, layer: int, y: Rows) -> Rows: ...

    def drop_input_gradient(self, layer: int, dx: Rows) -> None: ...

    def split(self, dy: Rows) -> list[Rows]: ...

    def recur_backward(self, layer: int, direction: int, dy: Rows) -> Rows | None: ...

    def add_gradients(self, layer: int, parts: Sequence[Rows | None]) -> Rows | None: ...


def forward(descriptor: RNNDescriptor, backend: Backend[Rows], x: Rows, masks: Collection[str]) -> Rows:
    """`masks` are the kinds that the call draws. Those inside the recurrence are the back end's matter."""
    join = backend.add if descriptor.bidirectional == "sum" else backend.concatenate
    for layer in range(descriptor.num_layers):
        if layer and "dropout" in masks:
            x = backend.drop(layer - 1, x)
        if "input_dropout" in masks:
            x = backend.drop_input(layer, x)
        x = join(layer, [backend.recur(layer, direction, x) for direction in range(descriptor.directions)])
    return x


def backward(
    descriptor: RNNDescriptor, backend: BackwardBackend[Rows], dy: Rows, masks: Collection[str]
) -> None:
    for layer in reversed(range(descriptor.num_layers)):
        parts = [dy, dy] if descriptor.bidirectional == "sum" else backend.split(dy)
        dx = backend.add_gradients(layer, [backend.recur_backward(layer, *each) for each in enumerate(parts)])
        if dx is None:
            return
        if "input_dropout" in masks:
            backend.drop_input_gradient(layer, dx)
        dy = backend.drop(layer - 1, dx) if layer and "dropout" in masks else dx
