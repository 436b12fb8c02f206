"""Repeating a pass without its Python, which takes longer than the kernels of a narrow layer.

A pass that keeps being called on tensors of the same forms is followed once. Its allocations, PyTorch
operations and launches become one straight function. Views drop out of that, as each operand is known by
its place in an argument or in an allocation. A recording holds no memory.
"""

import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

type _Replay = Callable[[Sequence[Tensor]], list[Any]]

ALIGNMENT = 16  # of the addresses that kernels take, in bytes
PATIENCE = 3  # calls before the one that is recorded, which costs as much as several


class _Buffer(NamedTuple):
    name: str
    start: int
    end: int
    form: tuple[Any, ...]


def form_of(tensor: Tensor) -> tuple[Any, ...]:
    """All that a pass may depend on, apart from the alignment."""
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.is_neg()


def _storages(values: Any) -> set[int]:
    return {each.untyped_storage().data_ptr() for each in tree_leaves(values) if isinstance(each, Tensor)}


class _Recorder(TorchDispatchMode):
    def __init__(self, arguments: Sequence[Tensor]) -> None:
        super().__init__()
        self.is_whole = True  # nothing has happened that it cannot repeat
        self._buffers: list[_Buffer] = []
        self._lines: list[str] = []
        self._last_use: dict[str, int] = {}
        self._constants: dict[str, Any] = {"empty": torch.empty_strided}
        self._lines.append(f"{', '.join(map(self._new, arguments))}, = arguments")
        spans = sorted((each.start, each.end) for each in self._buffers)
        self.is_ambiguous = any(a[1] > b[0] for a, b in itertools.pairwise(spans))  # arguments share memory

    def _new(self, tensor: Tensor) -> str:
        name, start = f"t{len(self._buffers)}", tensor.data_ptr()
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        self._buffers.append(_Buffer(name, start, start + (last + 1) * tensor.itemsize, form_of(tensor)))
        self._last_use[name] = len(self._lines)
        return name

    def _find(self, tensor: Tensor) -> tuple[_Buffer, int]:
        """Its buffer, and its offset in bytes. Of buffers at one address, only the newest can be alive."""
        start = tensor.data_ptr()
        found = next((each for each in self._buffers[::-1] if each.start <= start < each.end), None)
        self.is_whole &= found is not None
        found = found or self._buffers[0]
        self._last_use[found.name] = len(self._lines)
        return found, start - found.start

    def _text(self, value: Any) -> str:
        if isinstance(value, list | tuple) and _storages(value):
            return f"[{', '.join(map(self._text, value))}]"
        if not isinstance(value, Tensor):
            self._constants[name := f"c{len(self._constants)}"] = value
            return name
        if not value.numel():
            return self._allocation(value)
        buffer, offset = self._find(value)
        if not offset and buffer.form == form_of(value):
            return buffer.name
        whole = buffer.name + (f".view({self._text(value.dtype)})" if value.dtype not in buffer.form else "")
        start = f", {whole}.storage_offset() + {offset // value.itemsize}" if offset else ""
        return f"{whole}.as_strided({tuple(value.shape)}, {value.stride()}{start})"

    def _allocation(self, like: Tensor) -> str:
        dtype, device = self._text(like.dtype), self._text(like.device)
        return f"empty({tuple(like.shape)}, {like.stride()}, dtype={dtype}, device={device})"

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = operator(*args, **kwargs)
        results, changes = tree_leaves(result), operator._schema.is_mutable
        self.is_whole &= all(isinstance(each, Tensor) for each in results)  # a value has reached Python
        self.is_whole &= operator is not torch.ops.aten.lift_fresh.default  # or come from it
        if not self.is_whole or (not changes and _storages(result) <= _storages([args, kwargs])):
            return result
        if operator is torch.ops.aten.new_empty.default:
            call = self._allocation(result)
        else:
            given = [*map(self._text, args), *(f"{name}={self._text(each)}" for name, each in kwargs.items())]
            call = f"{self._text(operator._op)}({', '.join(given)})"
        names = "" if changes else ", ".join(map(self._new, results)) + "," * (result is not results[0])
        self._lines.append(f"{names} = {call}" if names else call)
        return result

    def launched(self, launcher: Callable[..., None], arguments: Sequence[Any]) -> None:
        def address(tensor: Tensor) -> str:
            buffer, offset = self._find(tensor)
            return f"{buffer.name}.data_ptr() + {offset}"

        given = [address(each) if isinstance(each, Tensor) else self._text(each) for each in arguments]
        self._lines.append(f"{self._text(launcher)}({', '.join(given)})")

    def finish(self, results: Sequence[Any]) -> _Replay | None:
        """Buffers are freed after their last use."""
        returned = ", ".join(map(self._text, results))
        lines = ["def replay(arguments):"]
        for index, line in enumerate(self._lines):
            lines += [line, *(f"del {name}" for name, last in self._last_use.items() if last == index)]
        exec("\n    ".join([*lines, f"return [{returned}]"]), self._constants)
        return self._constants["replay"] if self.is_whole else None


class _Current(threading.local):
    recorder: _Recorder | None = None


_current = _Current()


def note_launch(compiled: Any, grid: tuple[int, ...], arguments: Sequence[Any]) -> None:
    """Of one of Triton's compiled kernels, which PyTorch does not see."""
    if _current.recorder:
        _current.recorder.launched(compiled[(*grid, 1, 1)[:3]], arguments)


def note_unrepeatable() -> None:
    if _current.recorder:
        _current.recorder.is_whole = False


class Recording:
    """Stands for calls of one function, on tensors of one `form_of` each."""

    def __init__(self) -> None:
        self._calls = 0
        self._replay: tuple[list[int], _Replay] | None = None

    def run(self, function: Callable[[], list[Any]], tensors: Sequence[Tensor]) -> list[Any]:
        """What `function` returns: tensors and Nones. It must read no tensor but these."""
        alignments = [each.data_ptr() % ALIGNMENT for each in tensors]
        if self._replay and self._replay[0] == alignments:
            return self._replay[1](tensors)
        self._calls += 1
        if self._calls != PATIENCE + 1 or (recorder := _Recorder(tensors)).is_ambiguous:
            return function()
        _current.recorder = recorder
        try:
            with recorder:
                results = function()
        finally:
            _current.recorder = None
        if replay := recorder.finish(results):
            self._replay = alignments, replay
        return results
