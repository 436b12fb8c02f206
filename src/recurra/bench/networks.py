"""Heats of whole networks against PyTorch."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch._inductor.config
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from recurra.bench import torch_peers
from recurra.bench.models import MODELS
from recurra.bench.suites import Heat, thread_counts
from recurra.torch import accelerate, freeze


def _text_loss(scores: Tensor) -> Tensor:
    labels = torch.arange(scores.shape[1] * 6).reshape(-1, 6) % 36 + 1
    lengths = torch.full([len(labels)], 6)
    return nn.functional.ctc_loss(scores, labels, torch.full_like(lengths, len(scores)), lengths)


_LOSSES: dict[str, Callable[[Tensor], Tensor]] = {"crnn": _text_loss, "tcn": lambda y: y.square().mean()}
_FROZEN = ("resnet18", "vgg16")


def _training_step(loss_of: Callable[[Tensor], Tensor], model: nn.Module, x: Tensor) -> Callable[[], Tensor]:
    optimiser = torch.optim.SGD(model.parameters(), lr=0.0)  # every step then has the same loss, to check

    def step() -> Tensor:
        loss = loss_of(model(x))
        optimiser.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        optimiser.step()
        return loss.detach()

    return step


def _race(
    name: str,
    threads: int,
    converters: dict[str, Callable[[Any], Any]],
    loss: Callable[[Tensor], Tensor] | None,
) -> Heat:
    """Each library's converter gets a copy of the model in each layout."""
    torch.manual_seed(0)
    make, shape = MODELS[name]
    model, x, trains = make().train(loss is not None), torch.randn(shape), loss is not None
    call: Any = functools.partial(_training_step, loss) if loss else functools.partial
    with torch.set_grad_enabled(trains), FlopCounterMode(display=False) as counter:
        expected = call(copy.deepcopy(model).double(), x.double())().numpy()
    contestants = []
    for library, convert in (converters | {"torch": lambda model: model}).items():
        counts = thread_counts(threads) if library == "torch" else [threads]
        for is_last in (True, False) if x.dim() > 3 else (False,):
            twin = convert(torch_peers.in_layout(copy.deepcopy(model), is_last))
            calls = {
                f"channels {'last' if is_last else 'first'}": call(twin, torch_peers.in_layout(x, is_last))
            }
            contestants += torch_peers.contestants(library, calls, counts, trains)
    return Heat(name, contestants, expected, counter.get_total_flops())


def converted(row: Any, threads: int) -> Heat:
    """Module by module. The CRNN and the TCN take a training step."""
    convert = freeze if row.name in _FROZEN else accelerate
    return _race(row.name, threads, {"recurra": convert}, _LOSSES.get(row.name))


def _compile(model: nn.Module) -> Any:
    return torch.compile(freeze(model), backend="recurra")


def _inductor(model: nn.Module) -> Any:
    return torch._inductor.config.patch(freezing=True)(torch.compile(model))


def compiled(row: Any, threads: int, peers: dict[str, Callable[[Any], Any]] | None = None) -> Heat:
    """Inference through `freeze` and `torch.compile`."""
    torch.compiler.reset()
    return _race(row.name, threads, {"recurra": _compile, **(peers or {})}, None)


with_inductor = functools.partial(compiled, peers={"inductor": _inductor})
