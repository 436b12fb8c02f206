"""Random graphs against ONNX Runtime. Set RECURRA_TEST_GRAPHS to draw more."""

import os
import random

import numpy as np
import onnxruntime
import pytest
from onnx_graphs import normal

from recurra.bench.onnx_draws import draw
from recurra.onnx import InferenceSession


def assert_alike(results, expected):
    for found, each in zip(results, expected, strict=True):
        assert found.shape == each.shape
        assert np.linalg.norm(found - each) <= 2e-5 * max(1, np.linalg.norm(each))


@pytest.mark.parametrize("seed", range(int(os.environ.get("RECURRA_TEST_GRAPHS", "10"))))
def test_drawn_graphs(seed, guard_pages, threads):
    choice = random.Random(seed).choice
    sides = choice([[choice([1, 5, 40, 70])], [choice([1, 6, 9]), choice([4, 19])], [3, 4, 5]])
    shape = [choice([1, 2, 3]), choice([1, 4, 16, 20]), *sides]
    model, feeds, _ = draw(seed, choice([4, 8, 12]), shape, is_open=True)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    theirs = onnxruntime.InferenceSession(model.SerializeToString(), options)
    session = InferenceSession(model, options, take="all")
    assert_alike(session.run(None, feeds), theirs.run(None, feeds))
    assert set(session.explain(feeds, 1).left) <= {"there is no kernel for this operator"}

    for _ in range(4):  # other sizes give the same results, or an error from both
        sizes = [choice([size, size, size + 1, 2 * size, max(1, size - 3), 1]) for size in shape]
        feeds = {"x": normal(sizes[0], shape[1], *sizes[2:])}
        try:
            expected = theirs.run(None, feeds)
        except Exception as error:
            with pytest.raises(type(error)):
                session.run(None, feeds)
        else:
            assert_alike(session.run(None, feeds), expected)
