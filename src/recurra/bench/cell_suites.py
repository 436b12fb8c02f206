"""Heats for users' cells and for the regularisers, in training."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from recurra import cell, cells, ops
from recurra.bench import loops, torch_peers
from recurra.bench.race import Contestant
from recurra.bench.rows import Row
from recurra.bench.suites import Heat, thread_counts
from recurra.runtime.memory import Array
from recurra.torch import Recurrent


@cell(gates=4, states=2)
def own_lstm(wx: Any, rh: Any, state: Any) -> Any:
    i, f, g, o = (a + b for a, b in zip(wx, rh, strict=True))
    c = ops.sigmoid(i) * ops.tanh(g) + state[1] * ops.sigmoid(f)
    return ops.tanh(c) * ops.sigmoid(o), c


# By a row's cell: the cell, its options, and the built-in cell that it is measured against.
VARIANTS: dict[str, tuple[Any, dict[str, Any], str]] = {
    "own_lstm": (own_lstm, {}, "lstm"),
    "layer_norm_lstm": (cells.layer_norm_lstm, {}, "lstm"),
    "layer_norm_gru": (cells.layer_norm_gru, {}, "gru"),
    "heads": ("lstm", {"heads": 4}, "lstm"),
    **{
        name: ("lstm", {name: 0.1}, "lstm")
        for name in ("input_dropout", "recurrent_dropout", "weight_dropout", "zoneout")
    },
}


class _Problem:
    def __init__(self, row: Row) -> None:
        generator = np.random.default_rng(2)
        self.row, self.x = row, torch.from_numpy(row.random_input()).requires_grad_()
        self.dy = generator.standard_normal((row.steps, row.batch, row.hidden), np.float32)
        self.attention = torch.from_numpy(generator.random((row.steps, row.batch, 1), np.float32))

    def module(self, equations: Any, **options: Any) -> Recurrent:
        torch.manual_seed(0)
        return Recurrent(equations, self.row.input, self.row.hidden, **options)

    def forward(self, module: Recurrent, x: torch.Tensor) -> torch.Tensor:
        torch.default_generator.manual_seed(0)  # so that the masks are those of the check
        return module(x, **dict.fromkeys(getattr(module.cell, "inputs", ()), self.attention))[0]

    def exact_gradient(self, module: Recurrent) -> Array:
        x = self.x.detach().double().requires_grad_()
        with torch.enable_grad():
            y = self.forward(copy.deepcopy(module).double(), x)
        return torch.autograd.grad(y, x, torch.from_numpy(self.dy).double())[0].numpy()

    def contestants(
        self, library: str, module: Recurrent, counts: list[int], forward: Callable[[], Any] | None = None
    ) -> list[Contestant]:
        forward = forward or functools.partial(self.forward, module, self.x)
        calls = {"training": torch_peers.with_backward(forward, self.x, module, self.dy)}
        return torch_peers.contestants(library, calls, counts, gradients=True)

    def heat(self, module: Recurrent, contestants: list[Contestant]) -> Heat:
        weights = sum(each.numel() for each in module.parameters() if each.dim() == 2)
        operations = 6 * self.row.steps * self.row.batch * weights
        # Layer norm's recurrence is close to chaotic at its first weights, and magnifies rounding.
        return Heat(self.row.name, contestants, self.exact_gradient(module), operations, tolerance=1e-2)


def shipped(row: Row, threads: int) -> Heat:
    """Against the same equations as a PyTorch loop, plain and with the step under TorchScript."""
    problem, equations = _Problem(row), getattr(cells, row.cell)
    module, step = problem.module(equations), getattr(loops, row.cell)
    contestants = problem.contestants("recurra", module, [threads])
    for library, each in loops.forms(step).items():
        given = each, module, problem.x, problem.attention
        contestants += problem.contestants(
            library, module, thread_counts(threads), functools.partial(loops.run, *given)
        )
    return problem.heat(module, contestants)


def variant(row: Row, threads: int) -> Heat:
    """Against the built-in cell without the change."""
    problem, (equations, options, built_in) = _Problem(row), VARIANTS[row.cell]
    module, plain = problem.module(equations, **options), problem.module(built_in)
    (without,) = problem.contestants("plain", plain, [threads])
    without = dataclasses.replace(without, expected=problem.exact_gradient(plain))
    return problem.heat(module, [*problem.contestants("recurra", module, [threads]), without])
