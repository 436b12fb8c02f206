"""The order in which a stack's layers and directions run, for any back end."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

from recurra.descriptors.rnn import RNNDescriptor

Rows = TypeVar("Rows")  # a back end's array with a row for each token


class Backend(Protocol[Rows]):
    def recur(self, layer: int, direction: int, x: Rows) -> Rows: ...

    def concatenate(self, layer: int, outputs: Sequence[Rows]) -> Rows: ...

    def add(self, layer: int, outputs: Sequence[Rows]) -> Rows: ...


def forward(descriptor: RNNDescriptor, backend: Backend[Rows], x: Rows) -> Rows:
    join = backend.add if descriptor.bidirectional == "sum" else backend.concatenate
    for layer in range(descriptor.num_layers):
        x = join(layer, [backend.recur(layer, direction, x) for direction in range(descriptor.directions)])
    return x
