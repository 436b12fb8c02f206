"""The shipped cells as a careful user writes them in PyTorch: a loop, with the input product done ahead."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

# From a step's input product, the states, [weight_hh, bias_hh, *vectors] and the attention, to new states.
type Step = Callable[[Tensor, list[Tensor], list[Tensor], Tensor], list[Tensor]]


def _norm(x: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
    return torch.addcmul(shift, functional.layer_norm(x, x.shape[-1:]), gain)


def layer_norm_lstm(wx: Tensor, state: list[Tensor], w: list[Tensor], attention: Tensor) -> list[Tensor]:
    gain, shift = w[2].view(5, -1), w[3].view(5, -1)
    sums = (wx + functional.linear(state[0], w[0], w[1])).unflatten(1, (4, -1))
    i, f, g, o = _norm(sums, gain[:4], shift[:4]).unbind(1)
    c = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
    return [o.sigmoid() * _norm(c, gain[4], shift[4]).tanh(), c]


def layer_norm_gru(wx: Tensor, state: list[Tensor], w: list[Tensor], attention: Tensor) -> list[Tensor]:
    gain, shift = w[2].view(3, -1), w[3].view(3, -1)
    wx, rh = wx.unflatten(1, (3, -1)), functional.linear(state[0], w[0], w[1]).unflatten(1, (3, -1))
    r, z = _norm(wx[:, :2] + rh[:, :2], gain[:2], shift[:2]).sigmoid().unbind(1)
    return [torch.lerp(_norm(wx[:, 2] + r * rh[:, 2], gain[2], shift[2]).tanh(), state[0], z)]


def slstm(wx: Tensor, state: list[Tensor], w: list[Tensor], attention: Tensor) -> list[Tensor]:
    i, f, z, o = (wx + functional.linear(state[0], w[0], w[1])).chunk(4, 1)
    kept = functional.logsigmoid(f) + state[3]
    m = torch.where(state[2] == 0, i, torch.maximum(kept, i))
    write, keep = (i - m).exp(), (kept - m).clamp(max=0).exp()
    c, n = keep * state[1] + write * z.tanh(), keep * state[2] + write
    return [o.sigmoid() * c / n, c, n, m]


def augru(wx: Tensor, state: list[Tensor], w: list[Tensor], attention: Tensor) -> list[Tensor]:
    h, cut = state[0], 2 * state[0].shape[1]
    r, z = (wx[:, :cut] + functional.linear(h, w[0][:cut], w[1][:cut])).sigmoid().chunk(2, 1)
    n = (wx[:, cut:] + functional.linear(r * h, w[0][cut:], w[1][cut:])).tanh()
    return [torch.lerp(n, h, (1 - attention) * z)]


def augru_linear_before_reset(
    wx: Tensor, state: list[Tensor], w: list[Tensor], attention: Tensor
) -> list[Tensor]:
    rh, cut = functional.linear(state[0], w[0], w[1]), 2 * state[0].shape[1]
    r, z = (wx[:, :cut] + rh[:, :cut]).sigmoid().chunk(2, 1)
    return [torch.lerp((wx[:, cut:] + r * rh[:, cut:]).tanh(), state[0], (1 - attention) * z)]


def light_gru(wx: Tensor, state: list[Tensor], w: list[Tensor], attention: Tensor) -> list[Tensor]:
    z, n = (wx + functional.linear(state[0], w[0], w[1])).chunk(2, 1)
    return [torch.lerp(n.relu(), state[0], z.sigmoid())]


def minimal_gated(wx: Tensor, state: list[Tensor], w: list[Tensor], attention: Tensor) -> list[Tensor]:
    h, cut = state[0], state[0].shape[1]
    f = (wx[:, :cut] + functional.linear(h, w[0][:cut], w[1][:cut])).sigmoid()
    return [torch.lerp(h, (wx[:, cut:] + functional.linear(f * h, w[0][cut:], w[1][cut:])).tanh(), f)]


def min_gru(wx: Tensor, state: list[Tensor], w: list[Tensor], attention: Tensor) -> list[Tensor]:
    z, n = wx.chunk(2, 1)
    return [torch.lerp(state[0], n, z.sigmoid())]


def forms(step: Step) -> dict[str, Step]:
    """As it is written and, where PyTorch still has TorchScript, compiled by that."""
    if not hasattr(torch.jit, "script"):
        return {"loop": step}
    with warnings.catch_warnings(action="ignore"):
        return {"loop": step, "torchscript": torch.jit.script(step)}


def run(step: Step, module: Any, x: Tensor, attention: Tensor) -> Tensor:
    """With the weights of a one-layer `Recurrent`. `attention` is [steps, batch, 1]."""
    others = [weight for name, weight in module.named_parameters() if "_ih_" not in name]
    state, outputs = [x.new_zeros(x.shape[1], module.hidden_size)] * module.cell.state_count, []
    for wx, share in zip(
        functional.linear(x, module.weight_ih_l0, module.bias_ih_l0), attention, strict=True
    ):
        state = step(wx, state, others, share)
        outputs.append(state[0])
    return torch.stack(outputs)
