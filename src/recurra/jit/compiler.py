"""From a Python function that emits a kernel to its address: render, compile, load."""

import functools
import hashlib
import inspect
import logging
import os
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import NamedTuple

import llvmlite
import llvmlite.binding as llvm
from llvmlite import ir

from recurra.jit import cache, targets
from recurra.jit.targets import Target
from recurra.jit.values import I64, POINTER, Emitter, Pointer, Type, Value, emitter

log = logging.getLogger("recurra")
_SYMBOL = "kernel"
_GENERATORS = ("cells", "cpu", "descriptors", "jit", "runtime")  # the folders whose code kernels come from


class Signature:
    """Hands a kernel its parameters in order. A kernel returns one integer, 0 unless it says otherwise."""

    def __init__(self, function: ir.Function) -> None:
        self._function = function
        self._kinds: list[Type] = []
        self.names: list[str] = []  # for the kernel's own use; kept with its code

    def _next(self, kind: Type) -> ir.Argument:
        self._kinds.append(kind)
        argument = ir.Argument(self._function, kind)
        self._function.args += (argument,)
        self._function.ftype.args = tuple(self._kinds)
        return argument

    def integer(self) -> Value:
        return Value(self._next(I64))

    def pointer(self, element: Type) -> Pointer:
        return Pointer(self._next(POINTER), element)


class Kernel(NamedTuple):
    address: int
    names: tuple[str, ...]


# Takes a Signature and then its specialisation, whose repr() must identify it.
type Source = Callable[..., Value | None]

_lock = threading.RLock()
_loaded: dict[Hashable, Kernel] = {}
if hasattr(os, "register_at_fork"):  # a child must not inherit a half-finished compilation
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def kernel(source: Source, *specialisation: Hashable) -> Kernel:
    """The kernel for this machine: from memory, else from the disk cache, else compiled now."""
    target = targets.current()
    identity = (source, specialisation, target.name)
    if identity not in _loaded:
        with _lock:
            if identity not in _loaded:
                _loaded[identity] = _fetch(source, specialisation, target)
    return _loaded[identity]


def _fetch(source: Source, specialisation: Sequence[Hashable], target: Target) -> Kernel:
    facts = (source.__module__, source.__qualname__, specialisation, target, _generator_version(source))
    key = hashlib.sha256(repr(facts).encode()).hexdigest()[:40]
    entry = cache.read(key)
    if entry is None:
        start = time.perf_counter()
        text, names = render(source, specialisation, target)
        entry = " ".join(names).encode() + b"\n" + machine(target).emit_object(optimise(text, target))
        cache.write(key, entry)
        log.debug("compiled %s for %s in %.2f s", source.__name__, target.name, time.perf_counter() - start)
    header, _, code = entry.partition(b"\n")
    return Kernel(_load(code, target), tuple(header.decode().split()))


@functools.cache
def _folders_digest() -> bytes:
    digest = hashlib.sha256(llvmlite.__version__.encode())
    for folder in _GENERATORS:
        for path in sorted((Path(__file__).parents[1] / folder).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.digest()


@functools.cache
def _generator_version(source: Source) -> str:
    """Changes whenever anything that writes this kernel does."""
    return hashlib.sha256(_folders_digest() + Path(inspect.getfile(source)).read_bytes()).hexdigest()


def render(source: Source, specialisation: Sequence[Hashable], target: Target) -> tuple[str, list[str]]:
    """The kernel's LLVM IR, and the names that it left in its signature."""
    module = ir.Module()
    module.triple = target.triple
    function = ir.Function(module, ir.FunctionType(I64, []), _SYMBOL)
    function.attributes.add("nounwind")
    entry, body = function.append_basic_block(), function.append_basic_block()
    state = Emitter(target, ir.IRBuilder(entry), ir.IRBuilder(body))
    signature = Signature(function)
    token = emitter.set(state)
    try:
        result = source(signature, *specialisation)
    finally:
        emitter.reset(token)
    state.body.ret(I64(0) if result is None else result.raw)
    state.entry.branch(body)
    return str(module), signature.names


def machine(target: Target) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, 2, jit=True
    )


def optimise(text: str, target: Target) -> llvm.ModuleRef:
    """Tidy scalar code only: kernels arrive vectorised and unrolled as they mean to be."""
    backend = machine(target)
    module = llvm.parse_assembly(text)
    module.data_layout = str(backend.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    passes = llvm.create_pass_builder(backend, options)
    # LLVM 22's vector combiner aborts on a shuffle of selects. The switch is the process's, so put it back.
    llvm.set_option("recurra", "-disable-vector-combine=true")
    passes.getModulePassManager().run(module, passes)
    llvm.set_option("recurra", "-disable-vector-combine=false")
    return module


def _load(code: bytes, target: Target) -> int:
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine(target))
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    address: int = engine.get_function_address(_SYMBOL)
    engine.detach()  # never freed: worker threads run kernels until the process ends
    return address
