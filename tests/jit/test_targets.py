import pytest

from recurra import RNNDescriptor
from recurra.cpu.matmul import multiply, packing
from recurra.cpu.rnn.kernel import recurrence
from recurra.cpu.rnn.network import Network
from recurra.jit import compiler, targets
from recurra.jit.dots import Dot
from recurra.runtime import pool, scheduler

PLAIN = Dot("float32", "float32")


@pytest.mark.parametrize(
    "name, triple, instruction",
    [
        ("avx512", "x86_64-unknown-linux-gnu", "%zmm"),
        ("avx2", "x86_64-pc-windows-msvc", "%ymm"),
        ("neon", "aarch64-unknown-linux-gnu", "fmla"),
        ("neon", "arm64-apple-darwin", "fmla"),
    ],
)
def test_kernels_compile_for_other_machines(name, triple, instruction):
    target = targets.named(name, triple)

    def assembly(source, *specialisation):
        text, _ = compiler.render(source, specialisation, target)
        return compiler.machine(target).emit_assembly(compiler.optimise(text, target))

    step = Network(RNNDescriptor("lstm", 8, 70)).forward_layout(0).step
    assert instruction in assembly(recurrence, step, "float32", 0, True)
    assert instruction in assembly(multiply.multiply, PLAIN, target.panel_vectors, False)
    for source in (scheduler.work, pool.worker):
        assert "kernel" in assembly(source)
    assert "kernel" in assembly(pool.launch, False)
    assert "kernel" in assembly(packing.rows_to_columns, "float32", PLAIN, target.panel_vectors)


def test_the_cap_never_raises_the_target(python):
    code = "from recurra.jit import targets; print(targets.current().name)"
    assert python(code, RECURRA_ISA=targets.NAMES[0]) == targets.available()[0]
    assert python(code, RECURRA_ISA="generic") == "generic"


def test_an_unknown_cap_is_refused(monkeypatch):
    monkeypatch.setenv("RECURRA_ISA", "sse9")
    with pytest.raises(ValueError, match="RECURRA_ISA is 'sse9'; expected one of avx512"):
        targets.current.__wrapped__()
