"""Feeding a causal convolution chunk by chunk, with its last inputs carried along."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from recurra.descriptors import checks
from recurra.descriptors.conv import ConvDescriptor
from recurra.operators import arrays
from recurra.runtime.forks import Lock
from recurra.runtime.memory import Array


class ConvStream:
    """Made by `Conv1d.stream` or `ConvTranspose1d.stream`. Calls from several threads take turns.

    Joined, its outputs are the layer's output for the joined chunks.

    >>> from recurra import Conv1d
    >>> stream = Conv1d(np.ones((1, 1, 3), np.float32), padding=(2, 0)).stream()
    >>> [stream(np.ones((1, 1, 2))).ravel().tolist() for _ in range(2)]
    [[1.0, 2.0], [3.0, 3.0]]
    """

    def __init__(self, d: ConvDescriptor, channels_last: bool, batch: int, run: Callable[..., Array]) -> None:
        (axis,), self._run, self._lock = d.axes, run, Lock()
        # A transposed layer must crop the outputs that later inputs would add to.
        causal = (0, axis.reach - axis.stride) if d.transposed else (axis.before, 0)
        if d.padding[0] != causal:
            raise ValueError(f"padding is {d.padding[0]}; expected {causal}, as a stream cannot see ahead")
        if d.padding_mode != "zeros" and axis.before:
            raise ValueError(f"padding_mode is {d.padding_mode!r}; expected 'zeros' for a stream")
        self.batch = checks.integer("batch", batch, 1, 1 << 31)
        self._history = (axis.reach - 1) // axis.stride if d.transposed else axis.before
        self._d = dataclasses.replace(
            d, axes=(axis._replace(before=self._history * axis.stride * d.transposed),)
        )
        self._dtype, self._channels, self._last = np.dtype(d.dtype), d.groups * d.inputs, channels_last
        self.reset()

    def _shape(self, channels: int, length: Any) -> tuple[int, ...]:
        return (self.batch, length, channels) if self._last else (self.batch, channels, length)

    def reset(self) -> None:
        """Start again, as a new stream would."""
        with self._lock:
            self._kept = np.zeros(self._shape(self._channels, self._history), self._dtype)
            self._unread = 0  # points that a stride longer than the kernel will pass over

    def __call__(self, x: Any, residual: Any = None) -> Array:
        """The outputs that this chunk completes, which may be none. A wrong shape is a ValueError.

        x is [batch, channels, length], or has its channels last. With a batch of 1, that axis is optional.
        """
        given, d, time = arrays.floats("x", x, self._dtype), self._d, 1 if self._last else 2
        x, axis = given[None] if given.ndim == 2 else given, d.axes[0]
        if x.ndim != 3 or x.shape != self._shape(self._channels, x.shape[time]):
            expected = ", ".join(map(str, self._shape(self._channels, "length")))
            raise ValueError(f"x has shape {given.shape}; expected ({expected})")
        before = (slice(None),) * time
        with self._lock:
            points = np.concatenate([self._kept, x[(*before, slice(self._unread, None))]], time)
            outputs = max(0, axis.output_size(points.shape[time], d.transposed))
            y = (
                self._run(d, points, residual)
                if outputs
                else np.empty(self._shape(d.groups * d.outputs, 0), self._dtype)
            )
            used = x.shape[time] if d.transposed else outputs * axis.stride
            self._kept = points[(*before, slice(used, None))].copy()
            self._unread = max(0, self._unread - x.shape[time]) + max(0, used - points.shape[time])
        return y[0] if given.ndim == 2 else y
