"""Random graphs against ONNX Runtime. Set RECURRA_TEST_GRAPHS to draw more."""

import os
import random

import numpy as np
import onnxruntime
import pytest

from recurra.bench.onnx_draws import draw
from recurra.onnx import InferenceSession


@pytest.mark.parametrize("seed", range(int(os.environ.get("RECURRA_TEST_GRAPHS", "10"))))
def test_drawn_graphs(seed, guard_pages, threads):
    choice = random.Random(seed).choice
    sides = choice([[choice([1, 5, 40, 70])], [choice([1, 6, 9]), choice([4, 19])], [3, 4, 5]])
    model, feeds, _ = draw(seed, 12, [choice([1, 1, 3]), choice([1, 4, 16, 20]), *sides])
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    expected = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)
    session = InferenceSession(model, options, take="all")
    for found, each in zip(session.run(None, feeds), expected, strict=True):
        assert found.shape == each.shape
        assert np.linalg.norm(found - each) <= 2e-5 * max(1, np.linalg.norm(each))
    assert set(session.explain(feeds, 1).left) <= {"there is no kernel for this operator"}
