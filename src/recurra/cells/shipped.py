"""Cells from the literature, written as a user would write them. Their gates are in the order read."""

from typing import Any

from recurra.cells import ops
from recurra.cells.trace import cell


@cell(gates=4, states=2, vectors={"gain": [1] * 5, "shift": [0] * 5})
def layer_norm_lstm(wx: Any, rh: Any, state: Any, gain: Any, shift: Any) -> Any:
    """Each gate's sum is normalised, and so is the cell on its way out."""
    _, c = state
    i, f, g, o = (ops.layer_norm(wx[k] + rh[k], gain[k], shift[k]) for k in range(4))
    c = ops.sigmoid(f) * c + ops.sigmoid(i) * ops.tanh(g)
    return ops.sigmoid(o) * ops.tanh(ops.layer_norm(c, gain[4], shift[4])), c


@cell(gates=3, vectors={"gain": [1] * 3, "shift": [0] * 3})
def layer_norm_gru(wx: Any, rh: Any, state: Any, gain: Any, shift: Any) -> Any:
    """PyTorch's GRU, with each activation's input normalised."""
    (h,) = state
    r, z = (ops.sigmoid(ops.layer_norm(wx[k] + rh[k], gain[k], shift[k])) for k in range(2))
    n = ops.tanh(ops.layer_norm(wx[2] + r * rh[2], gain[2], shift[2]))
    return ((1 - z) * n + z * h,)


@cell(gates=4, states=4)
def slstm(wx: Any, rh: Any, state: Any) -> Any:
    """Exponential gates (Beck et al., 2024). n normalises the cell, and both are scaled by e^-m."""
    _, c, n, m = state
    i, f, z, o = (wx[k] + rh[k] for k in range(4))
    kept = ops.log_sigmoid(f) + m
    m = ops.where(n == 0, i, ops.maximum(kept, i))  # an empty cell has no scale yet
    write, keep = ops.exp(i - m), ops.exp(ops.clip(kept - m, -1e30, 0))
    c, n = keep * c + write * ops.tanh(z), keep * n + write
    return ops.sigmoid(o) * c / n, c, n, m


def _attended(reset_after: bool) -> Any:
    def augru(wx: Any, rh: Any, state: Any, attention: Any) -> Any:
        (h,) = state
        r = ops.sigmoid(wx[0] + rh[0])
        z = (1 - attention) * ops.sigmoid(wx[1] + rh[1])
        n = ops.tanh(wx[2] + (r * rh[2] if reset_after else rh.of(2, r * h)))
        return ((1 - z) * n + z * h,)

    form = "PyTorch's GRU" if reset_after else "The original GRU"
    augru.__doc__ = f"{form}, with the update gate scaled by 1 - `attention`, an input of each step."
    augru.__name__ += "_linear_before_reset" * reset_after
    return cell(gates=3, inputs=["attention"])(augru)


augru, augru_linear_before_reset = _attended(reset_after=False), _attended(reset_after=True)


@cell(gates=2)
def light_gru(wx: Any, rh: Any, state: Any) -> Any:
    """No reset gate, and a ReLU (Ravanelli et al., 2018), without the batch norm of the input product."""
    (h,) = state
    z = ops.sigmoid(wx[0] + rh[0])
    return (z * h + (1 - z) * ops.relu(wx[1] + rh[1]),)


@cell(gates=2)
def minimal_gated(wx: Any, rh: Any, state: Any) -> Any:
    """One gate both resets and updates (Zhou et al., 2016)."""
    (h,) = state
    f = ops.sigmoid(wx[0] + rh[0])
    n = ops.tanh(wx[1] + rh.of(1, f * h))
    return ((1 - f) * h + f * n,)


@cell(gates=2, recurrent=False)
def min_gru(wx: Any, state: Any) -> Any:
    """Neither the gate nor the candidate sees the state (Feng et al., 2024)."""
    (h,) = state
    z = ops.sigmoid(wx[0])
    return (h + z * (wx[1] - h),)
