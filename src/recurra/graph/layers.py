"""The operations that have weights: convolution, products and recurrence."""

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace

from recurra.descriptors.conv import Axis, ConvDescriptor
from recurra.descriptors.rnn import RNNDescriptor
from recurra.graph.arithmetic import along_channels, elementwise
from recurra.graph.moves import broadcast, check_floats, constant, permute, reshape
from recurra.graph.tensors import (
    Broadcast,
    Concatenation,
    Convolution,
    Recurrence,
    Tensor,
    Unsupported,
    Window,
)
from recurra.runtime.memory import Array
from recurra.runtime.sizes import Dim, Shape, Symbol, derive, example

_PADDING_MODES = {"constant": "zeros", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}
_LONG = 1 << 40  # a side that any layer accepts


def _output_shape(descriptor: ConvDescriptor, *shape: int) -> tuple[int, ...]:
    return descriptor.output_shape(shape)


def _convolved_shape(descriptor: ConvDescriptor, shape: Shape) -> Shape:
    """A side that the layer keeps stays the same symbol, so that comparing the two needs no guard."""
    found = derive(_output_shape, descriptor, *shape)
    probe = descriptor.output_shape((1, example(shape[1]), *[_LONG] * (len(shape) - 2)))
    sides = [
        shape[axis] if probe[axis] == _LONG else derive(operator.getitem, found, axis)
        if isinstance(shape[axis], Symbol) else example(found)[axis]
        for axis in range(2, len(shape))
    ]  # fmt: skip
    return (shape[0], probe[1], *sides)


def _with_padding_inside(x: Tensor, descriptor: ConvDescriptor) -> tuple[Tensor, ConvDescriptor]:
    """If x is a padded tensor, the layer can pad it as it reads."""
    if type(x.maker) is not Concatenation or not x.maker.padding or descriptor.transposed:
        return x, descriptor
    source, pads, mode = x.maker.padding
    is_fixed = not any(isinstance(count, Symbol) for pair in pads.values() for count in pair)
    if min(pads) < 2 or not is_fixed or any(map(any, descriptor.padding)):
        return x, descriptor
    sides = enumerate(descriptor.axes, 2)
    axes = tuple(Axis(*axis[:3], *pads.get(number, (0, 0))) for number, axis in sides)
    padded = replace(descriptor, axes=axes, padding_mode=_PADDING_MODES[mode])
    fits = all(map(operator.ge, source.shape[2:], padded.smallest_sides()))
    return (source, padded) if fits else (x, descriptor)


def convolve(x: Tensor, descriptor: ConvDescriptor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    """x is [batch, channels, *sides]. Constant weights are packed once; others are read at each run."""
    check_floats(x, weights)
    if x.dtype != descriptor.dtype or weights.dtype != descriptor.dtype:
        raise Unsupported(
            f"x and the weights have types {x.dtype} and {weights.dtype}, not {descriptor.dtype}"
        )
    if weights.shape != descriptor.weight_shape:
        raise ValueError(f"the weights have shape {weights.shape}; expected {descriptor.weight_shape}")
    if any(size == 0 for size in x.shape):
        raise Unsupported("the input of a convolution is empty")
    x, descriptor = _with_padding_inside(x, descriptor)
    shape = _convolved_shape(descriptor, x.shape)
    if bias and bias.shape != shape[1:2]:
        raise ValueError(f"the bias has shape {bias.shape}; expected {shape[1:2]}")
    y = Tensor(shape, x.dtype, Convolution(x, descriptor, weights))
    return elementwise(operator.add, y, along_channels(bias, y.rank)) if bias else y


def linear(x: Tensor, weights: Tensor, bias: Tensor | None = None, allow_tf32: bool = False) -> Tensor:
    """x [..., inputs] times the transpose of `weights` [outputs, inputs], as a convolution of one tap."""
    if weights.rank != 2 or not x.rank or x.shape[-1] != weights.shape[1]:
        raise ValueError(f"x has shape {x.shape}, and the weights {weights.shape}; expected equal last sizes")
    if x.rank > 5:
        rows = linear(reshape(x, (math.prod(x.shape[:-1]), x.shape[-1])), weights, bias, allow_tf32)
        return reshape(rows, (*x.shape[:-1], weights.shape[0]))
    batch = [0] if x.rank > 2 else [None]
    sides = [*range(x.rank > 2, x.rank - 1)] or [None]
    axes = [*batch, x.rank - 1, *sides]
    taps = permute(weights, [0, 1, *[None] * len(sides)])
    descriptor = ConvDescriptor.of(tuple(map(int, taps.shape)), x.dtype, allow_tf32=allow_tf32)
    return permute(convolve(permute(x, axes), descriptor, taps, bias), [*map(axes.index, range(x.rank))])


def _is_zeros(x: Tensor) -> bool:
    while isinstance(x.maker, Broadcast | Window):
        x = x.maker.x
    return x.array is not None and not x.array.any()


def recur(
    x: Tensor,
    descriptor: RNNDescriptor,
    weights: Mapping[str, Array],
    states: Sequence[Tensor | None] | None = None,
    lengths: Tensor | None = None,
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """y and the final states, for x [steps, batch, inputs] and weights under PyTorch's names.

    States are [layers * directions, batch, width], or None for zeros. `lengths` are [batch] integers.
    """
    if x.rank != 3 or x.shape[2] != descriptor.input_size:
        raise ValueError(f"x has shape {x.shape}; expected (steps, batch, {descriptor.input_size})")
    steps, batch, _ = x.shape
    if steps == 0 or batch == 0:
        raise Unsupported("the input of a recurrent layer is empty")
    cells: Dim = descriptor.num_layers * descriptor.directions
    shapes = [(cells, batch, width) for width in descriptor.state_sizes]
    given = {"x": x}
    zeros = constant(0, x.dtype)
    initial = [
        each or broadcast(zeros, shape) for each, shape in zip(states or (), shapes, strict=bool(states))
    ]
    if initial and [each.shape for each in initial] != shapes:
        raise ValueError(f"the initial states are {initial}; expected shapes {shapes}")
    if not all(map(_is_zeros, initial)):
        given |= {f"state{number}": each for number, each in enumerate(initial)}
    check_floats(*given.values())
    if lengths:
        if lengths.shape != (batch,) or lengths.dtype not in ("int32", "int64"):
            raise ValueError(f"the lengths are {lengths}; expected {batch} integers")
        given["lengths"] = lengths
    operation = Recurrence(descriptor, weights, given)
    y = Tensor((steps, batch, descriptor.output_size), x.dtype, operation)
    return y, tuple(Tensor(shape, x.dtype, operation) for shape in shapes)
