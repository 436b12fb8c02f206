"""ONNX Runtime and OpenVINO as contestants. Both run an ONNX model."""

import sys
from collections.abc import Callable, Iterator, Mapping
from importlib.util import find_spec
from typing import Any

import numpy as np

from recurra.bench.race import Contestant
from recurra.bench.rows import Row
from recurra.numpy.rnn import RNN
from recurra.runtime.memory import Array


def make_model(
    nodes: list[Any], feeds: Mapping[str, Array], constants: Mapping[str, Array], outputs: list[str]
) -> bytes:
    from onnx import TensorProto, helper, numpy_helper

    graph = helper.make_graph(
        nodes,
        "row",
        [
            helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(v.dtype), v.shape)
            for k, v in feeds.items()
        ],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    return bytes(model.SerializeToString())


def recurrent_model(row: Row, rnn: RNN, x: Array) -> tuple[bytes, dict[str, Array]]:
    """The graph that PyTorch's exporter would write. Single steps take their states as inputs."""
    from onnx import helper

    states = range(rnn.descriptor.cell.state_count)
    feeds, nodes, outputs = {"x0": x}, [], [f"x{row.layers}"]
    constants: dict[str, Array] = {"shape": np.array([0, 0, -1]), "axis": np.array([1])}
    if row.lengths is not None:
        feeds["lengths"] = row.lengths.astype(np.int32)
    for layer in range(row.layers):
        attributes = rnn.to_onnx(layer)
        constants |= {f"{name}{layer}": attributes.pop(name) for name in "WRB"}
        initial = [f"initial{layer}.{index}" for index in states if row.steps == 1]
        feeds |= {name: np.zeros((row.directions, row.batch, row.hidden), np.float32) for name in initial}
        final = [f"final{layer}.{index}" for index in states]
        inputs = [*(f"{name}{layer}" for name in "xWRB"), "lengths" * row.ragged, *initial]
        nodes.append(
            helper.make_node(row.cell.split("_")[0].upper(), inputs, [f"y{layer}", *final], **attributes)
        )
        if row.directions == 1:
            nodes.append(helper.make_node("Squeeze", [f"y{layer}", "axis"], [f"x{layer + 1}"]))
        else:
            nodes.append(helper.make_node("Transpose", [f"y{layer}"], [f"t{layer}"], perm=[0, 2, 1, 3]))
            nodes.append(helper.make_node("Reshape", [f"t{layer}", "shape"], [f"x{layer + 1}"]))
        outputs += final
    return make_model(nodes, feeds, constants, outputs), feeds


def session_options(threads: int) -> Any:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return options


def onnx_runtime(model: bytes, feeds: dict[str, Array], threads: int) -> Contestant:
    import onnxruntime

    session = onnxruntime.InferenceSession(
        model, session_options(threads), providers=["CPUExecutionProvider"]
    )
    return Contestant("onnxruntime", f"{threads} thread(s)", lambda: session.run(None, feeds)[0])


def openvino_core() -> Any:
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]  # it then reports nothing
    import openvino

    return openvino.Core()


def openvino_runner(model: bytes, threads: int, precision: str = "f32") -> Callable[[dict[str, Array]], Any]:
    core = openvino_core()
    settings = {
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": precision,
        "PERFORMANCE_HINT": "LATENCY",
    }
    settings["ENABLE_CPU_PINNING"] = False  # it would pin the thread that every contestant is called from
    request = core.compile_model(core.read_model(model), "CPU", settings).create_infer_request()
    return lambda feeds: request.infer(feeds, share_inputs=True)


def in_openvino(model: bytes, feeds: dict[str, Array], threads: int, precision: str = "f32") -> Contestant:
    run = openvino_runner(model, threads, precision)
    return Contestant("openvino", f"{threads} thread(s)", lambda: run(feeds)[0])


def contestants(model: bytes, feeds: dict[str, Array], thread_counts: list[int]) -> Iterator[Contestant]:
    for library, make in (("onnxruntime", onnx_runtime), ("openvino", in_openvino)):
        if find_spec(library):
            for threads in thread_counts:
                yield make(model, feeds, threads)
