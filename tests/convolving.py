"""Convolutions of any geometry against PyTorch in float64, with an algorithm of the test's choosing."""

import functools
import inspect

import numpy as np
import oracle
import torch
from samples import normal
from torch.nn import functional

import recurra
from recurra.cpu.conv import plan
from recurra.cpu.conv.direct.planar import Planar
from recurra.numpy import conv_backward


def prefer(monkeypatch, rank):
    """Make the planner take the algorithm for which `rank` gives the least; then as it would."""
    choose = inspect.unwrap(plan._choose)

    def chosen(d, problem, setting, integers):
        options = plan.algorithms(d, problem, integers)
        if setting.is_gradient:
            options = [each for each in options if "fly" in str(each) or str(each) == "direct"]
        best = min(map(rank, options))
        with monkeypatch.context() as patch:
            patch.setattr(plan, "algorithms", lambda *_: [each for each in options if rank(each) == best])
            return choose(d, problem, setting, integers)

    monkeypatch.setattr(plan, "_choose", functools.cache(functools.wraps(choose)(chosen)))
    conv_backward._calls.cache_clear()


def is_planar(algorithm):
    return isinstance(algorithm, Planar)


def layer(weight, bias=None, last=False, transposed=False, **options):
    kind = getattr(recurra, f"Conv{'Transpose' * transposed}{weight.ndim - 2}d")
    return kind(weight, bias, layout=kind.LAYOUTS[last], **options)


def exactly(d, x, weight, bias=None):
    """For tensors with their channels first."""
    options = {name: [getattr(axis, name) for axis in d.axes] for name in ("stride", "dilation")}
    pads = [pad for axis in d.axes[::-1] for pad in (axis.before, axis.after)]
    if d.transposed:
        y = getattr(functional, f"conv_transpose{len(d.axes)}d")(x, weight, groups=d.groups, **options)
        y = functional.pad(y, [max(0, -pad) for pad in pads])  # first, as a crop may reach into it
        y = functional.pad(y, [min(0, -pad) for pad in pads])
    else:
        x = functional.pad(x, pads, d.padding_mode.replace("zeros", "constant"))
        y = getattr(functional, f"conv{len(d.axes)}d")(x, weight, groups=d.groups, **options)
    return y if bias is None else y + bias.reshape(-1, *[1] * len(d.axes))


def arranged(array, last):
    array = array.detach().numpy() if torch.is_tensor(array) else array
    return np.ascontiguousarray(np.moveaxis(array, 1, -1)) if last else array


def check(x, weight, last=False, gradients=True, **options):
    outputs = weight.shape[1] * options.get("groups", 1) if options.get("transposed") else len(weight)
    bias, tolerance = normal(outputs, seed=4, dtype=x.dtype), 5e-6 if x.dtype == np.float32 else None
    conv = layer(weight, bias, last, **options)
    leaves = [each.requires_grad_() for each in oracle.tensors([x, weight, bias])]
    expected = exactly(conv.descriptor, *leaves)
    oracle.assert_close(conv(arranged(x, last)), arranged(expected, last), tolerance)
    if gradients:
        y, backward = conv.vjp(arranged(x, last))
        dy = normal(*expected.shape, seed=5, dtype=x.dtype)
        dx, others = backward(arranged(dy, last))
        exact = torch.autograd.grad(expected, leaves, oracle.tensors(dy))
        found = [y, dx, others["weight"], others["bias"]]
        oracle.assert_close(
            found, [arranged(expected, last), arranged(exact[0], last), *exact[1:]], tolerance
        )
