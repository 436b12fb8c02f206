import dataclasses
import re

import numpy as np
import pytest

from recurra import CellDescriptor, Nonlinearity, RNNDescriptor


@pytest.mark.parametrize(
    "kind, gates, states",
    [("vanilla_rnn", 1, 1), ("vanilla_lstm", 4, 2), ("vanilla_gru", 3, 1), ("gru_linear_before_reset", 3, 1)],
)
def test_counts(kind, gates, states):
    assert (CellDescriptor(kind).gates_count, CellDescriptor(kind).state_count) == (gates, states)


def test_spellings_of_one_thing_are_equal():
    relu = CellDescriptor("vanilla_rnn", Nonlinearity.RELU)
    assert relu == CellDescriptor("vanilla_rnn", "relu")
    assert CellDescriptor("vanilla_rnn").activation is Nonlinearity.TANH
    assert RNNDescriptor(relu, np.int64(2), 3, dtype=np.float32) == RNNDescriptor("rnn_relu", 2, 3)
    assert CellDescriptor("vanilla_gru", gate_activations={"r": "sigmoid"}) == CellDescriptor("vanilla_gru")


def test_replace_is_the_only_setter_and_validates():
    descriptor = RNNDescriptor("lstm", 2, 3)
    assert descriptor.replace(num_layers=2).num_layers == 2
    with pytest.raises(dataclasses.FrozenInstanceError):
        descriptor.num_layers = 2
    with pytest.raises(ValueError, match="proj_size is 3"):
        descriptor.replace(proj_size=3)


def refuses(make, field, value):
    with pytest.raises((TypeError, ValueError), match=f"^{re.escape(field)}.* is .*; expected "):
        make(**{field: value})


@pytest.mark.parametrize(
    "field, value",
    [
        ("kind", "lstm"),
        ("activation", "gelu"),
        ("activation", "relu"),
        ("alpha", 0.1),
        ("clipping", 0),
        ("clipping", float("nan")),
        ("clipping", "1"),
        ("cell_clip", (1, -1)),
        ("cell_clip", 3),
        ("cell_clip", (float("nan"), 1)),
        ("peepholes", "no"),
        ("gate_activations", {"z": "tanh"}),
        ("gate_activations", {"g": "gelu"}),
        ("gate_activations", {"g": ("tanh", 2)}),
        ("gate_activations", ["tanh"]),
    ],
)
def test_a_wrong_cell_field_is_named(field, value):
    refuses(CellDescriptor("vanilla_lstm").replace, field, value)


@pytest.mark.parametrize("field, value", [("peepholes", True), ("coupled", True), ("cell_clip", (0, 1))])
def test_lstm_options_are_refused_elsewhere(field, value):
    refuses(CellDescriptor("vanilla_gru").replace, field, value)


@pytest.mark.parametrize(
    "field, value",
    [
        ("mode", "LSTM2"),
        ("input_size", 0),
        ("input_size", 2.0),
        ("hidden_size", 1 << 40),
        ("num_layers", True),
        ("num_layers", 10**6),
        ("proj_size", 2),
        ("bidirectional", "mean"),
        ("bidirectional", 2),
        ("reverse", True),
        ("bias", True),
        ("input_mode", "none"),
        ("dtype", "int8"),
        ("math_dtype", "float64"),
        ("algo", "fast"),
    ],
)
def test_a_wrong_network_field_is_named(field, value):
    refuses(RNNDescriptor("gru", 2, 3, bidirectional=True).replace, field, value)


def test_skip_input_needs_equal_widths():
    with pytest.raises(ValueError, match="input_size is 2; expected hidden_size, 3"):
        RNNDescriptor("gru", 2, 3, input_mode="skip")
