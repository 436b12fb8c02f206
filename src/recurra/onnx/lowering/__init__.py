"""ONNX's operators in terms of `recurra.graph`. A node that has no exact equal raises `Unsupported`."""

import functools

from onnx import defs

from recurra.graph import Unsupported
from recurra.onnx.lowering import arithmetic, layers, moves, sizes, windows
from recurra.onnx.lowering.calls import Call, Value
from recurra.onnx.model import Node

__all__ = [
    "LAYERS",
    "MEASURES",
    "MOVES",
    "OF_SIZES",
    "OPERATORS",
    "PRODUCTS",
    "Call",
    "Value",
    "knows",
    "lower",
]

LAYERS, PRODUCTS, MOVES = set(layers.LAYERS), set(layers.PRODUCTS), set(moves.OPERATORS)
MEASURES, OF_SIZES = set(sizes.MEASURES), set(sizes.OPERATORS)

OPERATORS = {
    **arithmetic.OPERATORS, **layers.LAYERS, **layers.PRODUCTS, **moves.OPERATORS, **sizes.MEASURES,
    **windows.OPERATORS,
}  # fmt: skip
_OLDEST_OPSET, _NEWEST_OPSET = 7, 28


def knows(node: Node) -> bool:
    return node.operator in OPERATORS or node.operator in OF_SIZES


@functools.cache
def _is_implemented(operator: str, opset: int) -> bool:
    """A newer opset will do where the installed onnx package shows that it leaves the operator as it was."""
    if "." in operator or _OLDEST_OPSET <= opset <= _NEWEST_OPSET:
        return True
    return (
        _NEWEST_OPSET < opset <= defs.onnx_opset_version()
        and defs.get_schema(operator, opset).since_version <= _NEWEST_OPSET
    )


def lower(call: Call) -> list[Value]:
    """The node's outputs. Any attribute that its operator's function does not read makes it unsupported."""
    operator = call.node.operator
    if not _is_implemented(operator, call.opset):
        raise Unsupported(f"its opset is {call.opset}")
    if operator in OF_SIZES and call.is_of_sizes():
        results = sizes.OPERATORS[operator](call)
    elif operator in OPERATORS:
        results = OPERATORS[operator](call)
    else:
        raise Unsupported("there is no kernel for this operator")
    if call.unread:
        raise Unsupported(f"it has the attribute {min(call.unread)}")
    results = results if isinstance(results, list) else [results]
    if any(map(call.is_used, range(len(results), len(call.node.outputs)))):
        raise Unsupported(f"more than {len(results)} of its outputs are used")
    return results
