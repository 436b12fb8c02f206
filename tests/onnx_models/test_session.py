"""The interface, files and errors."""

import concurrent.futures
import json
import logging
import os
import re
import shutil
import sys
import threading

import numpy as np
import onnx
import onnx_graphs as graphs
import onnxruntime
import pytest
from onnx_graphs import HIDDEN, INPUTS, check, model, node, normal, turns, weights

import recurra
import recurra.onnx
from recurra import cli
from recurra.onnx import InferenceSession, load_layers
from recurra.runtime.pool import own_team

X = {"x": normal(4, 2, INPUTS)}
QUICK = ["--rounds", "1", "--seconds", "0.001"]


def gru(**attributes):
    one = node("GRU", "x W R B", "y h", name="encoder", hidden_size=HIDDEN, **attributes)
    constants = weights("GRU", directions=1 + ("direction" in attributes))
    return model([one], X, constants, "y h", shapes={"x": ["steps", "batch", INPUTS]})


@pytest.fixture
def path(tmp_path):
    (tmp_path / "model").mkdir()
    onnx.save(
        gru(),
        file := tmp_path / "model" / "gru é.onnx",
        save_as_external_data=True,
        location="data",
        size_threshold=0,
    )
    return file


def test_the_interface_is_onnx_runtimes():
    built = gru()
    onnx.helper.set_model_props(built, {"rate": "16000"})
    options = recurra.onnx.SessionOptions()
    session = InferenceSession(
        built.SerializeToString(), sess_options=options, providers=["CPUExecutionProvider"]
    )
    assert isinstance(session, onnxruntime.InferenceSession) and session.nodes_taken == ("encoder",)
    assert [(v.name, v.type, v.shape) for v in session.get_inputs()] == [
        ("x", "tensor(float)", ["steps", "batch", 5])
    ]
    assert [value.name for value in session.get_outputs()] == ["y", "h"]
    assert session.get_modelmeta().custom_metadata_map == {"rate": "16000"}
    y, h = session.run(output_names=None, input_feed=X, run_options=recurra.onnx.RunOptions())
    graphs.assert_same(session.run(["h", "y"], X), [h, y], 0)
    for x in (
        X["x"].tolist(),
        X["x"].astype(">f4"),
        onnxruntime.OrtValue.ortvalue_from_numpy(X["x"]),
        np.asfortranarray(X["x"]),
    ):
        graphs.assert_same(session.run([], {"x": x}), [y, h])
    binding = session.io_binding()
    binding.bind_cpu_input("x", X["x"])
    binding.bind_output("h")
    session.run_with_iobinding(binding)
    graphs.assert_same(binding.copy_outputs_to_cpu(), [h])
    with pytest.raises(RuntimeError):  # the caller's options are as they were
        options.get_session_config_entry("session.force_spinning_stop")


def test_the_options_thread_count_holds_for_the_session_alone(caplog, threads):
    threads(4)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 3
    session = InferenceSession(gru(), options, take="all")
    with caplog.at_level(logging.INFO, "recurra"):
        session.run(None, X)
    assert "of 3 thread(s)" in caplog.text and recurra.get_num_threads() == 4


def test_python_threads_share_a_session():
    session, feeds = check(gru(), X), [{"x": normal(1 + n % 7, 2, INPUTS, seed=n)} for n in range(200)]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        for found, each in zip(pool.map(lambda each: session.run(None, each), feeds), feeds, strict=True):
            graphs.assert_same(found, session.run(None, each), 0)


def test_replaced_initializers_are_used():
    built, other = gru(), weights("GRU", "other")["Rother"]
    options, value = onnxruntime.SessionOptions(), onnxruntime.OrtValue.ortvalue_from_numpy(other)
    options.add_initializer("R", value)
    expected = onnxruntime.InferenceSession(built.SerializeToString(), options).run(None, X)
    graphs.assert_same(InferenceSession(built, options, take="all").run(None, X), expected)
    built.graph.input.append(onnx.helper.make_tensor_value_info("R", 1, other.shape))
    graphs.assert_same(check(built, X).run(None, X | {"R": other}), expected)


def test_what_only_onnx_runtime_can_do_leaves_the_model_whole(path, tmp_path):
    assert check(model([node("Relu", "x", "y")], X, {}, "y"), X, "auto").nodes_taken == ()
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "model.ort")
    assert InferenceSession(path, options).nodes_taken == ()
    assert check(str(tmp_path / "model.ort"), X).nodes_taken == ()


@pytest.mark.parametrize(
    "names, feeds",
    [
        (None, {}),
        (None, X | {"other": X["x"]}),
        (None, {"x": normal(4, INPUTS)}),
        (None, {"x": normal(4, 2, 3)}),
        (None, {"x": X["x"].astype(np.float64)}),
        (["z"], X),
    ],
)
def test_bad_inputs_get_onnx_runtimes_errors(names, feeds):
    ours, errors = check(gru(), X), []
    for session in (ours, onnxruntime.InferenceSession(gru().SerializeToString())):
        with pytest.raises(Exception, match=r"missing|Invalid|invalid|Unexpected") as caught:
            session.run(names, feeds)
        errors.append((caught.type, str(caught.value)))
    assert errors[0] == errors[1] and ours.time_in_our_nodes(X) > 0


@pytest.mark.parametrize(
    "change",
    [{"x": normal(4, 2, 3)}, {"x": normal(4, 5)}, {"h": normal(1, 3, HIDDEN)}, {"n": np.int32([9, 1])}],
)
def test_shapes_that_the_model_does_not_declare_are_checked_too(change):
    if graphs.IS_OLD_RUNTIME and change.get("x", X["x"]).ndim == 2:
        pytest.skip("ONNX Runtime itself aborts")
    feeds = X | {"n": np.int32([4, 1]), "h": normal(1, 2, HIDDEN)}
    one = node("GRU", "x W R B n h", "y", hidden_size=HIDDEN)
    session = check(model([one], feeds, weights("GRU"), "y", shapes=dict.fromkeys(feeds)), feeds)
    with pytest.raises(Exception, match="GRU node"):
        session.run(None, feeds | change)


@pytest.mark.parametrize("read", [InferenceSession, load_layers])
def test_bad_files(path, read):
    whole, data = path.read_bytes(), path.with_name("data")
    for content, cause in [
        (whole[: len(whole) // 2], "cut short or damaged"),
        (whole[:2], "cut short or damaged"),
        (b"", "empty"),
        (b"<html>Not found</html>", "not ONNX"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=rf"gru é.onnx \(\d+ bytes\) is (a )?{cause}"):
            read(path)
    with pytest.raises(FileNotFoundError, match="absent"):
        read(path.with_name("absent.onnx"))
    path.write_bytes(whole)
    data.write_bytes(data.read_bytes()[:-4])
    with pytest.raises(ValueError, match=r"data \(\d+ bytes\) is cut short"):
        read(path)


@pytest.mark.parametrize("read", [InferenceSession, load_layers])
@pytest.mark.parametrize("how", ["parent", "absolute", "link"])
def test_external_data_outside_the_folder_is_refused(path, read, how):
    outside = path.with_name("data").rename(path.parents[1] / "data")
    path.with_name("link").symlink_to(outside)
    built = onnx.load(path, load_external_data=False)
    for tensor in built.graph.initializer:
        tensor.external_data[0].value = {"parent": "../data", "absolute": str(outside), "link": "link"}[how]
    path.write_bytes(built.SerializeToString())
    with pytest.raises(ValueError, match="outside the model's folder"):
        read(path)


def test_external_data_and_a_hubs_links_to_it(path, tmp_path):
    (tmp_path / "snapshot").mkdir()
    for file in path.parent.iterdir():
        (tmp_path / "snapshot" / file.name).symlink_to(file)
    for each in (path, tmp_path / "snapshot" / path.name):
        assert check(each, X).nodes_taken == ("encoder",)


def test_layers_load_without_onnx_runtime(path, python):
    code = f"""
        import sys
        sys.modules["onnxruntime"] = None
        import numpy, recurra.onnx
        print(recurra.onnx.load_layers({str(path)!r})["encoder"](numpy.ones((3, 1, {INPUTS})))[1].tolist())
    """
    (h,) = onnxruntime.InferenceSession(path).run(["h"], {"x": np.ones((3, 1, INPUTS), np.float32)})
    graphs.assert_same([np.float32(json.loads(python(code)))], [h])


def test_a_node_with_two_kinds_of_direction_loads_as_two_layers():
    built = gru(direction="bidirectional", activations=["Sigmoid", "Tanh", "HardSigmoid", "Relu"])
    layers = load_layers(built.SerializeToString())
    assert list(layers) == ["encoder", "encoder_reverse"]
    found = np.stack([layer(X["x"])[0] for layer in layers.values()], axis=1)
    graphs.assert_same([found], onnxruntime.InferenceSession(built.SerializeToString()).run(["y"], X))


def test_layers_load_from_subgraphs_but_not_without_weights():
    inner = graphs.branch(
        [node("Neg", "R", "S"), node("GRU", "x W S B", "inner", hidden_size=HIDDEN)], "inner"
    )
    other = graphs.branch([node("GRU", "x W fed", "live", hidden_size=HIDDEN)], "live")
    feeds = X | {"flag": np.array(True), "fed": weights("GRU")["R"]}
    built = model([node("If", "flag", "z", then_branch=inner, else_branch=other)], feeds, weights("GRU"), "z")
    with pytest.warns(UserWarning, match="'live' is left out"):
        (layer,) = load_layers(built).values()
    graphs.assert_same(
        [layer(X["x"])[0][:, None]], onnxruntime.InferenceSession(graphs.source(built)).run(None, feeds)
    )


@pytest.mark.parametrize("given", ["x=4x2x5", "4,2,5", "steps=4 batch=2", "npz"])
def test_bench_times_a_file(path, capsys, threads, given):
    np.savez(saved := path.with_name("inputs.npz"), x=X["x"].astype(">f8"))
    options = ["--inputs", str(saved)] if given == "npz" else [f"--shape={each}" for each in given.split()]
    cli.main(["bench", str(path), *options, "--json", *QUICK])
    printed = capsys.readouterr()
    result = json.loads(printed.out)
    assert result["inputs"] == {"x": [4, 2, 5]} and result["nodes_taken"] == ["encoder"]
    assert 0 < result["largest_difference"] < 1e-5
    assert result["ratio"] == result["times"]["onnxruntime"] / result["times"]["recurra"]
    assert "encoder" in printed.err and "largest difference" in printed.err


@pytest.mark.parametrize(
    "options, cause",
    [
        ([], "--shape x=1x100x5"),
        (["--shape", "z=3"], "expected one of x, steps, batch"),
        (["--shape", "x=big"], "expected NAME=SIZES"),
        (["--shape", "x=4x2x3"], "invalid dimensions"),
        (["--inputs", __file__], "not a whole .npz"),
        (["--inputs", "absent.npz"], "No such file"),
        (["--suite", "conv"], "expected it alone"),
    ],
)
def test_bench_explains_wrong_inputs(path, capsys, options, cause):
    with pytest.raises(SystemExit):
        cli.main(["bench", str(path), *options])
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    "row", ["lstm,input=5,hidden=6,steps=1", "gru,input=5,hidden=6,steps=4,batch=3,ragged=1"]
)
def test_rows_export_and_race(row):
    from recurra.bench import onnx_suites, race, rows

    heat = onnx_suites.exported(rows.parse(row), 1)
    assert [race.error(each, heat.expected) < 1e-5 for each in heat.contestants] == [True, True]


def test_it_can_take_the_place_of_onnx_runtimes_class(monkeypatch):
    """That is how a library that makes its own session gets ours."""
    monkeypatch.setattr(onnxruntime, "InferenceSession", InferenceSession)
    assert onnxruntime.InferenceSession(gru()).time_in_our_nodes(X) == 1


def test_sessions_keep_our_own_threads_beside_pytorch():
    (region,) = check(gru(), X)._planner.latest.steps
    assert [each.call._team for each in region._prepared.values()] == [own_team]


def test_an_input_or_a_constant_that_is_an_output_is_a_copy():
    built = model([node("GRU", "x W R B", "y", hidden_size=HIDDEN)], X, weights("GRU"), "y x W")
    session = check(built, X)
    _, x, constant = session.run(None, X)
    constant[...] = 0
    assert turns(session) == "R" and not np.shares_memory(x, X["x"]) and session.run(["W"], X)[0].any()


def test_terminate_stops_a_run_inside_a_region():
    feeds, hidden = {"x": np.zeros((1 << 21, 1, 1), np.float32)}, 512  # minutes of work
    one = node("LSTM", "x W R B", "- h", hidden_size=hidden)
    session = InferenceSession(
        model([one], feeds, weights("LSTM", "", 1, 1, hidden), "h", shapes={"x": None})
    )
    session.run(None, {"x": feeds["x"][:50]})
    session._planner.latest.covers = lambda _: True  # a survey of this length would take those minutes
    options = onnxruntime.RunOptions()
    threading.Timer(0.2, setattr, (options, "terminate", True)).start()
    with pytest.raises(Exception, match="terminate flag"):
        session.run(None, feeds, options)
    options.terminate = False
    assert session.run(None, {"x": feeds["x"][:50]}, options)[0].shape == (1, 1, hidden)


@pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")
def test_all_hand_overs_share_one_session_and_its_threads():
    feeds, nodes = {"x0": normal(1, 16, 9)}, []
    for n in range(30):
        nodes += [node("Conv", f"x{n} K", f"c{n}", pads=[1, 1]), node("Atan", f"c{n}", f"x{n + 1}")]
    built, options = model(nodes, feeds, {"K": normal(16, 16, 3) / 7}, "x30"), onnxruntime.SessionOptions()
    options.intra_op_num_threads = 3
    options.add_session_config_entry("session.intra_op_thread_affinities", "1;1")
    expected = onnxruntime.InferenceSession(graphs.source(built)).run(None, feeds)
    before = len(os.listdir("/proc/self/task"))
    session = InferenceSession(built, options, take="all")
    graphs.assert_same(session.run(None, feeds), expected)
    assert turns(session) == "RO" * 30 and len(os.listdir("/proc/self/task")) - before <= 2 * (3 - 1)


@pytest.mark.parametrize("has_file", [False, True])
def test_external_initializers_from_the_options(path, has_file):
    built = model(
        [node("GRU", "x W R B", "y", hidden_size=HIDDEN), node("Floor", "y", "z")], X, weights("GRU"), "y z"
    )
    onnx.save(built, path, save_as_external_data=True, location="other", size_threshold=0)
    given = {name.removesuffix("2"): array for name, array in weights("GRU", "2").items()}
    values = [*map(onnxruntime.OrtValue.ortvalue_from_numpy, given.values())]
    options = onnxruntime.SessionOptions()
    options.add_external_initializers([*given], values)
    if not has_file:
        path.with_name("other").unlink()
    session = InferenceSession(path, options, take="all")
    graphs.assert_same(session.run(None, X), onnxruntime.InferenceSession(path, options).run(None, X))
    assert turns(session) == "RO"


def test_a_file_may_go_once_the_session_is_made(path):
    session, expected = InferenceSession(path), onnxruntime.InferenceSession(path).run(None, X)
    shutil.rmtree(path.parent)
    for x in (X["x"], X["x"].tolist()):
        graphs.assert_same(session.run(None, {"x": x}), expected)


def test_explain_shows_the_turns_and_the_reasons(tmp_path, capsys):
    nodes = [node("GRU", "x W R B", "y", hidden_size=HIDDEN), node("Floor", "y", "z")]
    onnx.save(model(nodes, X, weights("GRU"), "z"), file := tmp_path / "model.onnx")
    cli.main(["explain", str(file), "--take", "all"])
    printed = capsys.readouterr().out
    assert re.search(r"recurra +[\d.]+ ms +\d+%  1 GRU\nONNX Runtime +[\d.]+ ms +\d+%  1 Floor", printed)
    assert "1 Floor: there is no kernel for this operator" in printed
