"""Keras has one back end in a process, so test_layers.py runs again in others."""

from importlib.util import find_spec
from pathlib import Path

import pytest


@pytest.mark.parametrize("backend", ["jax", "tensorflow"])
def test_layers_on(python, backend):
    if not find_spec(backend):
        pytest.skip(f"{backend} is not installed")
    arguments = ["--noconftest", "--quiet", "--tb=short", str(Path(__file__).with_name("test_layers.py"))]
    if backend == "jax":  # compiling Keras's own loops is slow, and these have nothing of JAX's
        arguments += ["-k", "not (older or cell or sum or merge or swapped or dropout or stateful)"]
    code = f"import sys, pytest; sys.stdout = sys.stderr; sys.exit(pytest.main({arguments}))"
    python(code, KERAS_BACKEND=backend, JAX_DISABLE_MOST_OPTIMIZATIONS="1")
