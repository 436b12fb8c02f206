"""Heats for convolution's narrow types, channels last: against our own float32, and PyTorch in that type."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from importlib.util import find_spec

import numpy as np

from recurra.bench.conv_suites import exact, numpy_contestant
from recurra.bench.race import Contestant
from recurra.bench.rows import ConvRow
from recurra.bench.suites import Heat, thread_counts
from recurra.numpy.conv2d import Conv2d
from recurra.runtime.memory import Array

_Arrays = tuple[Array, Array, Array]  # images, weights and bias


def _heat(
    row: ConvRow,
    threads: int,
    arrays: _Arrays,
    ours: Contestant,
    tolerance: float,
    peers: Iterable[Contestant] = (),
) -> Heat:
    x, weight, bias = arrays
    plain = dataclasses.replace(
        numpy_contestant(Conv2d(weight, bias, 1, "nhwc"), x, threads), library="float32"
    )
    return Heat(row.name, [ours, plain, *peers], exact(weight, bias)(x), row.operations, tolerance=tolerance)


def _narrow_peers(arrays: _Arrays, dtype: str, threads: int) -> Iterator[Contestant]:
    if find_spec("torch"):
        import torch

        from recurra.bench import torch_peers

        if torch_peers.is_native(dtype):
            kind, (module, x) = getattr(torch, dtype), torch_peers.convolution(*arrays, channels_last=True)
            call = functools.partial(module.to(kind), x.to(kind))
            yield from torch_peers.contestants("torch", {dtype: call}, thread_counts(threads))


def _narrow(dtype: str, tolerance: float, row: ConvRow, threads: int) -> Heat:
    x, weight, bias = arrays = row.random_arrays()
    ours = numpy_contestant(Conv2d(weight, bias, 1, "nhwc", dtype=dtype), x.astype(dtype), threads)
    return _heat(row, threads, arrays, ours, tolerance, _narrow_peers(arrays, dtype, threads))


bfloat16 = functools.partial(_narrow, "bfloat16", 1e-2)
float16 = functools.partial(_narrow, "float16", 1e-3)


def tf32(row: ConvRow, threads: int) -> Heat:
    x, weight, bias = arrays = row.random_arrays()
    ours = numpy_contestant(Conv2d(weight, bias, 1, "nhwc", allow_tf32=True), x, threads)
    return _heat(row, threads, arrays, ours, 1e-3)


def int8(row: ConvRow, threads: int) -> Heat:
    """From uint8 images, as after a ReLU."""
    x, weight, bias = row.random_arrays()
    scale, peers = float(abs(x).max()) / 255, []
    pixels = np.rint(np.maximum(x, 0) / scale).astype(np.uint8)
    arrays = pixels * np.float32(scale), weight, bias
    if find_spec("torch"):
        from recurra.bench import quantised_peers, torch_peers

        call = quantised_peers.convolution(*arrays, exact(weight, bias)(arrays[0]))
        peers = torch_peers.contestants("torch", {"int8": call}, thread_counts(threads))
    layer = functools.partial(Conv2d(weight, bias, 1, "nhwc").quantize(), scale=scale)
    return _heat(row, threads, arrays, numpy_contestant(layer, pixels, threads), 5e-2, peers)
