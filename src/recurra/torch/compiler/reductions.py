"""The rules for reductions, normalisations, pooling and resizing."""

import functools
import math
import operator
from typing import Any

import torch
from torch.nn import functional

from recurra import graph
from recurra.graph import Tensor
from recurra.graph.moves import resample
from recurra.operators.small import Taps
from recurra.torch.compiler.rules import Call, axes_of, cast, require, rule


def _reduce(kind: str, call: Call, x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    return graph.reduce(cast(x, call.dtype), kind, axes_of(x, dim), keepdim)


def _softmax(
    is_log: bool, call: Call, x: Tensor, dim: int, _stacklevel: Any = 3, dtype: Any = None
) -> Tensor:
    return graph.softmax(cast(x, call.dtype), [operator.index(dim)], is_log)


for _name in ("sum", "mean", "amax", "amin"):
    rule(_name)(functools.partial(_reduce, _name.removeprefix("a")))
for _name in ("softmax", "log_softmax"):
    rule(_name)(functools.partial(_softmax, _name != "softmax"))


def _affine(weight: Tensor | None, bias: Tensor | None, channels: Any, dtype: str) -> list[Tensor]:
    """Ones and zeros stand for a missing scale and shift."""
    return [
        graph.constant([neutral] * operator.index(channels), dtype) if each is None else each
        for each, neutral in ((weight, 1.0), (bias, 0.0))
    ]


@rule("batch_norm")
def _batch_norm(
    call: Call, x: Tensor, running_mean: Any, running_var: Any, weight: Any = None, bias: Any = None,
    training: bool = False, momentum: Any = 0.1, eps: float = 1e-5,
) -> Tensor:  # fmt: skip
    require(not training, "it takes the batch's statistics")
    scale, shift = _affine(weight, bias, x.shape[1], running_mean.dtype)
    return graph.batch_norm(x, scale, shift, running_mean, running_var, eps)


@rule("instance_norm")
def _instance_norm(
    call: Call, x: Tensor, running_mean: Any = None, running_var: Any = None, weight: Any = None,
    bias: Any = None, use_input_stats: bool = True, momentum: Any = 0.1, eps: float = 1e-5,
) -> Tensor:  # fmt: skip
    if not use_input_stats:
        return _batch_norm(call, x, running_mean, running_var, weight, bias, eps=eps)
    require(running_mean is None and running_var is None, "it updates its running statistics")
    return _group_norm(call, x, operator.index(x.shape[1]), weight, bias, eps)


@rule("group_norm")
def _group_norm(
    call: Call, x: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    return graph.group_norm(x, num_groups, eps, *_affine(weight, bias, x.shape[1], x.dtype))


@rule("layer_norm")
def _layer_norm(
    call: Call, x: Tensor, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    return graph.normalize(x, range(x.rank - len(normalized_shape), x.rank), eps, weight or 1.0, bias or 0.0)


def _each_side(value: Any, rank: int) -> list[Any]:
    values = list(value) if isinstance(value, tuple | list) else [value]
    return values * rank if len(values) == 1 else values


def _pool(
    kind: str, rank: int, x: Tensor, sides: Any, stride: Any, padding: Any, dilation: Any, *flags: bool
) -> Tensor:
    sides, strides, pads, dilations = (
        _each_side(each, rank) for each in (sides, stride or sides, padding, dilation)
    )
    return graph.pool(x, kind, sides, strides, [(each, each) for each in pads], dilations, *flags)


def _max_pool(
    rank: int, call: Call, x: Tensor, kernel_size: Any, stride: Any = None, padding: Any = 0,
    dilation: Any = 1, ceil_mode: bool = False, return_indices: bool = False,
) -> Tensor:  # fmt: skip
    return _pool("max", rank, cast(x, call.dtype), kernel_size, stride, padding, dilation, ceil_mode)


def _mean_pool(
    rank: int, call: Call, x: Tensor, kernel_size: Any, stride: Any = None, padding: Any = 0,
    ceil_mode: bool = False, count_include_pad: bool = True, divisor_override: Any = None,
) -> Tensor:  # fmt: skip
    require(divisor_override is None, "it has a divisor of its own")
    return _pool(
        "mean", rank, cast(x, call.dtype), kernel_size, stride, padding, 1, ceil_mode, count_include_pad
    )


def _adaptive_pool(
    kind: str, rank: int, call: Call, x: Tensor, output_size: Any, return_indices: bool = False
) -> Tensor:
    sizes = [size or old for size, old in zip(_each_side(output_size, rank), x.shape[-rank:], strict=True)]
    if all(size == 1 for size in sizes):
        return graph.reduce(cast(x, call.dtype), kind, range(-rank, 0))
    return graph.adaptive_pool(cast(x, call.dtype), kind, sizes)


for _rank in (1, 2, 3):
    rule(f"max_pool{_rank}d")(functools.partial(_max_pool, _rank))
    rule(f"avg_pool{_rank}d")(functools.partial(_mean_pool, _rank))
    rule(f"adaptive_max_pool{_rank}d")(functools.partial(_adaptive_pool, "max", _rank))
    rule(f"adaptive_avg_pool{_rank}d")(functools.partial(_adaptive_pool, "mean", _rank))


def _scaled_size(size: int, scale: float) -> int:
    return math.floor(size * scale)


def _nearest_taps(size: int, count: int, scale: float | None, mode: str) -> Taps:
    """PyTorch's own choice of points: where a place is nearly whole, the rounding decides it."""
    places = torch.arange(size, dtype=torch.float32, device="cpu")[None, None]
    chosen = functional.interpolate(places, None if scale else count, scale, mode)
    return Taps(chosen.long().reshape(-1, 1).numpy())


@rule("interpolate")
def _interpolate(
    call: Call, x: Tensor, size: Any = None, scale_factor: Any = None, mode: str = "nearest",
    align_corners: Any = None, recompute_scale_factor: Any = None, antialias: bool = False,
) -> Tensor:  # fmt: skip
    sides, scales = x.shape[2:], _each_side(scale_factor, x.rank - 2)
    counts = (
        _each_side(size, len(sides))
        if size
        else [graph.derive(_scaled_size, *each) for each in zip(sides, scales, strict=True)]
    )
    scales = [None if recompute_scale_factor else scale for scale in scales]
    sizes = dict(enumerate(zip(counts, scales, strict=True), 2))
    require(
        all(scale in (None, 1) or count != x.shape[axis] for axis, (count, scale) in sizes.items()),
        "a scale changes no size",
    )
    if mode in ("nearest", "nearest-exact"):
        require(max(sides) <= 1 << 24, "a side is too long")
        taps = {
            axis: (n, graph.derive(_nearest_taps, x.shape[axis], n, scale, mode))
            for axis, (n, scale) in sizes.items()
        }
        return resample(x, "copy", taps)
    require(
        mode.endswith("linear") and not antialias and x.dtype != "float64",
        f"its mode is {mode!r}, in {x.dtype}",
    )
    return graph.resize(x, sizes, "align_corners" if align_corners else "half_pixel")
