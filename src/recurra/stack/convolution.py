"""Runs a convolution on validated arrays. Every front end comes through here.

Images are [batch, channels, height, width] views of memory that is contiguous in that order, or with
the channels last.
"""

import dataclasses
import functools
import itertools
import logging
from typing import NamedTuple

import numpy as np

from recurra.cpu.conv import plan, record
from recurra.cpu.conv.outputs import Extras
from recurra.cpu.conv.panels import Order
from recurra.cpu.conv.plan import Plan, Problem
from recurra.cpu.conv.record import Source
from recurra.descriptors.conv import ConvDescriptor
from recurra.runtime.job import Job, Recording
from recurra.runtime.memory import Array, Block
from recurra.runtime.openmp import default_team

log = logging.getLogger("recurra")

# A tile is done again directly if some output's inputs have less than this share of the tile's energy.
# Gradients vary more from pixel to pixel than activations do, and only their norm matters.
_EVENNESS = {False: 2.0**-10, True: 2.0**-16}
_EXPOSURE = 64  # times the squared norm of the weights' gradient; unrelated random data gives 4 to 9


def empty_images(shape: tuple[int, ...], dtype: np.dtype[np.generic], channels_last: bool) -> Array:
    if channels_last:
        return np.empty((shape[0], *shape[2:], shape[1]), dtype).transpose(0, 3, 1, 2)
    return np.empty(shape, dtype)


def laid_out(images: Array, channels_last: bool) -> Array:
    if channels_last:
        return np.ascontiguousarray(images.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)
    return np.ascontiguousarray(images)


def _dense(images: Array, prefer_last: bool) -> tuple[Array, bool]:
    """The array in whichever layout it has or, failing that, in the preferred one."""
    is_dense = {False: images.flags.c_contiguous, True: images.transpose(0, 2, 3, 1).flags.c_contiguous}
    channels_last = prefer_last if is_dense[prefer_last] or not is_dense[not prefer_last] else not prefer_last
    return images if is_dense[channels_last] else laid_out(images, channels_last), channels_last


class Epilogue(NamedTuple):
    """What follows the sums, in this order. Vectors are contiguous, with a value for each output channel."""

    bias: Array | None = None
    residual: Array | None = None
    slopes: Array | None = None
    relu: bool = False


class Snapshot:
    """Weights packed for the kernels. Their Winograd forms are made when an image first needs them."""

    def __init__(self, d: ConvDescriptor, weight: Array, threads: int) -> None:
        method, (weight, last) = plan.method_for(d, False, 1), _dense(weight, False)
        self._descriptor, self.packed = d, Block(record.packed_bytes(d, method))
        self._slabs: dict[int, Block] = {}
        recording = Recording(threads)
        record.move_weights(recording, d, method, Order(last), self.packed.address)
        job = recording.finish()
        job.run(default_team(), job.bind({}, {"weights": weight}))

    def slabs(self, chosen: Plan, threads: int) -> int:
        if chosen.method.side not in self._slabs:
            block, recording = Block(record.slabs_bytes(self._descriptor, chosen)), Recording(threads)
            record.transform_weights(recording, self._descriptor, chosen, None, block.address)
            job = recording.finish()
            job.run(default_team(), job.bind({"packed": self.packed.address}, {}))
            self._slabs.setdefault(chosen.method.side, block)  # of two threads' blocks, the first stays
        return self._slabs[chosen.method.side].address


@functools.lru_cache(1024)
def _forward_job(
    problem: Problem, source: Source, live: Order | None, threads: int, side: int = 0, chosen: int = 0
) -> tuple[Job, Plan]:
    """With `chosen`, the direct job for that many tiles of `side`."""
    if chosen:
        how = plan.split(problem, plan.method_for(problem.descriptor, False, side), chosen, threads)
    else:
        how = plan.forward(problem, live is not None, threads)
    recording = Recording(threads)
    record.convolve(recording, problem, source, how, live, chosen)
    return recording.finish(), how


def _run(job: Job, problem: Problem, numbers: dict[str, int], arrays: dict[str, Array]) -> None:
    if log.isEnabledFor(logging.INFO):
        log.info("%s: %d thread(s); %s", problem, job.threads, "; ".join(job.notes))
    job.run(default_team(), job.bind(numbers, arrays))


def _convolve(
    problem: Problem, x: Array, corner: tuple[int, int], weights: Snapshot | tuple[Array, Order],
    epilogue: Epilogue, y_last: bool, threads: int, is_gradient: bool = False,
) -> Array:  # fmt: skip
    d, (x, x_last) = problem.descriptor, _dense(x, y_last)
    y = empty_images((problem.images, d.groups * d.outputs, problem.height, problem.width), x.dtype, y_last)
    if not y.size:
        return y
    source = Source(
        x.shape[2],
        x.shape[3],
        *corner,
        x_last,
        y_last,
        Extras(epilogue.residual is not None, epilogue.slopes is not None),
    )
    live = None if isinstance(weights, Snapshot) else weights[1]
    job, chosen = _forward_job(problem, source, live, threads)
    uneven = np.zeros(problem.tiles(chosen.method.side) * chosen.method.winograd, bool)
    arrays = {"x": x, "y": y, "uneven": uneven, "evenness": np.array(_EVENNESS[is_gradient], x.dtype)}
    numbers = {"bias": 0, "residual": 0, "slopes": 0, "relu": int(epilogue.relu)}
    residual = None if epilogue.residual is None else laid_out(epilogue.residual, y_last)
    for name, array in (("bias", epilogue.bias), ("residual", residual), ("slopes", epilogue.slopes)):
        if array is not None:
            arrays[name] = array
    if isinstance(weights, Snapshot):
        numbers["packed"] = weights.packed.address
        if chosen.stores_weights:
            numbers["slabs"] = weights.slabs(chosen, threads)
    else:
        arrays["weights"] = weights[0]
    _run(job, problem, numbers, arrays)
    if np.count_nonzero(uneven):
        arrays["chosen"] = np.flatnonzero(uneven)
        _run(
            _forward_job(problem, source, live, threads, chosen.method.side, len(arrays["chosen"]))[0],
            problem,
            numbers,
            arrays,
        )
    return y


def prepare(d: ConvDescriptor, channels_last: bool, slopes: bool) -> None:
    problem = Problem(d, 1, 1, 1)
    for method, residual in itertools.product(plan.every_method(d), (False, True)):
        source, how = (
            Source(1, 1, 0, 0, channels_last, channels_last, Extras(residual, slopes)),
            plan.split(problem, method, 1, 1),
        )
        record.convolve(Recording(1), problem, source, how, None)
        if how.stores_weights:
            record.transform_weights(Recording(1), d, how, None, 0)
    record.move_weights(Recording(1), d, plan.method_for(d, False, 1), Order(False), 0)


def _problem(d: ConvDescriptor, x: Array) -> Problem:
    return Problem(d, len(x), *d.output_size(*x.shape[2:]))


def forward(
    d: ConvDescriptor,
    x: Array,
    weights: Snapshot | Array,
    epilogue: Epilogue,
    channels_last: bool,
    threads: int,
) -> Array:
    """`weights` is a snapshot, or a live [outputs, inputs, height, width] array."""
    if isinstance(weights, Snapshot):
        given: Snapshot | tuple[Array, Order] = weights
    else:
        array, last = _dense(weights, False)
        given = array, Order(last)
    return _convolve(
        _problem(d, x), x, (d.padding[0][0], d.padding[1][0]), given, epilogue, channels_last, threads
    )


@functools.lru_cache(256)
def _swapped(d: ConvDescriptor) -> ConvDescriptor:
    return dataclasses.replace(d, inputs=d.outputs, outputs=d.inputs)


def input_gradient(
    d: ConvDescriptor, shape: tuple[int, ...], weight: Array, dy: Array, channels_last: bool, threads: int
) -> Array:
    """The gradient for inputs of `shape`: a convolution of `dy`, with the complementary padding."""
    weight, last = _dense(weight, False)
    top, left = (side - 1 - before for side, (before, _) in zip(d.kernel, d.padding, strict=True))
    weights = weight, Order(last, backward=True)
    problem = Problem(_swapped(d), shape[0], *shape[2:])
    return _convolve(problem, dy, (top, left), weights, Epilogue(), channels_last, threads, is_gradient=True)


@functools.lru_cache(1024)
def _gradient_job(problem: Problem, source: Source, weights_last: bool, threads: int) -> tuple[Job, Plan]:
    recording, chosen = Recording(threads), plan.gradient(problem, threads)
    record.differentiate(recording, problem, source, chosen, Order(weights_last))
    return recording.finish(), chosen


def weight_gradient(d: ConvDescriptor, x: Array, dy: Array, channels_last: bool, threads: int) -> Array:
    (x, x_last), (dy, y_last), problem = _dense(x, False), _dense(dy, False), _problem(d, x)
    result = empty_images((d.groups * d.outputs, d.inputs, *d.kernel), x.dtype, channels_last)
    if not dy.size:
        return np.zeros_like(result)
    job, chosen = _gradient_job(
        problem,
        Source(x.shape[2], x.shape[3], d.padding[0][0], d.padding[1][0], x_last, y_last),
        channels_last,
        threads,
    )
    exposure = np.zeros(d.groups * chosen.shares * chosen.splits, x.dtype)
    _run(job, problem, {}, {"x": x, "y": dy, "weights": result, "exposure": exposure})
    if chosen.method.winograd:
        # Where dy is 0 beside a huge input, the exact products vanish but Winograd's rounding errors stay.
        sample = result.ravel("K")[:: 1 + 2 * (result.size >> 15) * 5]
        with np.errstate(all="ignore"):
            is_sound = (
                exposure.sum()
                <= _EXPOSURE * np.square(sample, dtype=np.float64).mean() * result.size
                < np.inf
            )
        if not is_sound:
            return weight_gradient(dataclasses.replace(d, tile="direct"), x, dy, channels_last, threads)
    return result
