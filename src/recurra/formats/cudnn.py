"""cuDNN's flat buffer: every matrix, layer by layer and direction by direction, and then every bias."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from recurra.descriptors.rnn import RNNDescriptor
from recurra.formats.gates import refuse, refuse_extensions
from recurra.operators import arrays
from recurra.runtime.memory import Array


def _shapes(descriptor: RNNDescriptor) -> dict[str, tuple[int, ...]]:
    if not isinstance(descriptor, RNNDescriptor):
        raise TypeError(f"descriptor has type {type(descriptor).__name__}; expected an RNNDescriptor")
    refuse_extensions("cuDNN", descriptor)
    refuse("cuDNN", peepholes=descriptor.built_in.peepholes)
    return dict(sorted(descriptor.weight_shapes.items(), key=lambda item: item[0].startswith("bias")))


def read(descriptor: RNNDescriptor, flat: Any) -> dict[str, Array]:
    shapes = _shapes(descriptor)
    if isinstance(flat, bytes | bytearray | memoryview):
        flat = np.frombuffer(flat, np.uint8)
    if isinstance(flat, np.ndarray) and flat.dtype == np.uint8:  # cuDNN counts its weight space in bytes
        size = sum(map(math.prod, shapes.values())) * np.dtype(descriptor.dtype).itemsize
        flat = np.ascontiguousarray(arrays.check_shape("flat", flat, (size,), "bytes")).view(descriptor.dtype)
    ends = np.cumsum([math.prod(shape) for shape in shapes.values()])
    values = arrays.check_shape(
        "flat", np.atleast_1d(arrays.floats("flat", flat).squeeze()), (int(ends[-1]),)
    )
    pieces = np.split(values, ends[:-1])
    return {name: piece.reshape(shape) for (name, shape), piece in zip(shapes.items(), pieces, strict=True)}


def write(descriptor: RNNDescriptor, weights: Mapping[str, Array]) -> Array:
    return np.concatenate([weights[name].ravel() for name in _shapes(descriptor)])
