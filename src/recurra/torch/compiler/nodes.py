"""What Dynamo knows about the nodes of its graph."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from recurra.graph import Unsupported

_NAMESPACES = (torch, functional, torch._C._nn, operator, torch.ops.recurra)
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def example(node: Any) -> Any:
    """A stand-in for a node's value: a tensor without numbers, a symbolic size, or a tuple of those."""
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node


def hint(number: Any) -> Any:
    """What a symbolic number was in the call that Dynamo traced. Unlike `int`, this leaves no guard."""
    if not isinstance(number, SYMBOLIC):
        return number
    if number.node.hint is None:
        raise Unsupported("a size depends on a tensor's values")
    return number.node.hint


def name_of(node: fx.Node) -> str:
    """Of the method, or of the function if it is PyTorch's, Python's operator or ours. Otherwise nothing."""
    if node.op == "call_method":
        return str(node.target) if isinstance(example(node.args[0]), Tensor) else ""
    target = getattr(node.target, "overloadpacket", node.target)
    name = getattr(target, "__name__", "")
    spellings = name, name.replace("log_sigmoid", "logsigmoid")
    is_known = any(vars(space).get(each) is target for space in _NAMESPACES for each in spellings)
    return name if node.op == "call_function" and is_known else ""


def first_of(value: Any) -> Any:
    """A tuple's first item, or else the value."""
    return value[0] if isinstance(value, tuple | list) and value else value


def sharing(node: fx.Node) -> str:
    """Whether it returns its first argument ("same"), a "view" of that, or neither."""
    source, result = example(first_of(node.args)), example(node)
    if name_of(node).startswith("dropout"):  # only eager PyTorch returns the argument, in evaluation mode
        return "same"
    pair = first_of(source), first_of(result)
    if not all(isinstance(each, Tensor) and torch._C._has_storage(each) for each in pair):
        return ""
    if not isinstance(source, Tensor):  # a tuple, whose items are whatever it is
        return (
            "view" if getattr(node.args[0], "meta", {}).get("sharing") and name_of(node) == "getitem" else ""
        )
    return "same" if result is source else "view" * (source.untyped_storage() is pair[1].untyped_storage())


def arguments_of(node: fx.Node, value: Callable[[fx.Node], Any]) -> Any:
    """Its positional arguments and its keywords, with each node among them replaced by its `value`."""
    return fx.node.map_arg((node.args, node.kwargs), value)


def function_of(node: fx.Node) -> Callable[..., Any]:
    return getattr(Tensor, node.target) if isinstance(node.target, str) else node.target


def place_of(node: fx.Node) -> str:
    """The path of the module that made the call, as in `model.named_modules()`."""
    path, _ = [("", None), *node.meta.get("nn_module_stack", {}).values()][-1]
    steps = path.replace("._modules", "").replace("'", "").replace("[", ".").replace("]", "").split(".")
    return ".".join(steps[2:])  # the first two name one of Dynamo's variables
