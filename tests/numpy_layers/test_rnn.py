import copy
import pickle
import tracemalloc

import numpy as np
import oracle
import pytest
import samples
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import recurra
from recurra.jit import compiler
from recurra.operators.arrays import layout_of
from recurra.operators.rnn.prepared import prepare
from recurra.operators.rnn.recurrence import Options
from recurra.runtime.buffers import Layout


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "module, options",
    [("LSTM", {}), ("LSTM", {"proj_size": 24}), ("GRU", {}), ("RNN", {}), ("RNN", {"nonlinearity": "relu"})],
)
def test_equals_pytorch(module, options, dtype):
    torch.manual_seed(0)
    theirs = getattr(torch.nn, module)(33, 130, 2, bidirectional=True, batch_first=True, **options)
    fields = {"mode": "rnn_" + theirs.nonlinearity} if module == "RNN" else {}
    rnn = recurra.RNN.from_weights(theirs.state_dict(), dtype=dtype, **fields)
    x = samples.normal(5, 40, 33)
    oracle.assert_close(rnn(x, batch_first=True), theirs.double()(oracle.tensors(x)))
    oracle.assert_close(rnn(x[0]), theirs(oracle.tensors(x[0])))


@settings(max_examples=40)
@given(st.sampled_from(["lstm", "vanilla_gru"]), st.sampled_from(list(samples.STRUCTURES)), st.data())
def test_any_lengths_and_resets(cell, structure, data):
    rnn = samples.layer(cell, **samples.STRUCTURES[structure])
    steps, rows = data.draw(st.integers(1, 9)), data.draw(st.integers(1, 9))
    arguments = samples.everything(rnn, steps, rows, seed=data.draw(st.integers(0, 99)))
    arguments["lengths"] = data.draw(st.lists(st.integers(0, steps), min_size=rows, max_size=rows))
    oracle.check(rnn, samples.inputs(rnn, steps, rows), **arguments)


@settings(max_examples=40)
@given(st.sampled_from(["stack", "reverse", "joined", "summed", "skip"]), st.booleans(), st.data())
def test_ragged_batches_have_the_same_bits_however_their_arrays_lie(structure, batch_first, data):
    dtype = data.draw(st.sampled_from(["float32", "float16"])) if structure == "stack" else "float32"
    rnn = samples.layer(dtype=dtype, **samples.STRUCTURES[structure])
    steps, rows = data.draw(st.integers(1, 40)), data.draw(st.integers(1, 30))
    lengths = data.draw(st.lists(st.integers(0, steps), min_size=rows, max_size=rows))
    x, state = samples.inputs(rnn, steps, rows), tuple(each.astype("f") for each in samples.state(rnn, rows))
    x[np.arange(steps)[:, None] >= lengths] = np.nan
    x = x.swapaxes(0, 1).copy() if batch_first else x
    general = rnn(samples.unaligned(x), state, lengths, batch_first=batch_first)
    np.testing.assert_equal(rnn(x, state, lengths, batch_first=batch_first), general)


@pytest.mark.parametrize(
    "steps, rows, lengths", [(3, 3, [0, 3, 2]), (3, 2, [0, 0]), (0, 2, None), (3, 0, None), (3, 0, [])]
)
def test_empty_rows_output_zeros_and_keep_their_state(steps, rows, lengths):
    rnn = samples.layer(bidirectional=True)
    state = samples.state(rnn, rows)
    y, (h, _) = oracle.check(rnn, samples.inputs(rnn, steps, rows), state=state, lengths=lengths)
    assert not y[:, :1].any()
    np.testing.assert_array_equal(h[:, :1], state[0][:, :1])
    assert not np.shares_memory(h, state[0])


@pytest.mark.parametrize("structure", ["alternate", "joined", "summed", "skip"])
def test_a_row_skips_its_masked_steps(guard_pages, structure):
    rnn = samples.layer("lstm", **samples.STRUCTURES[structure], dtype="float64")
    x, given, mask = samples.inputs(rnn, 7, 5), samples.everything(rnn, 7, 5), samples.normal(7, 5) > -0.3
    mask[:, 0], mask[:, 1], mask[:3, 2] = False, True, False
    x[~mask] = np.nan
    del given["lengths"]
    y, state = oracle.check(rnn, x, mask=mask, **given)
    oracle.check_gradients(rnn, x, mask=mask, all_states=structure == "joined", **given)
    given["resets"] = given["resets"].T
    swapped = rnn(x.swapaxes(0, 1), mask=mask.T.astype(int), batch_first=True, **given)
    np.testing.assert_equal(swapped, (y.swapaxes(0, 1), state))


def test_a_cell_may_call_its_own_input_mask():
    @recurra.cell(gates=1, inputs=["mask"])
    def scaled(wx, rh, state, mask):
        return (mask * (wx[0] + rh[0]),)

    rnn = samples.layer(scaled)
    x = samples.inputs(rnn, 1)
    oracle.assert_close(rnn(x, mask=[[0.5] * 3])[0], rnn(x, mask=[[1] * 3])[0] / 2)


def test_a_reset_parts_two_sequences_in_both_directions():
    rnn = samples.layer(num_layers=2, bidirectional=True)
    x, resets = samples.inputs(rnn, 7, 1), np.arange(7)[:, None] == 3
    oracle.assert_close(rnn(x, resets=resets)[0], np.concatenate([rnn(x[:3])[0], rnn(x[3:])[0]]))


@pytest.mark.parametrize("cell", ["lstm", "gru", "rnn_relu", "cell_clip", "clipped_gru"])
@pytest.mark.parametrize("poison", [np.nan, 1e38])
def test_a_bad_value_stays_in_its_row_and_padding_is_not_read(cell, poison):
    rnn = samples.layer(cell)
    x, lengths = samples.inputs(rnn, 6, 5), [6, 3, 6, 6, 5]
    clean, _ = rnn(x, lengths=lengths)
    x[3:, 1], x[2, 2, 0] = np.nan, poison
    y, _ = rnn(x, lengths=lengths)
    np.testing.assert_array_equal(np.delete(y, 2, axis=1), np.delete(clean, 2, axis=1))
    assert np.isnan(y[2:, 2]).all() == np.isnan(poison)


def test_a_reset_stops_nan():
    rnn = samples.layer()
    x = samples.inputs(rnn, 4, 1)
    x[0] = np.nan
    oracle.assert_close(rnn(x, resets=[[0], [0], [1], [0]])[0][2:], rnn(x[2:])[0])


@pytest.mark.parametrize("size", [1e4, np.inf])
def test_gates_saturate_cleanly(size):
    rnn = samples.layer(input_mode="skip")
    y, (_, c) = rnn(np.full((3, 2, 19), [[size], [-size]], np.float32))
    np.testing.assert_array_equal(c[0], np.broadcast_to([[3], [0]], (2, 19)))
    assert not y[:, 1].any()


def test_small_outputs_keep_their_relative_accuracy():
    rnn = samples.layer(input_mode="skip")
    oracle.check(rnn, samples.inputs(rnn) - 8)


def test_a_long_sequence_equals_two_chunks_in_scratch_that_does_not_grow():
    rnn = samples.layer("lstm", 4, 128, num_layers=3)
    x = samples.inputs(rnn, 70_000, 1)
    first, state = rnn(x[:30_001])
    second, state = rnn(x[30_001:], state)
    oracle.assert_close(rnn(x), (np.concatenate([first, second]), state))
    for threads in (1, 2):
        given = [
            {"x": Layout.dense((n, 1, 4), "float32"), "packed": layout_of(rnn._packed)}
            for n in (300_000, 900_000)
        ]
        sizes = [prepare(rnn.descriptor, each, Options(), threads).call.workspace_bytes for each in given]
        assert sizes[1] < 1.1 * sizes[0] < 20e6


@pytest.mark.parametrize("form", samples.FORMS)
@pytest.mark.parametrize("lengths", [None, [2, 6, 3]])
def test_arrays_in_any_form(form, lengths):
    rnn, change = samples.layer(), samples.FORMS[form]
    x, state = samples.inputs(rnn), samples.state(rnn)
    other = rnn.with_weights(
        {name: change(np.atleast_2d(w))[0] if w.ndim == 1 else change(w) for name, w in rnn.weights.items()}
    )
    np.testing.assert_equal(other(change(x), tuple(map(change, state)), lengths), rnn(x, state, lengths))


def test_broadcast_arrays():
    rnn = samples.layer("gru")
    x, h = np.broadcast_to(samples.inputs(rnn, 1, 1), (4, 3, 5)), np.broadcast_to(np.float32(1), (1, 3, 19))
    np.testing.assert_equal(rnn(x, h), rnn(x.copy(), h.copy()))


def test_batch_first_applies_to_resets_too():
    rnn = samples.layer()
    x, arguments = samples.inputs(rnn, 6, 5), samples.everything(rnn)
    y, state = rnn(x, **arguments)
    arguments["resets"] = arguments["resets"].T.astype(np.float32)
    np.testing.assert_equal(rnn(x.swapaxes(0, 1), batch_first=True, **arguments), (y.swapaxes(0, 1), state))


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"x": np.zeros((6, 3, 4))}, r"x has shape \(6, 3, 4\); expected \(steps, batch, 5\)"),
        ({"x": np.zeros((6, 3, 5), complex)}, "x has type complex128; expected real numbers"),
        ({"x": [[["a"] * 5]]}, "x has type <U1"),
        ({"x": [[[1] * 5], [[1] * 4]]}, "x is not a rectangular array"),
        ({"x": np.ma.masked_equal(np.zeros((6, 3, 5)), 0)}, "x has masked entries"),
        ({"state": np.zeros((2, 1, 3, 19))}, "state has type ndarray; expected a tuple of 2"),
        (
            {"state": (np.zeros((1, 3, 19)), np.zeros((1, 2, 19)))},
            r"state\[1\] has shape \(1, 2, 19\); expected \(1, 3, 19\)",
        ),
        ({"lengths": [1, 7, 1]}, r"lengths\[1\] is 7; expected an integer from 0 to 6"),
        ({"lengths": [1, 2, -1]}, r"lengths\[2\] is -1"),
        ({"lengths": [1.5, 2, 1]}, r"lengths\[0\] is 1.5"),
        ({"lengths": [1, 2]}, r"lengths has shape \(2,\); expected \(3,\)"),
        ({"mask": np.ones((3, 6))}, r"mask has shape \(3, 6\); expected \(6, 3\)"),
        ({"mask": np.ones((6, 3)), "lengths": [1, 2, 3]}, "lengths and mask are both given"),
        ({"resets": np.zeros((3, 6))}, r"resets has shape \(3, 6\); expected \(6, 3\)"),
        ({"resets": np.full((6, 3), 2)}, "resets holds 2"),
        ({"reset_state": 0}, "expected resets too"),
        ({"batch_first": "no"}, "batch_first is 'no'"),
    ],
)
def test_wrong_arguments_are_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        samples.layer()(**{"x": np.zeros((6, 3, 5)), **arguments})


def test_a_layer_owns_its_weights_and_can_be_copied():
    weights = {name: array.copy() for name, array in samples.layer().weights.items()}
    rnn = recurra.RNN.from_weights(weights)
    weights["weight_hh_l0"][:] = 0
    x = samples.inputs(rnn)
    for same in (rnn, copy.deepcopy(rnn), pickle.loads(pickle.dumps(rnn))):
        np.testing.assert_equal(same(x), samples.layer()(x))
    with pytest.raises(ValueError, match="read-only"):
        rnn.weights["weight_hh_l0"][:] = 0


def test_after_prepare_new_shapes_compile_nothing_and_memory_levels_off():
    rnn = samples.layer("gru", 6, 21, num_layers=2, bidirectional="sum").prepare()
    kernels, x, used = len(compiler._loaded), samples.inputs(rnn, 60, 40), []
    tracemalloc.start()
    for number in range(2400):
        part = x[: number % 60 + 1, : number // 60 + 1]
        rnn(part, resets=part[..., 0] > 0 if number % 2 else None, all_states=number % 3 == 0)
        if number % 1200 == 1199:
            used.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert len(compiler._loaded) == kernels
    assert used[1] < used[0] + 5e6


def test_the_log_says_which_plan_ran(caplog):
    rnn = samples.layer()
    with caplog.at_level("INFO", "recurra"):
        rnn(samples.inputs(rnn))
    assert f"{rnn.descriptor} steps=6 batch=3" in caplog.text
    assert "1 row group(s) x 1 unit part(s)" in caplog.text and "estimated" in caplog.text
