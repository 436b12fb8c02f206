"""PyTorch as a contestant."""

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from recurra.bench.race import Contestant
from recurra.bench.rows import Row
from recurra.layers.rnn import RNN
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


def _zero_state(row: Row, *shape: int) -> Any:
    h = torch.zeros(*shape, row.proj or row.hidden)
    return (h, torch.zeros(*shape, row.hidden)) if row.cell == "lstm" else h


def layer_call(row: Row, module: torch.nn.Module, x: torch.Tensor) -> Callable[[], torch.Tensor]:
    if row.lengths is None:
        state = _zero_state(row, row.layers * row.directions, row.batch) if row.steps == 1 else None
        return lambda: module(x, state)[0]
    lengths = torch.from_numpy(row.lengths)
    return lambda: pad_packed_sequence(module(pack_padded_sequence(x, lengths, enforce_sorted=False))[0])[0]


def cells_call(row: Row, stack: torch.nn.ModuleList, x: torch.Tensor) -> Callable[[], torch.Tensor]:
    state, step, each = _zero_state(row, row.batch), x[0], list(stack)

    def call() -> torch.Tensor:
        y = step
        for cell in each:
            y = cell(y, state)[0] if row.cell == "lstm" else cell(y, state)
        return y

    return call


def settings(threads: int, gradients: bool = False) -> None:
    torch.set_num_threads(threads)
    torch.set_grad_enabled(gradients)


def contestants(row: Row, rnn: RNN, x: Array, thread_counts: list[int]) -> Iterator[Contestant]:
    calls = {"layer": layer_call(row, layer(row, rnn).eval(), torch.from_numpy(x))}
    if row.steps == 1 and row.directions == 1 and not row.proj:
        calls["cells"] = cells_call(row, cells(row, rnn), torch.from_numpy(x))
    for form, call in calls.items():
        for threads in thread_counts:
            yield Contestant(
                "torch", f"{form}, {threads} thread(s)", call, functools.partial(settings, threads)
            )
