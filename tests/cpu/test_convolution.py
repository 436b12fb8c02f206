"""The convolution kernels against PyTorch in float64, with guard pages around every buffer."""

import itertools

import convolving
import numpy as np
import oracle
import pytest
import torch
from samples import normal
from torch.nn import functional

from recurra import Conv2d
from recurra.operators.conv import gradient
from recurra.operators.conv.forward import convolve
from recurra.runtime.buffers import Layout
from recurra.runtime.call import PreparedCall
from recurra.runtime.recording import Recording

pytestmark = pytest.mark.usefixtures("guard_pages")
LAYOUTS = {"nchw": (0, 1, 2, 3), "nhwc": (0, 2, 3, 1)}
TILES = [(3, 4), (3, 2), (5, 2), (3, "direct")]


@pytest.fixture(autouse=True)
def channels_in_the_lanes(monkeypatch, request):
    """So that a test runs one direct kernel, whichever the planner would choose."""
    wanted = "pixels_in_the_lanes" in request.node.name
    convolving.prefer(monkeypatch, lambda algorithm: convolving.is_planar(algorithm) != wanted)


def check(x, weight, padding=1, layout="nchw", groups=1, **options):
    convolving.check(x, weight, layout == "nhwc", padding=padding, groups=groups, **options)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("side, tile", TILES)
@pytest.mark.parametrize("inputs, outputs", [(1, 17), (3, 64), (17, 3), (64, 1)])
def test_every_edge_tile(layout, side, tile, inputs, outputs):
    weight = normal(outputs, inputs, side, side, seed=2)
    for height, padding in zip(range(1, 21), itertools.cycle([2, 0, 1, ((0, 3), (2, 1)), 5, "same", (1, 0)])):
        x = normal(2, inputs, height, 7 * height % 20 + 1) + height % 3 * 10
        check(x, weight, padding if min(x.shape[2:]) >= side else "same", layout, tile=tile)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("tile", [4, "direct"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_targets_types_groups_and_long_rows(target, layout, tile, dtype):
    check(normal(2, 38, 6, 75, dtype=dtype), normal(42, 19, 3, 3, dtype=dtype), 1, layout, 2, tile=tile)


@pytest.mark.parametrize("kernel", [(1, 1), (7, 7), (2, 4), (1, 9)])
def test_other_kernels(kernel):
    check(normal(2, 5, 9, 40), normal(20, 5, *kernel), "same")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("outputs, dtype", [(7, "float32"), (5, "float64")])
def test_pixels_in_the_lanes_on_each_target(target, layout, outputs, dtype, caplog):
    weight = normal(2 * outputs, 19, 3, 3, dtype=dtype)
    with caplog.at_level("INFO", "recurra"):
        for width, padding in [(16, 1), (23, ((0, 3), (5, 0))), (601, 0)]:
            check(normal(2, 38, 5, width, dtype=dtype), weight, padding, layout, groups=2, gradients=False)
    assert caplog.text.count("along pixels") == 3


@pytest.mark.parametrize(
    "layout, outputs, kernel, dtype", [("nchw", 3, (3, 3), "float32"), ("nhwc", 1, (2, 5), "float64")]
)
def test_pixels_in_the_lanes_with_any_width_and_thread_count(threads, layout, outputs, kernel, dtype):
    weight = normal(outputs, 3, *kernel, dtype=dtype)
    for width in [*range(8, 19), 150]:
        threads(width % 4 * 20 + 1)
        check(normal(3, 3, width * 5 % 23 + 1, width, dtype=dtype), weight, "same", layout, tile="direct")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_pixels_in_the_lanes_with_an_epilogue(layout):
    x, weight, slopes, residual = normal(2, 2, 5, 19), normal(5, 2, 3, 3), normal(5), normal(2, 5, 5, 19)
    sums = functional.conv2d(*oracle.tensors([x, weight]), padding=1) + oracle.tensors(residual)
    conv, axes = Conv2d(weight, None, 1, layout, activation="prelu", slope=slopes), LAYOUTS[layout]
    found = conv(x.transpose(axes), residual.transpose(axes))
    oracle.assert_close(found, functional.prelu(sums, oracle.tensors(slopes)).permute(axes), 5e-6)


def test_depthwise():
    check(normal(2, 6, 9, 9), normal(12, 1, 3, 3), 1, "nhwc", groups=6)


@pytest.mark.parametrize("on_the_fly", [False, True])
@pytest.mark.parametrize("tile", [2, 4])
def test_many_channels(monkeypatch, on_the_fly, tile):
    convolving.prefer(monkeypatch, lambda algorithm: ("fly" in str(algorithm)) != on_the_fly)
    check(np.maximum(normal(1, 531, 11, 10), 0), normal(150, 531, 3, 3, seed=2), tile=tile)


@pytest.mark.parametrize("tile", [4, "direct"])
def test_weights_with_their_channels_last(target, tile):
    x, weight, dy = normal(2, 37, 9, 9), normal(21, 37, 3, 3), normal(2, 21, 9, 9)
    d = Conv2d(weight, padding=1, tile=tile).descriptor

    def layout(array):
        return Layout(array.shape, tuple(stride // 4 for stride in array.strides), "float32")

    def convolved(d, x, weight, like):
        recording, y = Recording(1), np.empty_like(like)
        buffers = recording.input("x", layout(x)), recording.output("y", layout(y))
        convolve(recording, d, *buffers, recording.input("w", layout(weight)))
        PreparedCall(recording).run(x.ctypes.data, y.ctypes.data, weight.ctypes.data)
        return y

    def everything(weight):
        dw = np.empty_like(weight)
        for_weights = gradient.WeightGradient(d, layout(x), layout(dy), layout(dw), 1)
        for_weights.run(x.ctypes.data, dy.ctypes.data, dw.ctypes.data)
        return convolved(d, x, weight, dy), convolved(d.adjoint(x.shape), dy, weight, x), dw

    last = np.moveaxis(convolving.arranged(weight, last=True), -1, 1)
    np.testing.assert_equal(everything(last), everything(weight))


@pytest.mark.parametrize("shape", [(5, 24, 41, 37), (1, 130, 9, 9)])
@pytest.mark.parametrize("tile", ["auto", "direct"])
def test_the_same_bits_for_any_thread_count(threads, shape, tile):
    x, weight, results = normal(*shape), normal(150, shape[1], 3, 3), []
    check(x, weight, tile=tile)
    for count in (1, 2, 5, 64):
        threads(count)
        y, backward = (conv := Conv2d(weight, padding=1, tile=tile)).vjp(x)
        results.append((conv(x), y, backward(y)))
        np.testing.assert_equal(results[-1], results[0])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("side, tile", TILES)
@pytest.mark.parametrize("fill", [-1e4, -1e9, 1e30, -np.inf, np.nan])
def test_a_fill_spoils_only_the_outputs_that_touch_it(layout, side, tile, fill):
    clean, weight = np.maximum(normal(3, 16, 22, 23), 0), normal(24, 16, side, side)
    clean[2, :, :12] = 0
    is_fill = np.zeros((3, 1, 22, 23), bool)
    is_fill[0, :, :, 13:] = is_fill[1, :, 18:] = is_fill[1, :, 5, 6] = is_fill[2, :, 10:] = True
    touches = functional.max_pool2d(torch.tensor(is_fill).float(), side, 1, side // 2).numpy() > 0
    x, keep = (
        np.ascontiguousarray(a.transpose(LAYOUTS[layout]))
        for a in (np.where(is_fill, np.float32(fill), clean), ~touches)
    )
    conv = Conv2d(weight, np.ones(24), "same", layout, tile=tile)
    exact, exact_backward = Conv2d(weight, np.ones(24), "same", layout, tile="direct", dtype="float64").vjp(x)
    y, backward = conv.vjp(x)
    for found in (conv(x), y):
        assert (
            abs(np.where(keep, found, 0) - np.where(keep, exact, 0)).max()
            < 5e-6 * abs(np.where(keep, exact, 0)).max()
        )
        np.testing.assert_array_equal(np.isfinite(found), np.isfinite(exact))
    if np.isfinite(fill):
        dy = normal(*y.shape) * keep
        oracle.assert_close(backward(dy)[1]["weight"], exact_backward(dy)[1]["weight"], 5e-6)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("tile", [4, "direct"])
@pytest.mark.parametrize(
    "activation, slope",
    [("relu", None), ("leaky_relu", None), ("prelu", normal(19)), ("prelu", np.array([0.3]))],
)
def test_residuals_and_activations(layout, tile, activation, slope):
    given = {
        "x": normal(2, 9, 7, 14),
        "residual": normal(2, 19, 7, 14),
        "weight": normal(19, 9, 3, 3),
        "bias": normal(19),
    }
    leaves = {
        name: each.requires_grad_()
        for name, each in oracle.tensors(given | {"slope": 0.0 if slope is None else slope}).items()
    }
    sums = functional.conv2d(leaves["x"], leaves["weight"], leaves["bias"], padding=1) + leaves["residual"]
    expected = getattr(functional, activation)(sums, *[leaves["slope"]] * (slope is not None))
    expected.backward(expected.detach() + 1)

    def arranged(array):
        return (array.detach().numpy() if torch.is_tensor(array) else array).transpose(LAYOUTS[layout])

    conv = Conv2d(given["weight"], given["bias"], 1, layout, activation=activation, slope=slope, tile=tile)
    y, backward = conv.vjp(arranged(given["x"]), arranged(given["residual"]))
    oracle.assert_close(
        [y, conv(arranged(given["x"]), arranged(given["residual"]))], [arranged(expected)] * 2, 5e-6
    )
    dx, others = backward(y + 1)
    assert ("slope" in others) == (activation == "prelu")
    for name, found in {"x": dx, **others}.items():
        oracle.assert_close(
            found, arranged(leaves[name].grad) if name in ("x", "residual") else leaves[name].grad, 5e-6
        )


@pytest.mark.parametrize("tile", [4, 2, "direct"])
def test_edge_filters_on_a_large_mean_lose_little_more_than_pytorch(tile):
    x, weight = normal(4, 512, 14, 14) + 100, normal(32, 512, 3, 3, seed=2)
    weight -= weight.mean((2, 3), keepdims=True)
    exact, theirs = (
        functional.conv2d(*oracle.tensors([x, weight])),
        functional.conv2d(torch.tensor(x), torch.tensor(weight)),
    )
    oracle.assert_close(
        Conv2d(weight, tile=tile)(x), exact, 3 * float((theirs - exact).norm() / exact.norm())
    )


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("padding", [2, ((4, 0), (1, 3)), ((0, 4), (4, 4))])
def test_taps_that_see_only_padding(layout, padding):
    for sides in [(1, 1), (1, 9), (2, 1), (2, 3)]:
        check(normal(3, 11, *sides), normal(18, 11, 5, 5), padding, layout, tile="direct")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kernel, padding", [((3, 3), 1), ((1, 1), 0), ((3, 4), ((2, 0), (1, 2)))])
def test_a_batch_of_single_pixels(layout, kernel, padding):
    for images in (1, 5, 70):
        check(normal(images, 38, 1, 1), normal(42, 19, *kernel), padding, layout, groups=2)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("side, tile", TILES)
def test_the_weights_gradient_with_x_and_dy_swapped(monkeypatch, layout, side, tile):
    monkeypatch.setattr(gradient, "_SWAPPING", 0)
    for padding, groups in [(1, 1), (((0, 6), (5, 1)), 2)]:
        check(normal(2, 38, 7, 10), normal(6, 38 // groups, side, side), padding, layout, groups, tile=tile)


@pytest.mark.parametrize("inputs, groups, transposed", [(300, 1, False), (64, 2, True), (32, 32, False)])
def test_products_that_finish_the_image_themselves(inputs, groups, transposed):
    """Whole panels of outputs, with the channels last."""
    shape = (inputs, 32, 2, 2) if transposed else (32, inputs // groups, 3, 3)
    options = {"groups": groups, "stride": 2, "activation": "prelu", "tile": "direct"}
    x, weight, outputs = normal(2, inputs, 7, 9), normal(*shape, seed=2), 64 if transposed else 32
    bias, slope = normal(outputs, seed=3), normal(outputs, seed=4)
    conv = convolving.layer(weight, bias, True, transposed, slope=slope, **options)
    sums = convolving.exactly(conv.descriptor, *oracle.tensors([x, weight, bias]))
    residual = normal(*sums.shape, seed=5)
    expected = functional.prelu(sums + oracle.tensors(residual), oracle.tensors(slope))
    found = conv(convolving.arranged(x, True), convolving.arranged(residual, True))
    oracle.assert_close(found, convolving.arranged(expected, True))
