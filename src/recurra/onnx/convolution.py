"""Conv nodes, over images and over sequences."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from recurra.numpy.conv2d import Conv2d
from recurra.onnx import costs
from recurra.onnx.followers import Followers
from recurra.onnx.graph import Graph, Node
from recurra.onnx.shapes import Shapes, sizes
from recurra.onnx.steps import (
    FEWEST_CHANNELS,
    SIDE,
    STEPS,
    TO_FIRST,
    TO_LAST,
    Action,
    Gain,
    Remade,
    Step,
    Values,
)
from recurra.runtime.memory import Array, lease_array

MAX_KERNEL = 31


def _padding(attributes: Mapping[str, Any], kernel: list[int]) -> list[tuple[int, int]]:
    mode = attributes.get("auto_pad", b"NOTSET")
    if mode in (b"SAME_UPPER", b"SAME_LOWER"):
        if set(attributes.get("strides", [1])) != {1}:
            raise ValueError("its padding depends on the size of its input")
        return [((n - 1) // 2, n // 2) if mode == b"SAME_UPPER" else (n // 2, (n - 1) // 2) for n in kernel]
    pads = attributes.get("pads") if mode != b"VALID" else None
    return (
        list(zip(pads[: len(kernel)], pads[len(kernel) :], strict=True)) if pads else [(0, 0)] * len(kernel)
    )


class _Windows(NamedTuple):
    """Over a sequence, a convolution with a stride is one of width 1 over copies of its windows."""

    width: int
    stride: int
    padding: tuple[int, int]

    def __call__(self, x: Array) -> Array:
        """From [batch, length, channels] to [batch, windows, width * channels]."""
        (before, after), (batch, length, channels) = self.padding, x.shape
        if before or after:
            x, inner = lease_array((batch, before + length + after, channels), x.dtype), x
            x[:, :before], x[:, before : before + length], x[:, before + length :] = 0, inner, 0
        views = sliding_window_view(x.reshape(batch, -1), self.width * channels, 1)[
            :, :: self.stride * channels
        ]
        windows = lease_array(views.shape, x.dtype)
        windows[...] = views
        return windows


class Convolution(Step):
    """Sequences go to the kernel as the rows of one image."""

    def __init__(
        self, graph: Graph, node: Node, shapes: Shapes, dtype: np.dtype[Any], claimed: set[Node]
    ) -> None:
        self.nodes, self.dtype, self._graph, attributes = [node], dtype, graph, node.attributes
        found = shapes.get(node.input(1), ())
        self._shape = [size for size in found if isinstance(size, int)]
        if len(self._shape) != len(found) or len(found) not in (3, 4):
            raise ValueError(f"the shape of its weights is {found or 'unknown'}")
        if set(attributes.get("dilations", [1])) != {1}:
            raise ValueError(f"its dilations are {attributes['dilations']}")
        if (source := graph.producer.get(node.input(0))) and source.operator.endswith("DequantizeLinear"):
            raise ValueError("it is quantised")
        kernel, strides = self._shape[2:], attributes.get("strides", [1] * (len(found) - 2))
        self._groups, self._padding = attributes.get("group", 1), _padding(attributes, kernel)
        self._windows = None
        if set(strides) != {1} or max(kernel) > MAX_KERNEL:
            if len(kernel) > 1 or self._groups > 1:
                raise ValueError(f"its strides are {strides}, and its kernel is {kernel}")
            self._windows = _Windows(kernel[0], strides[0], self._padding[0])
        self._then = Followers(graph, node, self._shape, shapes, claimed)
        self.weights = [name for name in node.inputs[1:] if name]
        self._is_constant = graph.constants.issuperset(self.weights)
        names = [node.input(0), self._then.residual, *self.weights * (not self._is_constant)]
        self.reads, self.writes = [name for name in dict.fromkeys(names) if name], [self._then.result]

    def _assumed(self, channels: int) -> list[int]:
        return [1, channels, *([SIDE] * 2 if len(self._shape) == 4 else [STEPS])]

    @property
    def images(self) -> Mapping[str, list[int]]:
        outputs, inputs = self._shape[0], self._shape[1] * self._groups
        found = {name: self._assumed(outputs) for name in (self._then.residual, self._then.result) if name}
        return found | ({self.reads[0]: self._assumed(inputs)} if inputs >= FEWEST_CHANNELS else {})

    def gain(self) -> Gain:
        y, shape, groups, assumed = self.nodes[0].output(0), self._shape, self._groups, self._assumed(0)
        extras, copies = 0 if self._is_constant else costs.remaking(math.prod(shape)), bool(self._windows)

        def gain(shapes: Shapes, threads: int) -> float:
            batch, _, *sides = sizes(shapes.get(y), assumed)
            if len(sides) == 1:
                return costs.sequence_gain(shape, groups, batch, sides[0], copies, threads) - extras
            return costs.image_gain(shape, groups, batch, sides[0], sides[1], threads) - extras

        return gain

    def _maker(self, layout: str) -> Callable[[Mapping[str, Array]], Conv2d]:
        scale, shift, names, has_windows = (
            self._then.scale,
            self._then.shift,
            self.weights,
            bool(self._windows),
        )
        padding = 0 if has_windows else [(0, 0), *self._padding][-2:]
        options = {
            "padding": padding,
            "layout": layout,
            "groups": self._groups,
            "dtype": self.dtype,
            **self._then.activation,
        }

        def make(values: Mapping[str, Array]) -> Conv2d:
            weight, bias = values[names[0]], values[names[1]] if len(names) > 1 else np.zeros(len(scale))
            if has_windows:
                weight = weight.swapaxes(1, 2).reshape(len(weight), -1, 1)
            weight = weight if weight.ndim == 4 else weight[:, :, None]
            return Conv2d(weight * scale[:, None, None, None], bias * scale + shift, **options)

        return make

    def action(self) -> Action:
        names, y_name = [name for name in (self.reads[0], self._then.residual) if name], self._then.result
        rank, windows = len(self._shape), self._windows
        is_result = y_name in self._graph.outputs
        is_last = rank == 3 or not is_result
        make, conv = self._maker("nhwc" if is_last else "nchw"), None
        if self._is_constant:
            conv = make(dict(zip(self.weights, self._graph.values(self.weights), strict=True)))
        remade = Remade(self.weights, make)

        def run(values: Values, _: Any) -> None:
            x, *residual = [
                values[name].transpose(TO_LAST[rank] if is_last else (0, 1, 2, 3)) for name in names
            ]
            y = (conv or remade(values))(windows(x) if windows else x, *residual)
            y = y.transpose(TO_FIRST[rank]) if is_last else y
            values[y_name] = np.ascontiguousarray(y) if is_result else y

        return run
