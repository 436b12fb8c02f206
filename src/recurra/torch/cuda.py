"""Recurrent calls on CUDA tensors: what `recurra.torch.cpu` is for the CPU."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from recurra.cpu.rnn.tape import tape_layout
from recurra.gpu import backward as gpu_backward
from recurra.gpu import forward as gpu_forward
from recurra.gpu import passes
from recurra.gpu.dropout import Masks
from recurra.gpu.launch import why_not_triton
from recurra.gpu.recording import Recording, form_of
from recurra.operators.rnn.prepared import KEPT_CALLS
from recurra.torch import base, cpu
from recurra.torch.padding import Padding
from recurra.torch.spec import Spec, Tables, descriptor_of, stack_of

DEVICE = "cuda"
_TYPES = (torch.float32, torch.float16, torch.bfloat16)


@functools.cache
def _missing(device: torch.device) -> str:
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return "the kernels need an NVIDIA GPU of compute capability 8.0 or more"
    return why_not_triton()


@torch.compiler.assume_constant_result
def against(network: str, is_extended: bool, device: torch.device) -> str:
    """Why our kernels should not run this layer here, or nothing."""
    if not is_extended and descriptor_of(network, torch.float32).algo == "auto":
        return "cuDNN can run it, and algo is 'auto'"
    return _missing(device)


def autocast(x: Tensor, others: list[Any], weights: list[Any]) -> tuple[Tensor, list[Any], list[Any]]:
    """The tensors to compute with. As with cuDNN, every result then has x's type."""

    def cast(value: Any, dtype: torch.dtype) -> Any:
        return value.to(dtype) if getattr(value, "dtype", None) in _TYPES else value

    if not torch.is_autocast_enabled(DEVICE):
        return x, others, weights
    low = torch.get_autocast_dtype(DEVICE)
    return cast(x, low), [cast(each, torch.float32) for each in others], [cast(each, low) for each in weights]


def without_kernel(x: Tensor, others: list[Any], weights: list[Any]) -> str:
    """Why no kernel takes these tensors, or nothing. States may be float32 whatever x is."""
    for index, tensor in enumerate([*others, x, *weights]):
        if type(tensor) not in base.PLAIN and not (isinstance(tensor, Tensor) and base.is_recorded()):
            return f"there is no kernel for a {type(tensor).__name__}"
        if tensor.device != x.device:
            return f"the devices {x.device} and {tensor.device} are mixed"
        if tensor.dtype is not x.dtype and not (index < len(others) and tensor.dtype is torch.float32):
            return f"the types {x.dtype} and {tensor.dtype} are mixed"
    return "" if x.dtype in _TYPES else f"there is no GPU kernel for {x.dtype}"


def seed_device(x: Tensor) -> Any:
    """The CPU's generator gives the CPU's masks, but only the GPU's is run again by a captured graph."""
    is_captured = x.is_cuda and not base.is_recorded() and torch.cuda.is_current_stream_capturing()
    return x.device if is_captured else "cpu"


@functools.lru_cache(KEPT_CALLS)
def _recording(*signature: Hashable) -> Recording:
    return Recording()


def _run_on(x: Tensor, function: Callable[..., Any], *arguments: Any) -> Any:
    """On x's device, and without autocast."""
    if torch.is_autocast_enabled(DEVICE):
        with torch.autocast(DEVICE, enabled=False):
            return _run_on(x, function, *arguments)
    with torch.cuda.device_of(x):
        return function(*arguments)


def _allows_tf32(x: Tensor) -> bool:
    return x.dtype is torch.float32 and torch.backends.cudnn.rnn.fp32_precision == "tf32"  # type: ignore[attr-defined]


class Call:
    """As `cpu.Call`. To recompute, the tape is empty."""

    def __init__(self, spec: Spec, tensors: Sequence[Tensor], tables: Tables, taped: bool) -> None:
        self.spec, self.tables, self._taped = spec, tables, taped
        self._stack = stack_of(spec.network, tensors[0].dtype)
        # Any booleans are right, so there is no need to wait for their values.
        numbers = [None if each is None or each.dtype is torch.bool else each for each in tables[:3]]
        if any(each is not None for each in numbers):
            arrays = Tables(numbers[0], numbers[1], numbers[2], None, 0).arrays(spec)
            Padding(self._stack, spec, tensors, tables).operator.check_tables(arrays)

        seed = tables.seed
        if seed is not None and seed.device != tensors[0].device:
            seed = tensors[0].new_full((), int(seed), dtype=torch.int64)  # a copy would wait for the device
        self._tables = tables._replace(seed=seed)
        self._table_tensors = [each for each in self._tables[:-1] if each is not None]
        self._signature = spec, taped, tables.p, *[each is None for each in tables]
        self._forward_recordings: dict[tuple[bool, bool], Recording] = {}

    def _recording(self, tensors: Sequence[Tensor], *choices: Hashable) -> Recording:
        if self.spec.form == "packed":  # its tables' values decide shapes
            return Recording()
        return _recording(self._signature, choices, *map(form_of, tensors))

    def _arrange(self, tensors: Sequence[Tensor]) -> tuple[Padding, passes.Call]:
        stack, spec, tables = self._stack, self.spec, self._tables
        padding = Padding(stack, spec, tensors, tables)
        x, initial, restart, inputs, weights = spec.split(tensors)
        return padding, passes.Call(
            stack,
            padding.sequence_in(x),
            [*map(padding.state_in, initial)],
            [*map(padding.state_in, restart)],
            dict(zip(stack.descriptor.cell.inputs, map(padding.column_in, inputs), strict=True)),
            dict(zip(stack.weight_shapes, weights, strict=True)),
            padding.live(),
            padding.resets(),
            Masks(spec.draws(tables.p, seed=0), tables.seed),
            spec.all_states,
            x.dtype if spec.narrow_states else torch.float32,
            _allows_tf32(x),
        )

    def _new_tape(self, call: passes.Call) -> Tensor:
        token_bytes = tape_layout(self._stack, frozenset(call.masks.draws)).token_bytes
        return call.x.new_empty(call.x.shape[:2].numel() * token_bytes, dtype=torch.uint8)

    def forward(self, tensors: Sequence[Tensor], tape: Tensor | None = None) -> list[Tensor]:
        cpu.addresses_of(tensors)
        given = [*tensors, *self._table_tensors, *([] if tape is None else [tape])]
        choices = _allows_tf32(tensors[0]), tape is None
        if not (recording := self._forward_recordings.get(choices)):
            recording = self._forward_recordings[choices] = self._recording(given, *choices)
        results = _run_on(tensors[0], recording.run, lambda: self._forward(tensors, tape), given)
        return [each.detach() for each in results]  # autograd forbids changing a view in place

    def _forward(self, tensors: Sequence[Tensor], tape: Tensor | None) -> list[Tensor]:
        padding, call = self._arrange(tensors)
        if self._taped and tape is None and not self.spec.recompute:
            tape = self._new_tape(call)
        results = padding.results_out(*gpu_forward.forward(call, tape))
        return [*results, call.x.new_empty(0) if tape is None else tape] if self._taped else results

    def backward(
        self, tensors: Sequence[Tensor], tape: Tensor, outputs: Sequence[Any], needed: Sequence[bool]
    ) -> list[Tensor | None]:
        cpu.addresses_of(tensors)
        given = [*tensors, *self._table_tensors, tape, *[each for each in outputs if each is not None]]
        recording = self._recording(
            given, _allows_tf32(tensors[0]), *needed, *[each is None for each in outputs]
        )
        return _run_on(
            tensors[0], recording.run, lambda: self._backward(tensors, tape, outputs, needed), given
        )

    def _backward(
        self, tensors: Sequence[Tensor], tape: Tensor, outputs: Sequence[Any], needed: Sequence[bool]
    ) -> list[Tensor | None]:
        x, names = tensors[0], self.spec.names(self._stack)
        wanted = {name for name, is_needed in zip(names, needed, strict=True) if is_needed}
        padding, call = self._arrange(tensors)
        if self.spec.recompute:
            gpu_forward.forward(call, tape := self._new_tape(call))
        dy, *dstates = outputs
        dy = x.new_zeros(*x.shape[:-1], self._stack.descriptor.output_size) if dy is None else dy
        state_in = padding.every_in if self.spec.all_states else padding.state_in
        given = [None if each is None else state_in(each) for each in dstates]
        found = gpu_backward.backward(call, tape, padding.sequence_in(dy), given, wanted)

        def as_given(name: str, tensor: Tensor) -> Tensor:
            if (gradient := found.get(name)) is None:
                return torch.zeros_like(tensor)
            if name.startswith("input."):
                gradient = gradient.sum_to_size(call.inputs[name.removeprefix("input.")].shape)
            if name == "x" or name.startswith("input."):
                gradient = padding.sequence_out(gradient)
            return gradient.reshape(tensor.shape).to(tensor.dtype)

        return [as_given(*each) if each[0] in wanted else None for each in zip(names, tensors, strict=True)]
