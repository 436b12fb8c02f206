"""The gradient of a convolution's weights, from images as `convolution` takes them."""

import dataclasses
import functools
import math

import numpy as np

from recurra.operators.oldconv import plan, record
from recurra.operators.oldconv.convolution import run
from recurra.operators.oldconv.descriptor import ConvDescriptor
from recurra.operators.oldconv.images import dense, empty_images, laid_out
from recurra.operators.oldconv.panels import Order
from recurra.operators.oldconv.plan import Problem
from recurra.operators.oldconv.record import Source
from recurra.operators.oldconv.strips import Form
from recurra.runtime.job import Recording
from recurra.runtime.memory import Array

_EXPOSURE = 64  # times the squared norm of the weights' gradient; unrelated random data gives 4 to 9
_SWAPPING_CYCLES = 20_000, 10  # to turn the result round: for the call, and for each weight


class _Prepared:
    """Vectors run along the outputs. Where those are few, x and dy swap roles, and the kernel turns round."""

    def __init__(
        self, d: ConvDescriptor, shape: tuple[int, ...], layouts: tuple[bool, ...],
        dtype: np.dtype[np.generic], threads: int,
    ) -> None:  # fmt: skip
        images, _, height, width = shape
        problem = Problem(d, images, *d.output_size(height, width))
        swapped = Problem(d.transposed(), images, height, width)
        chosen, other = plan.gradient(problem, threads), plan.gradient(swapped, threads)
        weights = d.groups * d.outputs * d.inputs * math.prod(d.kernel)
        self._swaps = 1.1 * other.cycles + _SWAPPING_CYCLES[0] + _SWAPPING_CYCLES[1] * weights < chosen.cycles
        x, dy = Form(d.dtype, layouts[0]), Form(d.dtype, layouts[1])
        if self._swaps:
            (top, _), (left, _) = d.backward_padding
            source = Source(problem.height, problem.width, top, left, dy, x)
            problem, chosen = swapped, other
        else:
            (top, _), (left, _) = d.padding
            source = Source(height, width, top, left, x, dy)
        recording = Recording(threads)
        record.differentiate(recording, problem, source, chosen, Order(dtype.name, layouts[2]))
        self._job, self._problem, self._plan = recording.job(), problem, chosen
        self._dtype, self._channels_last = dtype, layouts[2]

    def __call__(self, x: Array, dy: Array) -> Array | None:
        """None if Winograd's error would be too large."""
        d, chosen = self._problem.descriptor, self._plan
        result = empty_images((d.groups * d.outputs, d.inputs, *d.kernel), self._dtype, self._channels_last)
        exposure = np.zeros(d.groups * chosen.shares * chosen.splits, d.sum_type)
        x, dy = (dy, x) if self._swaps else (x, dy)
        run(self._job, self._problem, {}, {"x": x, "y": dy, "weights": result, "exposure": exposure})
        if chosen.method.winograd and not _is_sound(result, sum(exposure.tolist())):
            return None
        if not self._swaps:
            return result
        turned = result.reshape(d.groups, d.outputs, d.inputs, *d.kernel).swapaxes(1, 2)[..., ::-1, ::-1]
        return laid_out(turned.copy().reshape(-1, d.outputs, *d.kernel), self._channels_last)


_prepared = functools.lru_cache(1024)(_Prepared)


def _is_sound(gradient: Array, exposure: float) -> bool:
    """Where dy is 0 beside a huge input, the exact products vanish but Winograd's rounding errors stay."""
    sample = gradient.ravel("K")[:: 1 + 2 * (gradient.size >> 15) * 5].astype(np.float64)
    squares = float(np.einsum("i,i", sample, sample)) * gradient.size / len(sample)  # `@` would wake BLAS
    return exposure <= _EXPOSURE * squares < math.inf


def weight_gradient(
    d: ConvDescriptor,
    x: Array,
    dy: Array,
    channels_last: bool,
    threads: int,
    dtype: np.dtype[np.generic] | None = None,
) -> Array:
    """The result has `dtype`, which by default is the images'."""
    (x, x_last), (dy, y_last), dtype = dense(x, False), dense(dy, False), dtype or x.dtype
    if not dy.size or not x.size:
        return laid_out(np.zeros((d.groups * d.outputs, d.inputs, *d.kernel), dtype), channels_last)
    result = _prepared(d, x.shape, (x_last, y_last, channels_last), dtype, threads)(x, dy)
    if result is None:
        return weight_gradient(dataclasses.replace(d, tile="direct"), x, dy, channels_last, threads, dtype)
    return result
