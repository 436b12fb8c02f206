"""The backward pass of a convolution on NumPy arrays."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from recurra.descriptors.conv import ConvDescriptor
from recurra.operators import arrays
from recurra.operators.conv.forward import convolve
from recurra.operators.conv.gradient import WeightGradient
from recurra.operators.conv.images import aligned_empty
from recurra.runtime.buffers import Layout
from recurra.runtime.call import PreparedCall
from recurra.runtime.machine import get_num_threads
from recurra.runtime.memory import Array, address
from recurra.runtime.recording import Recording

_NUMPY_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


@functools.lru_cache(512)
def _calls(
    d: ConvDescriptor, x_shape: tuple[int, ...], channels_last: bool, threads: int
) -> tuple[PreparedCall, tuple[int, ...], WeightGradient]:
    """For dx, with its shape, and for dw. Padding that is not zeros gets a gradient too."""
    laid_out = functools.partial(Layout.channels_last if channels_last else Layout.dense, dtype=d.dtype)
    dy, weight = laid_out(d.output_shape(x_shape)), Layout.dense(d.weight_shape, d.dtype)
    for_weights = WeightGradient(d, laid_out(x_shape), dy, weight, threads)
    if d.padding_mode != "zeros":
        x_shape = (
            *x_shape[:2],
            *(size + sum(pads) for size, pads in zip(x_shape[2:], d.padding, strict=True)),
        )
        axes = tuple(axis._replace(before=0, after=0) for axis in d.axes)
        d = dataclasses.replace(d, axes=axes, padding_mode="zeros")
    recording = Recording(threads)
    buffers = (
        recording.input("dy", dy),
        recording.output("dx", laid_out(x_shape)),
        recording.input("w", weight),
    )
    convolve(recording, d.adjoint(x_shape), *buffers)
    return PreparedCall(recording), x_shape, for_weights


@dataclass(frozen=True)
class Backward:
    """`x` and `sums`, which is the output before its activation, are contiguous in the caller's layout."""

    d: ConvDescriptor
    weight: Array
    channels_last: bool
    x: Array
    sums: Array
    activation: str | None
    slope: Array | None
    has_bias: bool
    has_residual: bool

    @property
    def _channel_axis(self) -> int:
        return -1 if self.channels_last else -1 - len(self.d.axes)

    def activated(self, values: Array) -> Array:
        """`values` times the activation's slope at the sums."""
        if not self.activation:
            return values
        zero = np.zeros((), values.dtype)
        below = (
            zero if self.slope is None else values * self.slope.reshape(-1, *[1] * (-1 - self._channel_axis))
        )
        return np.where(self.sums <= zero, below, values)

    def _for_each_channel(self, values: Array) -> Array:
        others = tuple({*range(values.ndim)} - {self._channel_axis % values.ndim})
        return values.sum(others, np.float64)

    def _unpadded(self, dx: Array) -> Array:
        """Each point of the padding adds its gradient to the point that it copied."""
        for side, (before, after) in enumerate(self.d.padding if self.d.padding_mode != "zeros" else ()):
            padded = np.moveaxis(dx, axis := 1 + side + (not self.channels_last), 0)
            size = len(padded) - before - after
            sources = np.pad(np.arange(size), (before, after), _NUMPY_MODES[self.d.padding_mode])  # type: ignore[call-overload]
            for part in (slice(before), slice(before + size, None)):
                np.add.at(padded[before:], sources[part], padded[part].copy())
            dx = np.moveaxis(padded[before : before + size], 0, axis)
        return np.ascontiguousarray(dx)

    def __call__(self, dy: Any) -> tuple[Array, dict[str, Array]]:
        dtype, rank = self.x.dtype, len(self.d.axes)
        dy = arrays.floats("dy", dy, dtype)
        if (
            dy.shape != self.sums.shape
            and (1, *dy.shape) != self.sums.shape != dy.shape[dy.shape[:1] == (1,) :]
        ):
            raise ValueError(f"dy has shape {dy.shape}; expected the output's, {self.sums.shape}")
        dy = dy.reshape(self.sums.shape)
        dsums = np.ascontiguousarray(self.activated(dy))
        batch = self.x if self.x.ndim == rank + 2 else self.x[None]
        x_shape = np.moveaxis(batch, self._channel_axis, 1).shape
        for_x, shape, for_weights = _calls(self.d, x_shape, self.channels_last, get_num_threads())
        gradients = {"weight": aligned_empty(self.weight.shape, dtype)}
        for_weights.run(address(self.x), address(dsums), address(gradients["weight"]))
        if self.has_bias:
            gradients["bias"] = self._for_each_channel(dsums).astype(dtype)
        if self.has_residual:
            gradients["residual"] = dsums.copy()
        if self.activation == "prelu" and self.slope is not None:
            below = np.minimum(self.sums, np.zeros((), dtype))
            each = self._for_each_channel(np.multiply(below, dy, dtype=self.d.sum_type))
            gradients["slope"] = (
                (each if self.slope.size > 1 else each.sum()).astype(dtype).reshape(self.slope.shape)
            )
        dx = aligned_empty((shape[0], *shape[2:], shape[1]) if self.channels_last else shape, dtype)
        for_x.run(address(dsums), address(dx), address(self.weight))
        return self._unpadded(dx).reshape(self.x.shape), gradients
