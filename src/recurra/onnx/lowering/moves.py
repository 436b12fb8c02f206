"""The operators that move numbers without changing them."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from onnx import TensorProto, numpy_helper

from recurra import graph
from recurra.graph import Dim, Shape, Tensor, Unsupported
from recurra.graph.moves import checked_axis
from recurra.onnx.lowering.calls import FLOATS, Call, Lowering
from recurra.onnx.model import PLAIN_ELEMENTS
from recurra.runtime.memory import Array

_FLOAT_ELEMENTS: dict[int, str] = dict(
    zip((TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16), FLOATS, strict=True)
)
_LARGEST_ENDS = (2**31 - 1, 2**63 - 1)


def cast_type(call: Call) -> int:
    call.attribute("saturate"), call.attribute("round_mode")  # they concern only 8-bit floats
    return call.attribute("to")


def _cast(call: Call) -> Tensor:
    x, element = call.tensor(0), cast_type(call)
    dtype = call.dtype(1) if call.has(1) else _FLOAT_ELEMENTS.get(element)
    if dtype not in FLOATS:
        raise Unsupported("it casts to a type that has no kernels")
    return x if dtype == x.dtype else graph.elementwise(lambda x: x, x, dtype=dtype)


def _dropout(call: Call) -> Tensor:
    call.attribute("ratio"), call.attribute("seed")
    if any(call.settings(2, default=[])):
        raise Unsupported("it is in training mode")
    return call.tensor(0)


def new_shape(call: Call, old: Shape, sizes: list[Dim]) -> list[Dim]:
    if call.attribute("allowzero", 0):
        return sizes
    if any(size == 0 for size in sizes[len(old) :]):
        raise ValueError(f"the new shape is {sizes}; expected no 0 past the axes of {old}")
    return [old[axis] if size == 0 else size for axis, size in enumerate(sizes)]


def _flatten(call: Call) -> Tensor:
    x, axis = call.tensor(0), call.attribute("axis", 1)
    return graph.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


def squeezed_axes(call: Call, shape: Shape) -> set[int]:
    if axes := call.settings(1, "axes"):
        return {checked_axis(axis, len(shape)) for axis in axes}
    return {axis for axis, size in enumerate(shape) if size == 1}


def _squeeze(call: Call) -> Tensor:
    x = call.tensor(0)
    return graph.permute(x, sorted({*range(x.rank)} - squeezed_axes(call, x.shape)))


def _unsqueeze(call: Call) -> Tensor:
    x, given = call.tensor(0), call.settings(1, "axes")
    rank, old = x.rank + len(given), iter(range(x.rank))
    if len(new := {checked_axis(axis, rank) for axis in given}) < len(given):
        raise ValueError(f"the axes are {given}; expected each once")
    return graph.permute(x, [None if axis in new else next(old) for axis in range(rank)])


def _transpose(call: Call) -> Tensor:
    x = call.tensor(0)
    return graph.permute(x, call.attribute("perm", range(x.rank)[::-1]))


def slices(call: Call, shape: Shape) -> Iterator[tuple[int, Dim, Dim, int]]:
    """The axis, start, stop and step of each, by Python's rules."""
    starts, ends = call.numbers(1, "starts"), call.numbers(2, "ends")
    axes = [checked_axis(axis, len(shape)) for axis in call.settings(3, "axes", range(len(starts)))]
    if len(set(axes)) < len(axes):
        raise ValueError(f"the axes are {axes}; expected each once")
    for axis, start, end, step in zip(
        axes, starts, ends, call.settings(4, default=[1] * len(axes)), strict=True
    ):
        if step < 0 and (start < -shape[axis] or end in _LARGEST_ENDS):
            raise Unsupported("it runs backwards from before the start, or to the largest integer")
        yield axis, start, end, step


def _slice(call: Call) -> Tensor:
    x = call.tensor(0)
    for arguments in slices(call, x.shape):
        x = graph.slice_axis(x, *arguments)
    return x


def _split(call: Call) -> list[Tensor]:
    x, axis, count = call.tensor(0), call.attribute("axis", 0), len(call.node.outputs)
    size, may_be_uneven = x.shape[checked_axis(axis, x.rank)], call.attribute("num_outputs")
    each = (size + count - 1) // count
    even = [each] * (count - 1) + [size - each * (count - 1) if may_be_uneven else each]
    if len(sizes := call.numbers(1, "split") or even) != count:
        raise ValueError(f"the sizes are {sizes}; expected {count}")
    return graph.split(x, axis, sizes)


def _pad(call: Call) -> Tensor:
    x, pads = call.tensor(0), call.numbers(1, "pads")
    axes = call.settings(3, default=range(x.rank))
    sides = dict(zip(axes, zip(pads[: len(axes)], pads[len(axes) :], strict=True), strict=True))
    value = call.tensor(2) if call.has(2) and 0 not in call.shape(2) else call.attribute("value", 0.0)
    return graph.pad(x, sides, call.attribute("mode", "constant"), value)


def _tile(call: Call) -> Tensor:
    x, repeats = call.tensor(0), call.numbers(1)
    pairs = list(zip(repeats, x.shape, strict=True))
    spaced = graph.permute(x, [each for axis in range(x.rank) for each in (None, axis)])
    spread = graph.broadcast(spaced, [size for pair in pairs for size in pair])
    return graph.reshape(spread, [count * size for count, size in pairs])


def _depth_to_space(call: Call) -> Tensor:
    is_channels_first = call.expect("mode", "DCR", "CRD") == "CRD"
    return graph.pixel_shuffle(call.tensor(0), call.attribute("blocksize"), is_channels_first)


def _space_to_depth(call: Call) -> Tensor:
    x, side = call.tensor(0), call.attribute("blocksize")
    batch, channels, height, width = x.shape
    blocks = graph.reshape(x, (batch, channels, height // side, side, width // side, side))
    stacked = graph.permute(blocks, (0, 3, 5, 1, 2, 4))
    return graph.reshape(stacked, (batch, channels * side**2, height // side, width // side))


def fill_value(call: Call) -> Array:
    """Of a ConstantOfShape node."""
    value: Any = call.attribute("value")
    if value and value.data_type not in PLAIN_ELEMENTS:
        raise Unsupported("its value has a type that NumPy lacks")
    return numpy_helper.to_array(value).reshape(()) if value else np.zeros((), np.float32)


def _constant_of_shape(call: Call) -> Tensor:
    if (value := fill_value(call)).dtype.name not in FLOATS:
        raise Unsupported("it makes a tensor of integers")
    return graph.broadcast(graph.constant(value), call.numbers(0))


OPERATORS: dict[str, Lowering] = {
    "Cast": _cast,
    "CastLike": _cast,
    "Concat": lambda call: graph.concatenate(call.tensors(), call.attribute("axis")),
    "ConstantOfShape": _constant_of_shape,
    "DepthToSpace": _depth_to_space,
    "Dropout": _dropout,
    "Expand": lambda call: graph.broadcast(call.tensor(0), call.numbers(1)),
    "Flatten": _flatten,
    "Gather": lambda call: graph.gather(
        call.tensor(0), call.attribute("axis", 0), call.tensor(1, ("int32", "int64"))
    ),
    "Identity": lambda call: call.tensor(0),
    "Pad": _pad,
    "Reshape": lambda call: graph.reshape(call.tensor(0), new_shape(call, call.shape(0), call.numbers(1))),
    "Slice": _slice,
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}
