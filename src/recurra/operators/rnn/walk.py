"""The order of a stack's layers and of the masks between them, for any back end."""

from collections.abc import Collection
from typing import Protocol

from recurra.descriptors.rnn import RNNDescriptor


class Backend[Rows](Protocol):
    """`Rows` is its array with a row for each token."""

    def layer(self, layer: int, given: Rows, /) -> Rows | None:
        """A layer's output from its input or, going back, its input's gradient, if anything needs that."""

    def drop(self, layer: int, kind: str, number: int, given: Rows, /) -> Rows:
        """A layer's input, or its gradient, through the `number`-th mask of a kind."""


def _masks_before(layer: int, kinds: Collection[str]) -> list[tuple[str, int]]:
    numbers = {"dropout": layer - 1, "input_dropout": layer}
    return [(kind, number) for kind, number in numbers.items() if kind in kinds and number >= 0]


def forward[Rows](descriptor: RNNDescriptor, backend: Backend[Rows], x: Rows, kinds: Collection[str]) -> Rows:
    """`kinds` are the masks that the call draws. Those inside the recurrence are the back end's matter."""
    for layer in range(descriptor.num_layers):
        for mask in _masks_before(layer, kinds):
            x = backend.drop(layer, *mask, x)
        y = backend.layer(layer, x)
        assert y is not None
        x = y
    return x


def backward[Rows](
    descriptor: RNNDescriptor, backend: Backend[Rows], dy: Rows, kinds: Collection[str]
) -> Rows | None:
    """The gradient of the stack's input, if it is wanted."""
    for layer in reversed(range(descriptor.num_layers)):
        if (dx := backend.layer(layer, dy)) is None:
            return None
        dy = dx
        for mask in reversed(_masks_before(layer, kinds)):
            dy = backend.drop(layer, *mask, dy)
    return dy
