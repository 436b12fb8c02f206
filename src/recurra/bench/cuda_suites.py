"""Heats on a GPU, in bfloat16: against cuDNN, or against a PyTorch loop for what it lacks."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from recurra import cells
from recurra.bench import loops
from recurra.bench.cuda_rows import BUILT_IN, CudaRow
from recurra.bench.race import Contestant
from recurra.bench.suites import Heat
from recurra.torch import Recurrent

_RESET_EVERY = 20  # steps, on average
_TOLERANCE = 0.1  # the loops keep their states in bfloat16
Forward = Callable[[Any, Tensor, Tensor], Tensor]  # from a module, x, and the attention or the resets, to y


def _ours(module: Recurrent, x: Tensor, extra: Tensor) -> Tensor:
    names = ["resets"] if extra.dtype is torch.bool else getattr(module.cell, "inputs", ())
    return module(x, **dict.fromkeys(names, extra[..., 0]))[0]


def _loop(step: loops.Step, module: Any, x: Tensor, attention: Tensor) -> Tensor:
    return loops.run(step, module, x, attention)


def _loop_with_resets(cell: nn.LSTMCell, x: Tensor, resets: Tensor) -> Tensor:
    h = c = x.new_zeros(x.shape[1], cell.hidden_size)
    outputs = []
    for step, keep in zip(x, ~resets, strict=True):
        h, c = cell(step, (h * keep, c * keep))
        outputs.append(h)
    return torch.stack(outputs)


class _Problem:
    def __init__(self, row: CudaRow, device: str) -> None:
        self.row, self.device, shape = row, device, row.shape
        self.sizes = shape.input, shape.hidden
        self.cell = "lstm" if shape.cell == "resets" else getattr(cells, shape.cell, shape.cell)
        torch.manual_seed(0)
        # Small recurrent weights keep layer norm from magnifying bfloat16's rounding.
        first = Recurrent(self.cell, *self.sizes).state_dict()
        self.weights = [(w / 4 if "weight_hh" in name else w).bfloat16() for name, w in first.items()]
        self.x, self.dy = (torch.randn(shape.steps, shape.batch, width).bfloat16() for width in self.sizes)
        extra = torch.rand(shape.steps, shape.batch, 1)
        self.extra = extra < 1 / _RESET_EVERY if shape.cell == "resets" else extra.bfloat16()

    def call(self, module: nn.Module, forward: Forward, dtype: torch.dtype) -> Callable[[], Tensor]:
        """It returns y or, in training, x's gradient, once the device has finished."""
        device = self.device
        module.load_state_dict(dict(zip(module.state_dict(), self.weights, strict=True)))
        x, dy, extra = (
            each.to(device, dtype if each.is_floating_point() else None, copy=True)
            for each in (self.x, self.dy, self.extra)
        )
        synchronize = torch.get_device_module(device).synchronize
        leaves = [x.requires_grad_(), *module.to(device, dtype).parameters()]

        def call() -> Tensor:
            with torch.set_grad_enabled(self.row.trains):
                y = forward(module, x, extra)
                result = torch.autograd.grad(y, leaves, dy)[0] if self.row.trains else y
            synchronize()
            return result

        return call

    def contestant(
        self,
        library: str,
        variant: str,
        module: nn.Module,
        forward: Forward,
        dtype: torch.dtype = torch.bfloat16,
    ) -> Contestant:
        return Contestant(library, variant, self.call(module, forward, dtype))

    def peers(self) -> list[Contestant]:
        name = self.row.shape.cell
        if name == "resets":
            return [self.contestant("loop", "LSTMCell", nn.LSTMCell(*self.sizes), _loop_with_resets)]
        if name in BUILT_IN:  # some versions of PyTorch keep bfloat16 from cuDNN, so its best type counts
            layer = getattr(nn, name.upper())(*self.sizes)
            return [
                self.contestant("cudnn", str(dtype), copy.deepcopy(layer), lambda m, x, _: m(x)[0], dtype)
                for dtype in (torch.bfloat16, torch.float16)
            ]
        forward = functools.partial(_loop, getattr(loops, name))
        return [self.contestant("loop", "eager", Recurrent(self.cell, *self.sizes), forward)]


def heat_on(device: str, row: CudaRow) -> Heat:
    problem = _Problem(row, device)
    ours = [
        problem.contestant("recurra", algo, Recurrent(problem.cell, *problem.sizes, algo=algo), _ours)
        for algo in ("auto", "standard")
    ]
    # No GPU kernel takes float64, so ordinary operations compute this.
    exact = problem.call(Recurrent(problem.cell, *problem.sizes), _ours, torch.float64)().detach().cpu()
    # No operations are counted, as the peak that they would be set against is the CPU's.
    return Heat(row.name, [*ours, *problem.peers()], exact.numpy(), 0, tolerance=_TOLERANCE)


def heat(row: CudaRow, threads: int) -> Heat:
    if not torch.cuda.is_available():
        raise OSError("PyTorch finds no CUDA device; expected one for this suite")
    return heat_on("cuda", row)
