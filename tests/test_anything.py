"""Descriptors, shapes, strides and thread counts drawn together, against the oracles, between guard pages.

RECURRA_TEST_SCALE multiplies the number of descriptors, and gives each of them 60 calls.
"""

import copy
import os
import random

import equations
import masks
import numpy as np
import oracle
import pytest
import samples
import torch
from torch.nn import functional

from recurra import Conv2d, DropoutDescriptor, cells

pytestmark = pytest.mark.usefixtures("guard_pages")
SCALE = int(os.environ.get("RECURRA_TEST_SCALE", "1"))
CALLS = 8 if SCALE == 1 else 60
# For float32 and float64, what the docs promise; else a few roundings.
BOUNDS = {"float64": 1e-13, "float32": 2e-6, "float16": 8 * 2.0**-11, "bfloat16": 8 * 2.0**-8}
CONVOLUTION_BOUNDS = BOUNDS | {"float32": 5e-6}
SMOOTH = ["lstm", "gru", "rnn_tanh", "vanilla_gru", "augru", "minimal_gated"]
EVERY = [*samples.CELLS, *cells.__all__]


# With these, calls that are small enough for the oracles are cut up as large ones are.
SMALL_PIECES = {
    "rnn.tape._CHUNK_TOKENS": 3,
    "rnn.tape._CHUNK_BYTES": 0,
    "rnn.forward.WINDOW_BYTES": 1,
    "rnn.forward._PIPELINE_CYCLES": 1,
    "rnn.launch.LONGEST_TASK": 1,
    "rnn.plan._MOST_ROWS": 5,
    "rnn.plan._START": 0,
    "conv.plan.usual_cache": lambda: 4096,
    "conv.plan._WORTH_A_THREAD": 100,
}


@pytest.fixture
def small_pieces(monkeypatch, seed):
    """On odd seeds."""
    for name, value in SMALL_PIECES.items() if seed % 2 else ():
        monkeypatch.setattr(f"recurra.cpu.{name}", value)


def size(draw, most):
    return int((most + 1) ** draw.random())


def in_any_form(draw, array):
    forms = {
        name: form
        for name, form in samples.FORMS.items()
        if array.itemsize > 2 or name in ("fortran", "sliced")
    }
    return draw.choice(list(forms.values()))(array) if draw.random() < 0.5 else array


def any_layer(draw):
    dtype = draw.choice(["float32", "float32", "float64", "float64", "float16", "bfloat16"])
    # A corner, or a norm, turns a rounding into a large change, which only float64 is too fine to meet.
    name = draw.choice(EVERY if dtype == "float64" else SMOOTH)
    fields = dict(draw.choice([{}, *samples.STRUCTURES.values()]), dtype=dtype)
    fields["algo"] = draw.choice(["auto", "standard", "persist_static"])
    is_recurrent = name != "min_gru"
    heads = draw.choice([1, 1, 1, 2, 3]) if is_recurrent else 1
    hidden = heads * (size(draw, 150 // heads) + 7 * ("norm" in name))
    if heads == 1 and hidden > 1 and name in ("lstm", "peepholes", "layer_norm_lstm") and draw.random() < 0.5:
        fields["proj_size"] = draw.randint(hidden // 2, hidden - 1)
    for kind in ("dropout", "input_dropout", "recurrent_dropout", "weight_dropout", "zoneout"):
        if draw.random() < 0.15 and (is_recurrent or kind not in ("recurrent_dropout", "weight_dropout")):
            dropouts = [DropoutDescriptor(0.3, draw.getrandbits(64)) for _ in range(4)]
            states = samples.layer(getattr(cells, name, name), 1, 1).descriptor.cell.state_count
            fields[kind] = dropouts[:states] if kind == "zoneout" else dropouts[0]
    rnn = samples.guarded_layer(getattr(cells, name, name), size(draw, 600), hidden, heads=heads, **fields)
    return rnn, getattr(equations, name, None)


def any_arguments(draw, rnn, steps, rows):
    given = samples.everything(rnn, steps, rows, draw.getrandbits(32))
    given["lengths"] = [draw.randint(0, steps) for _ in range(rows)]
    given = {name: value for name, value in given.items() if draw.random() < 0.5}
    if "lengths" not in given and draw.random() < 0.4:
        given["mask"] = np.array([[draw.random() < 0.6 for _ in range(rows)] for _ in range(steps)])
    if "resets" not in given:
        given.pop("reset_state", None)
    if rnn.descriptor.mode == cells.slstm:  # its normaliser is positive
        given |= {name: tuple(map(np.abs, given[name])) for name in given.keys() & {"state", "reset_state"}}
    given |= {name: samples.normal(steps, rows) / 2 for name in rnn.descriptor.cell.inputs}
    return given | {"all_states": draw.random() < 0.2}


@pytest.mark.parametrize("seed", range(4 * SCALE))
def test_recurrent_layers(threads, small_pieces, seed):
    draw = random.Random(seed)
    rnn, function = any_layer(draw)
    d, bound = rnn.descriptor, BOUNDS[rnn.descriptor.dtype]
    for _ in range(CALLS):
        threads(size(draw, 16))
        steps, rows = (size(draw, 6), size(draw, 14)) if draw.random() < 0.9 else (draw.randint(17, 40), 2)
        x, given = samples.inputs(rnn, steps, rows), any_arguments(draw, rnn, steps, rows)
        if draw.random() < 0.6:
            expected = oracle.run(d, rnn.weights, x, equations=function, **given)
            oracle.assert_close(rnn(in_any_form(draw, x), **given), expected, bound, least=0.1)
        else:
            factors = masks.next_call(d)
            between = [factors("dropout", k, (steps, rows, d.output_size)) for k in range(d.num_layers)]
            oracle.check_gradients(
                rnn, x, draw.random() < 0.3, between, function, factors, bound, 0.1, **given
            )


@pytest.mark.parametrize("seed", range(4 * SCALE))
def test_long_calls_have_the_same_bits_for_any_thread_count(threads, seed):
    """These are too long for the oracle, and long enough for windows, pipelines and chunks."""
    draw = random.Random(seed)
    rnn, _ = any_layer(draw)

    def results(x, recompute, given):
        y, state, backward = copy.deepcopy(rnn).vjp(x, recompute=recompute, **given)  # with the same masks
        return [rnn(x, **given), y, state, backward(y, state)]

    for _ in range(CALLS // 6):
        rows = size(draw, 60)
        steps = draw.randint(1, 2000 // rows)
        call = samples.inputs(rnn, steps, rows), draw.random() < 0.5, any_arguments(draw, rnn, steps, rows)
        threads(1)
        expected = results(*call)
        for count in (2, 2 + size(draw, 30)):
            threads(count)
            np.testing.assert_equal(results(*call), expected)


@pytest.mark.parametrize("seed", range(4 * SCALE))
def test_convolutions(threads, small_pieces, seed):
    draw = random.Random(seed)
    dtype, groups = (
        draw.choice(["float32", "float32", "float64", "float16", "bfloat16"]),
        draw.choice([1, 1, 1, 2, 3]),
    )
    kernel = draw.choice([(3, 3), (3, 3), (3, 3), (5, 5), (1, 1), (size(draw, 7), size(draw, 7))])
    tile = draw.choice(["auto", "auto", "direct", *{(3, 3): [2, 4], (5, 5): [2]}.get(kernel, [])])
    inputs, outputs = (groups * size(draw, 200 // groups) for _ in range(2))
    weight = samples.normal(outputs, inputs // groups, *kernel, dtype=dtype)
    bias, (top, bottom, left, right) = (
        samples.normal(outputs, dtype=dtype),
        (draw.randint(0, 3) for _ in range(4)),
    )
    layout, axes = draw.choice([("nchw", (0, 1, 2, 3)), ("nhwc", (0, 2, 3, 1))])
    conv = Conv2d(weight, bias, ((top, bottom), (left, right)), layout, groups=groups, tile=tile, dtype=dtype)
    for _ in range(CALLS):
        threads(size(draw, 16))
        sides = max(kernel[0] - top - bottom, size(draw, 24)), max(kernel[1] - left - right, size(draw, 40))
        x = samples.normal(size(draw, 4), inputs, *sides, seed=draw.getrandbits(32), dtype=dtype)
        leaves = [each.requires_grad_() for each in oracle.tensors([x, weight, bias])]
        padded = functional.pad(leaves[0], (left, right, top, bottom))
        expected = functional.conv2d(padded, *leaves[1:], groups=groups).permute(axes)
        images = in_any_form(draw, np.ascontiguousarray(x.transpose(axes)))
        if draw.random() < 0.6:
            oracle.assert_close(conv(images), expected, CONVOLUTION_BOUNDS[dtype], least=1)
            continue
        y, backward = conv.vjp(images)
        dy = samples.normal(*y.shape, seed=5, dtype=dtype)
        dx, others = backward(in_any_form(draw, dy))
        exact = torch.autograd.grad(expected, leaves, oracle.tensors(dy))
        found = [y, dx, others["weight"], others["bias"]]
        oracle.assert_close(
            found, [expected, exact[0].permute(axes), *exact[1:]], CONVOLUTION_BOUNDS[dtype], least=1
        )
