"""Heats for PyTorch's convolution modules of any geometry, and for small calls."""

import copy
import functools
import warnings
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from recurra.bench import onnx_peers, suites, torch_peers
from recurra.bench.layer_rows import LayerRow
from recurra.bench.race import Contestant
from recurra.bench.rows import Row
from recurra.bench.suites import Heat, thread_counts
from recurra.numpy.rnn import RNN
from recurra.torch import accelerate, freeze

warnings.filterwarnings("ignore", "Using padding='same' with even kernel lengths")


def _problem(row: LayerRow) -> tuple[nn.Module, Tensor]:
    torch.manual_seed(0)
    kind, (before, after) = getattr(nn, f"Conv{'Transpose' * row.transposed}{row.dimensions}d"), row.padding
    module = kind(
        row.input, row.output, row.taps, row.stride, before if before == after else "same",
        dilation=row.dilation, groups=row.groups,
    )  # fmt: skip
    return module, torch.randn(row.batch, row.input, *[row.side] * row.dimensions)


def _in_layouts(module: nn.Module, x: Tensor) -> dict[str, tuple[nn.Module, Tensor]]:
    """Copies, by the name of their layout."""
    layouts = {"channels first": False} | ({"channels last": True} if x.dim() > 3 else {})
    return {
        name: (
            torch_peers.in_layout(copy.deepcopy(module), is_last),
            torch_peers.in_layout(x.clone(), is_last),
        )
        for name, is_last in layouts.items()
    }


def _calls(forms: dict[str, tuple[nn.Module, Tensor]]) -> dict[str, Callable[[], Any]]:
    return {name: functools.partial(module, x) for name, (module, x) in forms.items()}


def _onnx_contestants(row: LayerRow, module: Any, x: Tensor, counts: list[int]) -> Iterator[Contestant]:
    if find_spec("onnx"):
        from onnx import helper

        node = helper.make_node(
            "ConvTranspose" if row.transposed else "Conv", ["x", "weight", "bias"], ["y"],
            strides=module.stride, dilations=module.dilation, group=row.groups,
            pads=[side for side in row.padding for _ in range(row.dimensions)],
        )  # fmt: skip
        feeds, weights = {"x": x.numpy()}, {k: v.numpy() for k, v in module.state_dict().items()}
        yield from onnx_peers.contestants(onnx_peers.make_model([node], feeds, weights, ["y"]), feeds, counts)


def _exact(module: nn.Module, x: Tensor, dy: Tensor | None = None) -> Any:
    """The output or, given its gradient, the input's. One sample at a time, as float64 unfolds its input."""
    wide, results = copy.deepcopy(module).double().requires_grad_(False), []
    with torch.enable_grad():
        for index in range(len(x)):
            y = wide(sample := x[index].double().requires_grad_())
            results.append(y if dy is None else torch.autograd.grad(y, sample, dy[index].double())[0])
    return torch.stack(results).detach().numpy()


def _inference(convert: Callable[[Any], Any], layout: str, row: LayerRow, threads: int) -> Heat:
    """Ours has the one layout, and each peer its best."""
    (module, x), counts = _problem(row), thread_counts(threads)
    forms = _in_layouts(module, x)
    ours, given = forms.get(layout, forms["channels first"])
    call = functools.partial(convert(copy.deepcopy(ours)), given)
    contestants = torch_peers.contestants("recurra", {layout: call}, [threads])
    contestants += torch_peers.contestants("torch", _calls(forms), counts)
    contestants += _onnx_contestants(row, module, x, counts)
    return Heat(row.name, contestants, _exact(module, x), row.operations)


channels_first = functools.partial(_inference, freeze, "channels first")
channels_last = functools.partial(_inference, freeze, "channels last")


def train(row: LayerRow, threads: int) -> Heat:
    """Forward, and the gradients of the input and the parameters, with the channels first."""
    module, x = _problem(row)
    dy, contestants = torch.randn(module(x).shape), []
    for library, counts in (("recurra", [threads]), ("torch", thread_counts(threads))):
        layer, leaf = copy.deepcopy(module), x.clone().requires_grad_()
        forward = functools.partial(accelerate(layer) if library == "recurra" else layer, leaf)
        calls = {"channels first": torch_peers.with_backward(forward, leaf, layer, dy.numpy())}
        contestants += torch_peers.contestants(library, calls, counts, gradients=True)
    return Heat(row.name, contestants, _exact(module, x, dy), 3 * row.operations)


class _Block(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor) -> Tensor:
        y = self.layer(nn.functional.leaky_relu(x, 0.1))
        return y + x if y.shape == x.shape else y.relu()


def block(row: LayerRow, threads: int) -> Heat:
    """With an activation before it and a residual or another after it, compiled, against eager PyTorch."""
    layer, x = _problem(row)
    torch.compiler.reset()
    module, forms = _Block(layer), _in_layouts(_Block(layer), x)
    call = functools.partial(torch.compile(freeze(copy.deepcopy(module)), backend="recurra"), x)
    contestants = torch_peers.contestants("recurra", {"compiled": call}, [threads])
    contestants += torch_peers.contestants("torch", _calls(forms), thread_counts(threads))
    return Heat(row.name, contestants, _exact(module, x), row.operations)


def small(row: Row | LayerRow, threads: int) -> Heat:
    """Through `accelerate`, against every peer."""
    if isinstance(row, LayerRow):
        return _inference(accelerate, "channels first", row, threads)
    heat, rnn = suites.inference(row, threads), RNN(row.descriptor, seed=0)
    calls = torch_peers.inference_calls(row, rnn, row.random_input(), accelerate)
    heat.contestants[:1] = torch_peers.contestants("recurra", calls, [threads])
    return Heat(row.name, heat.contestants, heat.expected, row.operations)
