"""Checking how a convolution's arrays lie, and finding the simplest problem that they pose."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from recurra.cells.graph import Node
from recurra.cpu.conv.geometry import Problem
from recurra.cpu.conv.moves import is_planar
from recurra.cpu.fused import VALUE
from recurra.descriptors.conv import Axis, ConvDescriptor
from recurra.jit.storage import ITEMSIZES
from recurra.runtime.buffers import Layout


class Side(NamedTuple):
    """x or y, and then the operands of the expression on the way from it or to it."""

    layouts: tuple[Layout, ...]
    expression: Node = VALUE.node


def _has_vectors(layout: Layout) -> bool:
    return any(layout.shape[axis] <= 1 or layout.strides[axis] == 1 for axis in (1, -1))


def check_side(
    name: str, d: ConvDescriptor, side: Side, shape: tuple[int, ...], takes_bytes: bool = False
) -> None:
    """Raise unless kernels can read or write it as an array of `shape`."""
    image, *operands = side.layouts
    if image.shape != shape:
        raise ValueError(f"{name} has shape {image.shape}; expected {shape}")
    if not _has_vectors(image) and image.size:
        raise ValueError(f"{name} has strides {image.strides}; expected 1 for its channels or its last side")
    if not (takes_bytes and image.dtype == "uint8"):
        check_type(name, d, image)
    for operand in operands:
        own = operand.shape
        if len(own) != len(shape) or any([n not in (1, whole) for n, whole in zip(own, shape, strict=True)]):
            raise ValueError(f"an operand of {name} has shape {own}; expected one that broadcasts to {shape}")
        check_type(f"an operand of {name}", d, operand)


def check_type(name: str, d: ConvDescriptor, layout: Layout) -> None:
    if layout.dtype not in ITEMSIZES or (layout.dtype == "float64") != (d.dtype == "float64"):
        raise TypeError(f"{name} has type {layout.dtype}; expected {d.dtype}")


def _as_one_side(layout: Layout, whole: tuple[int, ...], with_batch: bool) -> Layout | None:
    """The sides, and perhaps the batch, as one axis, if their strides allow. They broadcast to `whole`."""
    step, count = 0, 1
    for axis in (*range(len(whole) - 1, 1, -1), *(0,) * with_batch):
        stride = layout.strides[axis] * (layout.shape[axis] > 1)
        if whole[axis] > 1:
            step = stride if count == 1 else step
            if stride != step * count:
                return None
            count *= whole[axis]
    shape = 1 if with_batch else layout.shape[0], layout.shape[1], count if step else 1
    flat = Layout(shape, (*layout.strides[:2], step), layout.dtype)
    return flat if _has_vectors(flat) else None


def _without_last_side(layout: Layout, _: tuple[int, ...]) -> Layout | None:
    shorter = Layout(layout.shape[:-1], layout.strides[:-1], layout.dtype)
    return shorter if layout.shape[-1] == 1 and _has_vectors(shorter) else None


def _viewed(sides: Sequence[Side], view: Callable[[Layout, tuple[int, ...]], Layout | None]) -> list[Side]:
    """In the layouts that `view` gives, or none if an array has no such layout."""
    found = []
    for layouts, expression in sides:
        new = tuple([layout for each in layouts if (layout := view(each, layouts[0].shape))])
        if len(new) < len(layouts) or new[0].size != layouts[0].size:
            return []
        found.append(Side(new, expression))
    return found


def flattened(d: ConvDescriptor, sides: Sequence[Side]) -> tuple[ConvDescriptor, Sequence[Side]]:
    """The same convolution with fewer and longer rows, since each row costs something to start."""
    is_pointwise = [axis.taps == axis.stride == 1 and axis.before == axis.after == 0 for axis in d.axes]
    is_flat = len(d.axes) == sides[0].layouts[0].shape[0] == 1
    for with_batch in (True, False) if all(is_pointwise) and not is_flat else ():
        if found := _viewed(sides, functools.partial(_as_one_side, with_batch=with_batch)):
            return dataclasses.replace(d, axes=(Axis(),)), found
    if len(d.axes) > 1 and is_pointwise[-1] and (found := _viewed(sides, _without_last_side)):
        return flattened(dataclasses.replace(d, axes=d.axes[:-1]), found)
    return d, sides


def problem_of(d: ConvDescriptor, x: Side, y: Side, skips_idle_taps: bool = False) -> Problem:
    planar = is_planar(x.layouts[0]), is_planar(y.layouts[0])
    return Problem.of(d, x.layouts[0].shape, planar, skips_idle_taps)
