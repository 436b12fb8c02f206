import warnings

import numpy as np
import onnx_graphs as graphs
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import numpy_helper
from onnx_graphs import HIDDEN, INPUTS, IS_OLD_RUNTIME, check, model, node, normal, turns, weights

from recurra.onnx import InferenceSession

ACTIVATIONS = ["Relu", "Tanh", "Sigmoid", "Affine", "LeakyRelu", "ThresholdedRelu", "ScaledTanh"]
ACTIVATIONS += ["HardSigmoid", "Elu", "Softsign", "Softplus"]


@st.composite
def nodes(draw):
    operator = draw(st.sampled_from(list(graphs.GATES)))
    direction = draw(st.sampled_from(["forward", "reverse", "bidirectional"]))
    count, steps, batch = 1 + (direction == "bidirectional"), draw(st.integers(1, 5)), draw(st.integers(1, 3))
    attributes = {"direction": direction, "hidden_size": HIDDEN, "clip": draw(st.sampled_from([None, 0.7]))}
    if flag := {"GRU": "linear_before_reset", "LSTM": "input_forget"}.get(operator):
        attributes[flag] = draw(st.integers(0, 1))
    if draw(st.booleans()):
        size = count * {"RNN": 1, "GRU": 2, "LSTM": 3}[operator]
        attributes["activations"] = draw(st.lists(st.sampled_from(ACTIVATIONS), min_size=size, max_size=size))
        for name in ("activation_alpha", "activation_beta"):
            attributes[name] = [0.3, 0.6, 0.1, 0.8, 0.4, 0.7][: draw(st.sampled_from([6, 0, 1]))] or None
    arrays = {"x": normal(steps, batch, INPUTS), **weights(operator, directions=count)}
    # An old ONNX Runtime leaves its results unwritten for some lengths of 0.
    arrays["lengths"] = np.array(
        draw(st.lists(st.integers(int(IS_OLD_RUNTIME), steps), min_size=batch, max_size=batch)), np.int32
    )
    arrays["h"] = normal(count, batch, HIDDEN)
    if operator == "LSTM":
        arrays |= {"c": normal(count, batch, HIDDEN, seed=1), "P": normal(count, 3 * HIDDEN) / 4}
    names = [name if index < 3 or draw(st.booleans()) else "-" for index, name in enumerate(arrays)]
    fed = ["x", *(name for name in names[1:] if name != "-" and draw(st.booleans()))]
    outputs = ["y", "y_h", "y_c"][: 2 + (operator == "LSTM")]
    wanted = draw(st.lists(st.sampled_from(outputs), min_size=1, unique=True))
    written = " ".join(name if name in wanted else "-" for name in outputs)
    feeds = {name: arrays[name] for name in fed}
    constants = {name: arrays[name] for name in names if name != "-" and name not in fed}
    one = node(operator, " ".join(names), written, **attributes)
    return model(
        [one],
        feeds,
        constants,
        " ".join(wanted),
        draw(st.sampled_from([7, 14, 21 if IS_OLD_RUNTIME else 22])),
    ), feeds


@settings(max_examples=60)
@given(nodes())
def test_generated_attributes_and_inputs(case):
    assert turns(check(*case)) == "R" or IS_OLD_RUNTIME


@pytest.mark.parametrize("parameters", [{}, {"activation_alpha": [0.3, 0.6], "activation_beta": [0.9, 0.2]}])
@pytest.mark.parametrize(
    "pair", [*zip(ACTIVATIONS[::2], [*ACTIVATIONS[1::2], "Relu"], strict=True)], ids="-".join
)
def test_every_activation_and_one_for_each_direction(pair, parameters):
    one = node(
        "RNN", "x W R B", "y h", hidden_size=HIDDEN, direction="bidirectional", activations=pair, **parameters
    )
    feeds = {"x": normal(4, 2, INPUTS)}
    assert turns(check(model([one], feeds, weights("RNN", directions=2), "y h"), feeds)) == "R" or (
        IS_OLD_RUNTIME and pair != ("Relu", "Tanh")
    )


@pytest.mark.parametrize("take", ["auto", "all"])
def test_layout_1_and_no_hidden_size_which_onnx_runtime_refuses(take):
    constants, x, h = weights("LSTM", directions=2), normal(4, 3, INPUTS), normal(2, 3, HIDDEN)
    usual = node("LSTM", "x W R B - h h", "y y_h y_c", direction="bidirectional", hidden_size=HIDDEN)
    feeds = {"x": x, "h": h}
    reference = onnxruntime.InferenceSession(
        model([usual], feeds, constants, "y y_h y_c").SerializeToString()
    )
    y, *states = reference.run(None, feeds)
    feeds = {"x": x.swapaxes(0, 1), "h": h.swapaxes(0, 1)}
    turned = node("LSTM", "x W R B - h h", "y y_h y_c", direction="bidirectional", layout=1)
    session = InferenceSession(model([turned], feeds, constants, "y y_h y_c"), take=take)
    graphs.assert_same(
        session.run(None, feeds), [y.transpose(2, 0, 1, 3), *(s.swapaxes(0, 1) for s in states)]
    )
    assert take == "auto" or "y" in session.nodes_taken


def test_double_which_onnx_runtime_cannot_run():
    def gru(dtype):
        feeds = {"x": normal(1, 1, INPUTS, dtype=dtype)}
        one = node("GRU", "x W R B", "y", hidden_size=HIDDEN)
        return model([one], feeds, weights("GRU", dtype=dtype), "y").SerializeToString(), feeds

    (double, feeds), (single, narrow) = gru(np.float64), gru(np.float32)
    (expected,) = onnxruntime.InferenceSession(single).run(None, narrow)
    graphs.assert_same(InferenceSession(double).run(None, feeds), [expected.astype(np.float64)])


def test_float16():
    feeds = {"x": normal(6, 2, INPUTS, dtype=np.float16), "h": normal(1, 2, HIDDEN, dtype=np.float16)}
    one = node("LSTM", "x W R B - h", "y y_h y_c", hidden_size=HIDDEN)
    built = model([one], feeds, weights("LSTM", dtype=np.float16), "y y_h y_c")
    assert turns(check(built, feeds, tolerance=2 * np.finfo(np.float16).eps)) == "R"


@pytest.mark.parametrize("per_channel, signed", [(False, False), (True, True)])
def test_quantised_nodes_are_as_close_to_float32_as_onnx_runtimes(tmp_path, per_channel, signed):
    from onnxruntime.quantization import QuantType, quantize_dynamic

    feeds = {"x": normal(9, 2, 32)}
    one = node("LSTM", "x W R B", "y", name="lstm", hidden_size=32, direction="bidirectional")
    exact = model([one], feeds, weights("LSTM", "", 2, 32, 32), "y")
    exact.graph.output[0].type.tensor_type.elem_type = 1
    (expected,) = onnxruntime.InferenceSession(exact.SerializeToString()).run(None, feeds)
    path, kind = tmp_path / "int8.onnx", QuantType.QInt8 if signed else QuantType.QUInt8
    with warnings.catch_warnings(action="ignore"):
        quantize_dynamic(exact, path, per_channel=per_channel, weight_type=kind, reduce_range=signed)
    assert b"DynamicQuantizeLSTM" in path.read_bytes()
    session = InferenceSession(path, take="all")
    ours, theirs = (each.run(None, feeds)[0] for each in (session, onnxruntime.InferenceSession(path)))
    assert session.time_in_our_nodes(feeds) == 1
    assert np.linalg.norm(ours - expected) < 1.25 * np.linalg.norm(theirs - expected)


def test_weights_as_constant_nodes_and_expressions():
    given, feeds = weights("GRU"), {"x": normal(4, 2, INPUTS)}
    nodes = [
        node("Constant", "", "R", value=numpy_helper.from_array(given["R"])),
        node("Transpose", "turned", "W", perm=[0, 2, 1]),
        node("Concat", "half half", "narrow", axis=1),
        node("Cast", "narrow", "B", to=1),
        node("GRU", "x W R B", "y", hidden_size=HIDDEN),
    ]
    constants = {"turned": given["W"].swapaxes(1, 2), "half": given["B"][:, : 3 * HIDDEN].astype(np.float16)}
    assert turns(check(model(nodes, feeds, constants, "y"), feeds)) == "R"


def test_weights_that_come_with_each_run_may_change_in_place():
    feeds = {"x": normal(4, 2, INPUTS), **weights("GRU")}
    built = model([node("GRU", "x W R B", "y", hidden_size=HIDDEN)], feeds, {}, "y")
    session = check(built, feeds)
    feeds["R"][0, 0, 0] += 1
    graphs.assert_same(
        session.run(None, feeds), onnxruntime.InferenceSession(graphs.source(built)).run(None, feeds)
    )


def test_single_steps_with_carried_states_equal_one_long_run():
    feeds = {"x": normal(5, 2, INPUTS), "h": normal(1, 2, HIDDEN), "c": normal(1, 2, HIDDEN, seed=1)}
    one = node("LSTM", "x W R B - h c", "y y_h y_c", hidden_size=HIDDEN)
    session = check(model([one], feeds, weights("LSTM"), "y y_h y_c", shapes=dict.fromkeys(feeds)), feeds)
    results = [(None, feeds["h"], feeds["c"])]
    for x in feeds["x"]:
        results.append(session.run(None, {"x": x[None], "h": results[-1][1], "c": results[-1][2]}))
    graphs.assert_same(
        [np.concatenate([y for y, _, _ in results[1:]]), *results[-1][1:]], session.run(None, feeds)
    )
    assert all(np.array_equal(y[0], h) for y, h, _ in results[1:])  # later runs left them alone
    with pytest.raises(Exception, match="LSTM node"):
        session.run(None, feeds | {"x": feeds["x"][:1], "h": feeds["h"][:, :1]})
