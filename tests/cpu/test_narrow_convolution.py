"""Convolution in narrow types against PyTorch in float64, with guard pages around every buffer."""

import re

import numpy as np
import pytest
import torch
from convolving import prefer
from samples import normal
from torch.nn import functional

from recurra import Conv2d
from recurra.jit.dots import Dot

pytestmark = pytest.mark.usefixtures("guard_pages")
LAYOUTS = {"nchw": (0, 1, 2, 3), "nhwc": (0, 2, 3, 1)}


def wide(array):
    return torch.tensor(array.astype(np.float64), requires_grad=True)


def distance(found, exact):
    return np.linalg.norm(found.astype(np.float64) - exact) / np.linalg.norm(exact)


@pytest.mark.parametrize("tile", [4, "direct"])
@pytest.mark.parametrize("dtype, layout", [("float16", "nchw"), ("bfloat16", "nhwc")])
def test_only_the_results_are_rounded(dtype, layout, tile):
    weight, bias, axes = normal(21, 19, 3, 3, dtype=dtype), normal(21, dtype=dtype), LAYOUTS[layout]
    conv = Conv2d(weight, bias, 1, layout, dtype=dtype, math_dtype="float32", tile=tile)
    for height, width in [(1, 1), (2, 3), (5, 7), (6, 37)]:
        x, residual, dy = (normal(2, n, height, width, seed=n, dtype=dtype) for n in (19, 21, 21))
        leaves = [*map(wide, (x, weight, bias))]
        exact = functional.conv2d(*leaves, padding=1) + wide(residual)
        dx, *others = torch.autograd.grad(exact, leaves, wide(dy))
        y, backward = conv.vjp(x.transpose(axes), residual.transpose(axes))
        found_dx, gradients = backward(dy.transpose(axes))
        found = [conv(x.transpose(axes), residual.transpose(axes)), y, found_dx]
        for ours, theirs in zip(
            [*found, gradients["weight"], gradients["bias"]],
            [each.detach().permute(axes) for each in (exact, exact, dx)] + others,
            strict=True,
        ):
            assert ours.dtype == dtype
            rounding = distance(theirs.numpy().astype(dtype), theirs.numpy())
            assert distance(ours, theirs.numpy()) <= 1.01 * rounding


@pytest.mark.parametrize("activation, slope", [("relu", None), ("prelu", [0.25])])
def test_gradients_keep_the_type(activation, slope):
    conv = Conv2d(normal(21, 19, 3, 3), None, 1, "nhwc", activation=activation, slope=slope, dtype="bfloat16")
    y, backward = conv.vjp(normal(5, 7, 19))
    dx, gradients = backward(y)
    assert {each.dtype.name for each in (y, dx, *gradients.values())} == {"bfloat16"}


@pytest.fixture
def integers(monkeypatch, caplog):
    """Makes the planner take integer products wherever it may. Gives the types that calls then used."""
    prefer(monkeypatch, lambda algorithm: " in int" not in str(algorithm))
    caplog.set_level("INFO", "recurra")
    return lambda: set(re.findall(r" in (int\d+)", caplog.text))


def exactly(x, weight, groups=1):
    """With the channels last."""
    y = functional.conv2d(wide(x).permute(0, 3, 1, 2), wide(weight), padding="same", groups=groups)
    return y.detach().permute(0, 2, 3, 1).numpy()


def coarse(weight, **options):
    return Conv2d(weight, None, "same", "nhwc", allow_tf32=True, **options)


@pytest.mark.parametrize("inputs, outputs, groups", [(1, 21, 1), (19, 21, 2), (301, 85, 1)])
def test_int16_stays_within_the_bound(dot_target, integers, inputs, outputs, groups):
    if not Dot.of("int16", dot_target):
        pytest.skip("this target multiplies floats instead")
    x, weight = normal(2, 9, 7, inputs * groups), normal(outputs * groups, inputs, 3, 3, seed=2)
    sizes = np.geomspace(1e-2, 1e2, inputs, dtype=np.float32)
    for images, kernels in [
        (x, weight),
        (x * np.tile(sizes, groups), weight),
        (x * np.tile(sizes, groups), weight / sizes[:, None, None]),
        (x * 1e-25, weight * 1e25),
        (np.ones_like(x), np.ones_like(weight)),  # the largest sums that there can be
    ]:
        assert distance(coarse(kernels, groups=groups)(images), exactly(images, kernels, groups)) < 6e-4
    assert integers() == {"int16"}


def test_int16_for_a_kernel_of_five(integers):
    x, weight = normal(1, 9, 7, 140), normal(21, 140, 5, 5, seed=2)
    assert distance(coarse(weight)(x), exactly(x, weight)) < 6e-4


def test_int16_is_declined_where_an_output_ignores_large_channels(integers):
    x, weight = normal(1, 9, 7, 21), normal(21, 21, 3, 3) * np.eye(21, dtype=np.float32)[..., None, None]
    x[..., 0] *= 1e4
    assert distance(coarse(weight)(x)[..., 1:], exactly(x, weight)[..., 1:]) < 5e-6
    assert not integers()


@pytest.mark.parametrize("fill", [-1e4, np.inf, np.nan])
def test_a_fill_spreads_no_further_in_integers(integers, fill):
    clean, weight = normal(1, 9, 12, 19), normal(21, 19, 3, 3)
    x = np.where(np.arange(12)[:, None] < 7, clean, fill)
    for conv in (coarse(weight), coarse(weight, tile=2).quantize()):
        found, exact = conv(x), exactly(x, weight)
        assert distance(found[:, :, :6], exact[:, :, :6]) <= distance(conv(clean)[:, :, :6], exact[:, :, :6])
        np.testing.assert_array_equal(np.isfinite(found), np.isfinite(exact))


def test_bfloat16_loses_little_in_int16(integers):
    x, weight = normal(2, 9, 7, 140, dtype="bfloat16"), normal(21, 140, 3, 3, seed=2, dtype="bfloat16")
    exact = exactly(x, weight)
    found = Conv2d(weight, None, 1, "nhwc", dtype="bfloat16")(x)
    assert distance(found, exact) < 1.1 * distance(exact.astype("bfloat16"), exact)


@pytest.mark.parametrize("inputs, outputs, groups", [(1, 21, 1), (19, 21, 2), (301, 85, 1)])
def test_int8_never_wraps_round(dot_target, integers, inputs, outputs, groups):
    generator, shape = np.random.default_rng(0), (2, 7, 9, inputs * groups)
    weight = normal(outputs * groups, inputs, 3, 3)
    for x, kernels in [
        (generator.integers(0, 256, shape, np.uint8), weight),
        (generator.choice(np.uint8([0, 254, 255]), shape), weight),
        (np.full(shape, 255, np.uint8), np.ones_like(weight)),
        (np.full(shape, 255, np.uint8), -np.ones_like(weight)),
    ]:
        found = coarse(kernels, groups=groups, tile=2).quantize()(x, scale=0.5)
        assert distance(found, exactly(x / 2, kernels, groups)) < 1.5e-2
    assert integers() == {"int8"}


def test_int8_takes_floats_and_keeps_images_apart(integers, threads):
    x, weight, bias, residual = normal(3, 19, 17, 18), normal(21, 19, 3, 3), normal(21), normal(3, 21, 17, 18)
    x[0], x[1] = abs(x[0]) * 1e-6, x[1] * 1e6
    conv = Conv2d(weight, bias, 1, activation="relu", tile=2).quantize()
    exact = (functional.conv2d(*map(wide, (x, weight, bias)), padding=1) + wide(residual)).relu().detach()
    found = conv(x, residual)
    assert max(map(distance, found, exact.numpy())) < 2e-2
    threads(7)
    np.testing.assert_array_equal(conv(x[1:], residual[1:]), found[1:])
