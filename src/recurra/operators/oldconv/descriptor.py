"""A two-dimensional convolution with stride 1."""

import functools
from dataclasses import dataclass, replace
from typing import Any

from recurra.descriptors import checks

MAX_KERNEL = 31
MAX_PADDING = 1 << 16
TILES = {(3, 3): (4, 2), (5, 5): (2,)}  # by kernel: the sides of Winograd's output tiles


def _sides(padding: Any, kernel: tuple[int, int]) -> tuple[int, int, int, int]:
    if isinstance(padding, str):
        is_same = checks.choice("padding", padding, ("same", "valid")) == "same"
        padding = [((side - 1) // 2 * is_same, side // 2 * is_same) for side in kernel]

    def pair(value: Any) -> Any:
        if isinstance(value, tuple | list) and len(value) != 2:
            raise ValueError(f"padding is {padding!r}; expected a number, (rows, columns) or two pairs")
        return value if isinstance(value, tuple | list) else (value, value)

    top, bottom, left, right = (
        checks.integer("padding", n, 0, MAX_PADDING) for axis in pair(padding) for n in pair(axis)
    )
    return top, bottom, left, right


@dataclass(frozen=True)
class ConvDescriptor:
    """`padding` becomes ((top, bottom), (left, right)). `tile` is "auto", "direct", 2 or 4."""

    inputs: int  # channels in each group
    outputs: int
    kernel: tuple[int, int]
    padding: Any
    groups: int
    dtype: str
    tile: int | str = "auto"
    math_dtype: str | None = None
    allow_tf32: bool = False

    def __post_init__(self) -> None:
        store = functools.partial(object.__setattr__, self)
        checks.integer("the number of input channels", self.inputs * self.groups, 1, checks.MAX_WIDTH)
        checks.integer("the number of output channels", self.outputs * self.groups, 1, checks.MAX_WIDTH)
        for side in self.kernel:
            checks.integer("the kernel's side", side, 1, MAX_KERNEL)
        top, bottom, left, right = _sides(self.padding, self.kernel)
        store("padding", ((top, bottom), (left, right)))
        store("dtype", checks.float_type("dtype", self.dtype))
        store("math_dtype", checks.math_type(self.math_dtype, self.dtype))
        store("allow_tf32", checks.flag("allow_tf32", self.allow_tf32))
        options = ("auto", "direct", *TILES.get(self.kernel, ()))
        if not isinstance(self.tile, int | str) or self.tile not in options:
            raise ValueError(
                f"tile is {self.tile!r}; expected one of {options} for a kernel of {self.kernel}"
            )

    @property
    def sum_type(self) -> str:
        return checks.sum_type(self.dtype)

    @property
    def backward_padding(self) -> list[list[int]]:
        """That of the convolution which takes dy to dx. Where it is negative, it crops."""
        return [[side - 1 - n for n in pads] for side, pads in zip(self.kernel, self.padding, strict=True)]

    def transposed(self) -> "ConvDescriptor":
        """With the input and output channels swapped."""
        return replace(self, inputs=self.outputs, outputs=self.inputs)

    def output_size(self, height: int, width: int) -> tuple[int, int]:
        rows, columns = (
            size + sum(pads) - side + 1
            for size, pads, side in zip((height, width), self.padding, self.kernel, strict=True)
        )
        if min(rows, columns) < 1:
            raise ValueError(
                f"x is {height} by {width}; expected at least the kernel's {self.kernel}, with padding"
            )
        return rows, columns
