"""The graph package alone, against PyTorch. tests/onnx_models draws graphs of all its operations."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from recurra import RNN, RNNDescriptor, graph, ops
from recurra.descriptors.conv import ConvDescriptor
from recurra.jit import compiler
from recurra.runtime import tuning
from recurra.runtime.pool import own_team


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def run(program, sizes, *arrays):
    sized = program.sized(sizes)
    results = [np.empty(layout.shape, layout.dtype) for layout in sized.outputs]
    assert sized.prepare(2, own_team).run(*(each.ctypes.data for each in (*arrays, *results))) == 0
    return results


def convolve(x, weight, bias=None, **options):
    descriptor = ConvDescriptor.of(weight.shape, "float32", **options)
    return graph.convolve(
        x, descriptor, graph.constant(weight), None if bias is None else graph.constant(bias)
    )


def test_convolution_then_lstm_then_convolution_is_one_foreign_call(monkeypatch):
    first, last, bias = normal(16, 8, 3) / 5, normal(4, 12, 5) / 8, normal(16)
    rnn, builder = RNN(RNNDescriptor("lstm", 16, 12), seed=0), graph.Builder()
    x = builder.input((2, 8, builder.size(30)), "float32")
    features = graph.elementwise(ops.relu, convolve(x, first, bias, padding=1))
    y, (h, _) = graph.recur(graph.permute(features, (2, 0, 1)), rnn.descriptor, rnn.weights)
    program = builder.finish([convolve(graph.permute(y, (1, 2, 0)), last), h])
    assert len(program.steps) == 3
    run(program, [30], normal(2, 8, 30))  # it packs the weights

    for length in (30, 47):
        given, launches, launch, kernels = normal(2, 8, length), [], own_team().launch, len(compiler._loaded)
        with monkeypatch.context() as patch:
            patch.setattr(own_team(), "launch", lambda frame: launches.append(1) or launch(frame))  # noqa: B023
            found = run(program, [length], given)
        assert launches == [1] and len(compiler._loaded) == kernels
        features = functional.conv1d(*map(torch.from_numpy, (given, first, bias)), padding=1).relu()
        y, (h, _) = rnn(features.permute(2, 0, 1).numpy())
        expected = functional.conv1d(torch.from_numpy(y).permute(1, 2, 0), torch.from_numpy(last))
        np.testing.assert_allclose(found[0], expected, atol=1e-5)
        np.testing.assert_allclose(found[1], h, atol=1e-5)


def pooled_and_normalised(packed=None):
    """A program for any length, and what PyTorch gives."""
    first, last, builder = normal(32, 16, 7) / 10, normal(32, 8, 4) / 8, graph.Builder(packed)
    x = convolve(builder.input((1, 16, builder.size(3000)), "float32"), first, padding=6, dilation=2)
    x = graph.pool(graph.normalize(x, [2], 1e-5), "mean", [3], [2], [(0, 0)], [1])
    y = convolve(graph.pad(x, {2: (1, 0)}, "reflect"), last, stride=2, transposed=True)

    def expected(given):
        x = functional.conv1d(torch.from_numpy(given), torch.from_numpy(first), padding=6, dilation=2)
        x = functional.pad(functional.avg_pool1d(functional.instance_norm(x), 3, 2), (1, 0), "reflect")
        return functional.conv_transpose1d(x, torch.from_numpy(last), stride=2)

    return builder.finish([y]), expected


def test_a_new_length_fills_in_a_pattern_and_gets_the_bits_of_its_own_recording(guard_pages, monkeypatch):
    (program, expected), emit, emitted = pooled_and_normalised(), graph.Sized.emit, []
    monkeypatch.setattr(graph.Sized, "emit", lambda *given: emitted.append(length) or emit(*given))
    for length in (3000, 3001, 2600, 3333, 3900, 9000, 8111, 2999):
        given = normal(1, 16, length)
        (found,) = run(program, [length], given)
        np.testing.assert_allclose(found, expected(given), atol=2e-5)
    assert emitted == [3000, 3001, 9000]
    np.testing.assert_array_equal(found, run(pooled_and_normalised()[0], [length], given)[0])


def test_a_length_that_stays_hot_gets_its_own_recording(monkeypatch):
    monkeypatch.setattr(tuning, "_FIRST_REST_CYCLES", 0)
    (program, expected), given = pooled_and_normalised(), normal(1, 16, 2500)
    *_, sized = every = [program.sized([length]) for length in (3000, 3001, 2500)]
    *_, call = [each.prepare(2) for each in every]
    found = np.empty(sized.outputs[0].shape, np.float32)
    assert "3001" in call.notes[0]
    for _ in range(12):
        call.run(given.ctypes.data, found.ctypes.data)
    assert "2500" in call.notes[0]
    np.testing.assert_allclose(found, expected(given), atol=2e-5)


@pytest.mark.parametrize("saves_memory", [False, True])
def test_saving_memory_keeps_no_transformed_weights(saves_memory):
    (program, expected), given = (
        pooled_and_normalised(packed := graph.Packed(saves_memory)),
        normal(1, 16, 3000),
    )
    np.testing.assert_allclose(run(program, [3000], given)[0], expected(given), atol=2e-5)
    assert any(each._forms for each in packed._snapshots.values()) != saves_memory


def test_a_densely_connected_block_copies_nothing(guard_pages):
    weights = [normal(16, 16 * count, 3, 3) / 12 for count in (1, 1, 2, 3)]
    builder, given = graph.Builder(), normal(1, 16, 6, 7)
    pieces = [convolve(builder.input(given.shape, "float32"), weights[0], padding=1)]
    expected = [functional.conv2d(torch.from_numpy(given), torch.from_numpy(weights[0]), padding=1)]
    for weight in weights[1:]:
        pieces.append(graph.elementwise(ops.relu, convolve(graph.concatenate(pieces, 1), weight, padding=1)))
        expected.append(functional.conv2d(torch.cat(expected, 1), torch.from_numpy(weight), padding=1).relu())
    program = builder.finish(pieces[-1:])
    assert len(program.steps) == len(weights)
    np.testing.assert_allclose(run(program, [], given)[0], expected[-1], atol=2e-5)


@pytest.mark.parametrize(
    "mode, theirs", [("constant", "constant"), ("reflect", "reflect"), ("edge", "replicate")]
)
def test_a_convolution_takes_in_the_padding_and_the_work_around_it(mode, theirs):
    builder, given, weight = graph.Builder(), normal(1, 16, 20), normal(16, 16, 3) / 7
    x = builder.input(given.shape, "float32")
    y = convolve(graph.pad(graph.elementwise(ops.elu, x), {2: (2, 0)}, mode), weight)
    program = builder.finish([graph.elementwise(lambda y, x: ops.tanh(y + x), y, x)])
    padded = functional.pad(functional.elu(torch.from_numpy(given)), (2, 0), theirs)
    expected = np.tanh(functional.conv1d(padded, torch.from_numpy(weight)).numpy() + given)
    assert len(program.steps) == 1
    np.testing.assert_allclose(run(program, [], given)[0], expected, atol=1e-5)


def test_sizes_for_which_the_graph_would_differ_are_refused():
    builder = graph.Builder()
    a, b = (builder.input((builder.size(5), 3), "float32") for _ in "ab")
    program = builder.finish([graph.elementwise(lambda a, b: a + b, a, b)])
    assert program.sized([9, 9]).outputs[0].shape == (9, 3)
    assert program.sized([9, 1]) is None and program.sized([9, 8]) is None


def test_group_norm_and_adaptive_pooling(guard_pages):
    builder, given, scale = graph.Builder(), normal(2, 12, 7, 5), normal(12)
    y = graph.group_norm(builder.input(given.shape, "float32"), 3, 1e-5, graph.constant(scale))
    (found,) = run(builder.finish([graph.adaptive_pool(y, "mean", (3, 2))]), [], given)
    expected = functional.group_norm(torch.from_numpy(given), 3, torch.from_numpy(scale))
    np.testing.assert_allclose(found, functional.adaptive_avg_pool2d(expected, (3, 2)), atol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
def test_a_change_of_layout_on_every_target(target, guard_pages, dtype):
    builder, given, bias = graph.Builder(), normal(2, 37, 83).astype(dtype), normal(37).astype(dtype)
    x = graph.permute(builder.input(given.shape, dtype), (0, 2, 1))
    (found,) = run(
        builder.finish([graph.elementwise(lambda x, b: x + b, x, graph.constant(bias))]), [], given
    )
    np.testing.assert_array_equal(found, given.transpose(0, 2, 1) + bias)


@pytest.mark.parametrize("name", ["sin", "cos", "erf"])
def test_functions_that_cells_lack(dot_target, name):
    given = np.float32(
        [*np.linspace(-50, 50, 4001), *np.geomspace(1e-20, 1e20, 400), np.inf, -np.inf, np.nan]
    )
    builder = graph.Builder()
    y = graph.elementwise(getattr(graph, name), builder.input(given.shape, "float32"))
    expected = getattr(torch, name)(torch.from_numpy(given).double())
    np.testing.assert_allclose(run(builder.finish([y]), [], given)[0], expected, rtol=0, atol=4e-7)


def test_a_terminal_is_shown_the_progress_of_a_slow_start(monkeypatch, capsys):
    monkeypatch.setattr("recurra.graph.program._PATIENCE", -1)
    builder = graph.Builder()
    program = builder.finish([graph.elementwise(ops.relu, builder.input([3], "float32"))])
    for is_terminal in (False, True):
        monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)  # noqa: B023
        run(program, [], normal(3))
        assert ("preparing kernels, 0 of 1" in capsys.readouterr().err) == is_terminal
