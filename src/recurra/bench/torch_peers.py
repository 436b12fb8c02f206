"""PyTorch as a contestant."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from recurra.bench.race import Contestant
from recurra.bench.rows import Row
from recurra.numpy.rnn import RNN
from recurra.runtime.memory import Array

warnings.filterwarnings("ignore", "LSTM with projections is not supported with oneDNN")


def _options(row: Row) -> tuple[str, dict[str, Any]]:
    kind, _, nonlinearity = row.cell.partition("_")
    return kind.upper(), {"nonlinearity": nonlinearity} if nonlinearity else {}


def layer(row: Row, rnn: RNN) -> torch.nn.Module:
    kind, options = _options(row)
    options |= {"proj_size": row.proj} if row.proj else {}
    module: torch.nn.Module = getattr(torch.nn, kind)(
        row.input, row.hidden, row.layers, bidirectional=row.directions == 2, **options
    )
    module.load_state_dict({name: torch.tensor(array) for name, array in rnn.weights.items()})
    return module


def cells(row: Row, rnn: RNN) -> torch.nn.ModuleList:
    kind, options = _options(row)
    stack = torch.nn.ModuleList()
    for index in range(row.layers):
        cell = getattr(torch.nn, f"{kind}Cell")(row.hidden if index else row.input, row.hidden, **options)
        cell.load_state_dict(
            {name: torch.tensor(rnn.weights[f"{name}_l{index}"]) for name in cell.state_dict()}
        )
        stack.append(cell)
    return stack


def is_native(dtype: str) -> bool:
    """Where the processor lacks a narrow type, PyTorch falls back to plain loops, and is no fair peer."""
    name = "bf16" if dtype == "bfloat16" else "fp16"
    return bool(getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported")())


def _zero_state(row: Row, x: torch.Tensor, *shape: int) -> Any:
    h = x.new_zeros(*shape, row.proj or row.hidden)
    return (h, x.new_zeros(*shape, row.hidden)) if row.cell == "lstm" else h


def layer_call(
    row: Row, module: torch.nn.Module, x: torch.Tensor, **extras: Any
) -> Callable[[], torch.Tensor]:
    if row.lengths is None:
        state = _zero_state(row, x, row.layers * row.directions, row.batch) if row.steps == 1 else None
        return lambda: module(x, state, **extras)[0]
    pack = functools.partial(
        pack_padded_sequence, lengths=torch.from_numpy(row.lengths), enforce_sorted=False
    )
    extras = {name: pack(value) for name, value in extras.items()}
    return lambda: pad_packed_sequence(module(pack(x), **extras)[0])[0]


def cells_call(row: Row, stack: torch.nn.ModuleList, x: torch.Tensor) -> Callable[[], torch.Tensor]:
    state, step, each = _zero_state(row, x, row.batch), x[0], list(stack)

    def call() -> torch.Tensor:
        y = step
        for cell in each:
            y = cell(y, state)[0] if row.cell == "lstm" else cell(y, state)
        return y

    return call


def with_backward(
    forward: Callable[[], torch.Tensor], x: torch.Tensor, module: torch.nn.Module, dy: Array
) -> Callable[[], torch.Tensor]:
    """Forward, then the gradients of `x` and of every weight. The call returns that of `x`."""
    leaves, gradient = [x, *module.parameters()], torch.from_numpy(dy)
    return lambda: torch.autograd.grad(forward(), leaves, gradient)[0]


def _settings(threads: int, gradients: bool) -> None:
    torch.set_num_threads(threads)
    torch.set_grad_enabled(gradients)


def contestant(
    library: str, form: str, call: Callable[[], Any], threads: int, gradients: bool = False
) -> Contestant:
    return Contestant(
        library, f"{form}, {threads} thread(s)", call, functools.partial(_settings, threads, gradients)
    )


def inference_calls(
    row: Row, rnn: RNN, x: Array, convert: Callable[[Any], Any] = lambda module: module
) -> dict[str, Callable[[], torch.Tensor]]:
    """Through the layer module and, for a single step, through the cell modules too."""
    calls = {"layer": layer_call(row, convert(layer(row, rnn).eval()), torch.from_numpy(x))}
    if row.steps == 1 and row.directions == 1 and not row.proj:
        calls["cells"] = cells_call(row, convert(cells(row, rnn)), torch.from_numpy(x))
    return calls


def training_call(
    row: Row, module: torch.nn.Module, x: Array, dy: Array, **extras: Any
) -> Callable[[], torch.Tensor]:
    leaf = torch.from_numpy(x).requires_grad_()
    return with_backward(layer_call(row, module, leaf, **extras), leaf, module, dy)


def contestants(
    library: str, calls: dict[str, Callable[[], Any]], thread_counts: list[int], gradients: bool = False
) -> list[Contestant]:
    return [
        contestant(library, *each, threads, gradients) for each in calls.items() for threads in thread_counts
    ]


def in_layout(value: Any, channels_last: bool) -> Any:
    """A tensor or a module, of images or of volumes. It has the channels first to begin with."""
    rank = value.dim() if isinstance(value, torch.Tensor) else max(p.dim() for p in value.parameters())
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    return value.to(memory_format=formats[rank]) if channels_last else value


def convolution(
    x: Array, weight: Array, bias: Array, channels_last: bool
) -> tuple[torch.nn.Conv2d, torch.Tensor]:
    module = torch.nn.Conv2d(weight.shape[1], len(weight), 3, padding=1)
    module.load_state_dict({"weight": torch.from_numpy(weight), "bias": torch.from_numpy(bias)})
    return in_layout(module, channels_last), in_layout(torch.tensor(x), channels_last)
