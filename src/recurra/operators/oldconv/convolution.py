"""Runs a convolution on validated arrays. Every front end comes through here.

Images are [batch, channels, height, width] views of memory that is contiguous in that order, or with
the channels last. They have the descriptor's type. Weights have that, or the type of the sums.
"""

import dataclasses
import functools
import itertools
import logging
from typing import NamedTuple

import numpy as np

from recurra.operators.oldconv import plan, record
from recurra.operators.oldconv.conv_snapshot import Snapshot
from recurra.operators.oldconv.descriptor import ConvDescriptor
from recurra.operators.oldconv.images import dense, empty_images, laid_out
from recurra.operators.oldconv.outputs import Extras
from recurra.operators.oldconv.panels import Order
from recurra.operators.oldconv.plan import Plan, Problem
from recurra.operators.oldconv.record import Source
from recurra.operators.oldconv.strips import Form
from recurra.runtime.job import Job, Recording
from recurra.runtime.memory import Array
from recurra.runtime.openmp import default_team

__all__ = ["Snapshot", "empty_images", "laid_out"]  # front ends find them here too

log = logging.getLogger("recurra")

# A tile is done again directly if some output's inputs have less than this share of the tile's energy.
# Gradients vary more from pixel to pixel than activations do, and only their norm matters.
_EVENNESS = {False: 2.0**-10, True: 2.0**-16}
_INTEGER_EVENNESS = 2.0**-7  # their rounding errors are larger; ResNet-18's tiles stay above 2^-5
_SINGLE_PIXELS = True, True  # the layouts in which a batch of 1x1 images is a row of pixels
# Every forward job has these slots, in this order. Those that change with each call come first.
SLOTS = (
    "x", "y", "residual", "weights", "bias", "uneven", "scale",
    "slopes", "floor", "evenness", "packed", "slabs", "balance", "chosen",
)  # fmt: skip


_type_name = functools.cache(lambda dtype: dtype.name)  # NumPy takes microseconds over it


class Epilogue(NamedTuple):
    """What follows the sums, in this order. Vectors are contiguous, with a value for each output channel."""

    bias: Array | None = None
    residual: Array | None = None
    slopes: Array | None = None
    relu: bool = False


def explain(job: Job, problem: Problem) -> None:
    log.info("%s: %d thread(s); %s", problem, job.threads, "; ".join(job.notes))


def run(job: Job, problem: Problem, numbers: dict[str, int], arrays: dict[str, Array]) -> None:
    if log.isEnabledFor(logging.INFO):
        explain(job, problem)
    job.run(default_team(), job.bind(numbers, arrays))


def _quickest(d: ConvDescriptor, layouts: tuple[bool, ...]) -> tuple[bool, ...]:
    """One channel lies alike in both layouts, and as a plane it needs no transposing."""
    return layouts[0] and d.groups * d.inputs > 1, layouts[1] and d.groups * d.outputs > 1


class _Prepared:
    """All of a convolution that its shapes decide. If `live` is backward, `shape` is the gradient's."""

    def __init__(
        self,
        d: ConvDescriptor,
        shape: tuple[int, ...],
        layouts: tuple[bool, ...],
        extras: tuple[bool, bool],
        live: Order | None,
        threads: int,
        integers: tuple[str, ...] = (),
        takes_bytes: bool = False,
        narrow_bias: bool = False,
    ) -> None:
        is_gradient = bool(live and live.backward)
        if is_gradient:  # a convolution of dy, with the channels swapped and the complementary padding
            padding = d.backward_padding
            height, width = (
                n + sum(pads) - side + 1 for n, pads, side in zip(shape[2:], padding, d.kernel, strict=True)
            )
            d = d.transposed()
        else:
            padding, (height, width) = d.padding, d.output_size(*shape[2:])
        idle_taps = tuple(
            (max(0, before - outputs + 1), max(0, after - outputs + 1))
            for (before, after), outputs in zip(padding, (height, width), strict=True)
        )
        self.output_shape = Problem(d, shape[0], height, width).output_shape
        images, sides, layouts = shape[0], shape[2:], _quickest(d, layouts)
        if (*sides, height, width) == (1, 1, 1, 1) and d.tile in ("auto", "direct"):
            # Only one tap meets an image, so the batch can be one row of pixels, which share their weights.
            d, layouts = dataclasses.replace(d, tile="direct"), _SINGLE_PIXELS
            images, width, sides = 1, images, (1, images)
        self.problem = Problem(d, images, height, width, layouts[1], idle_taps)
        self.live, self.threads = live, threads
        x, y = Form("uint8" if takes_bytes else d.dtype, layouts[0]), Form(d.dtype, layouts[1])
        self.source = Source(
            sides[0], sides[1], padding[0][0], padding[1][0], x, y, Extras(*extras), narrow_bias
        )
        if all(self.output_shape):
            self.plan = plan.forward(self.problem, live is not None, threads, integers)
            self.job = self.record(self.plan)
            evenness = _INTEGER_EVENNESS if self.plan.method.dot else _EVENNESS[is_gradient]
            self.evenness = np.array(evenness, d.sum_type)
            self.marks = self.problem.tiles(self.plan.method.side) * self.plan.method.winograd

    def record(self, how: Plan, chosen: int = 0) -> Job:
        recording = Recording(self.threads)
        for name in SLOTS:
            recording.slot(name)
        record.convolve(recording, self.problem, self.source, how, self.live, chosen)
        return recording.job()

    def redo(self, uneven: Array, numbers: dict[str, int], arrays: dict[str, Array]) -> None:
        """Convolve the marked tiles directly."""
        if count := len(chosen := uneven.nonzero()[0]):
            method = plan.method_for(self.problem.descriptor, False, self.plan.method.side)
            job = self.record(plan.split(self.problem, method, count, self.threads), count)
            run(job, self.problem, numbers, arrays | {"chosen": chosen})


_prepared = functools.lru_cache(1024)(_Prepared)


def prepared(
    d: ConvDescriptor,
    shape: tuple[int, ...],
    weights: Snapshot | Order,
    epilogue: Epilogue,
    layouts: tuple[bool, ...],
    threads: int,
    takes_bytes: bool = False,
) -> _Prepared:
    extras = (epilogue.residual is not None, epilogue.slopes is not None)
    live, integers = (None, weights.integers(d)) if isinstance(weights, Snapshot) else (weights, ())
    narrow_bias = live is not None and epilogue.bias is not None and epilogue.bias.itemsize == 2
    return _prepared(d, shape, layouts, extras, live, threads, integers, takes_bytes, narrow_bias)


def order_of(weights: Array, backward: bool) -> Order | None:
    """Of live weights, if kernels can read them as they lie."""
    laid, channels_last = dense(weights, False)
    return Order(_type_name(weights.dtype), channels_last, backward) if laid is weights else None


def constants(
    how: _Prepared, weights: Snapshot | Order, epilogue: Epilogue
) -> tuple[dict[str, int], dict[str, Array]]:
    """The slots that a layer fills alike in every call, and zeros for the others."""
    numbers, arrays = dict.fromkeys(SLOTS, 0), {"evenness": how.evenness}
    arrays["floor"] = np.array(0 if epilogue.relu else -np.inf, how.evenness.dtype)
    if isinstance(weights, Snapshot):
        numbers |= weights.slots(how.plan, how.threads)
    for name, values in (("bias", epilogue.bias), ("slopes", epilogue.slopes)):
        if values is not None:
            is_narrow = name == "bias" and how.source.narrow_bias
            arrays[name] = np.asarray(values, how.source.y.dtype if is_narrow else how.evenness.dtype)
    return numbers, arrays


def forward(
    d: ConvDescriptor,
    x: Array,
    weights: Snapshot | Array,
    epilogue: Epilogue,
    channels_last: bool,
    threads: int,
    backward: bool = False,
    scale: float = 0,
) -> Array:
    """`weights` is a snapshot, or a live [outputs, inputs, height, width] array.

    With `backward`, this takes the outputs' gradient to the inputs', through live weights.
    With a `scale`, `x` is uint8 and stands for its product with that.
    """
    (x, x_last), given = dense(x, channels_last), {}
    if isinstance(weights, Snapshot):
        source: Snapshot | Order = weights
    else:
        given["weights"], weights_last = dense(weights, False)
        source = Order(_type_name(weights.dtype), weights_last, backward)
    how = prepared(d, x.shape, source, epilogue, (x_last, channels_last), threads, scale > 0)
    y = empty_images(how.output_shape, np.dtype(d.dtype), channels_last)
    if not y.size:
        return y
    numbers, arrays = constants(how, source, epilogue)
    numbers["scale"] = int(np.float32(scale).view(np.uint32))
    arrays |= given | {"x": x, "y": y, "uneven": np.zeros(how.marks, bool)}
    if epilogue.residual is not None:
        arrays["residual"] = laid_out(epilogue.residual, channels_last)
    run(how.job, how.problem, numbers, arrays)
    how.redo(arrays["uneven"], numbers, arrays)
    return y


def input_gradient(d: ConvDescriptor, weight: Array, dy: Array, channels_last: bool, threads: int) -> Array:
    return forward(d, dy, weight, Epilogue(), channels_last, threads, backward=True)


def prepare(d: ConvDescriptor, channels_last: bool, slopes: bool, integers: tuple[str, ...] = ()) -> None:
    """Record a job of each kind that a snapshot can need, which compiles its kernels."""
    problem, usual = Problem(d, 1, 1, 16), _quickest(d, (channels_last,) * 2)
    types = [d.dtype, *["uint8"] * ("int8" in integers)]
    for method, residual, dtype in itertools.product(plan.every_method(d, integers), (False, True), types):
        how, extras = plan.split(problem, method, 1, 1), Extras(residual, slopes)
        for x_last, y_last in {usual, usual if method.winograd else _SINGLE_PIXELS}:
            source = Source(1, 1, 0, 0, Form(dtype, x_last), Form(d.dtype, y_last), extras)
            record.convolve(Recording(1), problem, source, how, None)
        if how.stores_weights and not method.dot:
            record.transform_weights(Recording(1), d, how, None, 0)
    record.move_weights(Recording(1), d, plan.method_for(d, False, 1), Order(d.dtype, False), 0)
