"""What a convolution of sequences, images or volumes computes."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from recurra.descriptors import checks

MAX_TAPS = 1 << 20  # of the whole kernel
MAX_STEP = 1 << 16  # a dilation, or the product of the strides
MAX_PADDING = 1 << 24
PADDING_MODES = ("zeros", "reflect", "replicate", "circular")
SIDE_NAMES = {1: "length", 2: "height, width", 3: "depth, height, width"}
_TILES = {3: (4, 2), 5: (2,)}  # by taps: the sides of Winograd's output tile that can be asked for


class Axis(NamedTuple):
    """One side of a convolution. A plain one pads its input by `before` and `after`.

    A transposed one crops its output by them. A negative number does the opposite.
    """

    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def reach(self) -> int:
        """The points from the first tap to the last."""
        return (self.taps - 1) * self.dilation + 1

    def output_size(self, size: Any, transposed: bool) -> Any:
        growth = self.before + self.after - self.reach
        return (size - 1) * self.stride - growth if transposed else (size + growth) // self.stride + 1


def _for_each_side(name: str, value: Any, rank: int) -> Sequence[Any]:
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if not isinstance(value, tuple | list):
        return [value] * rank
    if len(value) != rank:
        raise ValueError(f"{name} is {value!r}; expected one value, or one for each of the {rank} side(s)")
    return value


def _integers(name: str, value: Any, rank: int, low: int, high: int) -> list[int]:
    return [checks.integer(name, each, low, high) for each in _for_each_side(name, value, rank)]


def _padded(axes: Sequence[Axis], padding: Any, transposed: bool) -> list[Axis]:
    if isinstance(padding, str):
        if checks.choice("padding", padding, ("same", "valid")) == "valid":
            return list(axes)
        if transposed or any(axis.stride > 1 for axis in axes):
            raise ValueError("padding is 'same'; expected numbers for a strided or transposed convolution")
        return [axis._replace(before=(axis.reach - 1) // 2, after=axis.reach // 2) for axis in axes]
    if len(axes) == 1 and isinstance(padding, tuple | list) and len(padding) == 2:
        padding = [padding]
    sides = _for_each_side("padding", padding, len(axes))
    if any(isinstance(side, tuple | list) and len(side) != 2 for side in sides):
        raise ValueError(f"padding is {padding!r}; expected a number or a (before, after) pair for a side")
    pairs = [_integers("padding", side, 2, 0, MAX_PADDING) for side in sides]
    return [Axis(*axis[:3], *pair) for axis, pair in zip(axes, pairs, strict=True)]


@dataclass(frozen=True)
class ConvDescriptor:
    """`of` makes one from a user's arguments, and checks them."""

    inputs: int  # channels in each group
    outputs: int
    axes: tuple[Axis, ...]
    groups: int
    dtype: str
    transposed: bool = False
    padding_mode: str = "zeros"
    tile: int | str = "auto"
    allow_tf32: bool = False
    is_gradient: bool = False  # its input is the gradient of another convolution's output

    @staticmethod
    def of(
        weight_shape: Sequence[int], dtype: Any, stride: Any = 1, padding: Any = 0, dilation: Any = 1,
        groups: int = 1, transposed: bool = False, output_padding: Any = 0, padding_mode: str = "zeros",
        tile: int | str = "auto", allow_tf32: bool = False,
    ) -> "ConvDescriptor":  # fmt: skip
        """The weight is [outputs, inputs / groups, *taps]. If transposed, the two swap places."""
        if (rank := len(weight_shape) - 2) not in SIDE_NAMES:
            raise ValueError(f"weight has shape {tuple(weight_shape)}; expected 3, 4 or 5 axes")
        names = ("input", "output") if transposed else ("output", "input")
        groups = checks.integer("groups", groups, 1, checks.MAX_WIDTH)
        for name, count in zip(names, (weight_shape[0], weight_shape[1] * groups), strict=True):
            checks.integer(f"the number of {name} channels", count, 1, checks.MAX_WIDTH)
        if weight_shape[0] % groups:
            raise ValueError(
                f"groups is {groups}; expected a divisor of the {weight_shape[0]} {names[0]} channels"
            )
        taps = _integers("the kernel's side", tuple(weight_shape[2:]), rank, 1, MAX_TAPS)
        strides = _integers("stride", stride, rank, 1, MAX_STEP)
        checks.integer("the number of taps", math.prod(taps), 1, MAX_TAPS)
        checks.integer("the product of the strides", math.prod(strides), 1, MAX_STEP)
        dilations = _integers("dilation", dilation, rank, 1, MAX_STEP)
        axes = _padded([*map(Axis, taps, strides, dilations)], padding, transposed)
        for index, extra in enumerate(_integers("output_padding", output_padding, rank, 0, MAX_STEP)):
            if extra >= (max(strides[index], dilations[index]) if transposed else 1):
                raise ValueError(
                    f"output_padding is {output_padding!r}; expected less than the stride or the dilation"
                )
            axes[index] = axes[index]._replace(after=axes[index].after - extra)
        checks.choice("padding_mode", padding_mode, PADDING_MODES[:1] if transposed else PADDING_MODES)
        is_regular = len(set(taps)) == 1 and max(strides) == 1
        options = ("auto", "direct", *(_TILES.get(taps[0], ()) if is_regular else ()))
        if not isinstance(tile, int | str) or tile not in options:
            raise ValueError(f"tile is {tile!r}; expected one of {options} for a kernel of {tuple(taps)}")
        first, second = int(weight_shape[0]) // groups, int(weight_shape[1])
        inputs, outputs = (first, second) if transposed else (second, first)
        return ConvDescriptor(
            inputs, outputs, tuple(axes), groups, checks.float_type("dtype", dtype), transposed,
            padding_mode, tile, checks.flag("allow_tf32", allow_tf32),
        )  # fmt: skip

    @property
    def sum_type(self) -> str:
        return checks.sum_type(self.dtype)

    @property
    def kernel(self) -> tuple[int, ...]:
        return tuple([axis.taps for axis in self.axes])

    @property
    def padding(self) -> tuple[tuple[int, int], ...]:
        return tuple([(axis.before, axis.after) for axis in self.axes])

    @property
    def weight_shape(self) -> tuple[int, ...]:
        first, second = (self.inputs, self.outputs) if self.transposed else (self.outputs, self.inputs)
        return (self.groups * first, second, *self.kernel)

    def smallest_sides(self) -> list[int]:
        """Of an x that gives an output, and that can fill its padding."""
        sides = []
        for axis in self.axes:
            pad, left_over = max(axis.before, axis.after), axis.reach - axis.before - axis.after
            to_fill = {"zeros": 0, "reflect": pad + 1, "circular": pad}.get(self.padding_mode, 1)
            sides.append(
                max(1, to_fill, 1 - (left_over - 1) // axis.stride if self.transposed else left_over)
            )
        return sides

    def output_shape(self, x_shape: Sequence[int]) -> tuple[int, ...]:
        """From [batch, channels, *sides]. A shape that does not fit the convolution is a ValueError."""
        channels, sides = self.groups * self.inputs, x_shape[2:]
        if len(sides) != len(self.axes) or x_shape[1] != channels:
            names = SIDE_NAMES[len(self.axes)]
            raise ValueError(f"x has shape {tuple(x_shape)}; expected (batch, {channels}, {names})")
        if any(map(operator.lt, sides, smallest := self.smallest_sides())):
            found, least = (" by ".join(map(str, each)) for each in (sides, smallest))
            raise ValueError(
                f"x is {found}{' long' * (len(sides) == 1)}; expected at least {least}, "
                f"for a kernel of {self.kernel} with this dilation and padding"
            )
        sizes = [axis.output_size(size, self.transposed) for axis, size in zip(self.axes, sides, strict=True)]
        return (x_shape[0], self.groups * self.outputs, *sizes)

    def adjoint(self, x_shape: Sequence[int]) -> "ConvDescriptor":
        """The convolution that takes the output's gradient to x's, with the same weight array."""
        if self.padding_mode != "zeros":
            raise ValueError(f"padding_mode is {self.padding_mode!r}; expected 'zeros' for an adjoint")
        axes = self.axes
        if not self.transposed:  # a stride may leave the last points of x unread
            axes = tuple(
                axis._replace(after=axis.after + axis.output_size(y_size, True) - x_size)
                for axis, x_size, y_size in zip(
                    axes, x_shape[2:], self.output_shape(x_shape)[2:], strict=True
                )
            )
        return replace(
            self, inputs=self.outputs, outputs=self.inputs, axes=axes, transposed=not self.transposed,
            is_gradient=True,
        )  # fmt: skip
