"""One convolution of tensors: its options, and the prepared calls that compute it and its gradients."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.nn import functional

from recurra.cells.expression import number
from recurra.cpu.fused import NOTHING, VALUE, Fused, operand
from recurra.descriptors.conv import ConvDescriptor
from recurra.operators.conv.forward import convolve
from recurra.operators.conv.gradient import WeightGradient
from recurra.operators.conv.weights import PackedWeights
from recurra.runtime import tuning
from recurra.runtime.buffers import Layout
from recurra.runtime.call import PreparedCall
from recurra.runtime.recording import Recording
from recurra.torch.base import threads
from recurra.torch.tensors import addresses, allocator, layout_of


class Options(NamedTuple):
    """As torch.nn has them. In any mode but "zeros", `padding` is what `functional.pad` takes."""

    stride: Any
    padding: Any
    dilation: Any
    groups: int
    output_padding: Any = None  # of a transposed convolution, and only of one
    padding_mode: str = "zeros"
    tile: str = "auto"

    @staticmethod
    def of(fields: Iterable[Any]) -> "Options":
        """With tuples in place of lists, so that it can be hashed."""
        return Options._make(tuple(each) if isinstance(each, list) else each for each in fields)

    def describe(self, weight_shape: tuple[int, ...], dtype: str, allow_tf32: bool = False) -> ConvDescriptor:
        stride, padding, dilation, extra = (
            each[0] if isinstance(each, tuple | list) and len(each) == 1 else each
            for each in (self.stride, self.padding, self.dilation, self.output_padding)
        )
        if self.padding_mode != "zeros":
            padding = tuple(zip(padding[-2::-2], padding[::-2], strict=True))
        elif isinstance(padding, tuple | list) and len(padding) != len(weight_shape) - 2:
            raise ValueError(f"padding is {padding}; expected one number for each side")
        return ConvDescriptor.of(
            weight_shape, dtype, stride, padding, dilation, self.groups, extra is not None, extra or 0,
            self.padding_mode.replace("constant", "zeros"),
            int(self.tile) if self.tile.isdecimal() else self.tile, allow_tf32,
        )  # fmt: skip

    def pad_first(self, x: Tensor) -> tuple[Tensor, "Options"]:
        """The same convolution, with any padding but zeros done by PyTorch, which can differentiate it."""
        if self.padding_mode == "zeros":
            return x, self
        unpadded = Options(self.stride, 0, self.dilation, self.groups, None, "zeros", self.tile)
        return functional.pad(x, self.padding, self.padding_mode), unpadded

    def on_pytorch(self, x: Tensor, weight: Tensor, bias: Tensor | None, rank: int) -> Tensor:
        x, (stride, padding, dilation, groups, extra, *_) = self.pad_first(x)
        if extra is None:
            return getattr(functional, f"conv{rank}d")(x, weight, bias, stride, padding, dilation, groups)
        transposed = getattr(functional, f"conv_transpose{rank}d")
        return transposed(x, weight, bias, stride, padding, extra, groups, dilation)


def pytorchs_choice(d: ConvDescriptor, x: Layout, weight: Layout) -> tuple[str, bool]:
    """The name of the kernel that PyTorch would run, and whether its result would have the channels last."""
    x, private = Layout.dense(x.shape, x.dtype) if d.padding_mode == "circular" else x, cast(Any, torch._C)
    pair = [
        torch.empty_strided(*each[:2], dtype=getattr(torch, d.dtype), device="cpu") for each in (x, weight)
    ]
    _, strides, dilations, before, after = zip(*d.axes, strict=True)
    padding = [max(0, each) for each in map(min if d.transposed else max, before, after)]
    geometry = strides, padding, dilations, d.transposed, [0] * len(d.axes), d.groups
    kernel = private._select_conv_backend(*pair, None, *geometry)
    layout = private._conv_determine_backend_memory_format(*pair, kernel)
    return kernel.name, len(d.axes) > 1 and layout is not torch.contiguous_format


def _is_readable(x: Layout) -> bool:
    return 1 in (x.strides[1], x.strides[-1]) and all(x.strides)


def _is_dense(weight: Layout) -> bool:
    usual = Layout.dense(weight.shape, ""), Layout.channels_last(weight.shape, "")
    long_axes = [axis for axis, size in enumerate(weight.shape) if size > 1]
    return any(all(weight.strides[axis] == each.strides[axis] for axis in long_axes) for each in usual)


class Convolution:
    """All of a call that the layouts decide. It raises ValueError if they do not fit the descriptor."""

    def __init__(
        self, d: ConvDescriptor, x: Layout, weight: Layout, bias: Layout | None, threads: int,
        channels_last: bool | None = None,
    ) -> None:  # fmt: skip
        shape = d.output_shape(x.shape)
        if not x.size:
            raise ValueError("the input is empty")
        if bias and bias.shape != shape[1:2]:
            raise ValueError(f"bias has shape {bias.shape}; expected {shape[1:2]}")
        for each in filter(None, (weight, bias)):  # under autocast, float32 weights meet a narrow input
            if each.dtype not in (d.dtype, d.sum_type):
                raise ValueError(f"the weights have type {each.dtype}; expected the input's, {d.dtype}")
        self.channels_last = pytorchs_choice(d, x, weight)[1] if channels_last is None else channels_last
        dense = Layout.channels_last if self.channels_last else Layout.dense
        self.d, self.bias, self.threads, self.copies_weight = d, bias, threads, not _is_dense(weight)
        self.weight = Layout.dense(weight.shape, weight.dtype) if self.copies_weight else weight
        self.x, self.y = x if _is_readable(x) else dense(x.shape, d.dtype), dense(shape, d.dtype)
        self.new_output, self.copies_x = allocator(self.y), self.x is not x

    def readable(self, x: Tensor) -> Tensor:
        return allocator(self.x)().copy_(x) if self.copies_x else x

    def emit(self, recording: Recording, packed: PackedWeights | None = None) -> None:
        """The slots are x, y, any bias and, unless it is packed, the weight."""
        x, y, after = recording.input("x", self.x), recording.output("y", self.y), NOTHING
        if self.bias:
            ones = (1,) * len(self.d.axes)
            along_channels = Layout(
                (1, *self.bias.shape, *ones), (1, *self.bias.strides, *ones), self.bias.dtype
            )
            after = Fused(number(VALUE + operand(0)).node, (recording.input("bias", along_channels),))
        convolve(recording, self.d, x, y, packed or recording.input("weight", self.weight), after=after)

    @functools.cached_property
    def _live(self) -> PreparedCall:
        return tuning.prepare(self.emit, self.threads)

    def run(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """With the weights as they lie."""
        if self.copies_x or self.copies_weight:
            x, weight = self.readable(x), weight.contiguous() if self.copies_weight else weight
        y = self.new_output()
        self._live.run(*(addresses(x, y, weight) if bias is None else addresses(x, y, bias, weight)))
        return y


_convolution = functools.lru_cache(1024)(Convolution)
_describe = functools.lru_cache(1024)(Options.describe)


def prepared(options: Options, x: Tensor, weight: Tensor, bias: Any, allow_tf32: bool = False) -> Convolution:
    given, weights = layout_of(x), layout_of(weight)
    d = _describe(options, weights.shape, given.dtype, allow_tf32)
    return _convolution(d, given, weights, None if bias is None else layout_of(bias), threads())


@functools.lru_cache(1024)
def _input_gradient(forward: Convolution, dy: Layout, weight: Layout) -> Convolution:
    adjoint = forward.d.adjoint(forward.x.shape)
    return Convolution(adjoint, dy, weight, None, forward.threads, forward.channels_last)


@functools.lru_cache(1024)
def _weight_gradient(forward: Convolution, dy: Layout) -> tuple[WeightGradient, Callable[[], Tensor]]:
    return WeightGradient(forward.d, forward.x, dy, forward.weight, forward.threads), allocator(
        forward.weight
    )


def gradients(options: Options, x: Tensor, weight: Tensor, dy: Tensor, needed: list[bool]) -> list[Tensor]:
    """The `needed` ones of the gradients of x and of the weight."""
    forward, given = prepared(options, x, weight, None), layout_of(dy)
    if (given.shape, given.dtype) != (forward.y.shape, forward.y.dtype):
        raise ValueError(f"the gradient is {given.dtype} of shape {given.shape}; expected the output's")
    if dy.is_neg() or not _is_readable(given):
        dy, given = forward.new_output().copy_(dy), forward.y
    found = [_input_gradient(forward, given, layout_of(weight)).run(dy, weight, None)] if needed[0] else []
    if needed[1]:
        (gradient, new_weight), x = _weight_gradient(forward, given), forward.readable(x)
        found.append(new_weight())
        gradient.run(*addresses(x, dy, found[-1]))
    return found
