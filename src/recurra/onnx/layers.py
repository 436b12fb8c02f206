"""Recurrent nodes as `recurra.RNN` objects."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from recurra.descriptors.rnn import RNNDescriptor
from recurra.formats import onnx as onnx_format
from recurra.numpy.rnn import RNN
from recurra.onnx.files import ModelFile, Source
from recurra.onnx.model import Model, Node, scopes, untyped
from recurra.runtime.memory import Array

QUANTIZED = "com.microsoft.DynamicQuantizeLSTM"
GATES = {"RNN": 1, "GRU": 3, "LSTM": 4, QUANTIZED: 4}
LENGTHS, STATES = 4, (5, 6)  # places among a node's inputs

WEIGHTS = {"W": 1, "R": 2, "B": 3, "P": 7, "W_scale": 8, "W_zero": 9, "R_scale": 10, "R_zero": 11}
# Where ONNX Runtime differs from the specification. A result must not depend on who runs the node.
_DEFAULTS = {"ThresholdedRelu": (0.0,), "Affine": (0.0, 0.0), "ScaledTanh": (0.0, 0.0)}
_UNUSED = ("layout", "output_sequence")

Layer = tuple[RNNDescriptor, dict[str, Array]]


def weight_inputs(node: Node) -> dict[str, str]:
    return {role: node.input(index) for role, index in WEIGHTS.items() if node.input(index)}


def _dequantized(codes: Array, scale: Array, zero: Array) -> Array:
    """[directions, input, gates * hidden] integers, with a scale for each direction or each column."""
    scale, zero = (each.reshape(len(codes), 1, -1) for each in (scale, zero))
    return ((codes.astype(np.float32) - zero) * scale).swapaxes(1, 2)


def read(node: Node, values: Mapping[str, Array]) -> list[Layer]:
    """One layer, or one for each direction if their activations differ."""
    weights = {role: values[name] for role, name in weight_inputs(node).items()}
    if node.operator == QUANTIZED:
        for role in "WR":
            weights[role] = _dequantized(
                weights[role], weights.pop(f"{role}_scale"), weights.pop(f"{role}_zero")
            )
    attributes = {name: value for name, value in node.attributes.items() if name not in _UNUSED}
    arguments: dict[str, Any] = {"direction": "forward", **attributes, **weights}
    arguments |= {"dtype": weights["W"].dtype.name, "quantized": node.operator == QUANTIZED}
    layers = [onnx_format.read(**each) for each in onnx_format.as_layers(arguments, _DEFAULTS)]
    if (gates := layers[0][0].cell.gates_count) != GATES[node.operator]:
        raise ValueError(f"R has {gates} gates; expected {GATES[node.operator]} for {node.operator}")
    return layers


def _constants(model: Model, names: Sequence[str]) -> dict[str, Array]:
    from onnx.reference import ReferenceEvaluator  # slow to import

    nodes = model.in_order(model.ancestors(names))
    stored = [*names, *(name for node in nodes for name in node.reads)]
    part = model.part((node.proto for node in nodes), [], untyped(names), stored)
    values: Any = ReferenceEvaluator(part).run(None, {})
    return dict(zip(names, values, strict=True))


def load_layers(model: Source) -> dict[str, RNN]:
    """A model's LSTM, GRU and RNN nodes by name, those of subgraphs last. It needs no ONNX Runtime.

    A node without a name goes by that of its first output. If the activations of a node's two directions
    differ, the second is a layer of its own, whose name ends in "_reverse". A damaged file is a ValueError.

    >>> import onnx.parser
    >>> model = onnx.parser.parse_model(
    ...     '''<ir_version: 8, opset_import: ["": 17]> smooth (float[t, 1, 1] x) => (float[t, 1, 1, 1] y)
    ...     <float[1, 1, 1] W = {1}, float[1, 1, 1] R = {0.5}> { y = RNN<hidden_size = 1>(x, W, R) }'''
    ... )
    >>> load_layers(model)["y"](np.ones((10, 1, 1)))[0].shape  # steps, batch, width
    (10, 1, 1)
    """
    whole, layers = ModelFile(model).with_external_data(), dict[str, RNN]()
    for scope in scopes(whole.graph):
        if nodes := [node for node in map(Node, scope[-1].node) if node.operator in GATES]:
            graph = Model(whole, *scope)
        for node in nodes:
            if graph.used.isdisjoint(node.writes):
                continue
            if not graph.constants.issuperset(weight_inputs(node).values()):
                warnings.warn(f"{node.name!r} is left out, as it gets its weights at run time", stacklevel=2)
                continue
            name = f"{node.name}_{len(layers)}" if node.name in layers else node.name
            found = read(node, _constants(graph, [*weight_inputs(node).values()]))
            for suffix, layer in zip(("", "_reverse"), found, strict=False):
                layers[name + suffix] = RNN(*layer)
    return layers
