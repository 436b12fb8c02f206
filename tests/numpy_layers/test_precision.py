"""float16, bfloat16, allow_tf32 and int8 for recurrent layers."""

import pickle

import equations
import masks
import numpy as np
import oracle
import pytest
import samples

import recurra
from recurra import RNN, DropoutDescriptor, RNNDescriptor, cells
from recurra.cpu.matmul import panels
from recurra.cpu.matmul.quantizing import to_int8
from recurra.cpu.rnn import forward
from recurra.operators.rnn.weights import dequantize

ROUNDING = {"float16": 2.0**-11, "bfloat16": 2.0**-8}  # the most that one rounding is off by


@pytest.fixture
def always_narrow(monkeypatch, fresh_engines):
    """Small matrices take the narrow products too."""
    monkeypatch.setattr(panels, "_NARROWING_PAYS", (1, 1))
    monkeypatch.setattr(panels, "_WIDENING_PAYS", (1, 1))


def operands(rnn):
    return {matrix.panels.dot.right for *_, matrix in rnn._stack.forward_matrices()}


def test_bfloat16_on_each_kind_of_target(dot_target, always_narrow, guard_pages, threads):
    threads(3)
    rnn = samples.guarded_layer("gru", 37, 70, dtype="bfloat16", algo="persist_static")
    assert operands(rnn) == {
        "int16" if dot_target.pair_instruction and "bf16" not in dot_target.name else "bfloat16"
    }
    x, given = samples.inputs(rnn, 9, 7), samples.everything(rnn, 9, 7)
    oracle.check(rnn, x, tolerance=ROUNDING["bfloat16"], **given)
    oracle.check_gradients(rnn, x, tolerance=2 * ROUNDING["bfloat16"], **given)


@pytest.mark.parametrize(
    "dtype, name, fields",
    [
        ("float16", "peepholes", {"proj_size": 7, "num_layers": 2, "bidirectional": "sum"}),
        ("bfloat16", "gru", {"input_mode": "skip", "num_layers": 2, "reverse": True}),
        ("float16", "layer_norm_gru", {"heads": 2, "weight_dropout": 0.5, "input_dropout": 0.5}),
    ],
)
def test_narrow_types_forward_and_backward(always_narrow, guard_pages, dtype, name, fields):
    fields = {k: DropoutDescriptor(v, seed=0) if "dropout" in k else v for k, v in fields.items()}
    rnn = samples.guarded_layer(getattr(cells, name, name), 5, 18, dtype=dtype, **fields)
    x, function = samples.inputs(rnn, 6, 5), getattr(equations, name, None)
    y, state = oracle.check(rnn, x, function, ROUNDING[dtype], **samples.everything(rnn))
    assert (y.dtype, oracle.as_list(state)[0].dtype) == (dtype, np.float32)
    for steps in (1, 6):  # weights as they lie, and packed
        factors = masks.next_call(rnn.descriptor)
        dx, dstate, dweights = oracle.check_gradients(
            rnn,
            x[:steps, : 1 + steps],
            False,
            None,
            function,
            factors,
            2 * ROUNDING[dtype],
            state=samples.state(rnn, min(5, 1 + steps)),
        )
    assert {dx.dtype, *(each.dtype for each in dweights.values())} == {np.dtype(dtype)}
    assert oracle.as_list(dstate)[0].dtype == np.float32


def test_narrow_arrays_pass_through_windows(monkeypatch, guard_pages, threads):
    threads(3)
    monkeypatch.setattr(forward, "WINDOW_BYTES", 1)
    rnn = samples.layer("gru", 5, 18, dtype="float16", num_layers=3)
    oracle.check(rnn, samples.inputs(rnn, 200, 2), tolerance=ROUNDING["float16"], lengths=[170, 200])


def test_a_streams_slow_cell_is_not_rounded():
    weights = {name: np.zeros(shape) for name, shape in RNNDescriptor("lstm", 1, 1).weight_shapes.items()}
    weights["bias_ih_l0"][1] = 8  # it forgets 1 / 2981 at a step, which bfloat16 cannot see
    stream = RNN.from_weights(weights, dtype="bfloat16").stream()
    stream.state = np.ones((1, 1, 1)), np.ones((1, 1, 1))
    for _ in range(1000):
        y = stream([[0]])
    assert y.dtype == "bfloat16"
    np.testing.assert_allclose(stream.state[1], (1 + np.exp(-8)) ** -1000, rtol=1e-3)


@pytest.mark.parametrize(
    "dtype, math_dtype",
    [("float32", "float16"), ("float32", "bfloat16"), ("float16", "bfloat16"), ("bfloat16", "float64")],
)
def test_a_senseless_pair_of_types_is_named(dtype, math_dtype):
    with pytest.raises(ValueError, match=f"math_dtype is '{math_dtype}'; expected .* for dtype '{dtype}'"):
        RNNDescriptor("gru", 1, 1, dtype=dtype, math_dtype=math_dtype)


def test_narrow_layers_save_and_convert(tmp_path):
    for dtype in ROUNDING:
        rnn = samples.layer("gru", 5, 18, dtype=dtype, math_dtype=dtype)
        rnn.save(tmp_path / "layer")
        x = samples.inputs(rnn)
        for other in (
            recurra.load(tmp_path / "layer"),
            RNN.from_cudnn(rnn.descriptor, rnn.to_cudnn().tobytes()),
        ):
            assert other(x)[0].tobytes() == rnn(x)[0].tobytes()
    with pytest.raises(ValueError, match="past float16's range"):
        RNN.from_weights(
            {name: 1e7 * each.astype("f") for name, each in rnn.weights.items()}, dtype="float16"
        )


@pytest.mark.parametrize("depth", [1, 131, 2500])
def test_int8_is_its_definition_with_no_saturation(dot_target, always_narrow, guard_pages, depth):
    identity = recurra.CellDescriptor("vanilla_rnn", gate_activations=["affine"])
    weights = samples.layer(identity, depth, 70).weights
    extreme = np.sign(weights["weight_ih_l0"][:35])
    matrix = np.concatenate([extreme, weights["weight_ih_l0"][35:]])
    matrix = dequantize(*to_int8(matrix))  # such large weights would otherwise stay in floats
    rnn = RNN.from_weights(dict(weights, weight_ih_l0=matrix), mode=identity).quantize()
    assert operands(rnn) == {"int8"}
    x = np.concatenate(
        [extreme[:2], -extreme[:1], samples.normal(5, depth) * 10.0 ** np.arange(-2, 3)[:, None]]
    )
    scales = np.abs(x).max(axis=1, keepdims=True) / 127
    rounded = np.round(x / scales) * scales
    for rows in (1, 2, 8):
        expected = (
            rounded[:rows] @ rnn.weights["weight_ih_l0"].T + weights["bias_ih_l0"] + weights["bias_hh_l0"]
        )
        for found, row in zip(rnn(x[None, :rows])[0][0], expected, strict=True):
            oracle.assert_close(found, row, 1e-5)


@pytest.mark.parametrize(
    "name, fields",
    [
        ("lstm", {"proj_size": 70, "num_layers": 2, "bidirectional": True}),
        ("vanilla_gru", {"dtype": "bfloat16"}),
        ("slstm", {"heads": 2}),
    ],
)
def test_int8_cells_are_close_and_their_rows_independent(guard_pages, threads, name, fields):
    threads(3)
    exact = samples.layer(getattr(cells, name, name), 64, 128, algo="persist_static", **fields)
    rnn, x = exact.quantize(), samples.inputs(exact, 12, 5)
    assert operands(rnn) == {"int8"}
    y, _ = rnn(x, lengths=[12, 3, 7, 12, 1])
    oracle.assert_close(y, exact(x, lengths=[12, 3, 7, 12, 1])[0], 2e-2)
    x[:, 1], x[2, 2, 5], x[2, 3, 5] = 1e30, np.nan, np.inf
    threads(1)
    changed, _ = rnn(x, lengths=[12, 3, 7, 12, 1])
    assert changed[:, ::4].tobytes() == y[:, ::4].tobytes()
    assert np.isnan(changed[2, 2]).all() and (name == "slstm" or np.isfinite(changed[:, 3]).all())


@pytest.mark.parametrize("inputs", [40, 256])
@pytest.mark.parametrize("feature, weight", [(100, 1), (100, 0.01), (1, 900)])
def test_int8_bears_features_and_weights_of_unlike_sizes(tmp_path, guard_pages, inputs, feature, weight):
    exact = samples.layer("lstm", inputs, 256, num_layers=3)
    x, first = samples.inputs(exact, 30, 3), exact.weights["weight_ih_l0"].copy()
    x[..., 7] *= feature
    first[:, 7] *= weight
    exact = exact.with_weights({**exact.weights, "weight_ih_l0": first})
    rnn = exact.quantize()
    oracle.assert_close(rnn(x)[0], exact(x)[0], 1.5e-2)
    rnn.save(tmp_path / "layer")
    for other in (recurra.load(tmp_path / "layer"), pickle.loads(pickle.dumps(rnn)), rnn.quantize()):
        np.testing.assert_array_equal(other(x)[0], rnn(x)[0])


def test_a_matrix_that_was_saved_as_int8_stays_so(tmp_path):
    """Version 0.1 rounded every matrix."""
    exact = samples.layer("gru", 64, 64)
    integers, scales = to_int8(900 * exact.weights["weight_ih_l0"])
    stored = {**exact.weights, "weight_ih_l0": integers, "weight_ih_l0:scale": scales}
    rnn = RNN(exact.descriptor.replace(quantized=True), stored)
    np.testing.assert_array_equal(rnn._weights["weight_ih_l0"], integers)


def test_int8_does_not_drift():
    exact = samples.layer("lstm", 64, 128)
    x = samples.inputs(exact, 10_000, 1)
    y, expected = exact.quantize()(x)[0], exact(x)[0]
    first, last = (np.linalg.norm((y - expected)[part]) for part in (slice(1000), slice(-1000, None)))
    assert last < 1.1 * first < 2e-2 * np.linalg.norm(expected[:1000])


def test_a_quantised_layer_saves_small_and_whole(tmp_path):
    exact = samples.layer("lstm", 256, 256, dtype="float64")
    rnn, x = exact.quantize(), samples.inputs(exact)
    rnn.save(tmp_path / "small")
    assert (tmp_path / "small").stat().st_size < 0.26 * 4 * sum(each.size for each in exact.weights.values())
    others = recurra.load(tmp_path / "small"), pickle.loads(pickle.dumps(rnn)), rnn.quantize()
    for other in (*others, rnn.with_weights(rnn.weights)):
        np.testing.assert_array_equal(other(x)[0], rnn(x)[0])
    np.testing.assert_array_equal(rnn.stream(3)(x), rnn(x)[0])
    with pytest.raises(ValueError, match="quantised, for inference"):
        rnn.vjp(x)
    with pytest.raises(ValueError, match=r"weight_hh_l0.* holds NaN"):
        exact.with_weights({**exact.weights, "weight_hh_l0": np.full((1024, 256), np.nan)}).quantize()


@pytest.mark.parametrize("smallest", [1e-4, 1e-2, 1])
@pytest.mark.parametrize("is_compensated", [False, True])
def test_allow_tf32_stays_within_its_bound_on_uneven_features(
    dot_target, guard_pages, smallest, is_compensated
):
    exact, scales = samples.layer("gru", 259, 70), np.geomspace(smallest, 1e4 * smallest, 259)
    if is_compensated:
        exact = exact.with_weights({**exact.weights, "weight_ih_l0": exact.weights["weight_ih_l0"] / scales})
    rnn, x = (
        RNN(exact.descriptor.replace(allow_tf32=True), exact.weights),
        samples.inputs(exact, 9, 7) * scales,
    )
    assert operands(rnn) == {"int16" if dot_target.pair_instruction else "float32"}
    x[:, 2] *= 1e3
    x[4, 3, 0] = np.inf
    for row, expected in zip(*(each(x)[0].swapaxes(0, 1) for each in (rnn, exact)), strict=True):
        oracle.assert_close(row, expected, 1e-3)


def test_allow_tf32_is_off_unless_asked_for_and_leaves_training_exact():
    exact = samples.layer("gru", 259, 70)
    rnn, x = RNN(exact.descriptor.replace(allow_tf32=True), exact.weights), samples.inputs(exact)
    assert operands(exact) == {"float32"}
    np.testing.assert_array_equal(rnn.vjp(x)[0], exact.vjp(x)[0])
