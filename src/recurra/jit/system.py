"""What generated code needs of the processor besides arithmetic: atomics, hints and modes."""

from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite import ir

from recurra.jit.values import (
    I32,
    I64,
    POINTER,
    VOID,
    Index,
    Pointer,
    Value,
    builder,
    constant,
    emitter,
    integer,
    intrinsic,
    target,
)


def load_acquire(word: Pointer) -> Value:
    return Value(builder().load_atomic(word.raw, "acquire", 8, typ=I64))


def exchange(word: Pointer, value: Index) -> Value:
    return Value(builder().atomic_rmw("xchg", word.raw, integer(value).raw, "acq_rel"))


def fetch_add(word: Pointer, amount: Index) -> Value:
    return Value(builder().atomic_rmw("add", word.raw, integer(amount).raw, "acq_rel"))


def compare_and_set(word: Pointer, expected: Index, value: Index) -> Value:
    outcome = builder().cmpxchg(word.raw, integer(expected).raw, integer(value).raw, "acq_rel", "acquire")
    return Value(builder().extract_value(outcome, 1))


def prefetch(address: Pointer, write: bool = False) -> None:
    purpose, keep_close, data = (constant(number, I32) for number in (write, 3, 1))
    intrinsic("llvm.prefetch.p0", VOID, address, purpose, keep_close, data)


def opaque(pointer: Pointer) -> Pointer:
    """The same address, of which LLVM knows nothing.

    In a loop it would otherwise keep a running pointer for each offset from it, and spill them all.
    """
    signature = ir.FunctionType(POINTER, [POINTER])
    return pointer.moved_to(builder().asm(signature, "", "=r,0", [pointer.raw], side_effect=False))


def relax() -> None:
    """Tell the core that this is a spin loop."""
    if target().architecture == "x86_64":
        intrinsic("llvm.x86.sse2.pause", VOID)
    elif target().architecture == "aarch64":
        intrinsic("llvm.aarch64.isb", VOID, constant(15, I32))  # `yield` does not wait on most cores


@contextmanager
def flushing_denormals() -> Iterator[None]:
    """Treat denormal numbers as zero, since they can be a hundred times slower; then restore the mode."""
    if target().architecture == "x86_64":
        register = Pointer(emitter.get().entry.alloca(I32), I32)
        intrinsic("llvm.x86.sse.stmxcsr", VOID, register)
        saved = register.load()

        def set_mode(mode: Value) -> None:
            register.store(mode)
            intrinsic("llvm.x86.sse.ldmxcsr", VOID, register)

        set_mode(constant(0x9FC0, I32))  # flush inputs and results, round to nearest, no traps
        yield
        set_mode(saved)
    elif target().architecture == "aarch64":
        saved = intrinsic("llvm.aarch64.get.fpcr", I64)
        intrinsic("llvm.aarch64.set.fpcr", VOID, integer(1 << 24))  # flush, round to nearest, no traps
        yield
        intrinsic("llvm.aarch64.set.fpcr", VOID, saved)
    else:
        yield
