"""These tests run on a GPU if there is one, and otherwise under Triton's interpreter."""

from importlib.util import find_spec

import pytest
import torch

from recurra.torch import cuda

collect_ignore_glob = [] if find_spec("triton") else ["*.py"]


@pytest.fixture
def device(monkeypatch):
    """Products are in true float32, and memory that nothing has written holds NaN."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    cuda._recording.cache_clear()
    if torch.cuda.is_available():
        yield "cuda"
        return
    from gpu import without_gpu

    without_gpu.interpret(monkeypatch)
    torch._C._set_deterministic_algorithms(True)
    yield "cpu"
    torch._C._set_deterministic_algorithms(False)
