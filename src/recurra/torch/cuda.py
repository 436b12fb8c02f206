"""Recurrent calls on CUDA tensors: what `bridge` is for the CPU."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recurra.gpu import backward as gpu_backward
from recurra.gpu import forward as gpu_forward
from recurra.gpu.dropout import Masks
from recurra.gpu.launch import why_not_triton
from recurra.gpu.passes import Call, tape_layout
from recurra.operators.rnn.engine import Engine
from recurra.torch import base, bridge
from recurra.torch.bridge import Spec, Tables
from recurra.torch.networks import descriptor_of, engine_of
from recurra.torch.padding import Padding, checked_batch, shapes_of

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


def token_bytes(spec: Spec, x: Tensor, p: float) -> int:
    """Of a tape, for each step of each row, padding included."""
    return tape_layout(engine_of(spec.network, x.dtype).network, frozenset(spec.rates(p)))[1]


@contextlib.contextmanager
def _running_on(x: Tensor) -> Iterator[None]:
    is_cast = torch.is_autocast_enabled(DEVICE)
    with (
        torch.cuda.device_of(x),
        torch.autocast(DEVICE, enabled=False) if is_cast else contextlib.nullcontext(),
    ):
        yield


def _check(engine: Engine, spec: Spec, tensors: Sequence[Tensor], tables: Tables) -> None:
    """What `Padding` leaves out."""
    if tables.lengths is None and tables.resets is None and not spec.reset_states:
        return
    if tables.resets is not None and tables.resets.dtype is torch.bool:  # no need to wait for their values
        tables = tables._replace(resets=np.broadcast_to(False, tables.resets.shape))  # type: ignore[arg-type]
    checked_batch(engine, spec, shapes_of(tensors[: -len(engine.weight_shapes)]), tables)


def _prepare(engine: Engine, spec: Spec, tensors: Sequence[Tensor], tables: Tables) -> tuple[Padding, Call]:
    padding, seed = Padding(engine, spec, tensors, tables), tables.seed
    x, initial, restart, inputs, weights = spec.split(tensors)
    bridge.check_in_memory([weight.data_ptr() for weight in weights])
    if seed is not None and seed.device != x.device:
        seed = x.new_full((), int(seed), dtype=torch.int64)  # a copy would wait for the device
    return padding, Call(
        engine.network,
        padding.sequence_in(x),
        [*map(padding.state_in, initial)],
        [*map(padding.state_in, restart)],
        dict(zip(engine.extras, map(padding.column_in, inputs), strict=True)),
        dict(zip(engine.weight_shapes, weights, strict=True)),
        padding.live(),
        padding.resets(),
        Masks(spec.draws(tables.p, seed=0), seed),
        spec.all_states,
        torch.backends.cudnn.rnn.fp32_precision == "tf32",  # type: ignore[attr-defined]
    )


def _new_tape(spec: Spec, call: Call, p: float) -> Tensor:
    return call.x.new_empty(call.x.shape[:2].numel() * token_bytes(spec, call.x, p), dtype=torch.uint8)


def forward(
    spec: Spec, tensors: Sequence[Tensor], tables: Tables, taped: bool, tape: Tensor | None = None
) -> tuple[list[Tensor], Tensor | None]:
    """As `bridge.forward`. To recompute, there is no tape."""
    engine = engine_of(spec.network, tensors[0].dtype)
    _check(engine, spec, tensors, tables)
    with _running_on(tensors[0]):
        padding, call = _prepare(engine, spec, tensors, tables)
        if taped and tape is None and not spec.recompute:
            tape = _new_tape(spec, call, tables.p)
        results = padding.results_out(*gpu_forward.forward(call, tape))
    return [each.detach() for each in results], tape  # autograd forbids changing a view in place


def backward(
    spec: Spec, tensors: Sequence[Tensor], tables: Tables, tape: Tensor | None,
    outputs: Sequence[Tensor | None], needed: Sequence[bool], thread_count: int | None = None,
) -> list[Tensor | None]:  # fmt: skip
    """As `bridge.backward`."""
    engine, x = engine_of(spec.network, tensors[0].dtype), tensors[0]
    wanted = {name for name, is_needed in zip(spec.names(engine), needed, strict=True) if is_needed}
    with _running_on(x):
        padding, call = _prepare(engine, spec, tensors, tables)
        if tape is None:
            gpu_forward.forward(call, tape := _new_tape(spec, call, tables.p))
        dy, *dstates = outputs
        dy = x.new_zeros(*x.shape[:-1], engine.descriptor.output_size) if dy is None else dy
        state_in = padding.every_in if spec.all_states else padding.state_in
        given = [None if each is None else state_in(each) for each in dstates]
        found = gpu_backward.backward(call, tape, padding.sequence_in(dy), given, wanted)

        results: list[Tensor | None] = [
            padding.sequence_out(found.x) if found.x is not None and needed[0] else None
        ]
        for states, count in ((found.initial, spec.states), (found.restart, spec.reset_states)):
            results += [*map(padding.state_out, states)] or [None] * count
        for name, tensor in zip(engine.extras, spec.split(tensors)[3], strict=True):
            whole = found.inputs.get(name)
            summed = None if whole is None else whole.sum_to_size(call.inputs[name].shape)
            results.append(None if summed is None else padding.sequence_out(summed).reshape(tensor.shape))
        results += [found.weights.get(name) for name in engine.weight_shapes]
        return [
            None if not is_needed else torch.zeros_like(tensor) if result is None else result.to(tensor.dtype)
            for result, tensor, is_needed in zip(results, tensors, needed, strict=True)
        ]
