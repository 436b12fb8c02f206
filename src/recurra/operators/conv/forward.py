"""Records a convolution. Every front end comes through here, for outputs and for the inputs' gradient."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

from recurra.cpu.conv import plan
from recurra.cpu.conv.algorithm import Setting
from recurra.cpu.conv.geometry import Channels, Problem
from recurra.cpu.conv.moves import Image, is_planar
from recurra.cpu.conv.patches import walk
from recurra.cpu.conv.weights import Weights, panel_move
from recurra.cpu.conv.winograd.algorithm import Winograd
from recurra.cpu.fused import NOTHING, Fused
from recurra.descriptors.conv import Axis, ConvDescriptor
from recurra.jit.storage import ITEMSIZES
from recurra.operators.conv.weights import PackedWeights
from recurra.runtime.buffers import Buffer, Layout
from recurra.runtime.machine import cache_bytes
from recurra.runtime.recording import Recording


def _has_vectors(layout: Layout) -> bool:
    return any(layout.shape[axis] <= 1 or layout.strides[axis] == 1 for axis in (1, -1))


def check_image(name: str, d: ConvDescriptor, layout: Layout, shape: Sequence[int]) -> None:
    """Raise a ValueError unless kernels can read or write it as an array of `shape`."""
    if layout.shape != tuple(shape):
        raise ValueError(f"{name} has shape {layout.shape}; expected {tuple(shape)}")
    if layout.size and not _has_vectors(layout):
        raise ValueError(f"{name} has strides {layout.strides}; expected 1 for its channels or its last side")
    check_type(name, d, layout)


def check_type(name: str, d: ConvDescriptor, layout: Layout) -> None:
    if layout.dtype not in ITEMSIZES or (layout.dtype == "float64") != (d.dtype == "float64"):
        raise TypeError(f"{name} has type {layout.dtype}; expected {d.dtype}")


def _check_operands(d: ConvDescriptor, fused: Fused, shape: tuple[int, ...]) -> None:
    for operand in fused.operands:
        own = operand.layout.shape
        if len(own) != len(shape) or any(
            size not in (1, whole) for size, whole in zip(own, shape, strict=True)
        ):
            raise ValueError(f"an operand has shape {own}; expected one that broadcasts to {shape}")
        check_type("an operand", d, operand.layout)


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


def _viewed(images: Sequence[Image], view: Callable[[Layout, tuple[int, ...]], Layout | None]) -> list[Image]:
    """The images and their operands in the layouts that `view` gives, or none if one has no such layout."""
    found = []
    for image in images:
        buffers, whole = (image.buffer, *image.fused.operands), image.buffer.layout
        new = [Buffer(each.address, layout) for each in buffers if (layout := view(each.layout, whole.shape))]
        if len(new) < len(buffers) or new[0].layout.size != whole.size:
            return []
        found.append(Image(new[0], Fused(image.fused.node, tuple(new[1:])), image.padding_mode))
    return found


def flattened(d: ConvDescriptor, images: Sequence[Image]) -> tuple[ConvDescriptor, Sequence[Image]]:
    """The same convolution with fewer and longer rows, since each row costs something to start."""
    is_pointwise = [axis._replace(dilation=1) == Axis() for axis in d.axes]
    for with_batch in (True, False) if all(is_pointwise) else ():
        if found := _viewed(images, functools.partial(_as_one_side, with_batch=with_batch)):
            return dataclasses.replace(d, axes=(Axis(),)), found
    if len(d.axes) > 1 and is_pointwise[-1] and (found := _viewed(images, _without_last_side)):
        return flattened(dataclasses.replace(d, axes=d.axes[:-1]), found)
    return d, images


def _check(
    d: ConvDescriptor, x: Buffer, y: Buffer, weights: Buffer | PackedWeights, before: Fused, after: Fused
) -> None:
    as_floats = x.layout._replace(dtype=d.dtype) if x.layout.dtype == "uint8" else x.layout
    check_image("y", d, y.layout, d.output_shape(x.layout.shape))
    check_image("x", d, as_floats, x.layout.shape)
    _check_operands(d, before, x.layout.shape)
    _check_operands(d, after, y.layout.shape)
    if isinstance(weights, Buffer):
        if weights.layout.shape != d.weight_shape:
            raise ValueError(f"weight has shape {weights.layout.shape}; expected {d.weight_shape}")
        check_type("weight", d, weights.layout)
    elif weights.channels != Channels.of(d) or weights.descriptor.transposed != d.transposed:
        raise ValueError(f"the weights were packed for {weights.descriptor}; expected them for {d}")


def problem_of(d: ConvDescriptor, x: Image, y: Image, skips_idle_taps: bool = False) -> Problem:
    planar = is_planar(x.buffer.layout), is_planar(y.buffer.layout)
    return Problem.of(d, x.buffer.layout.shape, planar, skips_idle_taps and not isinstance(d.tile, int))


def convolve(
    recording: Recording, d: ConvDescriptor, x: Buffer, y: Buffer, weights: Buffer | PackedWeights,
    before: Fused = NOTHING, after: Fused = NOTHING, plan_for: Sequence[int] | None = None,
) -> None:  # fmt: skip
    """Record  y = after(the convolution of before(x)).  Padding applies to what `before` gives.

    x and y are [batch, channels, *sides], with unit stride along the channels or the last side. x may be
    uint8. y overlaps nothing that is read. Weights in a `Buffer` are read as they lie at each run.
    The algorithm is the best for an x of shape `plan_for`, if that is given.
    """
    _check(d, x, y, weights, before, after)
    if not y.layout.size:
        return
    flat, (source, result) = flattened(d, [Image(x, before, d.padding_mode), Image(y, after, None)])
    problem = usual = problem_of(flat, source, result, skips_idle_taps=True)
    if plan_for and tuple(plan_for) != x.layout.shape:
        shape = plan_for[: 2 + len(flat.axes)]
        if flat.axes == (Axis(),):
            shape = 1, plan_for[1], math.prod(plan_for) // plan_for[1]
        usual = Problem.of(flat, shape, (problem.x_is_planar, problem.y_is_planar))
    is_live = isinstance(weights, Buffer)
    setting = Setting(
        plan.usual_cache(), is_live, saves_memory=isinstance(weights, PackedWeights) and weights.is_in_model
    )
    algorithm = plan.choose(flat, usual, setting, () if isinstance(weights, Buffer) else weights.integers(d))
    if usual is not problem and isinstance(algorithm, Winograd):
        problem = problem_of(flat, source, result)
    if isinstance(weights, Buffer):
        found = Weights(pack=panel_move(d, problem.channels, weights))
    else:
        found = weights.for_algorithm(algorithm, problem)
        recording.kept.append(weights)
    blockings = plan.blockings(algorithm, problem, setting._replace(cache=cache_bytes()), recording.threads)
    name = f"{d.weight_shape} on {x.layout.shape}: {algorithm}"
    blocking = recording.choose(f"{name} {d.axes} {problem[3:]} {setting.is_live}", blockings)
    routine = algorithm.forward(recording, problem, blocking, source, result, found)
    walk(recording, problem, algorithm.tile, blocking, routine)
    recording.notes.append(f"{name}, {blocking}")


def compile_all(
    d: ConvDescriptor, x: Buffer, y: Buffer, weights: PackedWeights, before: Fused, after: Fused
) -> None:
    """Compile the kernels of every algorithm that `convolve` could choose for arrays that lie like these."""
    flat, (source, result) = flattened(d, [Image(x, before, d.padding_mode), Image(y, after, None)])
    problem, recording = problem_of(flat, source, result), Recording(1)
    for algorithm in plan.algorithms(flat, problem, weights.integers(d)):
        blocking = plan.blockings(algorithm, problem, Setting(plan.usual_cache()), 1)[0]
        is_integer = isinstance(algorithm, Winograd) and algorithm.scheme.dot.is_integer
        routine = algorithm.forward(recording, problem, blocking, source, result, Weights(slabs=is_integer))
        walk(recording, problem, algorithm.tile, blocking, routine)


def cycles(
    d: ConvDescriptor, x_shape: Sequence[int], channels_last: bool = True, is_live: bool = False
) -> float:
    """The planner's estimate for one thread, in the processor's cycles."""
    if not math.prod(d.output_shape(x_shape)):
        return 0
    problem = Problem.of(d, x_shape, (not channels_last,) * 2, skips_idle_taps=d.tile in ("auto", "direct"))
    setting = Setting(plan.usual_cache(), is_live)
    return plan.cycles(plan.choose(d, problem, setting), problem, setting)
