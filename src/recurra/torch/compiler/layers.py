"""Convolutions, products and recurrent layers: their rules, and how one runs outside a region."""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from recurra import graph
from recurra.descriptors.rnn import RNNDescriptor
from recurra.graph import Tensor
from recurra.torch import base, recurrent
from recurra.torch.compiler.nodes import example, function_of, name_of
from recurra.torch.compiler.rules import Call, cast, require, rule
from recurra.torch.conv_autograd import from_json
from recurra.torch.conv_call import Options
from recurra.torch.conv_layer import Layer
from recurra.torch.spec import Spec, descriptor_of


def _plain(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    return input, weight, bias, Options(stride, padding, dilation, groups)


def _transposed(
    input: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, output_padding: Any = 0,
    groups: int = 1, dilation: Any = 1,
) -> Any:  # fmt: skip
    return input, weight, bias, Options(stride, padding, dilation, groups, output_padding)


# For each way to call a convolution, what turns its arguments into x, the weight, the bias and `Options`.
_CONVOLUTIONS: dict[str, Callable[..., Any]] = {
    **{f"conv{rank}d": _plain for rank in (1, 2, 3)},
    **{f"conv_transpose{rank}d": _transposed for rank in (1, 2, 3)},
    "convolution": lambda x, weight, bias, options: (x, weight, bias, from_json(options)),
}
_MODES = ("lstm", "gru", "rnn_tanh", "rnn_relu")
RECURRENT = {"recurrence", *_MODES, *(f"{mode}_cell" for mode in _MODES)}
NAMES = {*_CONVOLUTIONS, *RECURRENT}  # a region is worth fusing if it has one of these


def _operands(call: Call, x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Any]:
    """As autocast converts them."""
    return cast(x, call.dtype), cast(weight, call.dtype), bias and cast(bias, call.dtype)


def _convolve(parse: Callable[..., Any], call: Call, *arguments: Any, **keywords: Any) -> Tensor:
    *tensors, options = parse(*arguments, **keywords)
    x, weight, bias = _operands(call, *tensors)
    descriptor = options.describe(tuple(map(int, weight.shape)), call.dtype, call.allow_tf32)
    if x.rank == weight.rank:
        return graph.convolve(x, descriptor, weight, bias)
    y = graph.convolve(graph.permute(x, [None, *range(x.rank)]), descriptor, weight, bias)
    return graph.permute(y, range(1, y.rank))


for _name, _parse in _CONVOLUTIONS.items():
    rule(_name)(functools.partial(_convolve, _parse))


@rule("linear")
def _linear(call: Call, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    require(weight.array is not None and weight.rank == 2, "its weight is not a parameter's matrix")
    return graph.linear(*_operands(call, x, weight, bias), call.allow_tf32)


def _recur(
    call: Call, d: RNNDescriptor, form: str, x: Tensor, states: Sequence[Tensor], weights: Sequence[Tensor]
) -> list[Tensor]:
    """The output and the final states."""
    require(all(each.array is not None for each in weights), "its weights are computed anew for each call")
    require(all(each.dtype == call.dtype for each in (x, *weights)), "it is under autocast")
    require(x.rank == (2 if form == "step" else 3), "its input has no batch")
    d = d.replace(dtype=call.dtype, allow_tf32=call.allow_tf32, quantized=call.quantized)
    arrays: Any = {name: each.array for name, each in zip(d.weight_shapes, weights, strict=True)}
    if form == "step":
        x, *states = [graph.permute(each, [None, 0, 1]) for each in (x, *states)]
    order = [1, 0, 2] if form == "batch_first" else [0, 1, 2]
    y, final = graph.recur(graph.permute(x, order), d, arrays, list(states) or None)
    return (
        [graph.permute(each, [1, 2]) for each in (y, *final)]
        if form == "step"
        else [graph.permute(y, order), *final]
    )


def _states(hx: Any) -> list[Any]:
    return list(hx) if isinstance(hx, tuple | list) else [hx]


def _describe(
    mode: str, hx: Any, weights: Sequence[Any], has_biases: bool, layers: int = 1, bidirectional: bool = False
) -> RNNDescriptor:
    output, hidden = (int(_states(hx)[place].shape[-1]) for place in (0, -1))
    return RNNDescriptor(
        mode, int(weights[0].shape[1]), hidden, num_layers=layers, bias="double" if has_biases else "none",
        bidirectional=bidirectional, proj_size=output * (output != hidden),
    )  # fmt: skip


def _layers(
    mode: str, call: Call, x: Tensor, hx: Any, weights: Sequence[Tensor], has_biases: bool, layers: int,
    dropout: float, train: bool, bidirectional: bool, batch_first: bool,
) -> list[Tensor]:  # fmt: skip
    require(isinstance(has_biases, bool), "its input is packed")
    require(not (train and dropout and layers > 1), "it draws random numbers")
    d = _describe(mode, hx, weights, has_biases, layers, bidirectional)
    return _recur(call, d, "batch_first" if batch_first else "sequence", x, _states(hx), weights)


def _cell(mode: str, call: Call, x: Tensor, hx: Any, *given: Tensor | None) -> Any:
    weights = [each for each in given if each]
    _, *states = _recur(call, _describe(mode, hx, weights, len(weights) > 2), "step", x, _states(hx), weights)
    return states if mode == "lstm" else states[0]


for _mode in _MODES:
    rule(_mode)(functools.partial(_layers, _mode))
    rule(f"{_mode}_cell")(functools.partial(_cell, _mode))


@rule("recurrence")
def _operator(
    call: Call,
    tensors: list[Tensor],
    lengths: Any,
    order: Any,
    resets: Any,
    seed: Any,
    p: float,
    text: str,
    taped: bool,
) -> list[Any]:
    spec = Spec(*json.loads(text))
    has_extras = lengths or resets or seed or spec.reset_states or spec.all_states or spec.inputs
    require(not (has_extras or taped), "it has lengths, resets, masks or inputs of its own")
    d = descriptor_of(spec.network, getattr(torch, call.dtype))
    x, states, weights = tensors[0], tensors[1 : 1 + spec.states], tensors[1 + spec.states :]
    return [*_recur(call, d, spec.form, x, states, weights), None]  # the last stands for the tape


def is_single_step(node: fx.Node) -> bool:
    if (name := name_of(node)) not in RECURRENT or name.endswith("_cell"):
        return name in RECURRENT
    arguments: Any = node.args
    x = example(node.all_input_nodes[0])
    form = (
        Spec(*json.loads(arguments[6])).form
        if name == "recurrence"
        else "batch_first" * (arguments[-1] is True)
    )
    steps = x.shape[1 if form == "batch_first" and x.dim() == 3 else 0]
    return form == "step" or (type(steps) is int and steps == 1)


# Outside a region


def _convolving(node: fx.Node, allow_tf32: bool) -> Callable[..., Any]:
    original, parse = function_of(node), _CONVOLUTIONS[name_of(node)]
    layer = Layer(
        example(parse(*node.args, **node.kwargs)[1]).dim() - 2, may_sample=False, allow_tf32=allow_tf32
    )

    def convolve(*arguments: Any, **keywords: Any) -> Any:
        try:
            return layer.convolve(*parse(*arguments, **keywords))
        except (TypeError, ValueError) as error:
            base.fall_back("A convolution", error)
        return original(*arguments, **keywords)

    return convolve


@functools.lru_cache(256)
def _weightless(mode: str, *sizes: Any, **options: Any) -> Any:
    kind, _, nonlinearity = mode.partition("_")
    options |= {"nonlinearity": nonlinearity} if nonlinearity else {}
    options = {name: value for name, value in options.items() if value or name != "proj_size"}
    module = getattr(recurrent, kind.upper())(*sizes, **options, device="meta")
    module._calls()  # all that borrow its attributes share what has been prepared
    return module


def _recurring(mode: str) -> Callable[..., Any]:
    """It lends the weights to one of our modules."""

    def recur(
        x: Any, hx: Any, weights: Any, has_biases: bool, layers: int, dropout: float, train: bool,
        bidirectional: bool, batch_first: bool,
    ) -> Any:  # fmt: skip
        output, hidden = (_states(hx)[place].shape[-1] for place in (0, -1))
        empty = _weightless(
            mode, x.shape[-1], hidden, layers,
            bias=has_biases, bidirectional=bidirectional, proj_size=output * (output != hidden),
        )  # fmt: skip
        module, parameters = object.__new__(type(empty)), dict(zip(empty._parameters, weights, strict=True))
        vars(module).update(
            vars(empty), _parameters=parameters, training=train, dropout=dropout, batch_first=batch_first
        )
        y, states = module.forward(x, tuple(hx) if mode == "lstm" else hx)
        return y, *_states(states)

    return recur


def run_on_kernels(nodes: fx.Graph, allow_tf32: bool) -> None:
    """Give the CPU's convolutions and recurrent layers to the routes that `accelerate` uses."""
    for node in nodes.nodes:
        name, first = name_of(node), example(node.all_input_nodes[0]) if node.all_input_nodes else None
        if node.op != "call_function" or not getattr(first, "is_cpu", False):
            continue
        if name in _CONVOLUTIONS:
            node.target = _convolving(node, allow_tf32)
        elif name in _MODES and len(node.args) == 9 and isinstance(node.args[3], bool):  # not packed
            node.target = _recurring(name)
        elif name != "recurrence":
            continue
        node.meta["on_kernels"] = name
