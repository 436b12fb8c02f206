"""Convolutions, products with constant weights, and recurrent nodes."""

import operator
from typing import Any

import numpy as np
import onnxruntime

from recurra import graph
from recurra.cells import ops
from recurra.descriptors.conv import ConvDescriptor
from recurra.graph import Dim, Tensor, Unsupported
from recurra.onnx import layers
from recurra.onnx.lowering import windows
from recurra.onnx.lowering.calls import Call, Lowering

_RECURRENT_ATTRIBUTES = (
    "activation_alpha", "activation_beta", "activations", "clip", "direction", "hidden_size", "input_forget",
    "linear_before_reset",
)  # fmt: skip
# Before this version, an RNN node's activations get their parameters, and their defaults, by other rules.
_READS_RNN_PARAMETERS = tuple(map(int, onnxruntime.__version__.split(".")[:2])) >= (1, 32)
_WITHOUT_PARAMETERS = {b"relu", b"tanh", b"sigmoid", b"softsign", b"softplus"}


def _transposed_padding(call: Call, sides: list[int], extras: list[int]) -> list[tuple[Dim, Dim]]:
    if call.attribute("output_shape"):
        raise Unsupported("it has an output_shape")
    strides, dilations = windows.geometry(call, len(sides))
    rows = zip(sides, strides, dilations, extras, strict=True)
    return windows.padding(
        call, [(side - 1) * dilation + 1 + extra - stride for side, stride, dilation, extra in rows]
    )


def _convolution(call: Call) -> Tensor:
    x, weights, transposed = call.tensor(0), call.tensor(1), call.node.operator == "ConvTranspose"
    shape = [*map(int, weights.shape)]
    sides = call.expect("kernel_shape", shape[2:])
    extras = call.attribute("output_padding") or [0] * len(sides)
    pads = _transposed_padding(call, sides, extras) if transposed else windows.window_padding(call, sides)
    strides, dilations = windows.geometry(call, len(sides))
    descriptor = ConvDescriptor.of(
        shape, x.dtype, strides, [(int(before), int(after)) for before, after in pads], dilations,
        call.attribute("group", 1), transposed, extras, allow_tf32=call.allow_tf32 and x.dtype == "float32",
    )  # fmt: skip
    return graph.convolve(x, descriptor, weights, call.optional(2))


def _product(call: Call, x: Tensor, is_transposed: bool) -> Tensor:
    weights = call.tensor(1)
    if weights.rank != 2:
        raise Unsupported("its second operand is not one matrix")
    rows = weights if is_transposed else graph.permute(weights, (1, 0))
    return graph.linear(x, rows, allow_tf32=call.allow_tf32 and x.dtype == "float32")


def _gemm(call: Call) -> Tensor:
    x = graph.permute(call.tensor(0), (1, 0) if call.attribute("transA") else (0, 1))
    y, alpha, beta = (
        _product(call, x, call.attribute("transB")),
        call.attribute("alpha", 1),
        call.attribute("beta", 1),
    )
    if alpha != 1:
        y = graph.elementwise(operator.mul, y, alpha)
    if call.has(2) and beta:
        total = graph.elementwise(lambda y, c: y + (c if beta == 1 else beta * c), y, call.tensor(2))
        if total.shape != y.shape:
            raise ValueError(f"C has shape {call.shape(2)}; expected one that broadcasts to {y.shape}")
        return total
    return y


def _matmul(call: Call) -> Tensor:
    if not call.is_constant(1):
        raise Unsupported("its second operand is not constant")
    return _product(call, call.tensor(0), is_transposed=False)


def _zero_then_ones(steps: int) -> Any:
    return np.minimum(np.arange(steps + 1), 1)


def _read_layers(call: Call) -> list[layers.Layer]:
    node, attributes = call.node, {name: call.attribute(name) for name in _RECURRENT_ATTRIBUTES}
    call.expect("layout", 0)
    names = {name.lower() for name in attributes["activations"] or ()}
    if node.operator == "RNN" and not _READS_RNN_PARAMETERS and names - _WITHOUT_PARAMETERS:
        raise Unsupported("this version of ONNX Runtime has its own rules for the activations' parameters")
    places = list(filter(call.has, layers.WEIGHTS.values()))
    found = call.once(places, lambda: layers.read(node, {node.input(i): call.array(i) for i in places}))
    is_allowed = call.allow_tf32 and found[0][0].dtype == "float32" and not found[0][0].quantized
    return [
        (descriptor.replace(allow_tf32=True) if is_allowed else descriptor, own) for descriptor, own in found
    ]


def _recurrent(call: Call) -> list[Tensor]:
    x, found = call.tensor(0), _read_layers(call)
    initial = [*map(call.optional, layers.STATES[: len(found[0][0].state_sizes)])]
    lengths = call.tensor(layers.LENGTHS, ["int32"]) if call.has(layers.LENGTHS) else None
    results = []
    for index, layer in enumerate(found):  # two, if each direction has its own activations
        states = [each and graph.split(each, 0, [1, 1])[index] for each in initial] if found[1:] else initial
        results.append(graph.recur(x, *layer, states, lengths))
    y = graph.concatenate([y for y, _ in results], 2)
    finals = [graph.concatenate(parts, 0) for parts in zip(*(states for _, states in results), strict=True)]
    if lengths and any(initial):  # ONNX Runtime ends a row of length 0 in zeros
        table = graph.constant(graph.derive(_zero_then_ones, x.shape[0]), x.dtype)
        is_live = graph.permute(graph.gather(table, 0, lengths), (0, None))
        finals = [
            graph.elementwise(lambda live, state: ops.where(live > 0, state, 0), is_live, each)
            for each in finals
        ]
    by_direction = graph.reshape(y, (*x.shape[:2], finals[0].shape[0], finals[0].shape[2]))
    return [graph.permute(by_direction, (0, 2, 1, 3)), *finals]


LAYERS: dict[str, Lowering] = {
    "Conv": _convolution,
    "ConvTranspose": _convolution,
    **dict.fromkeys(layers.GATES, _recurrent),
}
PRODUCTS: dict[str, Lowering] = {"Gemm": _gemm, "MatMul": _matmul}
