"""`explain`: what in a model's call runs on recurra's kernels, what does not and why, and for how long."""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx, nn
from torch.nn.utils import parametrize

from recurra.torch import base
from recurra.torch.convert import why_left
from recurra.torch.recurrent import Recurrent

_SHOWN = 24  # rows; the rest are summed up
_LOOP = 3  # single steps of one layer, from which they are worth pointing out
_OPERATIONS = "recurra has no kernel for it"


@dataclass
class Row:
    """Modules or operations of one kind. `reason` is empty if they ran on recurra's kernels."""

    kind: str
    reason: str
    places: list[str] = field(default_factory=list)  # one for each call
    seconds: float = 0.0


@dataclass
class Report:
    """`rows` are ordered by their time, which adds up to `seconds`. Printing it gives a table."""

    rows: list[Row]
    seconds: float
    advice: list[str]

    @property
    def share_on_kernels(self) -> float:
        return sum(row.seconds for row in self.rows if not row.reason) / self.seconds

    def __str__(self) -> str:
        lines = [f"{self.seconds * 1e3:.2f} ms, {self.share_on_kernels:.0%} of it on recurra's kernels", ""]
        lines.append(f"{'share':>6} {'calls':>6}  {'runs on':<8} what")
        for row in self.rows[:_SHOWN]:
            places = [*filter(None, dict.fromkeys(row.places))]
            where = f" ({places[0]}{', ...' * (len(places) > 1)})" if places else ""
            runner = "PyTorch" if row.reason else "recurra"
            start = f"{row.seconds / self.seconds:>6.1%} {len(row.places):>6}  {runner:<8}"
            lines.append(f"{start} {row.kind}{where}{': ' * bool(row.reason)}{row.reason}")
        if rest := self.rows[_SHOWN:]:
            lines.append(f"{sum(row.seconds for row in rest) / self.seconds:>6.1%} in {len(rest)} more rows")
        return "\n".join([*lines, *[""] * bool(self.advice), *self.advice])


class _Stopwatch:
    """Times nested calls. Each is charged only for what the calls inside it leave."""

    def __init__(self) -> None:
        self.rows: dict[tuple[str, str], Row] = {}
        self.single_steps = Counter[str]()
        self.reasons: list[str] = []  # why kernels have just declined a call
        self._open: list[list[float]] = []  # when each started, and the seconds of those inside it

    def start(self) -> None:
        self.reasons.clear()
        self._open.append([time.perf_counter(), 0.0])

    def stop(self, kind: str, place: str, reason: str) -> None:
        started, inside = self._open.pop()
        seconds, reason = time.perf_counter() - started, reason or "".join(self.reasons[:1])
        self.reasons.clear()
        row = self.rows.setdefault((kind, reason), Row(kind, reason))
        row.places.append(place)
        row.seconds += seconds - inside
        if self._open:
            self._open[-1][1] += seconds


_stopwatch: ContextVar[_Stopwatch | None] = ContextVar("stopwatch", default=None)


class _Timed(fx.Interpreter):
    def run_node(self, node: fx.Node) -> Any:
        watch = _stopwatch.get()
        if not watch or not node.op.startswith("call") or "place" not in node.meta:
            return super().run_node(node)
        watch.start()
        result = super().run_node(node)
        ours, name = node.meta.get("on_kernels"), getattr(node.target, "__name__", str(node.target))
        watch.stop(ours or name, node.meta["place"], "" if ours else node.meta.get("reason", _OPERATIONS))
        watch.single_steps.update(node.meta.get("single_steps", ()))
        return result


def observable(module: fx.GraphModule) -> Callable[..., Any]:
    """Runs a compiled graph: under `explain`, node by node. Its nodes' `meta` say what to report."""

    def run(*inputs: Any) -> Any:
        if not (watch := _stopwatch.get()):
            return module.forward(*inputs)
        watch.start()
        results = _Timed(module).run(*inputs)
        watch.stop("", "", "")
        del watch.rows["", ""]  # the interpreter's own time is no part of a real call
        return results

    return run


def _reason(module: Any) -> str:
    if isinstance(module, base.Accelerated):
        return ""
    if base.counterpart(module.__class__):
        return why_left(module) or "it has not been converted; call accelerate or freeze"
    return "its own operations" if any(module.children()) else _OPERATIONS


def _is_single_step(module: Any, arguments: tuple[Any, ...]) -> bool:
    if (
        isinstance(module, nn.RNNBase | Recurrent)
        and arguments
        and isinstance(x := arguments[0], torch.Tensor)
    ):
        return x.dim() > 1 and x.shape[1 if module.batch_first and x.dim() == 3 else 0] == 1
    return isinstance(module, nn.RNNCellBase)


def _uncompiled(module: nn.Module, place: str = "") -> Iterator[tuple[nn.Module, str]]:
    """A hook inside a compiled module would change what Dynamo makes of it, and TorchScript takes none."""
    is_compiled = hasattr(module, "_orig_mod") or module._compiled_call_impl is not None
    if not (is_compiled or hasattr(module.forward, "_torchdynamo_orig_callable") or base.is_scripted(module)):
        yield module, place
        for name, child in module.named_children():
            yield from _uncompiled(child, f"{place}.{name}".lstrip("."))


def _hook(module: nn.Module, place: str, watch: _Stopwatch, hooks: contextlib.ExitStack) -> None:
    kind, reason = parametrize.type_before_parametrizations(module).__name__, _reason(module)

    def after(module: nn.Module, arguments: tuple[Any, ...], result: Any) -> None:
        watch.stop(kind, place, reason)
        watch.single_steps[place or kind] += _is_single_step(module, arguments)

    hooks.enter_context(module.register_forward_pre_hook(lambda *_: watch.start(), prepend=True))
    hooks.enter_context(module.register_forward_hook(after, always_call=True))


def explain(model: Callable[..., Any], *inputs: Any, **keywords: Any) -> Report:
    """Call a converted or compiled model twice, and report on the second call.

    `model` is a module, a method of one, or what `torch.compile(..., backend="recurra")` returned. The calls
    have their usual effects, and raise the model's own errors. For inference, use `torch.no_grad()`.

    >>> from recurra.torch import freeze
    >>> report = explain(freeze(nn.Sequential(nn.Conv1d(8, 8, 3), nn.ReLU())), torch.ones(1, 8, 50))
    >>> [row.kind for row in report.rows if not row.reason]
    ['Conv1d']
    """
    owner, watch = getattr(model, "__self__", model), _Stopwatch()
    model(*inputs, **keywords)
    with contextlib.ExitStack() as hooks:
        for module, place in dict(_uncompiled(owner) if isinstance(owner, nn.Module) else ()).items():
            _hook(module, place, watch, hooks)
        hooks.callback(_stopwatch.reset, _stopwatch.set(watch))
        hooks.callback(base.declined.reset, base.declined.set(watch.reasons))
        watch.start()
        model(*inputs, **keywords)
        watch.stop("everything else", "", "Python, and whatever is in no module or compiled graph")
    rows = sorted(watch.rows.values(), key=lambda row: -row.seconds)
    advice = [
        f"{place} is called {count} times, one step at a time. Give a layer all the steps in one call; "
        "where episodes end along the way, pass `resets=` to a converted layer."
        for place, count in watch.single_steps.items()
        if count >= _LOOP
    ]
    return Report(rows, sum(row.seconds for row in rows), advice)
