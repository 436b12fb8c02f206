"""Heats for the PyTorch front end."""

import dataclasses
import functools

import numpy as np
import torch

from recurra.bench import torch_peers
from recurra.bench.conv_suites import exact
from recurra.bench.rows import ConvRow, Row
from recurra.bench.suites import Heat, in_float64, thread_counts
from recurra.numpy.rnn import RNN
from recurra.runtime.memory import Array
from recurra.torch import accelerate, freeze

_RESET_EVERY = 20  # steps, on average


def live(row: Row, threads: int) -> Heat:
    rnn, x = RNN(row.descriptor, seed=0), row.random_input()
    ours, theirs = (torch_peers.inference_calls(row, rnn, x, *convert) for convert in ([accelerate], []))
    form = [*ours][-1]  # single steps race cell against cell
    contestants = torch_peers.contestants("recurra", {form: ours[form]}, [threads])
    contestants += torch_peers.contestants("torch", theirs, thread_counts(threads))
    return Heat(row.name, contestants, in_float64(rnn)(x, lengths=row.lengths)[0], row.operations)


def frozen(row: Row, threads: int) -> Heat:
    rnn, x, lengths = RNN(row.descriptor, seed=0), row.random_input(), row.lengths
    state = rnn(0 * x[:0])[1] if row.steps == 1 else None
    calls = {"layer": torch_peers.inference_calls(row, rnn, x, freeze)["layer"]}
    contestants = torch_peers.contestants("recurra", calls, [threads])
    contestants += torch_peers.contestants("numpy", {"call": lambda: rnn(x, state, lengths)[0]}, [threads])
    return Heat(row.name, contestants, in_float64(rnn)(x, lengths=lengths)[0], row.operations)


def _training_data(row: Row) -> tuple[RNN, Array, Array]:
    shape = (row.steps, row.batch, row.descriptor.output_size)
    return (
        RNN(row.descriptor, seed=0),
        row.random_input(),
        np.random.default_rng(2).standard_normal(shape, np.float32),
    )


def _exact_gradient(row: Row, rnn: RNN, x: Array, dy: Array, resets: Array | None = None) -> Array:
    dx = in_float64(rnn).vjp(x, lengths=row.lengths, resets=resets)[2](dy, wanted=["x"])[0]
    assert dx is not None
    return dx


def train(row: Row, threads: int) -> Heat:
    rnn, x, dy = _training_data(row)
    ours, theirs = (
        {"layer": torch_peers.training_call(row, module, x, dy)}
        for module in (accelerate(torch_peers.layer(row, rnn)), torch_peers.layer(row, rnn))
    )
    contestants = torch_peers.contestants("recurra", ours, [threads], gradients=True)
    contestants += torch_peers.contestants("torch", theirs, thread_counts(threads), gradients=True)
    return Heat(
        row.name, contestants, _exact_gradient(row, rnn, x, dy), 3 * row.operations, reading=row.reading(2)
    )


def resets(row: Row, threads: int) -> Heat:
    rnn, x, dy = _training_data(row)
    module, marks = (
        accelerate(torch_peers.layer(row, rnn)),
        np.random.default_rng(3).random(x.shape[:2]) < 1 / _RESET_EVERY,
    )
    marked, plain = (
        torch_peers.contestant(
            library, "layer", torch_peers.training_call(row, module, x, dy, **extras), threads, True
        )
        for library, extras in (("recurra", {"resets": torch.from_numpy(marks)}), ("without", {}))
    )
    plain = dataclasses.replace(plain, expected=_exact_gradient(row, rnn, x, dy))
    return Heat(row.name, [marked, plain], _exact_gradient(row, rnn, x, dy, marks), 3 * row.operations)


def nearly_full(row: Row, threads: int) -> Heat:
    """Inference with `lengths`, on a batch that is 95% full, against the same batch padded."""
    rnn, x = RNN(row.descriptor, seed=0), row.random_input()
    lengths = (
        np.random.default_rng(3).permutation(np.linspace(0.9, 1, row.batch) * row.steps).round().astype(int)
    )
    ragged = torch_peers.contestant("recurra", "lengths", lambda: rnn(x, lengths=lengths)[0], threads)
    padded = torch_peers.contestant("without", "padded", lambda: rnn(x)[0], threads)
    padded = dataclasses.replace(padded, expected=in_float64(rnn)(x)[0])
    return Heat(row.name, [ragged, padded], in_float64(rnn)(x, lengths=lengths)[0], row.operations)


def _unroll(cells: torch.nn.ModuleList, x: torch.Tensor) -> torch.Tensor:
    for cell in cells:
        state, outputs = None, []
        for step in x.unbind():
            state = cell(step, state)
            outputs.append(state[0] if isinstance(state, tuple) else state)
        x = torch.stack(outputs)
    return x


def stepped(row: Row, threads: int) -> Heat:
    """Training through cell modules that a Python loop steps."""
    (rnn, x, dy), contestants = _training_data(row), []
    for library, counts in (("recurra", [threads]), ("torch", thread_counts(threads))):
        cells, leaf = torch_peers.cells(row, rnn), torch.from_numpy(x).requires_grad_()
        forward = functools.partial(_unroll, accelerate(cells) if library == "recurra" else cells, leaf)
        calls = {"cells": torch_peers.with_backward(forward, leaf, cells, dy)}
        contestants += torch_peers.contestants(library, calls, counts, gradients=True)
    return Heat(row.name, contestants, _exact_gradient(row, rnn, x, dy), 3 * row.operations)


def conv_first(row: ConvRow, threads: int) -> Heat:
    x, weight, bias = row.random_arrays()
    (ours, tensor), (theirs, _) = (
        torch_peers.convolution(x, weight, bias, channels_last=False) for _ in range(2)
    )
    contestants = torch_peers.contestants(
        "recurra", {"frozen": functools.partial(freeze(ours), tensor)}, [threads]
    )
    contestants += torch_peers.contestants(
        "torch", {"layer": functools.partial(theirs, tensor)}, thread_counts(threads)
    )
    return Heat(row.name, contestants, exact(weight, bias)(x), row.operations)


def conv_train(row: ConvRow, threads: int) -> Heat:
    x, weight, bias = row.random_arrays()
    dy = (
        np.random.default_rng(2)
        .standard_normal((row.batch, row.side, row.side, row.output), np.float32)
        .transpose(0, 3, 1, 2)
    )
    contestants = []
    for library, counts in (("recurra", [threads]), ("torch", thread_counts(threads))):
        module, tensor = torch_peers.convolution(x, weight, bias, channels_last=True)
        forward = functools.partial(
            accelerate(module) if library == "recurra" else module, tensor.requires_grad_()
        )
        calls = {"channels last": torch_peers.with_backward(forward, tensor, module, dy)}
        contestants += torch_peers.contestants(library, calls, counts, gradients=True)
    return Heat(row.name, contestants, exact(weight, bias).vjp(x)[1](dy)[0], 3 * row.operations)
