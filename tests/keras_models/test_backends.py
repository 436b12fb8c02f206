"""test_layers.py on the other back ends, each of which needs a process; the example; the benchmark."""

import importlib
import json
from importlib.util import find_spec
from pathlib import Path

import pytest

from recurra import cli


@pytest.mark.parametrize("backend", ["jax", "tensorflow"])
def test_layers_on(python, backend):
    if not find_spec(backend):
        pytest.skip(f"{backend} is not installed")
    arguments = ["--noconftest", "--quiet", "--tb=short", str(Path(__file__).with_name("test_layers.py"))]
    if backend == "jax":  # compiling Keras's own loops is slow, and these have nothing of JAX's
        arguments += ["-k", "not (older or cell or sum or merge or swapped or dropout or stateful)"]
    code = f"import sys, pytest; sys.stdout = sys.stderr; sys.exit(pytest.main({arguments}))"
    python(code, KERAS_BACKEND=backend, JAX_DISABLE_MOST_OPTIMIZATIONS="1")


def test_the_example_follows_the_same_curve(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    runs = importlib.import_module("classify_text").main(["--lines", "24", "--epochs", "3"])
    assert runs["recurra"][0] == pytest.approx(runs["Keras"][0], rel=1e-5)
    assert runs["recurra"][0][-1] < runs["recurra"][0][0]


@pytest.mark.parametrize("suite, peers", [("keras", {"keras"}), ("jax-train", {"scan", "flax"})])
def test_the_benchmark_races_the_framework(capsys, suite, peers):
    row = "gru,input=3,hidden=5,steps=4,batch=2,ragged=1"
    cli.main(["bench", "--suite", suite, row, "--json", "--rounds", "1", "--seconds", "0.001"])
    assert json.loads(capsys.readouterr().out)["rows"][0]["libraries"].keys() == {"recurra", *peers}
