"""Geometries and algorithms drawn at random, against PyTorch in float64, under guard pages.

RECURRA_TEST_SCALE multiplies their number.
"""

import os
import random
import zlib

import numpy as np
import pytest
from convolving import check, layer, prefer
from samples import normal

pytestmark = pytest.mark.usefixtures("guard_pages")


def drawn(draw):
    rank, transposed = draw.choice([1, 1, 2, 2, 3]), draw.random() < 0.3
    groups = draw.choice([1, 1, 1, 2, 19])
    inputs, outputs = (1, 1) if groups == 19 else draw.choices([1, 3, 17, 64 if rank < 3 else 20, 70], k=2)

    def sides(*options):
        return draw.choices(options, k=rank) if draw.random() < 0.4 else [draw.choice(options)] * rank

    taps = sides(*[[1, 2, 3, 3, 7, 11, 40], [1, 2, 3, 3, 5], [1, 2, 3, 3]][rank - 1])
    stride, dilation = sides(1, 1, 1, 2, 3), sides(1, 1, 1, 2, 5, 37 if rank == 1 else 3)
    options = {"stride": stride, "dilation": dilation, "groups": groups, "transposed": transposed}
    options["padding"] = [
        (draw.randrange(k * d + 1), draw.randrange(k + 1)) for k, d in zip(taps, dilation, strict=True)
    ]
    if transposed:
        options["output_padding"] = [draw.randrange(max(pair)) for pair in zip(stride, dilation, strict=True)]
    elif draw.random() < 0.3:
        options["padding_mode"] = draw.choice(["reflect", "replicate", "circular"])
    first, second = (inputs, outputs) if transposed else (outputs, inputs)
    weight = normal(groups * first, second, *taps, seed=2)
    smallest = layer(weight, **options).descriptor.smallest_sides()
    sizes = [size + draw.randrange(draw.choice([2, [400, 24, 9][rank - 1]])) for size in smallest]
    return normal(draw.choice([1, 3]), groups * inputs, *sizes), weight, options


@pytest.mark.parametrize("seed", range(40 * int(os.environ.get("RECURRA_TEST_SCALE", "1"))))
def test_any_geometry_by_any_algorithm(monkeypatch, threads, seed):
    draw = random.Random(seed)
    x, weight, options = drawn(draw)
    prefer(monkeypatch, lambda algorithm: zlib.crc32(f"{seed}{algorithm}".encode()))
    threads(draw.choice([1, 2, 5]))
    if draw.random() < 0.3:  # a quiet stretch beside a loud one makes tiles uneven
        x[..., : x.shape[-1] // 2] *= np.float32(1e-3)
    check(x, weight, last=draw.random() < 0.5, **options)
