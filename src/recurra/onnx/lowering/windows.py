"""Pooling and resizing."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from recurra import graph
from recurra.graph import Dim, Tensor, Unsupported
from recurra.graph.moves import checked_axis
from recurra.onnx.lowering.calls import Call, Lowering


def geometry(call: Call, count: int) -> tuple[list[int], list[int]]:
    """The strides and the dilations of `count` sides."""
    return call.attribute("strides") or [1] * count, call.attribute("dilations") or [1] * count


def padding(call: Call, totals: Sequence[Dim]) -> list[tuple[Dim, Dim]]:
    """(before, after) for each side. `totals` are what automatic padding shares out."""
    count, pads = len(totals), call.attribute("pads")
    mode = call.expect("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    if mode == "NOTSET" and pads:
        return list(zip(pads[:count], pads[count:], strict=True))
    if any(pads or ()):
        raise Unsupported("it has both pads and auto_pad")
    if mode in ("NOTSET", "VALID"):
        return [(0, 0)] * count
    if any(total < 0 for total in totals):
        raise Unsupported("its automatic padding is negative")
    return [(total // 2, total - total // 2)[:: 1 if mode == "SAME_UPPER" else -1] for total in totals]


def window_padding(call: Call, sides: Sequence[int]) -> list[tuple[Dim, Dim]]:
    """For a convolution or a pooling with a window of these sides."""
    is_same = call.attribute("auto_pad", "").startswith("SAME")
    sizes = call.shape(0)[2:]
    if is_same and max(geometry(call, len(sides))[1]) > 1:
        raise Unsupported("it has both dilation and auto_pad")
    totals = [
        side - 1 - (size - 1) % stride if is_same and stride > 1 else side - 1
        for size, side, stride in zip(sizes, sides, geometry(call, len(sides))[0], strict=True)
    ]
    return padding(call, totals)


def _pool(kind: str) -> Lowering:
    def lower(call: Call) -> Tensor:
        call.attribute("storage_order")  # it concerns only the indices
        sides, ceil_mode = call.attribute("kernel_shape"), bool(call.attribute("ceil_mode"))
        strides, dilations = geometry(call, len(sides))
        counts_padding = bool(call.attribute("count_include_pad"))
        if ceil_mode and (counts_padding or call.attribute("auto_pad", "NOTSET") != "NOTSET"):
            raise Unsupported("ceil_mode comes with padding that versions of ONNX Runtime count differently")
        pads = window_padding(call, sides)
        return graph.pool(call.tensor(0), kind, sides, strides, pads, dilations, ceil_mode, counts_padding)

    return lower


def _scaled(size: int, scale: float) -> int:
    return int(np.float32(size) * np.float32(scale))


def _new_sizes(call: Call, x: Tensor, scales: Any, sizes: Any) -> dict[int, tuple[Dim, Any]]:
    axes = [checked_axis(axis, x.rank) for axis in call.attribute("axes") or range(x.rank)]
    if sizes:
        return {axis: (size, None) for axis, size in zip(axes, sizes, strict=True) if size != x.shape[axis]}
    changed = {
        axis: (graph.derive(_scaled, x.shape[axis], scale), scale)
        for axis, scale in zip(axes, scales, strict=True)
        if graph.reveal(graph.derive(float.__ne__, scale, 1.0))
    }
    if any(size == x.shape[axis] for axis, (size, _) in changed.items()):
        raise Unsupported("a scale is too near 1 to change its axis")
    return changed


def _resize(call: Call) -> Tensor:
    x, is_linear = call.tensor(0), call.expect("mode", "nearest", "linear") == "linear"
    if call.node.operator == "Upsample" or call.opset < 11:
        sizes, rounding = _new_sizes(call, x, call.numbers(1, "scales"), None), "floor"
        coordinates = "asymmetric"
        if not is_linear and any(size < x.shape[axis] for axis, (size, _) in sizes.items()):
            raise Unsupported("it shrinks by the rules of opset 10")
    else:
        call.attribute("cubic_coeff_a"), call.attribute("extrapolation_value")  # for modes that we lack
        call.expect("antialias", 0), call.expect("exclude_outside", 0)
        call.expect("keep_aspect_ratio_policy", "stretch")
        sizes = _new_sizes(call, x, call.numbers(2), call.numbers(3))
        coordinates = call.attribute("coordinate_transformation_mode", "half_pixel")
        rounding = call.attribute("nearest_mode", "round_prefer_floor")
    return graph.resize(x, sizes, coordinates, None if is_linear else rounding)


OPERATORS: dict[str, Lowering] = {
    "MaxPool": _pool("max"),
    "AveragePool": _pool("mean"),
    "Resize": _resize,
    "Upsample": _resize,
}
