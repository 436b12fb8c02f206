"""The convolution kernels under autograd: a Function for eager calls, and an operator for compilers."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from recurra.operators.oldconv.conv_gradient import weight_gradient
from recurra.operators.oldconv.conv_shortcut import Shortcuts
from recurra.operators.oldconv.convolution import Epilogue
from recurra.operators.oldconv.descriptor import ConvDescriptor
from recurra.torch.base import TYPES, differentiate_slowly, needs_slow_backward, threads, to_array, to_tensor
from recurra.torch.conv_shortcut import TensorShortcut, convolve_and_keep, is_view, kind

_shortcuts, _backward_shortcuts = Shortcuts[TensorShortcut](), Shortcuts[TensorShortcut]()


@functools.lru_cache(1024)
def describe(
    shape: torch.Size,
    padding: tuple[int, ...],
    groups: int,
    dtype: torch.dtype,
    tile: str,
    allow_tf32: bool = False,
) -> ConvDescriptor:
    """`padding` is left, right, top, bottom, as PyTorch has it."""
    if len(shape) != 4 or shape[0] % groups:
        raise ValueError(
            f"weight has shape {tuple(shape)}; expected four axes, the first a multiple of {groups}"
        )
    side = int(tile) if tile.isdecimal() else tile
    return ConvDescriptor(
        shape[1],
        shape[0] // groups,
        (shape[2], shape[3]),
        (padding[2:], padding[:2]),
        groups,
        TYPES[dtype],
        side,
        allow_tf32=allow_tf32,
    )


def is_channels_last(tensor: Tensor) -> bool:
    """PyTorch's rule for which memory format some strides suggest."""
    strides, sizes, least = tensor.stride(), tensor.shape, 0
    if strides[1] == 0:
        return False
    for axis in (1, 3, 2, 0):
        if sizes[axis] == 0 or strides[axis] < least or (axis == 0 and least == strides[1]):
            return False
        least = strides[axis] * sizes[axis]
    return True


def _gives_channels_last(x: Tensor, weight: Tensor) -> bool:
    return is_channels_last(x) or is_channels_last(weight)


def check_input(d: ConvDescriptor, x: Tensor) -> None:
    if x.dim() != 4 or x.shape[1] != d.inputs * d.groups:
        raise ValueError(
            f"input has shape {tuple(x.shape)}; expected (batch, {d.inputs * d.groups}, height, width)"
        )


def _check_type(x: Tensor, weight: Tensor) -> None:
    """Under autocast, float32 weights meet narrow images. Kernels read them as they are."""
    if weight.dtype not in (x.dtype, torch.promote_types(x.dtype, torch.float32)):
        raise ValueError(f"the weights have type {weight.dtype}; expected the input's, {x.dtype}")


def forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, padding: Sequence[int], groups: int, tile: str
) -> Tensor:
    key = kind(x), kind(weight), bias is None or kind(bias), tuple(padding), groups, tile, threads()
    if shortcut := _shortcuts.get(key):
        return shortcut(x, weight.data_ptr(), 0 if bias is None else bias.data_ptr())
    d = describe(weight.shape, tuple(padding), groups, x.dtype, tile)
    check_input(d, x)
    _check_type(x, weight)
    if bias is not None:
        _check_type(x, bias)
        if bias.shape != weight.shape[:1]:
            raise ValueError(f"bias has shape {tuple(bias.shape)}; expected ({len(weight)},)")
    weights, biases = to_array(weight), None if bias is None else to_array(bias.contiguous())
    is_plain = is_view(weights, weight) and (bias is None or biases is None or is_view(biases, bias))
    channels_last = _gives_channels_last(x, weight)
    return convolve_and_keep(_shortcuts, is_plain and key, d, x, weights, Epilogue(biases), channels_last)


def backward(
    x: Tensor,
    weight: Tensor,
    dy: Tensor,
    padding: Sequence[int],
    groups: int,
    tile: str,
    needed: Sequence[bool],
) -> list[Tensor]:
    """The `needed` ones of the gradients of x and of the weights."""
    d, found = describe(weight.shape, tuple(padding), groups, x.dtype, tile), []
    key = kind(x), kind(weight), kind(dy), tuple(padding), groups, tile, threads()
    if not (shortcut := _backward_shortcuts.get(key)):
        check_input(d, x)
        _check_type(x, weight)
        shape = (len(x), len(weight), *d.output_size(*x.shape[2:]))
        if dy.shape != shape or dy.dtype is not x.dtype:
            raise ValueError(
                f"the gradient is {dy.dtype} of shape {tuple(dy.shape)}; expected {x.dtype} of shape {shape}"
            )
    if needed[0] and shortcut:
        found.append(shortcut(dy, weight.data_ptr()))
    elif needed[0]:
        weights, last = to_array(weight), _gives_channels_last(x, weight)
        kept = is_view(weights, weight) and key
        found.append(
            convolve_and_keep(_backward_shortcuts, kept, d, dy, weights, Epilogue(), last, backward=True)
        )
    if needed[1]:
        last, dtype = is_channels_last(weight), np.dtype(TYPES[weight.dtype])
        found.append(to_tensor(weight_gradient(d, to_array(x), to_array(dy), last, threads(), dtype)))
    return found


def _keep(ctx: Any, inputs: Sequence[Any], output: Any = None) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.options = inputs[3:]


def _differentiate(ctx: Any, dy: Tensor, on_kernels: Any) -> tuple[Tensor | None, ...]:
    needed, (padding, groups, _) = ctx.needs_input_grad[:2], ctx.options
    if needs_slow_backward([dy]) if on_kernels is backward else torch.is_grad_enabled():
        found = differentiate_slowly(
            lambda x, weight: [
                functional.conv2d(functional.pad(x, padding), weight.to(x.dtype), groups=groups)
            ],
            ctx.saved_tensors,
            [dy],
            needed,
        )
    else:
        computed = iter(on_kernels(*ctx.saved_tensors, dy, *ctx.options, list(needed)))
        found = [next(computed) if is_needed else None for is_needed in needed]
    return *found, dy.sum((0, 2, 3)) if ctx.needs_input_grad[2] else None, None, None, None


class Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        _keep(ctx, inputs)
        return forward(*inputs)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return _differentiate(ctx, dy, backward)


conv2d = torch.library.custom_op("recurra::conv2d", forward, mutates_args=(), device_types="cpu")
conv2d_backward = torch.library.custom_op(
    "recurra::conv2d_backward", backward, mutates_args=(), device_types="cpu"
)
conv2d.register_autograd(lambda ctx, dy: _differentiate(ctx, dy, conv2d_backward), setup_context=_keep)


def _empty(like: Tensor, shape: Sequence[Any], channels_last: bool) -> Tensor:
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=layout)


@conv2d.register_fake
def _(
    x: Tensor, weight: Tensor, bias: Tensor | None, padding: Sequence[int], groups: int, tile: str
) -> Tensor:
    sides = [
        x.shape[axis] + sum(pads) - weight.shape[axis] + 1
        for axis, pads in ((2, padding[2:]), (3, padding[:2]))
    ]
    return _empty(x, (x.shape[0], weight.shape[0], *sides), _gives_channels_last(x, weight))


@conv2d_backward.register_fake
def _(x: Tensor, weight: Tensor, *arguments: Any) -> list[Tensor]:
    both = (
        _empty(x, x.shape, _gives_channels_last(x, weight)),
        _empty(weight, weight.shape, is_channels_last(weight)),
    )
    return [each for each, is_needed in zip(both, arguments[-1], strict=True) if is_needed]
