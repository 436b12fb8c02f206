"""How a graph is divided."""

import logging

import numpy as np
import onnx_graphs as graphs
import onnxruntime
import pytest
import torch
from onnx_graphs import HIDDEN, INPUTS, check, model, node, normal, turns, weights

from recurra.jit import compiler
from recurra.onnx import InferenceSession

X = {"x": normal(4, 2, INPUTS)}
TWO_LAYERS = {**weights("GRU", "1"), **weights("GRU", "2", inputs=HIDDEN), "one": [1], "zero": [0]}


def gru(x, number, state="", outputs=None, **attributes):
    inputs = f"{x} W{number} R{number} B{number} - {state}"
    return node("GRU", inputs, outputs or f"y{number} h{number}", hidden_size=HIDDEN, **attributes)


FIRST = (gru("x", 1), node("Squeeze", "y1 one", "s1"))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("kind", ["open sizes", "given states"])
def test_an_exported_stack_is_one_call(tmp_path, dynamo, kind):
    """The newer exporter writes external data, and the weights as expressions."""
    if dynamo and kind == "open sizes" and torch.__version__ < "2.12":
        pytest.skip("this PyTorch cannot export an LSTM of open sizes")
    torch.manual_seed(0)
    path, feeds, options = tmp_path / "stack.onnx", dict(X), {}
    if kind == "open sizes":
        layer = torch.nn.LSTM(INPUTS, HIDDEN, 2, bidirectional=True, batch_first=True)
        sizes = dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
        options = {"dynamic_shapes": (sizes,)} if dynamo else {"dynamic_axes": {"x": [0, 1]}}
    else:
        layer, feeds["h"] = torch.nn.GRU(INPUTS, HIDDEN, 3), normal(3, 2, HIDDEN)
    arguments = tuple(map(torch.from_numpy, feeds.values()))
    torch.onnx.export(
        layer.eval(), arguments, path, input_names=[*feeds], dynamo=dynamo, verbose=False, **options
    )
    session = check(path, {"x": normal(3, 7, INPUTS)} if options else feeds, "auto")
    assert turns(session) == "R" and len(session.nodes_taken) >= layer.num_layers


@pytest.mark.parametrize(
    "rest, outputs, expected",
    [
        ([gru("s1", 2, "start")], "y2 s1", "R"),
        ([gru("s1", 2, "h1"), node("Concat", "h2 h1", "h", axis=0)], "h", "R"),
        ([node("Transpose", "s1", "t", perm=[1, 0, 2]), gru("t", 2, direction="reverse")], "y2", "R"),
        ([node("Neg", "x", "n"), node("Concat", "n s1", "c", axis=2)], "c", "R"),
        ([node("Floor", "s1", "r"), gru("r", 2)], "y2 x one", "ROR"),
        ([node("Floor", "x", "a"), node("Ceil", "s1", "b"), node("Concat", "a b", "c", axis=2)], "c", "ROR"),
        ([node("Shape", "s1", "n"), node("Floor", "s1", "f"), node("Reshape", "f n", "r")], "r n", "ROR"),
    ],
)
def test_there_are_as_few_turns_as_the_graph_allows(rest, outputs, expected):
    constants = TWO_LAYERS | {"start": normal(1, 2, HIDDEN)}
    assert turns(check(model([*FIRST, *rest], X, constants, outputs), X)) == expected


@pytest.mark.parametrize("starts", [(0, 1), (1, 2), (1, 0), (0, 2), (-2, 2)])
def test_initial_states_that_are_slices(starts):
    feeds, constants = X | {"h": normal(3, 2, HIDDEN)}, dict(TWO_LAYERS)
    nodes = [gru("x", 1, "i1"), FIRST[1], gru("s1", 2, "i2")]  # not in the order in which they run
    for number, start in enumerate(starts, 1):
        constants |= {f"from{number}": [start], f"to{number}": [start + 1]}
        nodes.append(node("Slice", f"h from{number} to{number} zero", f"i{number}"))
    assert turns(check(model(nodes, feeds, constants, "y2 h1"), feeds)) == "R"


@pytest.mark.parametrize("shape", [[0, -1, 12], [2, 4, 12], [0, -1, 6]])
def test_reshapes_of_two_directions(shape):
    nodes = [gru("x", "", direction="bidirectional"), node("Transpose", "y", "t", perm=[0, 2, 1, 3])]
    built = model([*nodes, node("Reshape", "t shape", "z")], X, weights("GRU", "", 2) | {"shape": shape}, "z")
    assert turns(check(built, X)) == "R"


def test_an_if_on_a_switch_is_followed():
    inner = graphs.branch([gru("s1", 2, outputs="- same", name="nested")], "same")
    other = graphs.branch([node("Neg", "h1", "same")], "same")
    feeds, constants = X | {"rate": np.array(16)}, TWO_LAYERS | {"sixteen": 16}
    choices = [node("If", "flag", name, then_branch=inner, else_branch=other) for name in "ab"]
    built = model([*FIRST, node("Equal", "rate sixteen", "flag"), *choices], feeds, constants, "a b")
    session, theirs = InferenceSession(built, take="all"), onnxruntime.InferenceSession(graphs.source(built))
    for rate in (16, 8, 16, 4):
        feeds["rate"] = np.array(rate)
        graphs.assert_same(session.run(None, feeds), theirs.run(None, feeds))
        assert turns(session) == "R" and ("nested" in session.nodes_taken) == (rate == 16)


@pytest.mark.parametrize("before", [None, "Identity", "Not"])
@pytest.mark.parametrize("nested", [False, True])
def test_an_if_on_an_input_is_followed_at_each_run(before, nested):
    def choice(name):
        branches = {
            key: graphs.branch([node(operator, "s1", f"{name}.{key}")], f"{name}.{key}")
            for key, operator in (("then_branch", "Relu"), ("else_branch", "Neg"))
        }
        return node("If", "flag" if before else "given", name, **branches)

    outer = {key: graphs.branch([choice(key)], key) for key in ("then_branch", "else_branch")}
    nodes = [*FIRST, node(before, "given", "flag")] if before else [*FIRST]
    nodes.append(node("If", "other", "z", **outer) if nested else choice("z"))
    feeds = X | {"given": np.array(True), "other": np.array([True])}
    built = model(nodes, feeds, TWO_LAYERS, "z")
    session, theirs = InferenceSession(built, take="all"), onnxruntime.InferenceSession(graphs.source(built))
    for given in (True, False, True, False):
        feeds["given"] = np.array(given)
        graphs.assert_same(session.run(None, feeds), theirs.run(None, feeds))
        assert turns(session) == "R"


@pytest.mark.parametrize("between", ["Neg", "Floor"])
def test_an_if_on_a_shape_is_followed(between):
    wide = graphs.branch([node("Relu", "s1", "wide")], "wide")
    narrow = graphs.branch([node("Neg", "h1", "narrow")], "narrow")
    test = [node(between, "s1", "f"), node("Size", "f", "n"), node("Greater", "n limit", "flag")]
    nodes = [*FIRST, *test, node("If", "flag", "z", then_branch=wide, else_branch=narrow)]
    built = model(nodes, X, TWO_LAYERS | {"limit": 50}, "z", shapes={"x": ["steps", 2, INPUTS]})
    session, theirs = InferenceSession(built, take="all"), onnxruntime.InferenceSession(graphs.source(built))
    for steps in (4, 5, 3, 6, 4):
        feeds = {"x": normal(steps, 2, INPUTS)}
        graphs.assert_same(session.run(None, feeds), theirs.run(None, feeds))
        assert ("wide" in session.nodes_taken) == (steps > 4)


def test_an_if_on_the_data_stays_and_reads_our_result():
    inner = graphs.branch([gru("s1", 2, outputs="- inner", name="nested")], "inner")
    other = graphs.branch([node("Neg", "h1", "negated")], "negated")
    test = [node("ReduceSum", "x", "total", keepdims=0), node("Less", "total nothing", "flag")]
    nodes = [*FIRST, *test, node("If", "flag", "z", then_branch=inner, else_branch=other)]
    built = model(nodes, X, TWO_LAYERS | {"nothing": np.float32(0)}, "z")
    for sign in (1, -1):
        assert check(built, {"x": sign * X["x"]}).nodes_taken == ("y1", "s1", "total")


def test_values_of_other_domains_and_random_ones_cross():
    nodes = [
        node("Gelu", "x", "g", domain="com.microsoft"),
        node("RandomNormal", "", "noise", shape=[1, 2, HIDDEN]),
        gru("g", 1, "noise"),
        node("Shape", "g", "size"),
        node("Neg", "noise", "negated"),
    ]
    session = InferenceSession(model(nodes, X, weights("GRU", "1"), "y1 size negated"), take="all")
    (y, size, negated), again = session.run(None, X), session.run(None, X)
    assert turns(session) == "OR" and size.tolist() == [4, 2, INPUTS] and (again[2] != negated).all()
    feeds = X | {"noise": -negated}
    plain = model([nodes[0], nodes[2]], feeds, weights("GRU", "1"), "y1").SerializeToString()
    graphs.assert_same([y], onnxruntime.InferenceSession(plain).run(None, feeds))


def test_a_sequence_that_would_cross_leaves_the_model_whole():
    nodes = [
        node("SequenceConstruct", "x x", "both"),
        node("SequenceAt", "both first", "a"),
        node("GRU", "a W R B", "y", hidden_size=256),
        node("SequenceInsert", "both y", "all"),
        node("SequenceAt", "all last", "z"),
    ]
    feeds, constants = {"x": normal(50, 1, INPUTS)}, weights("GRU", hidden=256) | {"first": 0, "last": 2}
    assert check(model(nodes, feeds, constants, "z"), feeds, "auto").nodes_taken == ()


def conv(x, y, kernel="K", **attributes):
    return node("Conv", f"{x} {kernel} b", y, **{"pads": [1, 1, 1, 1], **attributes})


IMAGE = {"x": normal(2, 16, 9, 7)}
CONV = {"K": normal(16, 16, 3, 3) / 12, "b": normal(16), "each": normal(16, 1, 1), "row": normal(7)}
CONV |= {"positive": np.abs(normal(16, seed=1)) + 0.5}


def test_float16_convolutions():
    feeds, constants = (
        {name: array.astype(np.float16) for name, array in each.items()} for each in (IMAGE, CONV)
    )
    nodes = [conv("x", "a"), node("Relu", "a", "r"), conv("r", "c"), node("Tanh", "c", "z")]
    assert (
        turns(check(model(nodes, feeds, constants, "z"), feeds, tolerance=4 * np.finfo(np.float16).eps))
        == "R"
    )


def test_a_quantised_convolution_stays():
    nodes = [node("QuantizeLinear", "x scale", "q"), node("DequantizeLinear", "q scale", "d"), conv("d", "z")]
    assert check(model(nodes, IMAGE, CONV | {"scale": np.float32(0.02)}, "z"), IMAGE).nodes_taken == ()


def test_a_region_is_taken_only_at_sizes_where_it_pays(caplog, threads):
    nodes = [node("Floor", "x", "m"), conv("m", "a"), node("Ceil", "a", "z")]
    constants, small = {"K": normal(128, 128, 3, 3) / 34, "b": normal(128)}, {"x": normal(1, 128, 2, 2)}
    session = InferenceSession(model(nodes, small, constants, "z", shapes={"x": [1, 128, "h", "w"]}))
    for side, taken in ((2, ()), (60, ("a",)), (2, ())):
        with caplog.at_level(logging.INFO, "recurra"):
            assert session.run(None, {"x": normal(1, 128, side, side)})[0].shape == (1, 128, side, side)
        assert session.nodes_taken == taken
    assert "Conv 'a' stays with ONNX Runtime: it would not gain" in caplog.text
    assert "recurra takes Conv 'a'" in caplog.text


def test_a_new_length_builds_and_compiles_nothing():
    nodes = [
        node("Shape", "x", "shape"), node("Gather", "shape last", "length"),
        node("Div", "length two", "half"), node("Conv", "x K", "c", pads=[3, 3]),
        node("InstanceNormalization", "c b b", "n"), node("Sin", "n", "s"),
        node("Slice", "s zero half last", "front"), node("ConvTranspose", "front K", "z", strides=[2]),
    ]  # fmt: skip
    constants = {"K": normal(16, 16, 7) / 10, "b": CONV["b"], "last": [-1], "two": [2], "zero": [0]}
    built = model(nodes, feeds := {"x": normal(1, 16, 300)}, constants, "z", shapes={"x": [1, 16, "length"]})
    session, kernels = check(built, feeds), len(compiler._loaded)
    for length in (301, 77, 1000, 2300):
        feeds = {"x": normal(1, 16, length)}
        graphs.assert_same(
            session.run(None, feeds), onnxruntime.InferenceSession(graphs.source(built)).run(None, feeds)
        )
    (region,) = session._planner.latest.steps
    assert len(compiler._loaded) == kernels and len(region._traces) == 1


def test_an_index_out_of_range_gets_onnx_runtimes_error(guard_pages):
    feeds = {"ids": np.arange(-10, 10)}
    session = check(model([node("Gather", "table ids", "z")], feeds, {"table": normal(10, 7)}, "z"), feeds)
    with pytest.raises(Exception, match="out of data bounds"):
        session.run(None, {"ids": np.arange(20)})
    assert session.run(None, feeds)[0].shape == (20, 7) and session.nodes_taken == ("z",)


@pytest.mark.parametrize("small_model", [0, 1 << 30])
def test_weights_that_only_a_layer_holds_are_made_again_for_others(monkeypatch, small_model):
    """For another branch, for a node that stays behind, and for a session of the whole model."""
    monkeypatch.setattr("recurra.onnx.planner._SMALL_MODEL", small_model)
    feeds = {"x": normal(1, 32, 12, 40), "flag": np.array(True)}
    constants = {"K": normal(32, 32, 3, 3) / 17, "b": normal(32), "M": normal(40, 56) / 6}
    layers = graphs.branch([conv("x", "c"), node("MatMul", "c M", "first")], "first")
    floors = [
        node("Floor", "M", "whole"),
        conv("x", "d", strides=[2, 1]),
        node("MatMul", "d whole", "second"),
    ]
    choice = node("If", "flag", "z", then_branch=layers, else_branch=graphs.branch(floors, "second"))
    built = model([choice], feeds, constants, "z", shapes={"x": [1, 32, "height", 40]})
    session, theirs = check(built, feeds), onnxruntime.InferenceSession(graphs.source(built))
    held = session._planner.survey.model.weights.held
    assert callable(held["K"]) and callable(held["M"])
    for flag, height in ((False, 12), (True, 300), (False, 5)):
        feeds = {"x": normal(1, 32, height, 40), "flag": np.array(flag)}
        graphs.assert_same(session.run(None, feeds), theirs.run(None, feeds))
    graphs.assert_same(session._planner.whole().run(None, feeds), theirs.run(None, feeds))


def test_allow_tf32_permits_coarser_products():
    feeds, constants = {"x": normal(1, 256, 24, 24)}, {"K": normal(256, 256, 3, 3) / 48, "b": normal(256)}
    built = model([conv("x", "z")], feeds, constants, "z")
    exact, coarse = (InferenceSession(built, allow_tf32=flag).run(None, feeds)[0] for flag in (False, True))
    assert 0 < np.linalg.norm(coarse - exact) / np.linalg.norm(exact) < 1e-3


@pytest.mark.parametrize(
    "operator, inputs, attributes, cause",
    [
        ("Resize", "x - scales", {"mode": "cubic"}, "its mode is 'cubic'"),
        ("Resize", "x - scales", {"mode": "linear", "antialias": 1}, "its antialias is 1"),
        ("Cast", "x", {"to": 7}, "casts to a type"),
        ("MatMul", "x turned", {}, "not one matrix"),
    ],
)
def test_what_is_not_implemented_is_left_behind(operator, inputs, attributes, cause):
    constants = {"scales": np.float32([1, 1, 0.5, 2]), "turned": normal(16, 7, 3)}
    session = check(model([node(operator, inputs, "z", **attributes)], IMAGE, constants, "z", 18), IMAGE)
    assert session.nodes_taken == () and cause in str(session.explain(IMAGE))
