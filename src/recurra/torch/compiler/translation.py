"""Translating nodes one after another, while following which of them share memory."""

import operator
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import fx

from recurra import graph
from recurra.torch.base import TYPES
from recurra.torch.compiler import layers, moves, reductions  # noqa: F401  # they add their rules
from recurra.torch.compiler.nodes import arguments_of, example, first_of, function_of, hint, name_of
from recurra.torch.compiler.rules import IN_PLACE, RULES, VIEWS, Call, require

# What PyTorch computes once if it depends only on weights
_PURE = {"_weight_norm", "norm", "normalize", "flip", "repeat", "t", "matmul", "mm", "mv", "dot", "std"}
_PURE |= {"var", "cat", "sum", "mean", "pad", *IN_PLACE, *(name for name in VIEWS if "dropout" not in name)}
_ON_SIZES = {getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "mod", "neg", "getitem")}
_ON_SIZES.add(torch.Size)
_NO_KERNEL = "recurra has no kernel for it"
# What a rule may raise, given odd arguments
REFUSALS = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError)


def check_readable(value: Any) -> None:
    """Of a tensor's example."""
    require(value.is_cpu, f"there is no kernel for the device {value.device}")
    require(value.dtype in TYPES, f"there is no kernel for {value.dtype}")
    is_plain = type(value) is torch._subclasses.FakeTensor and value.layout is torch.strided
    require(is_plain and not (value.is_nested or value.is_neg()), "a tensor is not a plain one")


def _check_result(found: Any, expected: Any) -> None:
    """Dynamo has PyTorch's own shapes and types, so a rule that misreads a call is noticed here."""
    if isinstance(expected, tuple | list):
        for pair in zip(found, expected, strict=True):
            _check_result(*pair)
    elif not isinstance(expected, torch.Tensor):
        require(graph.example(found) == hint(expected), "its result is not a size")
    elif found is not None:
        check_readable(expected)
        form = [graph.example(size) for size in found.shape], found.dtype
        require(
            form == ([*map(hint, expected.shape)], TYPES[expected.dtype]),
            "PyTorch gives another shape or type",
        )
        require(all(form[0]), "a tensor is empty")


class Translation:
    """`given(node)` makes the value of a node from outside, and `constant(node)` that of a constant one."""

    def __init__(
        self, weights: Collection[fx.Node], given: Callable[[fx.Node], Any],
        constant: Callable[[fx.Node], Any], settings: Call,
    ) -> None:  # fmt: skip
        self._weights, self._given, self._constant, self._settings = weights, given, constant, settings
        self._values: dict[fx.Node, Any] = {}
        self.nodes: dict[fx.Node, None] = {}  # those that are translated, in order
        self.constants: set[fx.Node] = set()  # those of them that depend only on weights
        self.same: dict[fx.Node, fx.Node] = {}  # for a node that returns its argument, whose tensor that is
        self.views: dict[fx.Node, fx.Node] = {}  # for a view, whose memory it has
        self._outdated: set[fx.Node] = set()  # views of what has since been written to

    def is_constant(self, node: fx.Node) -> bool:
        return node in self.constants or node in self._weights

    def value(self, node: fx.Node) -> Any:
        """The present one: an operation in place replaces it."""
        node = self.same.get(node, node)
        require(node not in self._outdated, "it reads a view of something that was changed in place")
        if node not in self._values:
            self._values[node] = (self._constant if self.is_constant(node) else self._given)(node)
        return self._values[node]

    def add(self, node: fx.Node, checks: bool = False) -> None:
        """If it raises one of `REFUSALS`, nothing has changed."""
        name, first, shared = name_of(node), first_of(example(node)), node.meta["sharing"]
        require(name in RULES or name in _PURE or name == "size" or node.target in _ON_SIZES, _NO_KERNEL)
        require(node.args and "out" not in node.kwargs, "recurra has no kernel for these keywords")
        require(not getattr(first, "grad_fn", None), "it needs a gradient")
        source: Any = node.args[0]
        source = self.same.get(source, source) if shared else None
        is_written = shared and name in IN_PLACE
        if is_written:
            is_ours = source in self.nodes and source not in self.views and source not in self.constants
            require(is_ours, "it changes a view, or a tensor that PyTorch holds, in place")
        inputs = node.all_input_nodes
        if (
            name in _PURE
            and isinstance(first, torch.Tensor)
            and inputs
            and all(map(self.is_constant, inputs))
        ):
            check_readable(first)
            self.constants.add(node)
        else:
            value = self._translate(node, name, first)
            if checks:
                _check_result(value, example(node))
            self._values[source if is_written else node] = value
        self.nodes[node] = None
        if is_written:
            self._outdated |= {view for view, owner in self.views.items() if owner is source}
        if is_written or shared == "same":
            self.same[node] = source
        elif shared:
            self.views[node] = self.views.get(source, source)

    def _translate(self, node: fx.Node, name: str, first: Any) -> Any:
        arguments, keywords = arguments_of(node, self.value)
        if isinstance(first, torch.Tensor):
            check_readable(first)
            require(name in RULES, _NO_KERNEL)
            return RULES[name](self._settings._replace(dtype=TYPES[first.dtype]), *arguments, **keywords)
        if name == "size":
            shape = arguments[0].shape
            return next((shape[axis] for axis in (*arguments[1:], *keywords.values())), shape)
        is_arithmetic = node.target in _ON_SIZES and not isinstance(arguments[0], graph.Tensor)
        require(is_arithmetic and isinstance(first, int | torch.SymInt), "its result is not a size")
        return tuple(*arguments) if node.target is torch.Size else function_of(node)(*arguments)


def numbers_of(value: Any) -> list[Any]:
    """Of a tensor, its sizes and then its strides. A number stands for itself."""
    if isinstance(value, torch.Tensor):
        return [*value.shape, *value.stride()]
    return list(value) if isinstance(value, torch.Size) else [value]


def declare(builder: graph.Builder, node: fx.Node, numbers: list[Any]) -> Any:
    """The value in a graph for a node from outside, which now has these `numbers_of`."""
    value = example(node)
    if isinstance(value, torch.Tensor):
        check_readable(value)
    else:
        require(
            isinstance(value, int | float | torch.SymInt | torch.SymFloat | torch.Size),
            "an argument comes from PyTorch",
        )
    pairs = zip(numbers, numbers_of(value), strict=True)
    sizes = [builder.size(now) if isinstance(each, torch.SymInt) else now for now, each in pairs]
    if isinstance(value, torch.Tensor):
        return builder.input(tuple(sizes[: value.dim()]), TYPES[value.dtype], tuple(sizes[value.dim() :]))
    return tuple(sizes) if isinstance(value, torch.Size) else sizes[0]
