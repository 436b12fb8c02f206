"""The onnx package's own test cases, for every operator that we take."""

import contextlib
import functools
import importlib
import pkgutil
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case import node as cases
from onnx_graphs import model, node, normal
from onnxruntime import InferenceSession as TheirSession

from recurra.onnx import InferenceSession, lowering, repairs
from recurra.onnx.model import Node

OPERATORS = sorted(name for name in lowering.OPERATORS if "." not in name)
MODULES = {name.replace("_", ""): name for _, name, _ in pkgutil.iter_modules(cases.__path__)}
MODULES = {
    "batchnormalization": "batchnorm",
    "instancenormalization": "instancenorm",
} | MODULES  # older names
# In older releases these cases expect what neither ONNX Runtime nor the newer ones compute.
CORRECTED = (
    "test_resize_downsample_scales_linear_align_corners",
    "test_resize_downsample_scales_cubic_align_corners",
)
NEVER_TAKEN = {"MatMul"}  # in these cases its second operand is an input


@functools.cache
def newest_opset():
    """Of those that ONNX Runtime loads."""
    for version in range(onnx.defs.onnx_opset_version(), 0, -1):
        with contextlib.suppress(Exception):
            InferenceSession(model([node("Relu", "x", "y")], {"x": normal(1)}, {}, "y", version))
            return version


def is_runnable(model, feeds):
    """We repair the recurrent nodes that ONNX Runtime refuses, and no others."""
    try:
        return repairs.is_refused(model.graph.node[0]) or TheirSession(model.SerializeToString()).run(
            None, feeds
        )
    except Exception:
        return False


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def cases_of(operator):
    """Importing a module of the onnx package registers its cases; collecting them all takes a minute."""
    with warnings.catch_warnings(action="ignore"):
        importlib.import_module(f"{cases.__name__}.{MODULES[operator.lower()]}")
    for case in cases._NodeTestCases:
        case.data_sets = [[[*map(as_array, side)] for side in pair] for pair in case.data_sets]
        values = [each for pair in case.data_sets for side in pair for each in side]
        is_plain = all(getattr(each, "dtype", np.dtype("O")).name in TYPES for each in values)
        if is_plain and [Node(each).operator for each in case.model.graph.node] == [operator]:
            yield case


TYPES = ("float32", "float64", "float16", "int32", "int64", "bool")


@pytest.mark.parametrize("operator", OPERATORS)
def test_the_onnx_packages_cases(operator):
    taken = []
    for case in cases_of(operator):
        case.model.ir_version = min(case.model.ir_version, 9)
        for opset in case.model.opset_import:
            opset.version = min(opset.version, newest_opset())
        for inputs, outputs in case.data_sets:
            feeds = {
                value.name: np.asarray(x) for value, x in zip(case.model.graph.input, inputs, strict=True)
            }
            if not is_runnable(case.model, feeds):
                continue
            if case.name in CORRECTED:
                outputs = TheirSession(case.model.SerializeToString()).run(None, feeds)
            session = InferenceSession(case.model, take="all")
            results = session.run(None, feeds)
            if session._planner and session._planner.latest.steps:
                taken.append(case.name)
                for found, expected in zip(results, outputs, strict=True):
                    assert (found.shape, found.dtype) == (expected.shape, expected.dtype), case.name
                    np.testing.assert_allclose(found, expected, case.rtol, case.atol, err_msg=case.name)
    assert bool(taken) != (operator in NEVER_TAKEN)
