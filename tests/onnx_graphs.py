"""Small ONNX models, and ONNX Runtime's results for them."""

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from recurra.onnx import InferenceSession
from recurra.onnx.regions import Region

INPUTS, HIDDEN = 5, 6
GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}

IS_OLD_RUNTIME = tuple(map(int, onnxruntime.__version__.split(".")[:2])) < (1, 32)

onnxruntime.set_default_logger_severity(4)


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def node(operator, inputs, outputs, **attributes):
    """Names are split at spaces, and "-" is an absent one."""
    inputs, outputs = ([name.strip("-") for name in names.split()] for names in (inputs, outputs))
    return helper.make_node(operator, inputs, outputs, **attributes)


def weights(operator, suffix="", directions=1, inputs=INPUTS, hidden=HIDDEN, dtype=np.float32):
    rows, seed = GATES[operator] * hidden, sum(suffix.encode())
    shapes = {"W": (rows, inputs), "R": (rows, hidden), "B": (2 * rows,)}
    return {k + suffix: normal(directions, *shape, seed=seed, dtype=dtype) / 4 for k, shape in shapes.items()}


def model(nodes, feeds, constants, outputs, opset=17, shapes=None):
    """`shapes` replace the feeds' own in the declarations."""
    inputs = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(array.dtype), (shapes or {}).get(name, array.shape)
        )
        for name, array in feeds.items()
    ]
    graph = helper.make_graph(
        nodes,
        "test",
        inputs,
        [helper.make_empty_tensor_value_info(name) for name in outputs.split()],
        [numpy_helper.from_array(np.asarray(array), name) for name, array in constants.items()],
    )
    domains = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=domains, ir_version=9)


def branch(nodes, output):
    return helper.make_graph(
        nodes, output, [], [helper.make_tensor_value_info(output, TensorProto.FLOAT, None)]
    )


def source(model):
    return model.SerializeToString() if hasattr(model, "graph") else model


def assert_same(found, expected, tolerance=2e-5):
    assert [(y.shape, y.dtype) for y in found] == [(y.shape, y.dtype) for y in expected]
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.flags.c_contiguous and ours.flags.writeable
        scale = max(1, np.abs(theirs[np.isfinite(theirs)].astype(float)).max(initial=0))
        np.testing.assert_allclose(ours * 1, theirs * 1, rtol=0, atol=tolerance * scale)


def check(model, feeds, take="all", tolerance=2e-5):
    """Our session, once it has given ONNX Runtime's results."""
    session = InferenceSession(source(model), take=take)
    expected = onnxruntime.InferenceSession(source(model)).run(None, feeds)
    assert_same(session.run(None, feeds), expected, tolerance)
    return session


def turns(session):
    """Who runs, in order: R for recurra and O for ONNX Runtime."""
    return "".join("OR"[isinstance(step, Region)] for step in session._planner.latest.steps) or "O"
