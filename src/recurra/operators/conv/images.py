"""NumPy arrays for outputs, which kernels write quickly."""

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
