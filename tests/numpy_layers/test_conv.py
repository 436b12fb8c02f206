import pickle

import numpy as np
import oracle
import pytest
from samples import FORMS, normal

from recurra import Conv2d, WinogradDescriptor
from recurra.descriptors.conv import ConvDescriptor
from recurra.jit import compiler
from recurra.operators.conv.forward import convolve
from recurra.operators.conv.weights import PackedWeights
from recurra.runtime.buffers import Layout
from recurra.runtime.call import PreparedCall
from recurra.runtime.recording import Recording

WEIGHT, X = normal(20, 9, 3, 3), normal(2, 9, 6, 11)


@pytest.mark.parametrize("form", FORMS)
def test_arrays_in_any_form(form):
    found = Conv2d(FORMS[form](WEIGHT), dtype="float32")(FORMS[form](X))
    np.testing.assert_array_equal(found, Conv2d(WEIGHT)(X))
    assert found.flags.c_contiguous


def test_one_image_no_images_and_copies():
    conv = Conv2d(WEIGHT, padding=1)
    oracle.assert_close(conv(X[0]), conv(X)[0])
    y, backward = conv.vjp(X[:0])
    assert y.shape == (0, 20, 6, 11) and not backward(y)[1]["weight"].any()
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(conv))(X), conv(X))


@pytest.mark.parametrize(
    "inputs, outputs, side, method",
    [
        (3, 64, 224, "direct"),
        (64, 64, 56, "Winograd F(4,3), patches"),
        (512, 512, 7, "Winograd"),
        (64, 64, 1, "direct"),
    ],
)
def test_the_planner_picks_by_shape(caplog, inputs, outputs, side, method):
    with caplog.at_level("INFO", "recurra"):
        Conv2d(np.ones((outputs, inputs, 3, 3), np.float32), padding=1)(np.ones((inputs, side, side)))
    assert method in caplog.text


@pytest.mark.parametrize("kernel, sides", [((3, 3), (200, 20_000)), ((11,), (20_000, 10**8))])
def test_scratch_does_not_grow_with_the_image(kernel, sides):
    d = ConvDescriptor.of((64, 64, *kernel), "float32", padding="same")
    for side in sides:
        recording, layout = Recording(2), Layout.channels_last((8, 64, *[side] * len(kernel)), "float32")
        weights = PackedWeights(d, normal(*d.weight_shape))
        convolve(recording, d, recording.input("x", layout), recording.output("y", layout), weights)
        assert PreparedCall(recording).workspace_bytes < 3 << 20


@pytest.mark.parametrize("layout, inputs", [("nchw", 47), ("nhwc", 1)])
def test_after_prepare_no_image_size_compiles(monkeypatch, fresh_engines, layout, inputs):
    monkeypatch.setattr(compiler, "_loaded", {})
    conv = Conv2d(normal(33, inputs, 3, 3), padding=1, layout=layout).prepare()
    kernels = len(compiler._loaded)
    for side in range(1, 40):
        x = normal(1 + side % 3, inputs, side, 41 - side if side > 5 else side)
        x[0, 0, 0, 0] = 1e9
        conv(x if layout == "nchw" else x.transpose(0, 2, 3, 1).copy())
    assert not [k[0].__name__ for k in list(compiler._loaded)[kernels:]]


@pytest.mark.parametrize(
    "options, message",
    [
        ({"stride": 0}, "stride is 0"),
        ({"stride": 1.5}, "stride is 1.5"),
        ({"dilation": (1, 2, 3)}, r"dilation is \(1, 2, 3\)"),
        ({"stride": 2, "padding": "same"}, "padding is 'same'"),
        ({"stride": 2, "tile": 4}, "tile is 4"),
        ({"output_padding": 1}, "output_padding is 1"),
        ({"padding_mode": "wrap"}, "padding_mode is 'wrap'"),
        ({"padding": -1}, "padding is -1"),
        ({"padding": "full"}, "padding is 'full'"),
        ({"padding": (1, 1, 1, 1)}, r"padding is \(1, 1, 1, 1\)"),
        ({"layout": "chwn"}, "layout is 'chwn'"),
        ({"groups": 3}, "groups is 3"),
        ({"tile": 6}, "tile is 6"),
        ({"activation": "gelu"}, "activation is 'gelu'"),
        ({"activation": "prelu"}, "slope is None"),
        ({"activation": "prelu", "slope": [1, 2]}, "slope has shape"),
        ({"slope": 0.1}, "slope is 0.1"),
        ({"bias": np.ones(9)}, r"bias has shape \(9,\); expected \(20,\)"),
        ({"dtype": "int8"}, "dtype is 'int8'"),
        ({"math_dtype": "float16"}, "math_dtype is 'float16'; expected float32"),
        ({"dtype": "float16", "math_dtype": "bfloat16"}, "math_dtype is 'bfloat16'"),
        ({"weight": np.ones((4, 4, 3))}, "weight has shape"),
        ({"weight": np.ones((4, 0, 3, 3))}, "input channels is 0"),
    ],
)
def test_unsupported_arguments_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Conv2d(**{"weight": WEIGHT, **options})


@pytest.mark.parametrize(
    "arguments, message",
    [
        ([X.transpose(0, 2, 3, 1)], r"x has shape \(2, 6, 11, 9\); expected \(batch, 9, height, width\)"),
        ([X[:, :, :2]], "x is 2 by 11"),
        (
            [X, np.ones((1, 20, 4, 9))],
            r"residual has shape \(1, 20, 4, 9\); expected the output's, \(2, 20, 4, 9\)",
        ),
    ],
)
def test_wrong_images_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        Conv2d(WEIGHT)(*arguments)


@pytest.mark.parametrize("wino_format", ["aaOio", "aaOBiOo", "OBaaIBOIio"])
def test_through_a_packed_format(wino_format):
    conv = Conv2d(WEIGHT, normal(20), 1)
    descriptor, buffer = conv.to_packed(wino_format)
    assert (descriptor.ic, descriptor.oc, buffer.nbytes) == (16, 32, descriptor.size)
    for form in (buffer, buffer.tobytes(), buffer.view(np.float32)):
        oracle.assert_close(Conv2d.from_packed(descriptor, form, conv.bias, padding=1)(X), conv(X))
    assert Conv2d.from_packed(descriptor, buffer, in_channels=16, out_channels=21).weight.shape == (
        21,
        16,
        3,
        3,
    )
    with pytest.raises(ValueError, match="in_channels is 8; expected 9 to 16"):
        Conv2d.from_packed(descriptor, buffer, in_channels=8)


def test_from_int8_weights_with_their_scale():
    descriptor, scale = WinogradDescriptor.for_channels("aaOIoi", 9, 20), 127 / abs(WEIGHT).max((1, 2, 3))
    found = Conv2d.from_packed(descriptor, descriptor.pack(WEIGHT, scale), scale=scale).weight
    assert (abs(found - WEIGHT).max((1, 2, 3)) < 4 / scale).all()  # a few steps of the quantiser


def test_int8_goes_through_its_packed_format_unchanged():
    conv = Conv2d(WEIGHT, normal(20), 1)
    small = conv.quantize()
    descriptor, buffer = small.to_packed("aaOIoi")
    assert descriptor.adj_scale == 4 / 9
    assert abs(descriptor.transformed(buffer)[:, :20]).max((0, 2)).tolist() == [127] * 20
    for same in (descriptor.pack(WEIGHT, small.weight_scale), conv.to_packed(descriptor)[1]):
        np.testing.assert_array_equal(same, buffer)
    loaded = Conv2d.from_packed(descriptor, buffer, conv.bias, 1, scale=small.weight_scale)
    for same in (loaded.quantize(), small.quantize(), pickle.loads(pickle.dumps(small))):
        np.testing.assert_array_equal(same(X), small(X))
        np.testing.assert_array_equal(same.to_packed("aaOIoi")[1], buffer)
    oracle.assert_close(small(X), conv(X), 1.5e-2)
    np.testing.assert_array_equal(conv(X), Conv2d(WEIGHT, conv.bias, 1)(X))


def test_a_quantised_layer_takes_bytes_in_any_form():
    small, x = Conv2d(WEIGHT.astype(np.float64), normal(20)).quantize(), (abs(X) * 60).astype(np.uint8)
    expected = small(x / 4)
    assert expected.dtype == np.float32
    for same in (x, np.asfortranarray(x), FORMS["sliced"](x)):
        np.testing.assert_array_equal(small(same, scale=0.25), expected)
    x[0, :, :, 3:] = 0  # which makes tiles uneven
    np.testing.assert_array_equal(small(x, scale=np.float32(2)), small(x * 2.0))


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda conv: conv(X.astype(np.uint8), scale=2), "scale is 2; expected None"),
        (lambda conv: conv.quantize()(X, scale=2), "x has type float32; expected uint8"),
        (lambda conv: conv.quantize()(X.astype(np.uint8), scale=0), "scale is 0"),
        (lambda conv: conv.quantize()(X.astype(np.uint8), scale=[1, 2]), r"scale is \[1, 2\]"),
        (lambda conv: conv.quantize().vjp(X), "for inference only"),
        (lambda conv: conv.to_packed(WinogradDescriptor("aaOIoi", 3, 4, 16, 32, 4, 16)), "adj_scale is 1.0"),
        (lambda conv: conv.to_packed(WinogradDescriptor.for_channels("aaOIoi", 9, 9)), "oc and ic are"),
        (lambda _: Conv2d(np.ones((4, 4, 5, 5))).quantize(), r"the kernel is \(5, 5\)"),
        (lambda _: Conv2d(WEIGHT * np.nan).quantize(), "weight is not finite"),
    ],
)
def test_wrong_uses_of_int8_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(Conv2d(WEIGHT))


def test_a_repeated_shape_gives_the_same_results_and_errors():
    conv, spiked, residual = Conv2d(WEIGHT, normal(20), 1, tile=4), X.copy(), normal(2, 20, 6, 11)
    spiked[0, 0, 2, 2] = np.inf
    for arguments in ([X], [spiked], [X[0]], [X, residual], [spiked, residual], [X[:0]]) * 2:
        np.testing.assert_array_equal(conv(*arguments), conv(*map(np.asfortranarray, arguments)))
    with pytest.raises(ValueError, match="residual has shape"):
        conv(X, residual[:1])


def test_a_large_output_keeps_its_memory_while_any_view_of_it_lives(monkeypatch):
    monkeypatch.setattr("recurra.operators.conv.images._ALWAYS_FRESH", 0)
    conv, x = Conv2d(WEIGHT, padding=1), normal(2, 9, 40, 40)
    corner = conv(x)[1, 3:]
    expected = corner.copy()
    assert not any(np.shares_memory(conv(-x), corner) for _ in range(3))
    np.testing.assert_array_equal(corner, expected)
