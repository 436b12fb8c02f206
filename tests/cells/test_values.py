"""Users' cells against the same equations looped in PyTorch float64, forward and backward."""

import functools

import equations
import masks
import numpy as np
import oracle
import pytest
import samples
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import recurra
from recurra import RNN, DropoutDescriptor, RNNDescriptor, cells

TOLERANCE = 1e-11  # of float64, through layer norms of a few units


def layer(cell, hidden=19, **fields):
    """With no weight at its first value, which could hide a mistake."""
    rnn = samples.layer(cell, 5, hidden, **{"dtype": "float64"} | fields)
    generator = np.random.default_rng(4)
    return rnn.with_weights({n: w + 0.1 * generator.standard_normal(w.shape) for n, w in rnn.weights.items()})


def arguments(rnn, steps=5, rows=4):
    given = samples.everything(rnn, steps, rows)
    if rnn.descriptor.mode == cells.slstm:  # its normaliser is positive
        given |= {name: tuple(map(np.abs, given[name])) for name in ("state", "reset_state")}
    return given | {name: samples.normal(steps, rows, seed=9) / 2 for name in rnn.descriptor.cell.inputs}


def check_both(rnn, function, steps=5, rows=4, tolerance=TOLERANCE, **options):
    x, given = samples.inputs(rnn, steps, rows), arguments(rnn, steps, rows) | options
    oracle.check_gradients(rnn, x, equations=function, tolerance=tolerance, **given)
    given.pop("recompute", None)
    oracle.check(rnn, x, function, tolerance, **given)


@pytest.mark.parametrize("name", cells.__all__)
def test_shipped_cells_in_a_stack(guard_pages, threads, name):
    threads(3)
    rnn = layer(getattr(cells, name), num_layers=2, bidirectional=True, algo="persist_static")
    check_both(rnn, getattr(equations, name))


@pytest.mark.parametrize("name, heads", [("layer_norm_gru", 1), ("slstm", 2)])
def test_float32_on_every_target(target, guard_pages, name, heads):
    rnn = layer(getattr(cells, name), 74, dtype="float32", heads=heads)
    x = samples.inputs(rnn)
    oracle.check(rnn, x, getattr(equations, name))


@pytest.mark.parametrize(
    "name, hidden, heads",
    [("slstm", 36, 4), ("layer_norm_gru", 6, 2), ("minimal_gated", 5, 5), ("lstm", 64, 2)],
)
def test_heads(guard_pages, threads, name, hidden, heads):
    threads(3)
    rnn = layer(getattr(cells, name, name), hidden, heads=heads, algo="persist_static")
    assert rnn.weights["weight_hh_l0"].shape[1] == hidden // heads
    check_both(rnn, getattr(equations, name, None), steps=9, recompute=heads == 2)


def test_thread_counts_change_no_bit(threads):
    rnn, found = layer(cells.layer_norm_lstm, algo="persist_static", num_layers=2), []
    for count in (1, 2, 5):
        threads(count)
        y, _, backward = rnn.vjp(samples.inputs(rnn, 7, 3), lengths=[7, 2, 5], resets=np.eye(7, 3))
        dx, _, dweights = backward(y)
        found.append([y, dx, *dweights.values()])
    np.testing.assert_equal(found[1:], found[:1] * 2)


def test_slstm_survives_extreme_gates():
    rnn = layer(cells.slstm, 36, heads=4, dtype="float32")
    y, state, backward = rnn.vjp(1e3 * samples.inputs(rnn, 40))
    assert np.abs(y).max() <= 1.001 and np.isfinite(state).all() and np.isfinite(backward(y)[0]).all()


def every_operation(ops, wx, rh, state, scale):
    a, b, h = wx[0] + rh[0], wx[1] - rh[1], state[0]
    results = [getattr(ops, name)(a) for name in UNARY]
    results += [
        ops.log(1 + a * a),
        ops.sqrt(2 + ops.tanh(b)),
        ops.minimum(a, b),
        ops.maximum(h, 0),
        ops.abs(h),
    ]
    results += [a / (3 + b**2), 1 / (2 + h**4), (1 + a**2) ** -1.5, 2**b, (2 + ops.tanh(a)) ** b, -a, abs(b)]
    results += [
        ops.clip(a, -0.2, scale + 1),
        ops.where((a >= b) & ~(h == 0) | (b < -0.5), a, 0.1),
        a * (b != h),
    ]
    results += [
        ops.mean(a) * ops.exp(ops.mean(b * scale)),
        ops.layer_norm(b),
        np.sqrt(2) * a,
        ops.sqrt(2) - a,
    ]
    return (ops.tanh(sum(each * (0.1 + 0.01 * k) for k, each in enumerate(results))),)


UNARY = "exp expm1 sigmoid tanh relu elu silu softsign softplus log_sigmoid hard_sigmoid".split()  # noqa: SIM905


@pytest.mark.parametrize("dtype, tolerance", [("float64", TOLERANCE), ("float32", 1e-5)])
def test_every_operation_and_its_derivative(dtype, tolerance):
    cell = recurra.cell(gates=2, vectors=["scale"])(functools.partial(every_operation, recurra.ops))
    rnn, function = layer(cell, 8, dtype=dtype), functools.partial(every_operation, equations.ops)
    zeros = np.zeros((1, 3, 8))  # where maximum ties, and abs has its corner
    oracle.check_gradients(rnn, samples.inputs(rnn), equations=function, tolerance=tolerance, state=zeros)


LEAVES = st.one_of(
    st.tuples(st.sampled_from(["wx", "rh", "state", "v"]), st.integers(0, 5)),
    st.sampled_from([("extra",), ("constant", 0.5), ("constant", -1.25)]),
)
TREES = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.tuples(st.sampled_from(["tanh", "sigmoid", "softplus", "abs", "mean", "mean"]), inner),
        st.tuples(st.sampled_from(["add", "subtract", "multiply", "maximum"]), inner, inner),
        st.tuples(st.just("where"), inner, inner, inner),
        st.tuples(st.just("of"), st.integers(0, 5), inner),
    ),
    max_leaves=7,
)


def from_trees(trees, gates, ops, wx, rh, state, v, extra):
    def value(op, *args):
        if op in ("wx", "rh", "state", "v"):
            return {"wx": wx, "rh": rh, "state": state, "v": v}[op][
                args[0] % {"state": len(trees), "v": 2}.get(op, gates)
            ]
        if op in ("extra", "constant"):
            return args[0] if args else extra
        if op == "of":
            return rh.of(args[0] % gates, value(*args[1]))
        a, *rest = (value(*each) for each in args)
        if op == "where":
            return ops.where(ops.tanh(a) > 0.1, *rest)
        if op in ("add", "subtract", "multiply"):
            return a + rest[0] if op == "add" else a - rest[0] if op == "subtract" else a * rest[0]
        return getattr(ops, op)(a, *rest)

    first, *others = (value(*tree) for tree in trees)
    return ops.tanh(first + wx[0]), *others


@settings(max_examples=14, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(TREES, min_size=1, max_size=3), st.integers(1, 3), st.data())
def test_random_cells(guard_pages, threads, trees, gates, data):
    function = functools.partial(from_trees, trees, gates)
    declare = recurra.cell(gates=gates, states=len(trees), vectors={"v": [None, 1]}, inputs=["extra"])
    hidden, heads = data.draw(st.sampled_from([(1, 1), (3, 1), (21, 1), (16, 1), (20, 2)]))
    threads(data.draw(st.integers(1, 4)))
    fields = data.draw(st.sampled_from([{}, *samples.STRUCTURES.values()]))
    cell = declare(functools.partial(function, recurra.ops))
    rnn = layer(cell, hidden, heads=heads, algo="persist_static", **fields)
    extra = samples.normal(4, 3, data.draw(st.sampled_from([1, hidden])), seed=8)
    flags = {name: data.draw(st.booleans()) for name in ("all_states", "recompute")}
    check_both(rnn, functools.partial(function, equations.ops), 4, 3, extra=extra, **flags)


def dropouts(*names):
    return {name: DropoutDescriptor(0.2 + 0.1 * k, seed=k) for k, name in enumerate(names)}


@pytest.mark.parametrize(
    "name, fields, recompute",
    [
        ("lstm", {"proj_size": 7, "bidirectional": True}, False),
        ("gru", {"input_mode": "skip", "reverse": True}, True),
        ("layer_norm_gru", {"bidirectional": "sum"}, False),
        ("minimal_gated", {"heads": 2}, False),
    ],
)
def test_regularisers_draw_the_documented_masks(guard_pages, threads, name, fields, recompute):
    threads(3)
    fields = fields | dropouts("input_dropout", "recurrent_dropout", "weight_dropout")
    zoneout = [DropoutDescriptor(0.3, seed=k) for k in range(2 if name == "lstm" else 1)]
    rnn = layer(
        getattr(cells, name, name), 18, num_layers=2, zoneout=zoneout, algo="persist_static", **fields
    )
    x, function = samples.inputs(rnn, 5, 4), getattr(equations, name, None)
    for options in (arguments(rnn), {}):
        factors = masks.next_call(rnn.descriptor)
        oracle.check_gradients(rnn, x, recompute, None, function, factors, TOLERANCE, **options)
    oracle.check(rnn, x, function, TOLERANCE, **arguments(rnn))


def test_regularisers_in_a_pipeline_of_layers(guard_pages, threads, caplog):
    threads(2)
    fields = dropouts("dropout", "input_dropout", "recurrent_dropout", "zoneout")
    rnn = layer("gru", 18, num_layers=2, **fields)
    factors = masks.next_call(rnn.descriptor)
    between = [factors("dropout", 0, (600, 1, 18))]
    with caplog.at_level("INFO", "recurra"):
        oracle.check_gradients(rnn, samples.inputs(rnn, 600, 1), masks=between, factors=factors)
    assert "layers side by side" in caplog.text


def test_zoneout_on_heads_of_one_unit_compiles():
    rnn = layer(
        "rnn_tanh", 3, heads=3, zoneout=DropoutDescriptor(0.3, seed=0), input_mode="skip", dtype="float16"
    )
    oracle.check_gradients(rnn, samples.inputs(rnn), factors=masks.next_call(rnn.descriptor), tolerance=2e-3)


def test_inference_follows_a_changed_zoneout_rate():
    zoneout = DropoutDescriptor(0.5, seed=0)
    rnn = layer("rnn_tanh", 4, zoneout=zoneout)
    before = oracle.check(rnn, samples.inputs(rnn))[0]
    zoneout.set_no_dropout()
    assert not np.allclose(oracle.check(rnn, samples.inputs(rnn))[0], before)


def test_a_projected_cell(guard_pages):
    check_both(layer(cells.layer_norm_lstm, proj_size=6), equations.layer_norm_lstm)
    with pytest.raises(ValueError, match=r"only through rh\[k\]"):
        RNNDescriptor(cells.light_gru, 4, 8, proj_size=3)


def test_streams_and_layouts_take_a_cells_inputs():
    rnn = layer(cells.augru, num_layers=2)
    x, attention = samples.inputs(rnn), samples.normal(6, 3)
    y, _ = oracle.check(rnn, x, equations.augru, attention=attention)
    stream = rnn.stream(3)
    steps = [stream(x[t], attention=attention[t]) for t in range(2)]
    oracle.assert_close(np.concatenate([steps, stream(x[2:], attention=attention[2:, :, None])]), y)
    oracle.assert_close(rnn(x.swapaxes(0, 1), batch_first=True, attention=attention.T)[0].swapaxes(0, 1), y)
    oracle.assert_close(rnn(x[:, 1], attention=attention[:, 1].tolist())[0], y[:, 1])
    for call in (rnn, stream):
        with pytest.raises(TypeError, match="keywords are missing; expected the cell's inputs, attention"):
            call(x)
        with pytest.raises(ValueError, match=r"attention has shape \(3, 6\)"):
            call(x, attention=attention.T)
    with pytest.raises(TypeError, match="keywords are length; expected none"):
        RNN(RNNDescriptor("gru", 5, 4))(x, length=[1, 2, 3])


def test_a_cell_without_a_recurrent_matrix(tmp_path):
    @recurra.cell(gates=2, recurrent=False)
    def doubled(wx, state):
        return cells.min_gru([2 * each for each in wx], state)

    rnn = RNN(RNNDescriptor(doubled, 3, 4, num_layers=2, bidirectional=True), seed=0)
    assert {name[:-3] for name in rnn.weights if "reverse" not in name} == {"weight_ih", "bias_ih"}
    rnn.save(tmp_path / "layer")
    x, plain = samples.inputs(rnn), {name: 2 * each for name, each in rnn.weights.items()}
    for other in (recurra.load(tmp_path / "layer"), RNN.from_weights(plain, mode=cells.min_gru)):
        oracle.assert_close(other(x), rnn(x))
    with pytest.raises(ValueError, match=r"weight_dropout is .* has no recurrent matrix"):
        RNNDescriptor(doubled, 3, 4, weight_dropout=0.5)
    with pytest.raises(recurra.CellError, match=r"called with \(wx, state\)"):
        recurra.cell(gates=1, recurrent=False)(lambda wx, rh, state: (wx[0],))
