import numpy as np
import onnxruntime
import oracle
import pytest
import samples
from onnx import helper

from recurra import RNN
from recurra.bench.onnx_peers import make_model

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def onnx_runtime(operator, x, lengths, W, R, B=None, P=None, **attributes):
    constants = {name: array for name, array in zip("WRBP", (W, R, B, P), strict=True) if array is not None}
    names = ["x", "W", "R", "B" * (B is not None), "lengths", *(["", "", "P"] if P is not None else [])]
    feeds = {"x": x, "lengths": np.array(lengths, np.int32)}
    model = make_model([helper.make_node(operator, names, ["y"], **attributes)], feeds, constants, ["y"])
    (y,) = onnxruntime.InferenceSession(model).run(None, feeds)
    return y.swapaxes(1, 2).reshape(*x.shape[:2], -1)


@pytest.mark.parametrize(
    "operator, attributes",
    [
        ("RNN", {"direction": "reverse", "activations": ["LeakyRelu"], "activation_alpha": [0.25]}),
        ("GRU", {}),
        ("GRU", {"linear_before_reset": 1, "direction": "bidirectional", "clip": 0.5}),
        ("GRU", {"activations": [b"HardSigmoid", b"Softsign"]}),
        ("LSTM", {"direction": "bidirectional", "clip": 0.75}),
        ("LSTM", {"input_forget": 1}),
        (
            "LSTM",
            {
                "activations": ["Sigmoid", "ScaledTanh", "Elu"],
                "activation_alpha": [2.0, 0.5],
                "activation_beta": [0.5],
            },
        ),
    ],
)
def test_onnx_nodes_both_ways(operator, attributes):
    directions, rows = 1 + (attributes.get("direction") == "bidirectional"), GATES[operator] * 19
    shapes = {"W": (rows, 5), "R": (rows, 19), "B": (2 * rows,)} | (
        {"P": (57,)} if operator == "LSTM" else {}
    )
    node = {name: samples.normal(directions, *shape, seed=ord(name)) / 5 for name, shape in shapes.items()}
    node |= {"hidden_size": 19, **attributes}
    rnn, x, lengths = RNN.from_onnx(**node), samples.normal(6, 3, 5), [6, 2, 5]
    for same in (node, rnn.to_onnx()):
        oracle.assert_close(rnn(x, lengths=lengths)[0], onnx_runtime(operator, x, lengths, **same))


def test_a_stack_goes_to_onnx_layer_by_layer():
    rnn = samples.layer("gru", num_layers=2, input_mode="skip", bias="recurrent")
    x = samples.inputs(rnn)
    y = onnx_runtime("GRU", onnx_runtime("GRU", x, [6] * 3, **rnn.to_onnx(0)), [6] * 3, **rnn.to_onnx(1))
    oracle.assert_close(rnn(x)[0], y)
    with pytest.raises(ValueError, match="layer is None; expected 0 to 1"):
        rnn.to_onnx()


def keras_loop(x, kernel, recurrent, bias):
    """Keras's documented LSTM and GRU, in its own layout."""

    def sigmoid(v):
        return 1 / (1 + np.exp(-v))

    h = c = np.zeros((x.shape[1], len(recurrent)))
    outputs = []
    for step in x.astype(np.float64):
        if kernel.shape[1] == 4 * len(recurrent):
            i, f, g, o = np.split(step @ kernel + h @ recurrent + bias, 4, axis=1)
            c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
            h = sigmoid(o) * np.tanh(c)
        else:
            after = bias.ndim == 2
            xz, xr, xn = np.split(step @ kernel + (bias[0] if after else bias), 3, axis=1)
            hz, hr, hn = np.split(h @ recurrent + (bias[1] if after else 0), 3, axis=1)
            z, r = sigmoid(xz + hz), sigmoid(xr + hr)
            h = z * h + (1 - z) * np.tanh(
                xn + (r * hn if after else (r * h) @ np.split(recurrent, 3, axis=1)[2])
            )
        outputs.append(h)
    return np.array(outputs)


@pytest.mark.parametrize("bias", [(76,), (57,), (2, 57)])
def test_keras_arrays(bias):
    arrays = [samples.normal(*shape, seed=len(shape)) / 5 for shape in ((5, bias[-1]), (19, bias[-1]), bias)]
    x, rnn = samples.normal(6, 3, 5), RNN.from_keras(arrays)
    oracle.assert_close(rnn(x)[0], keras_loop(x, *arrays))
    np.testing.assert_equal(rnn.to_keras(), arrays)
    both = RNN.from_keras(arrays * 2, merge_mode="sum")
    oracle.assert_close(both(x)[0], keras_loop(x, *arrays) + keras_loop(x[::-1], *arrays)[::-1])


def keras_arrays(width, columns=32, seed=0):
    shapes = (width, columns), (8, columns), (columns,)
    return [samples.normal(*shape, seed=seed + k) / 3 for k, shape in enumerate(shapes)]


def test_keras_arrays_with_two_readings_need_a_keyword():
    first, second, x = keras_arrays(8), keras_arrays(8, seed=3), samples.normal(6, 3, 8)
    with pytest.raises(ValueError, match=r"either 1 bidirectional .* or 2 one-way .*num_layers=2"):
        RNN.from_keras(first + second)
    for choice in ({"num_layers": 2}, {"bidirectional": False}):
        stack = RNN.from_keras(first + second, **choice)
        oracle.assert_close(stack(x)[0], keras_loop(keras_loop(x, *first), *second))
    joined = np.concatenate([keras_loop(x, *first), keras_loop(x[::-1], *second)[::-1]], axis=2)
    for choice in ({"num_layers": 1}, {"bidirectional": True}, {"merge_mode": "concat"}):
        oracle.assert_close(RNN.from_keras(first + second, **choice)(x)[0], joined)
    with pytest.raises(ValueError, match=r"either 1 bidirectional layer\(s\) without biases"):
        RNN.from_keras(first[:2] + second[:2])


def test_keras_arrays_with_one_reading_need_none():
    assert RNN.from_keras(keras_arrays(5) + keras_arrays(8)).descriptor.num_layers == 2
    assert RNN.from_keras(keras_arrays(5) * 2).descriptor.bidirectional is True
    assert RNN.from_keras([keras_arrays(8) * 2]).descriptor.bidirectional is True


def test_keras_options_that_arrays_cannot_show_are_asked_for():
    with pytest.raises(ValueError, match=r"0\.2 in Keras 2 and 1/6 in Keras 3; pass \('hard_sigmoid', 0\.2"):
        RNN.from_keras(keras_arrays(5), recurrent_activation="hard_sigmoid")
    rnn = RNN.from_keras(keras_arrays(5), recurrent_activation=("hard_sigmoid", 1 / 6))
    assert rnn.descriptor.cell.activations["f"] == ("hard_sigmoid", 1 / 6, 0.5)
    merged = [keras_arrays(5) * 2, keras_arrays(8) * 2]
    with pytest.raises(ValueError, match="merge_mode is 'sum', 'ave' or 'mul'"):
        RNN.from_keras(merged)
    assert RNN.from_keras(merged, merge_mode="sum").descriptor.bidirectional == "sum"


@pytest.mark.parametrize("cell", ["lstm", "gru", "vanilla_gru", "rnn_tanh"])
def test_a_stack_goes_to_keras_and_back(cell):
    rnn = samples.layer(cell, num_layers=2, bidirectional=True)
    x = samples.inputs(rnn)
    oracle.assert_close(RNN.from_keras(rnn.to_keras())(x), rnn(x))


def test_cudnn_has_all_matrices_and_then_all_biases():
    rnn = samples.layer(num_layers=2, bidirectional=True, proj_size=4, input_mode="skip")
    suffixes = ["_l0", "_l0_reverse", "_l1", "_l1_reverse"]
    names = [f"weight_{kind}{suffix}" for suffix in suffixes for kind in ("ih", "hh", "hr")]
    names += [f"bias_{kind}{suffix}" for suffix in suffixes for kind in ("ih", "hh")]
    flat = np.concatenate([rnn.weights[name].ravel() for name in names if name in rnn.weights])
    np.testing.assert_array_equal(rnn.to_cudnn(), flat)
    for form in (flat, flat[:, None, None], flat.tobytes()):
        np.testing.assert_equal(dict(RNN.from_cudnn(rnn.descriptor, form).weights), dict(rnn.weights))


@pytest.mark.parametrize(
    "action, message",
    [
        (lambda: samples.layer("peepholes").to_keras(), "peepholes is True, which Keras"),
        (lambda: samples.layer("peepholes").to_cudnn(), "peepholes is True, which cuDNN"),
        (lambda: samples.layer(proj_size=3).to_onnx(), "proj_size is 3, which ONNX"),
        (lambda: samples.layer("smooth").to_onnx(), "gate_activations is .* which ONNX"),
        (
            lambda: RNN.from_cudnn(samples.layer().descriptor, np.zeros(7)),
            r"flat has shape \(7,\); expected \(1976,\)",
        ),
        (lambda: RNN.from_onnx(np.zeros((1, 8, 3)), np.zeros((1, 8, 4))), r"R has shape \(1, 8, 4\)"),
        (
            lambda: RNN.from_onnx(np.zeros((1, 8, 3)), np.zeros((1, 8, 2)), direction="bidirectional"),
            "direction is",
        ),
        (
            lambda: RNN.from_keras([np.zeros((3, 6)), np.zeros((2, 6)), np.zeros(6)], reset_after=True),
            "reset_after is True",
        ),
        (lambda: RNN.from_keras([np.zeros((3, 6))]), "layer 0 has 1 arrays"),
    ],
)
def test_what_a_format_cannot_hold_is_refused(action, message):
    with pytest.raises(ValueError, match=message):
        action()
