"""A node with its inputs, as the function for its operator sees it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from recurra import graph
from recurra.graph import Dim, Shape, Symbol, Tensor, Unsupported
from recurra.onnx.model import LONGEST_SETTING, Node
from recurra.runtime.memory import Array

FLOATS = ("float32", "float64", "float16")


class Known(NamedTuple):
    """A short array that is known before a run starts. Its `items` are Python's numbers, or symbols."""

    items: Array
    dtype: str

    @staticmethod
    def of(items: Any, dtype: Any, shape: Sequence[int] | None = None) -> Known:
        flat = np.empty(len(items), object)
        flat[:] = items
        return Known(flat if shape is None else flat.reshape(shape), np.dtype(dtype).name)

    @property
    def shape(self) -> Shape:
        return self.items.shape

    def array(self) -> Any:
        """As an array, or as a symbol for one."""
        return graph.derive(_gathered, self.dtype, self.items.shape, *self.items.flat)


def _gathered(dtype: str, shape: tuple[int, ...], *items: Any) -> Array:
    return np.array(items, dtype).reshape(shape)


class Incoming(Protocol):
    """An input of a region. It becomes a tensor or is read ahead of the run, as its readers need."""

    shape: Shape
    dtype: str
    is_size: bool

    def tensor(self) -> Tensor: ...
    def known(self) -> Known: ...
    def fixed(self) -> Array: ...


type Value = Tensor | Known | Array | Incoming  # an array is a constant
type Lowering = Callable[["Call"], Any]  # gives a value, or a list of them


def _is_incoming(value: Value) -> bool:
    return not isinstance(value, Tensor | Known | np.ndarray)


def as_tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if _is_incoming(value):
        return value.tensor()
    return graph.constant(value.array() if isinstance(value, Known) else value)


class Call:
    """Inputs go by their index. One that is absent is None in `values`."""

    def __init__(
        self,
        node: Node,
        values: list[Any],
        opset: int,
        used: Collection[str],
        allow_tf32: bool,
        memo: dict[Any, Any],
    ) -> None:
        self.node, self._values, self.opset, self._used = node, values, opset, used
        self.allow_tf32, self._memo = allow_tf32, memo
        self._attributes = node.attributes
        self.unread = set(self._attributes)
        self.count = len(values)

    def attribute(self, name: str, default: Any = None) -> Any:
        self.unread.discard(name)
        value = self._attributes.get(name, default)
        return value.decode() if isinstance(value, bytes) else value

    def expect(self, name: str, *allowed: Any) -> Any:
        """An attribute that is implemented only with these values, of which the first is its default."""
        if (value := self.attribute(name, allowed[0])) not in allowed:
            raise Unsupported(f"its {name} is {value!r}")
        return value

    def has(self, index: int) -> bool:
        return index < self.count and self._values[index] is not None

    def is_used(self, output: int) -> bool:
        return self.node.output(output) in self._used

    def is_constant(self, index: int) -> bool:
        return isinstance(self._values[index], np.ndarray)

    def is_of_sizes(self) -> bool:
        """Whether every input is short, and follows from shapes, switches and constants."""
        return all(
            value is None
            or isinstance(value, Known)
            or (
                value.size <= LONGEST_SETTING
                if isinstance(value, np.ndarray)
                else getattr(value, "is_size", False)
            )
            for value in self._values
        )

    def shape(self, index: int) -> Shape:
        return tuple(self._values[index].shape)

    def dtype(self, index: int) -> str:
        return np.dtype(self._values[index].dtype).name

    def tensor(self, index: int, types: Sequence[str] = FLOATS) -> Tensor:
        if self.dtype(index) not in types:
            raise Unsupported(f"an input has type {self.dtype(index)}")
        return as_tensor(self._values[index])

    def optional(self, index: int) -> Tensor | None:
        return self.tensor(index) if self.has(index) else None

    def tensors(self) -> list[Tensor]:
        return [*map(self.tensor, range(self.count))]

    def known(self, index: int) -> Known:
        value = self._values[index]
        if isinstance(value, Tensor):
            raise Unsupported("one of its settings is computed during the run")
        if isinstance(value, np.ndarray):
            return Known(value.astype(object), value.dtype.name)
        return value if isinstance(value, Known) else value.known()

    def numbers(self, index: int, attribute: str = "", default: Any = None) -> list[Dim]:
        """A list that is an input in new opsets, and `attribute` in old ones. It may hold symbols."""
        if self.has(index):
            return list(self.known(index).items.flat)
        return self.attribute(attribute, default)

    def settings(self, index: int, attribute: str = "", default: Any = None) -> list[Any]:
        """The same without symbols: other values need another graph."""
        numbers = self.numbers(index, attribute, default)
        return numbers and [*map(graph.reveal, numbers)]

    def steady(self, index: int, attribute: str = "", default: Any = None) -> list[Any]:
        """The same, where a graph for each value would be one for each length."""
        numbers = self.numbers(index, attribute, default)
        if any(isinstance(each, Symbol) for each in numbers or ()):
            raise Unsupported("the shape of its result changes with the sizes")
        return numbers

    def array(self, index: int) -> Array:
        """Weights that must be packed. If they are an input, other weights need another graph."""
        value = self._values[index]
        if isinstance(value, Tensor | Known):
            raise Unsupported("its weights are computed during the run")
        return value if isinstance(value, np.ndarray) else value.fixed()

    def once(self, indices: Sequence[int], make: Callable[[], Any]) -> Any:
        """What `make` computes from these inputs. If they are constants, it is computed only once."""
        if not all(map(self.is_constant, indices)):
            return make()
        if self.node not in self._memo:
            self._memo[self.node] = make()
        return self._memo[self.node]
