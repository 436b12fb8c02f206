"""Control flow and variables for generated code."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from llvmlite import ir

from recurra.jit.values import I64, POINTER, Index, Operand, Pointer, Type, Value, builder, emitter, integer


class Variable:
    """A value that changes inside loops and branches. LLVM keeps it in a register."""

    def __init__(self, initial: Index) -> None:
        self._initial = integer(initial)
        self._kind = self._initial.raw.type
        self._home = emitter.get().entry.alloca(self._kind)
        self.set(initial)

    def get(self) -> Value:
        return Value(builder().load(self._home, typ=self._kind))

    def set(self, value: Operand) -> None:
        builder().store(self._initial.like(value).raw, self._home)

    def add(self, amount: Operand) -> None:
        self.set(self.get() + amount)


def local_array(element: Type, size: int) -> Pointer:
    """Uninitialised memory on the kernel's stack, which starts on a cache line."""
    memory = emitter.get().entry.alloca(ir.ArrayType(element, size))
    memory.align, memory.type = 64, POINTER
    return Pointer(memory, element)


@contextmanager
def repeat_while(condition: Callable[[], Value]) -> Iterator[None]:
    emit = builder()
    test, body, after = (emit.append_basic_block() for _ in range(3))
    emit.branch(test)
    emit.position_at_end(test)
    emit.cbranch(condition().raw, body, after)
    emit.position_at_end(body)
    yield
    emit.branch(test)
    emit.position_at_end(after)


def loop(start: Index, stop: Index | None = None, step: Index = 1) -> Iterator[Value]:
    """`range` at run time: the body of the Python `for` is emitted once."""
    if stop is None:
        start, stop = 0, start
    counter = Variable(start)
    with repeat_while(lambda: counter.get() < stop):
        index = counter.get()
        yield index
        counter.set(index + step)


@contextmanager
def when(condition: Value) -> Iterator[None]:
    with builder().if_then(condition.raw):
        yield


def cases(value: Value, options: Iterable[int]) -> Iterator[int]:
    """Emit the body once for each option; at run time the one that equals `value` runs."""
    emit = builder()
    after = emit.append_basic_block()
    switch = emit.switch(value.raw, after)
    for option in options:
        block = emit.append_basic_block()
        switch.add_case(value.like(option).raw, block)
        emit.position_at_end(block)
        yield option
        emit.branch(after)
    emit.position_at_end(after)


def whole_or_part(left: Value, lanes: int, half: bool = False) -> Iterator[Index | None]:
    """Emit the body with the `count` for loads and stores: for a whole vector, and for part of one.

    Masked stores are slow on some processors, so where halves are common, `half` gives them their own.
    """
    with when(left >= lanes):
        yield None
    is_part = (left > 0) & (left < lanes)
    if half:
        with when(left.equals(lanes // 2)):
            yield lanes // 2
        is_part &= ~left.equals(lanes // 2)
    with when(is_part):
        yield left


def call(function: Pointer, *arguments: Pointer | Index) -> Value:
    """Call another kernel, or a C function that takes pointers and integers."""
    return call_variadic(function, arguments)


def call_variadic(function: Pointer, named: Sequence[Pointer | Index], *others: Pointer | Index) -> Value:
    """As `call`, with `others` for a C function's `...`, which some systems pass in another way."""
    raw = [(each if isinstance(each, Pointer) else integer(each)).raw for each in (*named, *others)]
    signature = ir.FunctionType(I64, [each.type for each in raw[: len(named)]], var_arg=bool(others))
    callee = ir.CastInstr(builder().block, "bitcast", function.raw, signature.as_pointer())
    builder()._insert(callee)  # llvmlite reads a callee's signature from its pointer type
    return Value(builder().call(callee, raw))
