"""What is past a limit is refused before it is allocated, and what memory cannot hold is a MemoryError."""

import sys

import pytest

UNDER_A_CAP = """
    import resource
    import numpy as np
    import recurra
    from recurra import RNN, Conv2d, RNNDescriptor

    rnn, conv = RNN(RNNDescriptor("lstm", 5, 19)), Conv2d(np.ones((16, 16, 3, 3), "f"), padding=1)
    x, image = np.ones((3, 2, 5), "f"), np.ones((1, 16, 4, 4), "f")
    expected = rnn(x)[0], conv(image)
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (1 << 30),) * 2)

    def huge(*shape):
        return np.broadcast_to(np.float32(1), shape)

    for call in [
        lambda: RNNDescriptor("lstm", 5, 2**20 + 1),
        lambda: RNNDescriptor("lstm", 5, 19, num_layers=10**9),
        lambda: Conv2d(huge(2**21, 2**10, 3, 3)),
        lambda: Conv2d(huge(16, 16, 3, 3), padding=10**9),
        lambda: rnn.stream(2**40),
        lambda: RNN(RNNDescriptor("lstm", 2**20, 2**20, num_layers=256)),
        lambda: rnn(huge(10**9, 100, 5)),
        lambda: rnn(huge(10**9, 2, 5), lengths=[10**9, 1]),
        lambda: rnn(np.zeros((3 * 10**7, 1, 5), "f")),
        lambda: rnn.vjp(np.zeros((3 * 10**6, 1, 5), "f")),
        lambda: rnn.stream(2**30),
        lambda: conv(huge(1, 16, 10**5, 10**5)),
        lambda: Conv2d(huge(16, 16, 3, 3), padding=2**16)(image),
        lambda: recurra.dropout(huge(2**40), recurra.DropoutDescriptor(0.5)),
    ]:
        try:
            call()
        except (ValueError, MemoryError) as error:
            print("memory" if isinstance(error, MemoryError) else "limit")
    np.testing.assert_equal((rnn(x)[0], conv(image)), expected)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it caps the address space")
def test_under_a_memory_cap(python):
    assert python(UNDER_A_CAP).split() == ["limit"] * 5 + ["memory"] * 9


@pytest.mark.parametrize("package", ["torch", "onnx", "onnxruntime", "jax", "keras"])
def test_a_missing_extra_is_named(python, package):
    extra = package.removesuffix("runtime")
    code = f"""
        import sys
        sys.modules[{package!r}] = None
        try:
            from recurra.{extra} import *
        except ModuleNotFoundError as error:
            print(error)
    """
    assert f"`{extra}` extra" in python(code)


@pytest.mark.parametrize("platform", ["win32", "darwin"])
def test_importing_needs_nothing_of_linux(python, platform):
    code = f"""
        import os, sys, time
        import llvmlite.binding, ml_dtypes, numpy, platformdirs, safetensors.numpy
        import argparse, importlib.metadata, secrets, statistics, tempfile, zipfile
        for name in ("register_at_fork", "fork", "sched_getaffinity", "getuid", "geteuid", "sysconf"):
            delattr(os, name)
        del time.pthread_getcpuclockid
        sys.platform, sys.modules["resource"], sys.modules["fcntl"] = {platform!r}, None, None
        import recurra.cli
        print(recurra.get_num_threads() > 0)
    """
    assert python(code) == "True"
