"""About how many cycles a node saves on our kernels, and what taking turns with ONNX Runtime costs.

Cycles are summed over threads. Those of our convolutions and products are the planner's own estimate.
"""

import math
from collections.abc import Callable, Sequence

from recurra.descriptors.conv import ConvDescriptor
from recurra.jit import targets
from recurra.onnx import lowering
from recurra.onnx.layers import GATES, QUANTIZED
from recurra.onnx.model import Node
from recurra.operators.conv.forward import cycles

Shapes = Callable[[str], tuple[int, ...]]

_THEIR_SHARE_OF_PEAK = {3: 0.65, 4: 0.93, 5: 0.6}  # in a convolution, by the rank of its input
_THEIR_SHARE_IN_PRODUCTS = 0.85
_THEIR_NODE = 2_500  # to start any node
# Outside images: to start a convolution, and to read each weight as it lies for each row of a batch
_THEIR_CONVOLUTION, _THEIR_WEIGHT = 10_000, 0.5
_THEIR_NUMBER = 0.2  # to read or write one
# For each number of a result, beyond ours. For other operators it is a read and a write.
_THEIR_NUMBERS = {
    **dict.fromkeys(lowering.MOVES, 0.0),
    **dict.fromkeys(("Concat", "Pad", "Slice", "Split"), 2 * _THEIR_NUMBER),
    **dict.fromkeys(("Transpose", "Gelu", "Erf", "Sin", "Cos", "Pow", "Resize", "LayerNormalization"), 1.5),
}
_FUSED_IN_IMAGES = ("Add", "BatchNormalization", "Clip", "Relu")  # by ONNX Runtime too
_THEIR_STEP, _THEIR_UNIT = 1_000, 10  # in a recurrent node, beyond ours: for each step, and each unit in it
_THEIR_RECURRENT_WEIGHT = 0.05  # the same, for each weight that a step reads
_ARRAY = 5_000  # to hand one over
_TURN = 100_000  # to wake the other side's threads, and then ours
_LAYER_PREPARED, _NODE_PREPARED = 300_000, 30_000  # for a new length


def _peak() -> int:
    """Multiply-adds in a cycle."""
    return 2 * targets.current().lanes(4)


def _of_convolution(node: Node, shape: Shapes) -> float:
    x, weights, y = shape(node.input(0)), shape(node.input(1)), shape(node.writes[0])
    attributes, transposed = node.attributes, node.operator == "ConvTranspose"
    strides, dilations = (attributes.get(name) or 1 for name in ("strides", "dilations"))
    descriptor = ConvDescriptor.of(
        weights, "float32", strides, 0, dilations, attributes.get("group", 1), transposed
    )
    sides = [(n - 1) * axis.stride + axis.reach for n, axis in zip(y[2:], descriptor.axes, strict=True)]
    products = math.prod(x if transposed else y) * math.prod(weights[1:])
    theirs = products / (_peak() * _THEIR_SHARE_OF_PEAK[len(x)]) + _THEIR_NUMBER * (
        math.prod(x) + math.prod(y)
    )
    theirs += (_THEIR_CONVOLUTION + _THEIR_WEIGHT * math.prod(weights) * x[0]) * (len(x) != 4)
    return theirs - cycles(descriptor, x if transposed else (*x[:2], *sides))


def _of_product(node: Node, shape: Shapes) -> float:
    y, weights = shape(node.writes[0]), math.prod(shape(node.input(1)))
    rows, inputs = math.prod(y[:-1]), weights // y[-1]
    ours = cycles(ConvDescriptor.of((y[-1], inputs, 1), "float32"), (1, inputs, rows))
    return max(rows * weights / (_peak() * _THEIR_SHARE_IN_PRODUCTS), _THEIR_NUMBER * weights) - ours


def _of_recurrence(node: Node, shape: Shapes) -> float:
    (steps, batch, _), (directions, *matrix) = shape(node.input(0)), shape(node.input(2))
    hidden = matrix[node.operator != QUANTIZED]
    units = GATES[node.operator] * hidden
    return (
        directions * steps * (_THEIR_STEP + units * (_THEIR_UNIT * batch + _THEIR_RECURRENT_WEIGHT * hidden))
    )


_ESTIMATES = {
    **dict.fromkeys(("Conv", "ConvTranspose"), _of_convolution),
    **dict.fromkeys(lowering.PRODUCTS, _of_product),
    **dict.fromkeys(GATES, _of_recurrence),
}


def of_node(node: Node, shape: Shapes, is_constant: Callable[[str], bool]) -> float:
    if node.operator not in _ESTIMATES:
        y = shape(node.writes[0])
        if len(y) == 4 and node.operator in _FUSED_IN_IMAGES:
            return 0
        return _THEIR_NODE + _THEIR_NUMBERS.get(node.operator, 2 * _THEIR_NUMBER) * math.prod(y)
    try:
        gain = _ESTIMATES[node.operator](node, shape) + _THEIR_NODE
    except (ValueError, LookupError, ZeroDivisionError):  # tracing it will say why it has no kernel
        return 0
    if is_constant(node.input(1)):
        return gain
    return gain - math.prod(shape(node.input(1)))  # its weights are packed, or compared, at each run


def of_crossing(numbers: int) -> float:
    """For an array that is handed over, and so must have ONNX's layout."""
    return _ARRAY + 2 * _THEIR_NUMBER * numbers


def of_handing_over(threads: int) -> float:
    return _TURN * threads


def of_preparing(nodes: Sequence[Node], threads: int) -> float:
    """For a new length. The other threads wait meanwhile."""
    layers = sum(node.operator in lowering.LAYERS or node.operator in lowering.PRODUCTS for node in nodes)
    return threads * (_LAYER_PREPARED * layers + _NODE_PREPARED * len(nodes))
