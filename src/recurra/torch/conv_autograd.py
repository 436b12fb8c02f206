"""The convolution kernels under autograd: a Function for eager calls, and an operator for compilers."""

import contextlib
import functools
import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from recurra.torch.base import differentiate_slowly, needs_slow_backward
from recurra.torch.conv_call import Options, gradients, prepared


def _on_pytorch(options: Options, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if x.element_size() == 2:  # under autocast, the weights are still float32
        weight, bias = weight.to(x.dtype), None if bias is None else bias.to(x.dtype)
    return options.on_pytorch(x, weight, bias, weight.dim() - 2)


def _differentiate(ctx: Any, dy: Tensor, on_kernels: Any, is_slow: bool) -> tuple[Tensor | None, ...]:
    needed, saved = list(ctx.needs_input_grad[:2]), ctx.saved_tensors
    if is_slow:
        found = differentiate_slowly(lambda *given: [_on_pytorch(ctx.options, *given)], saved, [dy], needed)
    else:
        computed = iter(on_kernels(*saved, dy, needed))
        found = [next(computed) if is_needed else None for is_needed in needed]
    return *found, dy.sum((0, *range(2, dy.dim()))) if ctx.needs_input_grad[2] else None, None


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, how: Any) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.options, convolution = how
        return convolution.run(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return _differentiate(ctx, dy, functools.partial(gradients, ctx.options), needs_slow_backward([dy]))


# `Function.apply` spends microseconds in looking for function transforms, which never get this far.
differentiable = super(torch.autograd.Function, _Differentiable).apply


@torch.compiler.assume_constant_result
def as_json(*options: Any) -> str:
    return json.dumps(options, default=lambda number: number.tolist())  # NumPy's integers


@functools.lru_cache(1024)
def from_json(text: str) -> Options:
    return Options.of(json.loads(text))


@torch.library.custom_op("recurra::convolution", mutates_args=(), device_types="cpu")
def convolution(x: Tensor, weight: Tensor, bias: Tensor | None, options: str) -> Tensor:
    """`options` are `Options` as JSON."""
    try:
        return prepared(from_json(options), x, weight, bias).run(x, weight, bias)
    except ValueError:  # PyTorch has a result, or its own error
        return _on_pytorch(from_json(options), x, weight, bias)


@torch.library.custom_op("recurra::convolution_backward", mutates_args=(), device_types="cpu")
def _backward(options: str, x: Tensor, weight: Tensor, dy: Tensor, needed: list[bool]) -> list[Tensor]:
    found = gradients(from_json(options), x, weight, dy, needed) if x.numel() else None
    like = [each for each, is_needed in zip((x, weight), needed, strict=True) if is_needed]
    if found is None:
        return [*map(torch.zeros_like, like)]
    pairs = zip(found, map(torch.empty_like, like), strict=True)
    return [each if each.stride() == promised.stride() else promised.copy_(each) for each, promised in pairs]


@convolution.register_fake
def _(x: Tensor, weight: Tensor, bias: Tensor | None, options: str) -> Tensor:
    """PyTorch's own rule asks which of its kernels would run, and so ties a graph to a range of sizes."""
    is_first = all(suggest_memory_format(each) is torch.contiguous_format for each in (x, weight))
    if is_first and not has_free_unbacked_symbols(x):
        with contextlib.suppress(ValueError):
            d = from_json(options).describe(tuple(map(int, weight.shape)), "float32")
            return x.new_empty(d.output_shape(x.shape))
    return _on_pytorch(from_json(options), x, weight, bias)


@_backward.register_fake
def _(options: str, x: Tensor, weight: Tensor, dy: Tensor, needed: list[bool]) -> list[Tensor]:
    return [torch.empty_like(each) for each, is_needed in zip((x, weight), needed, strict=True) if is_needed]


def _keep(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.options, ctx.on_kernels = from_json(inputs[3]), functools.partial(_backward, inputs[3])


convolution.register_autograd(
    lambda ctx, dy: _differentiate(ctx, dy, ctx.on_kernels, torch.is_grad_enabled()), setup_context=_keep
)
