"""Where a tensor's numbers lie: in which memory, from where, and with what strides."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from recurra.runtime.sizes import Dim, Shape, example


class Memory:
    """An "input" or "output" by its number, "scratch" by its bytes, or a "constant" array or its symbol."""

    def __init__(self, kind: str, detail: Any) -> None:
        self.kind, self.detail = kind, detail


def ordered_strides(shape: Shape, order: Sequence[int]) -> Shape:
    """Without gaps. `order` lists the axes from the outermost in memory to the innermost."""
    strides: list[Dim] = [0] * len(shape)
    size: Dim = 1
    for axis in reversed(order):
        strides[axis], size = size, size * shape[axis]
    return tuple(strides)


def dense_strides(shape: Shape, inner: int | None = None) -> Shape:
    """Row-major, except that the axis `inner` is the innermost."""
    return ordered_strides(shape, sorted(range(len(shape)), key=lambda axis: axis == inner))


def inner_axis(shape: Shape, strides: Shape) -> int | None:
    """The one along which numbers are nearest each other."""
    axes = [axis for axis, size in enumerate(shape) if example(size) > 1 and example(strides[axis])]
    return min(axes, key=lambda axis: example(strides[axis]), default=None)


def reshaped_strides(shape: Shape, strides: Shape, new: Shape) -> Shape | None:
    """None if the numbers would have to move."""
    if math.prod(shape) == 0:
        return dense_strides(new)
    old = [(size, stride) for size, stride in zip(shape, strides, strict=True) if size != 1]
    found: list[Dim] = []
    left, stride = 1, 1  # of the evenly spaced numbers that the next axes can take
    for size in reversed(new):
        if size != 1:
            if left == 1:
                left, stride = old.pop()
            while left % size != 0:
                outer, outer_stride = old.pop()
                if outer_stride != left * stride:
                    return None
                left *= outer
        found.insert(0, stride)
        left, stride = left // size, stride * size
    return tuple(found)


class View(NamedTuple):
    """The offset and the strides count elements."""

    memory: Memory
    offset: Dim
    shape: Shape
    strides: Shape
    dtype: str

    @staticmethod
    def scratch(shape: Shape, dtype: str, inner: int | None = None) -> View:
        memory = Memory("scratch", math.prod(shape) * np.dtype(dtype).itemsize)
        return View(memory, 0, shape, dense_strides(shape, inner), dtype)

    def permuted(self, axes: Sequence[int | None]) -> View:
        return self._replace(
            shape=tuple(1 if axis is None else self.shape[axis] for axis in axes),
            strides=tuple(1 if axis is None else self.strides[axis] for axis in axes),
        )

    def window(self, axis: int, start: Dim, shape: Shape, step: int = 1) -> View:
        strides = (*self.strides[:axis], self.strides[axis] * step, *self.strides[axis + 1 :])
        return self._replace(offset=self.offset + start * self.strides[axis], shape=shape, strides=strides)

    def broadcast(self, shape: Shape) -> View:
        strides = (0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True))
        return self._replace(shape=shape, strides=tuple(strides))

    def reshaped(self, shape: Shape) -> View | None:
        strides = reshaped_strides(self.shape, self.strides, shape)
        return None if strides is None else self._replace(shape=shape, strides=strides)

    def for_convolution(self) -> View | None:
        """With a stride of 1 for the channels or the last side, if it can be said to have one."""
        if any(stride == 0 and size != 1 for size, stride in zip(self.shape, self.strides, strict=True)):
            return None
        if (self.strides[1] == 1 and self.shape[1] != 1) or (self.strides[-1] == 1 and self.shape[-1] != 1):
            return self
        if self.shape[1] == 1:
            return self._replace(strides=(self.strides[0], 1, *self.strides[2:]))
        return None
