"""Stand-ins for a GPU: the CUDA path on CPU tensors, with its kernels interpreted or only compiled.

The interpreter runs one program after another and all of a program's threads at once. So `Watcher` checks
each launch's addresses for what would be a race, or out of bounds, on a GPU.
"""

import ctypes
import functools
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import torch
import triton
import triton.language as tl
from torch.utils._python_dispatch import _disable_current_modes
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle

from recurra.gpu import launch, stepping
from recurra.torch import autograd, base, cuda, dispatch

_function_of = launch.function_of.__wrapped__

# PyTorch has `out_dtype` on CUDA only.
_library = torch.library.Library("aten", "IMPL")
for _name in ("mm.dtype", "bmm.dtype"):
    _library.impl(_name, lambda a, b, dtype: a.to(dtype) @ b.to(dtype), "CPU")


def take_the_cuda_path(monkeypatch):
    monkeypatch.setattr(cuda, "DEVICE", "cpu")
    monkeypatch.setattr(cuda, "_missing", lambda device: "")
    monkeypatch.setattr(base, "without_kernel", lambda *tensors: "there is no kernel for the device")
    for module in (autograd, dispatch):
        monkeypatch.setattr(module, "call_type", lambda x: cuda.Call)
    monkeypatch.setattr(stepping, "_recorded", functools.cache(stepping._Steps))
    monkeypatch.setattr(stepping, "stream_of", lambda device: 0)
    monkeypatch.setattr(stepping, "capture", lambda enqueue: enqueue)


class _Launcher:
    def __init__(self, run):
        self.run = run

    def __getitem__(self, grid):
        return functools.partial(self.run, grid)


class _Compiled:
    """Runs a kernel again, on addresses."""

    def __init__(self, run, arguments):
        self.run, self.forms = run, [(each.nbytes, each.dtype) for each in arguments if torch.is_tensor(each)]

    def __getitem__(self, grid):
        return functools.partial(self.launch, grid)

    def launch(self, grid, *arguments):
        tensors = [
            torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=dtype)
            for address, (size, dtype) in zip(arguments, self.forms, strict=False)
        ]
        self.run(grid, *tensors, *arguments[len(tensors) :])


class Watcher:
    def __init__(self):
        self.events, self.barriers, self.in_table = [], 0, []

    def see(self, is_store, pointers, mask):
        program = np.ravel_multi_index(interpreter.interpreter_builder.grid_idx, self.grid)
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)].astype(np.int64)
        if len(addresses):
            low, high = addresses.min(), addresses.max()
            assert any(start <= low and high < end for start, end in self.spans), "out of bounds"
        self.events.append((addresses, is_store, program, self.barriers))

    def run(self, function, grid, *arguments, **options):
        self.events, self.grid = [], (*grid, 1, 1)[:3]
        tensors = [each for each in arguments if torch.is_tensor(each)]
        assert all(each.is_contiguous() and each.data_ptr() % 16 == 0 for each in tensors)
        spans = [(each.data_ptr(), each.data_ptr() + each.nbytes) for each in tensors]
        self.in_table = spans if function.__name__ == "fill_table" else self.in_table
        self.spans = self.in_table if function.__name__ == "stepped" else spans
        with np.errstate(all="ignore"), _disable_current_modes():
            function[grid](*arguments, **options)
        self.check()
        return _Compiled(functools.partial(self.run, function), arguments)

    def check(self):
        addresses, *facts = zip(*self.events, strict=True)
        stores, programs, barriers = (np.repeat(each, [*map(len, addresses)]) for each in facts)
        addresses = np.concatenate(addresses)
        order = np.flatnonzero(np.isin(addresses, addresses[stores]))
        order = order[np.argsort(addresses[order], kind="stable")]
        a, b = order[:-1], order[1:]  # each access to something that is stored, and the next to the same
        same = addresses[a] == addresses[b]
        assert not (same & (programs[a] != programs[b])).any(), "a race between programs"
        assert not (same & (stores[a] | stores[b]) & (barriers[a] == barriers[b])).any(), "a missing barrier"


def _watch(monkeypatch, watcher):
    def before(name, observe):
        original = getattr(InterpreterBuilder, name)

        def observed(builder, *arguments):
            observe(*arguments)
            return original(builder, *arguments)

        monkeypatch.setattr(InterpreterBuilder, name, observed)

    before("create_masked_load", lambda pointers, mask, *_: watcher.see(False, pointers, mask))
    before("create_masked_store", lambda pointers, _, mask, *__: watcher.see(True, pointers, mask))
    before("create_barrier", lambda: setattr(watcher, "barriers", watcher.barriers + 1))


def _teach_narrow_types(monkeypatch):
    """The interpreter truncates to bfloat16, multiplies its bits as integers, and knows no TF32."""
    cast, dot = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot

    def widened(value):
        if value.dtype.scalar != tl.bfloat16:
            return value
        return TensorHandle(value.data.view(ml_dtypes.bfloat16).astype(np.float32), tl.float32)

    def rounding_cast(builder, value, to):
        if to.scalar == tl.bfloat16:
            return TensorHandle(value.data.astype(ml_dtypes.bfloat16).view(np.uint16), tl.bfloat16)
        return cast(builder, widened(value), to)

    def tensor_core_dot(builder, a, b, sums, precision, *rest):
        if precision.name == "TF32" and a.dtype.scalar == tl.float32:
            a, b = (TensorHandle((v.data.view("i4") & -(1 << 13)).view("f4"), tl.float32) for v in (a, b))
        return dot(builder, widened(a), widened(b), sums, precision, *rest)

    monkeypatch.setattr(InterpreterBuilder, "cast_impl", rounding_cast)
    monkeypatch.setattr(InterpreterBuilder, "create_dot", tensor_core_dot)


def _teach_instructions(monkeypatch):
    functions = {"ex2": np.exp2, "rcp": np.reciprocal}

    def run(text, constraints, operands, *_):
        (x,) = operands
        return tl.tensor(TensorHandle(functions[text.split(".")[0]](x.handle.data), tl.float32), x.type)

    monkeypatch.setattr(tl, "inline_asm_elementwise", run)


@functools.cache
def _interpreted(kernel):
    return InterpretedFunction(_function_of(kernel).fn)


def interpret(monkeypatch):
    """Without TRITON_INTERPRET, which would hold for the whole process once Triton was imported."""
    watcher, total = Watcher(), InterpretedFunction(tl.sum.fn).rewrite()
    take_the_cuda_path(monkeypatch)
    _watch(monkeypatch, watcher)
    _teach_narrow_types(monkeypatch)
    _teach_instructions(monkeypatch)
    monkeypatch.setattr(tl, "sum", total)
    monkeypatch.setattr(
        launch, "function_of", lambda kernel: _Launcher(functools.partial(watcher.run, _interpreted(kernel)))
    )


def compile_only(monkeypatch, capability):
    """Launches go through Triton's own binding of arguments, and stop short of loading. Gives the kernels."""
    compiled, function_of = {}, functools.cache(_function_of)
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )

    def run(kernel, grid, *arguments, **options):
        result = function_of(kernel).run(*arguments, grid=grid, warmup=True, **options)
        compiled[result.hash] = result

    take_the_cuda_path(monkeypatch)
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(launch, "function_of", lambda kernel: _Launcher(functools.partial(run, kernel)))
    return compiled
