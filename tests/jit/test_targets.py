import re

import pytest

from recurra import RNNDescriptor
from recurra.cpu.matmul import multiply, packing
from recurra.cpu.rnn.kernel import recurrence
from recurra.cpu.rnn.stack import Stack
from recurra.jit import compiler, targets
from recurra.jit.dots import Dot
from recurra.runtime import pool, scheduler

PLAIN = Dot("float32", "float32")
X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"


def assembly(target, source, *specialisation):
    text, _ = compiler.render(source, specialisation, target)
    return compiler.machine(target).emit_assembly(compiler.optimise(text, target))


@pytest.mark.parametrize(
    "name, triple, product, shuffle",
    [
        ("avx512", X86, r"vfmadd\w+ps.*%zmm", r"v(perm|shuf|unpck).*%zmm"),
        ("avx2", "x86_64-pc-windows-msvc", r"vfmadd\w+ps.*%ymm", r"v(perm|shuf|unpck).*%ymm"),
        ("neon", ARM, r"fmla\s+v\d+\.4s", r"\t(zip|trn|uzp)[12]"),
        ("neon", "arm64-apple-darwin", r"fmla\.4s", r"\t(zip|trn|uzp)[12]"),
    ],
)
def test_kernels_use_the_targets_vectors(name, triple, product, shuffle):
    target = targets.named(name, triple)
    step = Stack(RNNDescriptor("lstm", 8, 70)).forward_layout(0).step
    for code in (
        assembly(target, recurrence, step, "float32", 0, True, True),
        assembly(target, multiply.multiply, PLAIN, target.panel_vectors, False),
    ):
        assert re.search(product, code)
        assert name == "avx512" or "%zmm" not in code
    assert re.search(
        shuffle, assembly(target, packing.rows_to_columns, "float32", PLAIN, target.panel_vectors)
    )


@pytest.mark.parametrize(
    "name, triple, operands, instruction",
    [
        ("avx512_bf16", X86, "bfloat16", r"vdpbf16ps.*%zmm"),
        ("avx512_vnni", X86, "int8", r"vpdpbusd.*%zmm"),
        ("avx512_vnni", X86, "int16", r"vpdpwssd.*%zmm"),
        ("avx2_vnni", X86, "int8", r"\{vex\}\s+vpdpbusd.*%ymm"),
        ("avx2", X86, "int16", r"vpmaddwd.*%ymm"),
        ("neon_dot", ARM, "int8", r"sdot\s+v\d+\.4s"),
    ],
)
def test_narrow_products_use_the_targets_dot_instruction(name, triple, operands, instruction):
    target = targets.named(name, triple)
    code = assembly(target, multiply.multiply, Dot.of(operands, target), target.panel_vectors, False)
    assert re.search(instruction, code)


@pytest.mark.parametrize(
    "name, triple, atomic, relax, mode",
    [
        ("avx2", "x86_64-pc-windows-msvc", r"lock\s+cmpxchg", "pause", "ldmxcsr"),
        ("neon", ARM, r"ldaxr|cas", "isb", r"msr\s+FPCR"),
        ("neon", "arm64-apple-darwin", r"ldaxr|cas", "isb", r"msr\s+FPCR"),
    ],
)
def test_threads_use_the_targets_atomics_and_no_library(name, triple, atomic, relax, mode):
    target = targets.named(name, triple)
    work, worker = assembly(target, scheduler.work), assembly(target, pool.worker)
    launches = [assembly(target, pool.launch, each) for each in (None, *pool.OPENMP_INTERFACES)]
    assert re.search(mode, work) and relax in work and relax in worker
    for code in (work, worker, *launches):
        assert re.search(atomic, code) and not re.search(r"\t(bl\s|callq\s+\w)", code)


def test_the_cap_never_raises_the_target(python):
    code = "from recurra.jit import targets; print(targets.current().name)"
    assert python(code, RECURRA_ISA=targets.NAMES[0]) == targets.available()[0]
    assert python(code, RECURRA_ISA="generic") == "generic"


def test_an_unknown_cap_is_refused(monkeypatch):
    monkeypatch.setenv("RECURRA_ISA", "sse9")
    with pytest.raises(ValueError, match="RECURRA_ISA is 'sse9'; expected one of avx512"):
        targets.current.__wrapped__()
