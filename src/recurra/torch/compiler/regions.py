"""Finding regions: runs of consecutive nodes that can be one job.

No node is moved past one that stays with PyTorch, so side effects and random numbers keep their order.
"""

import operator
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np
import torch
from torch import fx, nn

from recurra import graph
from recurra.torch.base import TYPES
from recurra.torch.compiler import layers
from recurra.torch.compiler.nodes import SYMBOLIC, example, hint, name_of, place_of, sharing
from recurra.torch.compiler.rules import Call
from recurra.torch.compiler.translation import REFUSALS, Translation, check_readable, declare, numbers_of

_QUESTIONS = (getattr, torch._C._are_functorch_transforms_active)
_CARRIERS = {"cat", "concat", "setitem", "copy_", *layers.RECURRENT}  # a buffer that these take is a state


def tidy(nodes: fx.Graph) -> None:
    """Drop the questions that Dynamo has answered, and move up what only fetches a module's attribute."""
    for node in reversed(list(nodes.nodes)):
        gives_number = name_of(node) and isinstance(example(node), (int, torch.Size, *SYMBOLIC))
        if not node.users and (node.target in _QUESTIONS or (gives_number and name_of(node) != "item")):
            nodes.erase_node(node)
    top = next(node for node in nodes.nodes if node.op != "placeholder")
    for node in list(nodes.nodes):
        value, node.meta["sharing"] = example(node), sharing(node)  # before a region replaces its argument
        is_setting = (
            name_of(node) == "item" and isinstance(value, torch.SymFloat) and value.node.hint is not None
        )
        if node is not top and (node.op == "get_attr" or (is_setting and node.args[0].op == "placeholder")):
            top.prepend(node)


def _is_weight(node: fx.Node) -> bool:
    """A parameter, or a module's buffer that does not look like a state. A wrong guess costs only time."""
    value = example(node)
    if node.op != "placeholder" or not isinstance(value, torch.Tensor) or value.dtype not in TYPES:
        return False
    if any(isinstance(size, torch.SymInt) for size in value.shape):
        return False
    is_held = "_dynamo_static_input_type" in node.meta.get("tensor_dict", {})
    is_state = any(name_of(user) in _CARRIERS or example(user) is value for user in node.users)
    return isinstance(value, nn.Parameter) or (is_held and not is_state)


def _placeholder_weight(node: fx.Node) -> Any:
    def like(value: Any) -> Any:
        check_readable(value)
        return graph.constant(np.broadcast_to(np.ones((), TYPES[value.dtype]), value.shape))

    return fx.node.map_aggregate(example(node), like)


def _trial(weights: Collection[fx.Node]) -> Translation:
    builder = graph.Builder()

    def given(node: fx.Node) -> Any:
        return declare(builder, node, [*map(hint, numbers_of(example(node)))])

    return Translation(weights, given, _placeholder_weight, Call(""))


class Region:
    """`inputs` and `weights` come from outside, and PyTorch goes on with the `outputs`.

    An output is never a view. PyTorch takes those again afterwards, so they share memory as they should.
    """

    def __init__(self, translation: Translation) -> None:
        self.nodes, self._translation = translation.nodes, translation
        self._needed: dict[fx.Node, None] = {}
        for node in self.nodes:
            if any(user not in self.nodes for user in node.users):
                self._need(node)
        self._retaken = [node for node in self.nodes if node in self._needed and node in translation.views]
        self.outputs = [node for node in self._needed if node not in translation.views]

    def _need(self, node: fx.Node) -> None:
        node = self._translation.same.get(node, node)
        if node in self.nodes and node not in self._needed:
            self._needed[node] = None
            for each in node.all_input_nodes if node in self._translation.views else ():
                self._need(each)

    def is_worthwhile(self) -> bool:
        is_plain = all(type(example(node)) not in (tuple, list) for node in self.outputs)
        return is_plain and bool(self.outputs) and any(name_of(node) in layers.NAMES for node in self.nodes)

    def extract(self) -> tuple[fx.Graph, list[fx.Node], list[fx.Node]]:
        """A copy of it as a graph, and the nodes that its placeholders stand for: inputs, then weights."""
        outside = dict.fromkeys(
            each for node in self.nodes for each in node.all_input_nodes if each not in self.nodes
        )
        weights = [node for node in outside if self._translation.is_constant(node)]
        inputs = [node for node in outside if not self._translation.is_constant(node)]
        part, copies = fx.Graph(), {}
        for node in (*inputs, *weights):
            copies[node] = part.placeholder(node.name)
            copies[node].meta["example_value"] = example(node)
        for node in self.nodes:
            copies[node] = part.node_copy(node, copies.__getitem__)
        part.output(tuple(copies[node] for node in self.outputs))
        return part, inputs, weights

    def replace_with(self, function: Callable[..., Any]) -> None:
        _, inputs, weights = self.extract()
        last, same = next(reversed(self.nodes)), self._translation.same
        whole, heirs = last.graph, dict[fx.Node, fx.Node]()

        def heir(node: fx.Node) -> fx.Node:
            return heirs.get(same.get(node, node), same.get(node, node))

        def region(*arguments: Any) -> Any:  # fx wants a function with a name
            return function(*arguments)

        with whole.inserting_before(last.next):
            call = whole.call_function(region, (*inputs, *weights))
            for place, node in enumerate(self.outputs):
                heirs[node] = whole.call_function(operator.getitem, (call, place))
                heirs[node].meta["example_value"] = example(node)
            for node in self._retaken:
                heirs[node] = whole.node_copy(node, heir)
        places = [place_of(node) or node.name for node in self.nodes if name_of(node) in layers.NAMES]
        call.meta["on_kernels"] = (
            f"{len(places)} layer(s) and {len(self.nodes) - len(places)} other operations, fused"
        )
        call.meta["place"] = " to ".join(dict.fromkeys([places[0], places[-1]]))
        call.meta["single_steps"] = [
            each for node in self.nodes for each in node.meta.get("single_steps", ())
        ]
        for node in reversed(self.nodes):
            node.replace_all_uses_with(heir(node))
            whole.erase_node(node)


def find(nodes: fx.Graph) -> Iterator[Region]:
    """The caller may replace each before it asks for the next. Nodes that are left out get a reason."""
    weights = set(filter(_is_weight, nodes.nodes))
    translation = _trial(weights)
    for node in [node for node in nodes.nodes if node.op != "placeholder"]:
        node.meta["place"] = place_of(node)
        if layers.is_single_step(node):
            node.meta["single_steps"] = [place_of(node) or "A recurrent layer"]
        try:
            translation.add(node, checks=True)
            node.meta["reason"] = "no convolution or recurrent layer is next to it"
        except REFUSALS as error:
            node.meta["reason"] = (
                str(error) if isinstance(error, ValueError) else "recurra has no kernel for these arguments"
            )
            if (region := Region(translation)).is_worthwhile():
                yield region
            translation = _trial(weights)
