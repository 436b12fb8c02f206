"""Gradients against autograd through the loop, with guard pages around every buffer."""

import numpy as np
import oracle
import pytest
import samples

from recurra import DropoutDescriptor, cells
from recurra.cpu.rnn import launch, tape
from recurra.numpy import call
from recurra.runtime.recording import Recording

pytestmark = pytest.mark.usefixtures("guard_pages")
layer = samples.guarded_layer


@pytest.fixture
def short_chunks(monkeypatch):
    monkeypatch.setattr(tape, "_CHUNK_TOKENS", 7)
    monkeypatch.setattr(tape, "_CHUNK_BYTES", 0)


@pytest.mark.parametrize("cell, dtype, target", samples.CELLS_ON_TARGETS, indirect=["target"])
def test_cells(target, cell, dtype):
    rnn = layer(cell, dtype=dtype)
    oracle.check_gradients(rnn, samples.inputs(rnn, rows=5), **samples.everything(rnn))


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("structure", samples.STRUCTURES)
@pytest.mark.parametrize("cell, fields", [("gru", {}), ("vanilla_gru", {}), ("peepholes", {"proj_size": 7})])
def test_structures(short_chunks, cell, fields, structure, recompute):
    rnn = layer(cell, **fields, **samples.STRUCTURES[structure], dtype="float64")
    x = samples.inputs(rnn, 9, 5)
    oracle.check_gradients(rnn, x, recompute)
    oracle.check_gradients(rnn, x, recompute, **samples.everything(rnn, 9), all_states=True)


@pytest.mark.parametrize("part", range(3))
def test_every_partial_block_of_units_and_of_inputs(target, part):
    for hidden in range(1 + part, 2 * target.lanes(4) + 3, 3):
        rnn = layer(["lstm", "gru", "rnn_tanh"][hidden // 2 % 3], 3 * hidden + part, hidden)
        oracle.check_gradients(rnn, samples.inputs(rnn, 4, 7), state=samples.state(rnn, 7))


@pytest.mark.parametrize("rows", range(1, 8))
def test_short_calls_read_the_weights_unpacked(target, rows):
    rnn = layer("lstm", 97 + rows, 64, proj_size=33, bias="input" if rows % 2 else "double")
    oracle.check_gradients(rnn, samples.inputs(rnn, 1, rows), state=samples.state(rnn, rows))


@pytest.mark.parametrize("algo", ["auto", "standard", "persist_static", "persist_dynamic"])
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(
    "cell, fields", [("lstm", {"proj_size": 40, "bidirectional": True}), ("vanilla_gru", {})]
)
def test_gradients_have_the_same_bits_for_any_thread_count(
    short_chunks, threads, cell, fields, recompute, algo
):
    rnn = layer(cell, 70, 100, algo=algo, num_layers=2, **fields)
    x, arguments, results = samples.inputs(rnn, 11, 9), samples.everything(rnn, 11, 9), []
    oracle.check_gradients(rnn, x, recompute, **arguments)
    for count in (1, 2, 3, 16):
        threads(count)
        y, state, backward = rnn.vjp(x, recompute=recompute, **arguments)
        results.append((y, backward(y, state)))
        np.testing.assert_equal(results[-1], results[0])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_narrow_types_recompute_in_chunks(short_chunks, dtype):
    rnn = layer("gru", 5, 40, dtype=dtype, bidirectional=True)
    oracle.check_gradients(rnn, samples.inputs(rnn, 25, 2), recompute=True, tolerance=1e-2)


@pytest.mark.parametrize("inputs, hidden", [(530, 20), (3, 70)])
def test_many_tokens_with_wide_or_narrow_inputs(inputs, hidden):
    rnn = layer("rnn_tanh", inputs, hidden)
    oracle.check_gradients(rnn, samples.inputs(rnn, 3, 401))


@pytest.mark.parametrize("count, reverse", [(2, False), (4, True)])
def test_pipelined_layers_and_products_beside_the_recurrence(short_chunks, threads, caplog, count, reverse):
    threads(count)
    rnn = layer("lstm", 3, 9, num_layers=3, reverse=reverse)
    oracle.check_gradients(rnn, samples.inputs(rnn, 300, 1))
    y, _, backward = rnn.vjp(samples.inputs(rnn, 300, 1))
    with caplog.at_level("INFO", "recurra"):
        backward(y)
    assert "layers side by side" in caplog.text


def test_every_plan_on_offer_gives_the_same_bits(short_chunks, threads, monkeypatch):
    threads(3)
    dropouts = {name: DropoutDescriptor(0.2, seed=1) for name in ("dropout", "input_dropout", "zoneout")}
    rnn = layer(cells.augru, 40, 70, num_layers=2, **dropouts)
    x, start, results = samples.inputs(rnn, 70, 4), dropouts["dropout"].state, []
    arguments = samples.everything(rnn, 70, 4) | {"attention": samples.normal(70, 4)}
    for index in range(6):
        monkeypatch.setattr(Recording, "choose", lambda _, key, options, i=index: options[i % len(options)])
        call._call.cache_clear()
        for each in dropouts.values():
            each.state = start
        y, state, backward = rnn.vjp(x, **arguments)
        results.append((y, backward(y, state, wanted=["x", "state", "weights", "attention", "reset_state"])))
        np.testing.assert_equal(results[-1], results[0])


@pytest.mark.parametrize("cell", ["vanilla_gru", "lstm"])
def test_directions_recompute_side_by_side_whatever_the_forward_plan(threads, monkeypatch, cell):
    def forward_apart(layout, directions, *others):
        first = plans(layout, directions, *others)[0]
        return [first._replace(together=layout.input_matrix is None, groups=1, parts=2)]

    rnn = samples.layer(cell, 9, 128, bidirectional=True, dtype="float64")
    x, dy = samples.inputs(rnn, 40, 4), samples.normal(40, 4, 256)
    expected = rnn.vjp(x)[-1](dy)
    plans = launch.plans
    monkeypatch.setattr(launch, "plans", forward_apart)
    threads(3)
    for _ in range(3):
        np.testing.assert_equal(rnn.vjp(x, recompute=True)[-1](dy), expected)
