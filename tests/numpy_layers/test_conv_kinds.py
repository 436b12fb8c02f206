"""Convolutions of sequences and volumes from NumPy: streams, files, and long or loud inputs."""

import itertools
import pickle
import re

import numpy as np
import oracle
import pytest
import safetensors.numpy
from convolving import check, layer, prefer
from samples import normal

import recurra
from recurra.formats import storage


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(
    "taps, options",
    [
        (7, {"padding": (6, 0)}),
        (3, {"padding": (10, 0), "dilation": 5, "activation": "relu"}),
        (8, {"padding": (4, 0), "stride": 4}),
        (2, {"stride": 5}),
        (8, {"padding": (0, 4), "stride": 4, "transposed": True}),
        (5, {"padding": (0, 3), "stride": 2, "transposed": True}),
    ],
)
def test_a_stream_gives_the_whole_result(last, taps, options):
    conv, time = layer(normal(18, 18, taps), normal(18), last, **options), 1 if last else 2
    x, stream = normal(*((2, 90, 18) if last else (2, 18, 90))), conv.stream(2)
    for _ in range(2):
        chunks = np.split(x, [1, 1, 2, 5, 6, 40, 41], time)
        oracle.assert_close(np.concatenate([*map(stream, chunks)], time), conv(x))
        stream.reset()


def test_a_stream_refuses_what_it_cannot_do_and_is_unchanged():
    for options, message in [
        ({"padding": 1}, r"padding is \(1, 1\); expected \(1, 0\)"),
        ({"stride": 2, "transposed": True}, r"padding is \(0, 0\); expected \(0, 1\)"),
        ({"padding": (2, 0), "padding_mode": "reflect"}, "padding_mode is 'reflect'"),
    ]:
        with pytest.raises(ValueError, match=message):
            layer(normal(4, 4, 3), **options).stream()
    conv, x = layer(normal(4, 4, 3), padding=(2, 0)), normal(4, 9)
    stream = conv.stream()
    first = stream(x[:, :5])
    for wrong, message in [([x[:3]], r"x has shape \(3, 9\)"), ([x, x[:, :2]], "residual has shape")]:
        with pytest.raises(ValueError, match=message):
            stream(*wrong)
    oracle.assert_close(np.concatenate([first, stream(x[:, 5:])], 1), conv(x))


@pytest.mark.parametrize("rank, transposed", list(itertools.product([1, 2, 3], [False, True])))
def test_saved_and_pickled_layers_are_the_same(tmp_path, rank, transposed):
    options = {"output_padding": 2} if transposed else {"padding_mode": "reflect", "dtype": "bfloat16"}
    options |= {
        "stride": 3,
        "padding": 1,
        "dilation": 2,
        "groups": 2,
        "activation": "prelu",
        "slope": normal(4),
    }
    conv = layer(normal(4, 2, *[2] * rank), normal(4), True, transposed, **options)
    conv.save(tmp_path / "layer")
    x = normal(*[5] * rank, 4)
    for same in (recurra.load(tmp_path / "layer"), pickle.loads(pickle.dumps(conv))):
        assert type(same) is type(conv) and same.descriptor == conv.descriptor
        np.testing.assert_array_equal(same(x), conv(x))


def test_a_saved_quantised_layer_keeps_its_integers(tmp_path):
    conv, x = recurra.Conv2d(normal(20, 9, 3, 3), padding=1, tile=2).quantize(), normal(9, 6, 7)
    conv.save(tmp_path / "layer")
    same = recurra.load(tmp_path / "layer")
    np.testing.assert_array_equal(same(x), conv(x))
    np.testing.assert_array_equal(same.to_packed("aaOIoi")[1], conv.to_packed("aaOIoi")[1])


@pytest.mark.parametrize(
    "fields, tensors, message",
    [
        ({"stride": [0]}, {}, "stride is 0"),
        ({"other": 1}, {}, "other"),
        ({}, {"bias": np.ones(3)}, "bias has"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, fields, tensors, message):
    recurra.Conv1d(normal(4, 2, 3)).save(path := tmp_path / "layer")
    kind, stored = storage.read_description(path)
    storage.write(path, kind, stored | fields, safetensors.numpy.load_file(path) | tensors)
    with pytest.raises(ValueError, match=f"damaged convolution: .*{message}"):
        recurra.load(path)


@pytest.mark.usefixtures("guard_pages")
@pytest.mark.parametrize("name", ["Winograd", "direct"])
def test_thousands_of_taps(monkeypatch, name):
    prefer(monkeypatch, lambda algorithm: (name not in str(algorithm), -max(algorithm.tile)))
    check(normal(1, 2, 4200), normal(3, 2, 4001), padding=30)


@pytest.mark.usefixtures("guard_pages")
@pytest.mark.parametrize("fill", [-1e9, np.inf, np.nan])
@pytest.mark.parametrize(
    "sides, taps, options",
    [
        ((300,), 11, {"dilation": 3}),
        ((300,), 70, {}),
        ((300,), 7, {"stride": 2}),
        ((90,), 7, {"stride": 3, "transposed": True}),
        ((9, 10, 11), 3, {}),
    ],
)
def test_a_fill_spoils_only_the_outputs_that_touch_it(monkeypatch, fill, sides, taps, options):
    prefer(monkeypatch, lambda algorithm: -np.prod(algorithm.tile))
    x, weight = normal(1, 17, *sides), normal(17, 17, *[taps] * len(sides), seed=2)
    x[..., : sides[-1] // 4] *= np.float32(1e-6)  # near silence before an onset
    is_fill = np.zeros_like(x)
    is_fill[..., -sides[-1] // 4 :] = is_fill[(0, 0, *(side // 2 for side in sides))] = 1
    exactly = {"padding": 1, "tile": "direct", "dtype": "float64", **options}
    is_clear = layer(np.ones_like(weight), **exactly)(is_fill) == 0
    sizes = layer(abs(weight), **exactly)(abs(x))[is_clear]
    filled = np.where(is_fill, np.float32(fill), x)
    found, exact = layer(weight, padding=1, **options)(filled), layer(weight, **exactly)(filled)
    assert max(abs(found[is_clear] - exact[is_clear]) / sizes) < 1e-5
    np.testing.assert_array_equal(np.isfinite(found), np.isfinite(exact))


@pytest.mark.parametrize(
    "shape, sides, chosen",
    [
        ((128, 128, 11), (4000,), r"Winograd F\(\d\d,11\)"),
        ((1, 1, 112), (8000,), "along pixels"),
        ((64, 64, 3, 3, 3), (16, 16, 16), r"Winograd F\(4,3\),"),
    ],
)
def test_the_planner_picks_by_shape(caplog, shape, sides, chosen):
    with caplog.at_level("INFO", "recurra"):
        layer(np.ones(shape, np.float32), padding="same")(np.ones((shape[1], *sides)))
    assert re.search(chosen, caplog.text)
