import os
import subprocess
import sys
import textwrap
from pathlib import Path

import emulation
import guards
import pytest
from hypothesis import settings

import recurra
from recurra.cpu.conv import plan as conv_plan
from recurra.cpu.rnn.stack import _stacks
from recurra.jit import targets
from recurra.numpy import call, conv_backward, dropout
from recurra.operators.conv import forward as conv_forward
from recurra.operators.rnn.prepared import _prepare
from recurra.runtime import machine
from recurra.torch import cpu
from recurra.torch.spec import frozen_stack_of, stack_of

os.environ.setdefault("KERAS_BACKEND", "torch")  # the others get processes of their own
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT", "0")) > (
    _DAY := 86_400
):  # the hub's client overflows at 25 days
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(_DAY)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def kernel_cache(tmp_path_factory):
    """One cache for all of a run's processes, apart from the user's."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    os.environ.setdefault("RECURRA_CACHE_DIR", str(shared / "kernels"))


def _forget_jobs():
    for cache in (
        _stacks,
        _prepare,
        stack_of,
        frozen_stack_of,
        call._call,
        cpu._prepared,
        dropout._prepared,
        conv_backward._calls,
        conv_plan._choose,
        conv_plan._variants,
        conv_plan.blockings,
        conv_forward._plan,
    ):
        cache.cache_clear()


@pytest.fixture
def fresh_engines():
    _forget_jobs()
    yield
    _forget_jobs()


@pytest.fixture(params=list(targets._TABLE))
def target(request, monkeypatch, fresh_engines):
    """Each target. One that this machine lacks keeps its vectors and tiles, in other instructions."""
    return emulation.choose(request.param, monkeypatch)


@pytest.fixture(params=["avx512_bf16", "avx2", "neon_dot"])
def dot_target(request, monkeypatch, fresh_engines):
    """A target for each way of multiplying narrow numbers."""
    return emulation.choose(request.param, monkeypatch)


@pytest.fixture(autouse=True)
def kernels_for_tiny_convolutions(monkeypatch):
    """In training these would go to PyTorch, and test nothing of ours."""
    monkeypatch.setattr("recurra.torch.conv_layer.LEAST_TRAINING", 0)


@pytest.fixture
def guard_pages(monkeypatch, fresh_engines):
    guards.install(monkeypatch)


@pytest.fixture
def threads(monkeypatch):
    """Sets the thread count, also to more than this machine has."""
    monkeypatch.setattr(machine, "available_cpus", lambda: 64)
    monkeypatch.setattr(machine, "_requested", 2)
    monkeypatch.setattr("recurra.runtime.recording._WORTH_A_MEMBER", 1)
    return recurra.set_num_threads


@pytest.fixture
def python():
    """Runs code in a new interpreter and returns what it printed."""

    def run(code, **environment):
        folders = Path(__file__).parent, Path(recurra.__file__).parents[1]  # the package under test
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, folders)), **environment}
        command = [sys.executable, "-c", textwrap.dedent(code)]
        done = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=180, check=False
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    return run
