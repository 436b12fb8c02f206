"""Pooling and resizing, as tables of the inputs that each result takes along an axis."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from recurra.graph.moves import resample
from recurra.graph.tensors import Tensor, Unsupported
from recurra.operators.small import Taps
from recurra.runtime.sizes import Dim, derive

COORDINATES = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")
ROUNDINGS: dict[str, Callable[..., Any]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda places: np.ceil(places - np.float32(0.5)),
    "round_prefer_ceil": lambda places: np.floor(places + np.float32(0.5)),
}


def _pool_taps(
    size: int,
    count: int,
    side: int,
    stride: int,
    dilation: int,
    before: int,
    after: int,
    counts_padding: bool,
) -> Taps:
    places = np.arange(count)[:, None] * stride - before + np.arange(side) * dilation
    is_inside = (places >= 0) & (places < size)
    if not is_inside.any(1).all():
        raise Unsupported("a window lies wholly in the padding")
    counted = places < size + after if counts_padding else is_inside
    first_inside = np.take_along_axis(places, is_inside.argmax(1)[:, None], 1)
    return Taps(np.where(is_inside, places, first_inside), is_inside / counted.sum(1, keepdims=True))


def pool(
    x: Tensor,
    kind: str,
    sides: Sequence[int],
    strides: Sequence[int],
    pads: Sequence[tuple[Dim, Dim]],
    dilations: Sequence[int],
    ceil_mode: bool = False,
    counts_padding: bool = False,
) -> Tensor:
    """The "max" or "mean" of windows over the last axes, with one entry of each sequence for each."""
    tables = {}
    for axis, (side, stride, (before, after), dilation) in enumerate(
        zip(sides, strides, pads, dilations, strict=True), x.rank - len(sides)
    ):
        size = x.shape[axis]
        room = size + before + after - (side - 1) * dilation - 1
        if axis < 0 or min(side, stride, dilation) < 1 or before < 0 or after < 0 or room < 0:
            raise Unsupported(f"a window of {side} does not fit axis {axis} of shape {x.shape}")
        count = room // stride + 1
        if ceil_mode:  # the last window must start before the padding at the end
            count = derive(min, (room + stride - 1) // stride, (size + before - 1) // stride) + 1
        if side > 1 or stride > 1 or count != size:
            taps = derive(_pool_taps, size, count, side, stride, dilation, before, after, counts_padding)
            tables[axis] = (count, taps)
    return resample(x, "sum" if kind == "mean" else kind, tables)


def _adaptive_taps(size: int, count: int) -> Taps:
    starts, ends = np.arange(count) * size // count, -(np.arange(1, count + 1) * -size // count)
    places = starts[:, None] + np.arange((ends - starts).max())
    return Taps(np.minimum(places, ends[:, None] - 1), (places < ends[:, None]) / (ends - starts)[:, None])


def adaptive_pool(x: Tensor, kind: str, sizes: Sequence[Dim]) -> Tensor:
    """The "max" or "mean" of the windows that give the last axes these sizes."""
    tables = {
        axis: (count, derive(_adaptive_taps, x.shape[axis], count))
        for axis, count in enumerate(sizes, x.rank - len(sizes))
    }
    return resample(x, "sum" if kind == "mean" else kind, tables)


def _resize_taps(size: int, count: int, scale: Any, coordinates: str, rounding: str | None) -> Taps:
    """Places are float32, as in ONNX Runtime and PyTorch: on a long axis, their rounding shows."""
    results, half = np.arange(count, dtype=np.float32), np.float32(0.5)
    scale = np.float32(count) / np.float32(size) if scale is None else np.float32(scale)
    if coordinates == "align_corners":
        places = results * np.float32(size - 1) / np.float32(max(count - 1, 1))
    elif coordinates == "asymmetric":
        places = results / scale
    else:
        places = ((results + half) / scale - half) * (count > 1 or coordinates == "half_pixel")
    if rounding:
        return Taps(ROUNDINGS[rounding](places).astype(np.int64).clip(0, size - 1)[:, None])
    places = places.clip(0, size - 1)
    below = places.astype(np.int64)
    return Taps(
        np.stack([below, np.minimum(below + 1, size - 1)], 1),
        np.stack([1 - (places - below), places - below], 1),
    )


def resize(
    x: Tensor, sizes: dict[int, tuple[Dim, Any]], coordinates: str, rounding: str | None = None
) -> Tensor:
    """Linear interpolation, or with one of `ROUNDINGS` the nearest number.

    `sizes` give axes their new size and their scale, or None for the ratio of the sizes. `coordinates`
    is one of `COORDINATES`, which are named as in ONNX.
    """
    if coordinates not in COORDINATES or (rounding and rounding not in ROUNDINGS):
        raise Unsupported(f"resizing is by {coordinates!r} and {rounding!r}")
    if any(x.shape[axis] == 0 or count < 1 for axis, (count, _) in sizes.items()):
        raise Unsupported("an empty axis is resized")
    tables = {
        axis: (count, derive(_resize_taps, x.shape[axis], count, scale, coordinates, rounding))
        for axis, (count, scale) in sizes.items()
    }
    return resample(x, "copy" if rounding else "sum", tables)
