"""A graph's values, and the operations that make them."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from recurra.cells.graph import Node, in_order, rebuild
from recurra.descriptors.conv import ConvDescriptor
from recurra.descriptors.rnn import RNNDescriptor
from recurra.runtime.memory import Array
from recurra.runtime.sizes import Dim, Shape

_numbers = itertools.count()


class Unsupported(ValueError):
    """The graph has no kernel for this. A front end leaves such work to its framework."""


class Tensor:
    """A value with a `shape` and a `dtype`. Later ones have higher numbers."""

    __slots__ = ("dtype", "maker", "number", "shape")

    def __init__(self, shape: Shape, dtype: str, maker: Operation) -> None:
        self.shape, self.dtype, self.maker, self.number = tuple(shape), dtype, maker, next(_numbers)
        maker.results.append(self)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def array(self) -> Array | None:
        """Its value, if it is a constant."""
        return self.maker.value if type(self.maker) is Constant else None

    def __repr__(self) -> str:
        return f"<{type(self.maker).__name__} {self.dtype}{list(self.shape)}>"


def leaf(tensor: Tensor) -> Node:
    return Node("tensor", data=tensor.number, width=1)


class Formula(NamedTuple):
    """An expression whose leaves are `tensors`, which all have one rank and broadcast."""

    node: Node
    tensors: tuple[Tensor, ...]

    @staticmethod
    def of(tensor: Tensor) -> Formula:
        return Formula(leaf(tensor), (tensor,))

    def replacing(self, tensor: Tensor, by: Formula) -> Formula:
        node = rebuild([self.node], {leaf(tensor): by.node})[self.node]
        return Formula(node, tuple(dict.fromkeys(t for t in (*by.tensors, *self.tensors) if t is not tensor)))

    def in_reading_order(self) -> list[Tensor]:
        """Formulas that differ only in their tensors list them alike, and so share a kernel."""
        by_number = {tensor.number: tensor for tensor in self.tensors}
        return [by_number[node.data] for node in in_order([self.node]) if node.op == "tensor"]


@dataclass(eq=False)
class Operation:
    results: list[Tensor] = field(default_factory=list, init=False)

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return ()


@dataclass(eq=False)
class Input(Operation):
    strides: Shape


@dataclass(eq=False)
class Constant(Operation):
    value: Array


@dataclass(eq=False)
class Derived(Operation):
    """An array that follows from the sizes."""

    symbol: Any


@dataclass(eq=False)
class Unary(Operation):
    x: Tensor

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return (self.x,)


@dataclass(eq=False)
class Permutation(Unary):
    """For each axis, the one of x that it is, or None for a new one. Axes that go have size 1."""

    axes: tuple[int | None, ...]

    @property
    def inverse(self) -> tuple[int | None, ...]:
        return tuple(self.axes.index(axis) if axis in self.axes else None for axis in range(self.x.rank))


@dataclass(eq=False)
class Window(Unary):
    axis: int
    start: Dim
    step: int


@dataclass(eq=False)
class Broadcast(Unary):
    pass


@dataclass(eq=False)
class Reshape(Unary):
    pass


@dataclass(eq=False)
class Resampling(Unary):
    kind: str
    tables: dict[int, Any]  # by axis: `Taps`, or a symbol for them


@dataclass(eq=False)
class Lookup(Unary):
    axis: int
    indices: Tensor

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return (self.x, self.indices)


@dataclass(eq=False)
class Concatenation(Operation):
    pieces: tuple[Tensor, ...]
    axis: int
    padding: tuple[Tensor, dict[int, tuple[Dim, Dim]], str] | None = None  # the `pad` that it stands for

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return self.pieces


@dataclass(eq=False)
class Elementwise(Operation):
    formula: Formula

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return self.formula.tensors


@dataclass(eq=False)
class Reduction(Operation):
    """Over the axes of `shape` in which the result has size 1."""

    formula: Formula
    kind: str
    shape: Shape

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return self.formula.tensors


@dataclass(eq=False)
class Convolution(Unary):
    """`before` is of x and other tensors, and `after` of `sums`, which is never stored, and others."""

    descriptor: ConvDescriptor
    weights: Tensor
    before: Formula | None = None
    after: Formula | None = None
    sums: Tensor | None = None

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        fused = [tensor for formula in (self.before, self.after) if formula for tensor in formula.tensors]
        return tuple(dict.fromkeys(t for t in (self.x, self.weights, *fused) if t is not self.sums))


@dataclass(eq=False)
class Recurrence(Operation):
    """Its results are y and the final states."""

    descriptor: RNNDescriptor
    weights: Mapping[str, Array]
    given: dict[str, Tensor]  # by the operator's names

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return tuple(self.given.values())


def operations(outputs: list[Tensor]) -> list[Operation]:
    """Those that the outputs need, each after the makers of its inputs."""
    found, waiting = set[Operation](), [tensor.maker for tensor in outputs]
    while waiting:
        if (operation := waiting.pop()) not in found:
            found.add(operation)
            waiting += [tensor.maker for tensor in operation.inputs]
    return sorted(found, key=lambda operation: operation.results[0].number)
