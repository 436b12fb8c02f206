"""Users' cells on tensors: `ops` for the oracle, and the shipped cells from their papers."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F


def _on_tensors(function):
    return lambda *values: function(*(torch.as_tensor(each, dtype=torch.float64) for each in values))


def _where(condition, a, b):
    return torch.where(condition, *(torch.as_tensor(each, dtype=torch.float64) for each in (a, b)))


_FUNCTIONS = {
    **{
        name: getattr(torch, name)
        for name in ["abs", "exp", "expm1", "log", "sqrt", "sigmoid", "tanh", "minimum", "maximum", "mean"]
    },
    **{name: getattr(F, name) for name in ("relu", "elu", "silu", "softsign")},
    "softplus": lambda x: F.softplus(x, threshold=50),
    "log_sigmoid": F.logsigmoid,
    "hard_sigmoid": lambda x: (x / 6 + 0.5).clamp(0, 1),
    "clip": torch.clamp,
    "layer_norm": lambda x, gain=1, shift=0: F.layer_norm(x, x.shape) * gain + shift,
}
ops = SimpleNamespace(where=_where, **{name: _on_tensors(each) for name, each in _FUNCTIONS.items()})


def layer_norm_lstm(wx, rh, state, gain, shift):
    def norm(k, x):
        return F.layer_norm(x, x.shape, gain[k], shift[k])

    c = (
        norm(1, wx[1] + rh[1]).sigmoid() * state[1]
        + norm(0, wx[0] + rh[0]).sigmoid() * norm(2, wx[2] + rh[2]).tanh()
    )
    return norm(3, wx[3] + rh[3]).sigmoid() * norm(4, c).tanh(), c


def layer_norm_gru(wx, rh, state, gain, shift):
    def norm(k, x):
        return F.layer_norm(x, x.shape, gain[k], shift[k])

    n = norm(2, wx[2] + norm(0, wx[0] + rh[0]).sigmoid() * rh[2]).tanh()
    return (torch.lerp(n, state[0], norm(1, wx[1] + rh[1]).sigmoid()),)


def slstm(wx, rh, state):
    _, c, n, m = state
    log_i, log_f = wx[0] + rh[0], F.logsigmoid(wx[1] + rh[1])
    new_m = torch.where(n == 0, log_i, torch.maximum(log_f + m, log_i))
    i, f = (
        (log_i - new_m).exp(),
        torch.where(n == 0, (log_f + m - new_m).clamp(max=0), log_f + m - new_m).exp(),
    )
    c, n = f * c + i * (wx[2] + rh[2]).tanh(), f * n + i
    return (wx[3] + rh[3]).sigmoid() * c / n, c, n, new_m


def augru(wx, rh, state, attention):
    n = (wx[2] + rh.of(2, (wx[0] + rh[0]).sigmoid() * state[0])).tanh()
    return (torch.lerp(n, state[0], (1 - attention) * (wx[1] + rh[1]).sigmoid()),)


def augru_linear_before_reset(wx, rh, state, attention):
    n = (wx[2] + (wx[0] + rh[0]).sigmoid() * rh[2]).tanh()
    return (torch.lerp(n, state[0], (1 - attention) * (wx[1] + rh[1]).sigmoid()),)


def light_gru(wx, rh, state):
    return (torch.lerp((wx[1] + rh[1]).relu(), state[0], (wx[0] + rh[0]).sigmoid()),)


def minimal_gated(wx, rh, state):
    f = (wx[0] + rh[0]).sigmoid()
    return (torch.lerp(state[0], (wx[1] + rh.of(1, f * state[0])).tanh(), f),)


def min_gru(wx, rh, state):
    return (torch.lerp(state[0], wx[1], wx[0].sigmoid()),)
