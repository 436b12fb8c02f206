"""Mistakes in a cell, and cells as data."""

import copy
import dataclasses
import json
import math
import pickle

import numpy as np
import pytest
import samples
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import recurra
from recurra import RNN, CellError, DropoutDescriptor, RNNDescriptor, cells, ops
from recurra.cells.cell import Cell

MISTAKES = [
    (lambda wx, rh, state: (wx[0] if wx[0] > 0 else rh[0],), "write ops.where"),
    (lambda wx, rh, state: (max(wx[0], rh[0]),), "ops.maximum"),
    (lambda wx, rh, state: (np.tanh(wx[0]),), "numpy.tanh cannot .* use recurra.ops"),
    (lambda wx, rh, state: (np.where(wx[0] > 0, 1, 0),), "numpy.where cannot"),
    (lambda wx, rh, state: (np.ones(3) * wx[0],), "type ndarray.* in vectors="),
    (lambda wx, rh, state: (torch.tanh(wx[0]),), "PyTorch's tanh cannot"),
    (lambda wx, rh, state: (math.exp(wx[0]),), "the math module"),
    (lambda wx, rh, state: (wx[0].sigmoid(),), r"no \.sigmoid; use a function of recurra.ops"),
    (lambda wx, rh, state: (wx[0][:4],), "cannot be indexed"),
    (lambda wx, rh, state: (wx[0] @ state[0],), r"write rh\.of"),
    (lambda wx, rh, state: (wx[1] + rh[1],), "have gates=1 entries"),
    (lambda wx, rh, state: (wx[0] + state,), "type tuple"),
    (lambda wx, rh, state: (ops.where(wx[0], 1, 0),), "expected a comparison"),
    (lambda wx, rh, state: (wx[0] * math.nan,), "a constant is NaN"),
    (lambda wx, rh, state: wx[0] + rh[0], r"no tuple .* return \(h,\)"),
    (lambda wx, rh, state: (wx[0], rh[0]), r"2 value\(s\); expected states=1"),
    (lambda wx, rh, state: (rh[0],), "no state depends on the input"),
    (lambda wx, rh, state, gain: (wx[0],), r"called with \(wx, rh, state\)"),
]


@pytest.mark.parametrize("function, message", MISTAKES)
def test_a_mistake_has_its_line_and_its_cure(function, message):
    with pytest.raises(CellError, match=message) as caught:
        recurra.cell(gates=1)(function)
    assert f'"{__file__}", line {function.__code__.co_firstlineno}\n    (lambda' in str(caught.value)


def test_the_line_is_the_one_at_fault():
    def unpacks(wx, rh, state):
        h, c = state
        return wx[0] + h, c

    with pytest.raises(CellError, match=r"h, c = state\n.*states=1"):
        recurra.cell(gates=1)(unpacks)
    with pytest.raises(CellError, match=r"return wx\[0\] \+ h, c\n"):

        @recurra.cell(gates=1, states=3)
        def short(wx, rh, state):
            h, c, _ = state
            return wx[0] + h, c


@pytest.mark.parametrize(
    "keywords, message",
    [
        ({}, "gates is 0"),
        ({"gates": 1, "states": 1.5}, "states is 1.5"),
        ({"gates": 1, "vectors": ["bias_ih"]}, "is taken"),
        ({"gates": 1, "inputs": ["lengths"]}, "is taken"),
        ({"gates": 1, "vectors": ["a"], "inputs": ["a"]}, "is taken"),
        ({"gates": 1, "vectors": ["a b"]}, "a Python name"),
        ({"gates": 1, "vectors": {"a": "ones"}}, "first values"),
    ],
)
def test_wrong_declarations_are_named(keywords, message):
    with pytest.raises(CellError, match=message):
        recurra.cell(**keywords)


def test_a_function_needs_its_decorator():
    with pytest.raises(CellError, match=r"write @recurra.cell\(gates"):
        recurra.cell(lambda wx, rh, state: state)
    with pytest.raises(TypeError, match=r"under @recurra.cell"):
        RNNDescriptor(lambda wx, rh, state: state, 3, 4)


def test_an_edit_is_a_new_cell_whatever_its_name():
    def make(slope):
        return recurra.cell(gates=1)(lambda wx, rh, state: (slope * wx[0],))

    once, twice = (samples.layer(make(slope), 3, 4) for slope in (1, 2))
    x = samples.inputs(once)
    np.testing.assert_allclose(twice(x)[0], 2 * once(x)[0])
    assert make(1) == make(1) != make(2)


def test_a_cell_can_use_another():
    @recurra.cell(gates=2)
    def same(wx, rh, state):
        return cells.minimal_gated(wx, rh, state)

    assert same == cells.minimal_gated


def test_a_long_chain_compiles_and_a_longer_one_is_refused():
    def chain(length):
        return recurra.cell(gates=1)(lambda wx, rh, state: (sum([rh[0]] * length, wx[0]) * 1e-3,))

    rnn = samples.layer(chain(990), 3, 4)
    y, _, backward = rnn.vjp(samples.inputs(rnn))
    assert np.isfinite(backward(y)[0]).all()
    with pytest.raises(CellError, match="the number of operations"):
        chain(5000)


def test_first_values():
    weights = RNN(RNNDescriptor(cells.layer_norm_gru, 3, 4, bidirectional=True)).weights
    assert weights["gain_l0_reverse"].tolist() == [1] * 12 and not weights["shift_l0"].any()


def test_saving_keeps_the_cell_and_the_regularisers(tmp_path):
    shared = DropoutDescriptor(0.25, seed=3)
    rnn = samples.layer(cells.layer_norm_gru, 5, 6, heads=2, zoneout=shared, input_dropout=shared)
    x = samples.inputs(rnn)
    rnn.save(tmp_path / "layer")
    others = [recurra.load(tmp_path / "layer"), pickle.loads(pickle.dumps(rnn)), copy.deepcopy(rnn)]
    expected = rnn.vjp(x)[0]
    for other in others:
        assert repr(other.descriptor.mode) == "<cell layer_norm_gru>"
        np.testing.assert_array_equal(other.vjp(x)[0], expected)
    again = RNN.from_weights(rnn.weights, mode=cells.layer_norm_gru, heads=2, zoneout=0.25)
    np.testing.assert_array_equal(again(x)[0], rnn(x)[0])
    for export in (rnn.to_onnx, rnn.to_keras, rnn.to_cudnn):
        with pytest.raises(ValueError, match=r"mode is <cell layer_norm_gru>, which .* has no way"):
            export()


JUNK = st.one_of(
    st.sampled_from([None, True, -1, 10**30, 0.5, math.nan, "", "exp", "where", "of", "state", [], [0], {}]),
    st.integers(0, 40),
)


@settings(max_examples=300)
@given(st.data())
def test_a_damaged_graph_is_an_error_or_still_a_cell(data):
    fields = json.loads(json.dumps(dataclasses.asdict(cells.layer_norm_gru)))
    holder, key = fields, data.draw(st.sampled_from(list(fields)))
    while isinstance(holder[key], list) and holder[key] and data.draw(st.integers(0, 4)):
        holder = holder[key]
        key = data.draw(st.integers(0, len(holder) - 1))
    holder[key] = data.draw(JUNK)
    try:
        cell = Cell.from_data(fields)
    except (TypeError, ValueError):
        return
    assert RNN(RNNDescriptor(cell, 3, 4))._stack.derivative(0).adjoints
