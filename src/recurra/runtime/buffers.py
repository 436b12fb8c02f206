"""Arrays as operators see them: where one starts, and how its numbers lie."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import ml_dtypes  # noqa: F401  # it teaches NumPy the name "bfloat16"
import numpy as np


class Layout(NamedTuple):
    """An array without its memory. Strides count elements, and are not negative."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str

    @staticmethod
    def dense(shape: Sequence[int], dtype: str, order: Sequence[int] | None = None) -> "Layout":
        """Without gaps. `order` lists the axes from the outermost in memory to the innermost."""
        strides, size = [0] * len(shape), 1
        for axis in reversed(order or range(len(shape))):
            strides[axis] = size
            size *= max(1, shape[axis])
        return Layout(tuple(shape), tuple(strides), dtype)

    @staticmethod
    def channels_last(shape: Sequence[int], dtype: str) -> "Layout":
        """[batch, channels, *sides], with the channels innermost."""
        return Layout.dense(shape, dtype, (0, *range(2, len(shape)), 1))

    @property
    def itemsize(self) -> int:
        return np.dtype(self.dtype).itemsize

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def extent(self) -> int:
        """The elements from the first to the last, gaps included."""
        if not all(self.shape):
            return 0
        return 1 + sum([(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)])

    @property
    def nbytes(self) -> int:
        return self.extent * self.itemsize


class Buffer(NamedTuple):
    """An array in a recording. `address` is a kernel argument, to which a number of bytes can be added."""

    address: int
    layout: Layout
