"""The kernels that calls launch compile for an A100 and an H100, and fit in them."""

import re
import subprocess

import pytest
import torch
import triton
from gpu import without_gpu
from gpu.compare import Case, normal

SHARED_MEMORY = {80: 163 << 10, 90: 227 << 10}  # the most for a program
SMALLEST_GPU = 99 << 10  # of compute capability 8.6 and 8.9
STACK = 256  # bytes for a thread, of spilled registers

# Between them they have every kind of kernel, type and operation that reaches memory, at their largest.
LAYERS = {
    "resident": ("lstm", 128, torch.bfloat16, {"bidirectional": True}, 2),
    "resident, exact": ("gru", 19, torch.float32, {"recurrent_dropout": 0.1, "zoneout": 0.1}, 2),
    "resident, tf32": ("lstm", 64, "tf32", {}, 2),
    "stepped": ("slstm", 512, "tf32", {"heads": 2}, 100),
    "stepped, means": ("layer_norm_gru", 300, torch.float16, {}, 2),
    "streamed": ("lstm", 512, torch.bfloat16, {"algo": "persist_static", "proj_size": 200}, 2),
}


def stack_bytes(kernel, folder):
    (path := folder / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", path], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


@pytest.mark.parametrize("capability", SHARED_MEMORY)
@pytest.mark.parametrize("name", LAYERS)
def test_kernels_compile_and_fit(monkeypatch, tmp_path, name, capability):
    cell, hidden, dtype, fields, rows = LAYERS[name]
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", dtype == "tf32")
    compiled = without_gpu.compile_only(monkeypatch, capability)
    made = Case("cpu", cell, hidden, torch.float32 if dtype == "tf32" else dtype, **fields)

    def train(steps, rows):
        made.module(made.leaf(normal(steps, rows, 5)), **made.everything(steps, rows))[0].sum().backward()

    train(3, rows)
    count = len(compiled)
    train(16, rows + 14)
    assert len(compiled) == count, "steps and rows are run-time arguments"
    assert name.split(",")[0] in {kernel.name for kernel in compiled.values()}
    for kernel in compiled.values():
        assert kernel.metadata.shared <= (
            SHARED_MEMORY[capability] if kernel.name == "resident" else SMALLEST_GPU
        )
        assert stack_bytes(kernel, tmp_path) <= STACK
        assert kernel.name == "dropout" or not re.search(r"arith\.muli .*i32", kernel.asm["ttir"]), (
            "an offset"
        )
    has_tf32 = any(re.search(r"mma.*\.tf32", kernel.asm["ptx"]) for kernel in compiled.values())
    assert has_tf32 == (dtype == "tf32")


def test_triton_without_a_c_compiler_counts_as_missing(python, tmp_path):
    code = """
    from triton.backends.nvidia import driver
    driver.CudaDriver.is_active, driver.library_dirs = staticmethod(lambda: True), list
    from recurra.gpu.launch import why_not_triton
    print(why_not_triton())
    """
    reason = python(code, PATH=str(tmp_path), CC=str(tmp_path / "cc"), TRITON_CACHE_DIR=str(tmp_path))
    assert "needs a C compiler" in reason and str(tmp_path / "cc") in reason
