"""Arithmetic on shapes. It is done once for each set of sizes, and leaves nothing to run."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import helper

from recurra import graph
from recurra.graph import Unsupported
from recurra.onnx.lowering import moves
from recurra.onnx.lowering.calls import Call, Known, Lowering
from recurra.onnx.model import LONGEST_SETTING, PLAIN_ELEMENTS


def _divide(a: Any, b: Any) -> Any:
    """Integers round towards zero."""
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


_TESTS: dict[str, Callable[..., Any]] = {
    "Equal": np.equal, "Less": np.less, "Greater": np.greater, "LessOrEqual": np.less_equal,
    "GreaterOrEqual": np.greater_equal, "And": np.logical_and, "Or": np.logical_or, "Not": np.logical_not,
}  # fmt: skip
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": _divide, "Mod": np.mod, "Neg": np.negative,
    "Abs": np.abs, "Floor": np.floor, "Ceil": np.ceil, "Sqrt": np.sqrt, "Reciprocal": np.reciprocal,
    "Min": lambda *numbers: np.min(numbers), "Max": lambda *numbers: np.max(numbers), "Where": np.where,
    "Cast": lambda number: number, **_TESTS,
}  # fmt: skip


def _computed(operator: str, result: str, dtypes: tuple[str, ...], *numbers: Any) -> Any:
    with np.errstate(all="ignore"):
        return np.asarray(_FUNCTIONS[operator](*map(np.array, numbers, dtypes))).astype(result).item()


def _elementwise(call: Call) -> Known:
    operator, operands = call.node.operator, [*map(call.known, range(call.count))]
    dtypes = tuple(each.dtype for each in operands)
    dtype = "bool" if operator in _TESTS else dtypes[-1]
    if operator == "Mod":
        call.expect("fmod", 0)
    if operator == "Cast":
        if (element := moves.cast_type(call)) not in PLAIN_ELEMENTS:
            raise Unsupported("it casts to a type that NumPy lacks")
        if (dtype := helper.tensor_dtype_to_np_dtype(element).name) == dtypes[0]:
            return operands[0]
    arrays = np.broadcast_arrays(*(each.items for each in operands))
    columns = zip(*(array.flat for array in arrays), strict=True)
    items = [graph.derive(_computed, operator, dtype, dtypes, *numbers) for numbers in columns]
    return Known.of(items, dtype, arrays[0].shape)


def _moving(function: Callable[[Call, Any], Any]) -> Lowering:
    def lower(call: Call) -> Known:
        x = call.known(0)
        places = np.asarray(function(call, np.arange(x.items.size).reshape(x.shape)))
        return Known.of(x.items.ravel()[places.ravel()], x.dtype, places.shape)

    return lower


def _slice(call: Call, x: Any) -> Any:
    for index in filter(call.has, (1, 2)):
        call.steady(index)
    for axis, start, stop, step in moves.slices(call, x.shape):
        x = x[(slice(None),) * (axis % x.ndim) + (slice(start, stop, step),)]
    return x


def _reshape(call: Call, x: Any) -> Any:
    return x.reshape(moves.new_shape(call, x.shape, call.steady(1)))


def _gather(call: Call, x: Any) -> Any:
    indices = np.array(call.settings(1), np.int64).reshape(call.shape(1))
    try:
        return np.take(x, indices, call.attribute("axis", 0))
    except IndexError as error:
        raise ValueError(str(error)) from None


def _concatenate(call: Call) -> Known:
    pieces = [call.known(index).items for index in range(call.count)]
    return Known(np.concatenate(pieces, call.attribute("axis")), call.dtype(0))


def _spread(value: Known, call: Call, index: int) -> Any:
    """Floats may become a tensor of any size."""
    if np.dtype(value.dtype).kind == "f":
        return graph.broadcast(graph.constant(value.array()), call.numbers(index))
    shape = np.broadcast_shapes(value.shape, call.steady(index))
    if math.prod(shape) > LONGEST_SETTING:
        raise Unsupported("it makes a tensor of integers")
    return Known(np.broadcast_to(value.items, shape), value.dtype)


def _product(call: Call) -> Known:
    x = call.known(0)
    if x.items.ndim != 1 or x.dtype != "int64" or call.steady(1, "axes") not in (None, [0], [-1]):
        raise Unsupported("it is not the product of a shape")
    return Known.of([math.prod(x.items)], x.dtype, [1] * call.attribute("keepdims", 1))


def _shape(call: Call) -> Known:
    return Known.of(call.shape(0)[call.attribute("start") : call.attribute("end")], "int64")


def _constant_of_shape(call: Call) -> Any:
    value = moves.fill_value(call)
    return _spread(Known(value.astype(object), value.dtype.name), call, 0)


MEASURES: dict[str, Lowering] = {
    "Shape": _shape,
    "Size": lambda call: Known.of([math.prod(call.shape(0))], "int64", ()),
}
OPERATORS: dict[str, Lowering] = {
    **dict.fromkeys(_FUNCTIONS, _elementwise),
    "Identity": lambda call: call.known(0),
    "Concat": _concatenate,
    "ConstantOfShape": _constant_of_shape,
    "Expand": lambda call: _spread(call.known(0), call, 1),
    "Gather": _moving(_gather),
    "ReduceProd": _product,
    "Reshape": _moving(_reshape),
    "Slice": _moving(_slice),
    "Squeeze": _moving(lambda call, x: x.squeeze(tuple(moves.squeezed_axes(call, x.shape)))),
    "Transpose": _moving(lambda call, x: x.transpose(call.attribute("perm"))),
    "Unsqueeze": _moving(lambda call, x: np.expand_dims(x, tuple(call.settings(1, "axes")))),
}
