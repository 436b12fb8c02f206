"""[batch, channels, height, width] views of memory that lies in that order, or with the channels last."""

import math

import numpy as np

from recurra.runtime.memory import LINE, Array, address, lease_array

_WORTH_ALIGNING = 128 << 10  # bytes
_ALWAYS_FRESH = 32 << 20  # from this size on, the system's allocator maps and zeroes new pages each time


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype[np.generic]) -> Array:
    """Unless it is small, it starts on a cache line, so that vectors do not straddle two."""
    if (size := math.prod(shape) * dtype.itemsize) < _WORTH_ALIGNING:
        return np.empty(shape, dtype)
    if size >= _ALWAYS_FRESH:
        return lease_array(shape, dtype)
    memory = np.empty(size + LINE, np.uint8)
    return np.ndarray(shape, dtype, memory, -address(memory) % LINE)


def empty_images(shape: tuple[int, ...], dtype: np.dtype[np.generic], channels_last: bool) -> Array:
    if channels_last:
        return aligned_empty((shape[0], *shape[2:], shape[1]), dtype).transpose(0, 3, 1, 2)
    return aligned_empty(shape, dtype)


def laid_out(images: Array, channels_last: bool) -> Array:
    if channels_last:
        return np.ascontiguousarray(images.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)
    return np.ascontiguousarray(images)


def is_dense(images: Array, channels_last: bool) -> bool:
    return (images.transpose(0, 2, 3, 1) if channels_last else images).flags.c_contiguous


def dense(images: Array, prefer_last: bool) -> tuple[Array, bool]:
    """The array in whichever layout it has or, failing that, in the preferred one."""
    for channels_last in (prefer_last, not prefer_last):
        if is_dense(images, channels_last):
            return images, channels_last
    return laid_out(images, prefer_last), prefer_last
