"""The rules for views and copies."""

import math
import operator
from collections.abc import Sequence
from typing import Any

from recurra import graph
from recurra.graph import Symbol, Tensor
from recurra.torch.compiler.rules import VIEWS, Call, axes_of, cast, require, rule

_PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def _sizes(given: Sequence[Any]) -> list[Any]:
    """From `view(2, 3)` or `view((2, 3))`."""
    sizes = list(given[0] if len(given) == 1 and isinstance(given[0], tuple | list) else given)
    require(all(isinstance(each, int | Symbol) for each in sizes), "a size is not an integer")
    return sizes


@rule("to float double half bfloat16 type_as contiguous detach clone", VIEWS)
def _same_values(call: Call, x: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
    return cast(x, call.dtype)


@rule("dropout dropout1d dropout2d dropout3d", VIEWS)
def _dropout(call: Call, x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    require(not (training and p), "it draws random numbers")
    return x


@rule("view reshape", VIEWS)
def _reshape(call: Call, x: Tensor, *shape: Any) -> Tensor:
    return graph.reshape(x, _sizes(shape))


@rule("flatten", VIEWS)
def _flatten(call: Call, x: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    start, stop = range(x.rank)[start_dim], range(x.rank)[end_dim] + 1
    return graph.reshape(x, (*x.shape[:start], math.prod(x.shape[start:stop]), *x.shape[stop:]))


@rule("unflatten", VIEWS)
def _unflatten(call: Call, x: Tensor, dim: int, sizes: Any) -> Tensor:
    return graph.reshape(x, (*x.shape[: dim % x.rank], *_sizes([sizes]), *x.shape[dim % x.rank + 1 :]))


@rule("permute", VIEWS)
def _permute(call: Call, x: Tensor, *dims: Any) -> Tensor:
    return graph.permute(x, _sizes(dims))


@rule("transpose swapaxes", VIEWS)
def _transpose(call: Call, x: Tensor, dim0: int, dim1: int) -> Tensor:
    axes = list(range(x.rank))
    axes[dim0], axes[dim1] = axes[dim1], axes[dim0]
    return graph.permute(x, axes)


@rule("unsqueeze", VIEWS)
def _unsqueeze(call: Call, x: Tensor, dim: int) -> Tensor:
    place = dim % (x.rank + 1)
    return graph.permute(x, [*range(place), None, *range(place, x.rank)])


@rule("squeeze", VIEWS)
def _squeeze(call: Call, x: Tensor, dim: Any = None) -> Tensor:
    chosen = axes_of(x, dim)
    require(dim is None or isinstance(dim, int) or dim, "no axis is given")
    return graph.permute(x, [axis for axis in range(x.rank) if axis not in chosen or x.shape[axis] != 1])


@rule("expand", VIEWS)
def _expand(call: Call, x: Tensor, *shape: Any) -> Tensor:
    return graph.broadcast(x, [1 if size == -1 else size for size in _sizes(shape)])


@rule("expand_as", VIEWS)
def _expand_as(call: Call, x: Tensor, other: Tensor) -> Tensor:
    return graph.broadcast(x, other.shape)


@rule("getitem", VIEWS)
def _index(call: Call, x: Any, index: Any) -> Any:
    if not isinstance(x, Tensor):
        return x[index]
    parts = list(index) if isinstance(index, tuple) else [index]
    is_basic = all(
        each is None or each is ... or type(each) in (int, slice) or isinstance(each, Symbol)
        for each in parts
    )
    require(is_basic, "it is indexed by a tensor, a list or a truth value")
    rest = [slice(None)] * (x.rank - sum(each is not None and each is not ... for each in parts))
    gap = next((place for place, each in enumerate(parts) if each is ...), len(parts))
    kept: list[int | None] = []
    axes = iter(range(x.rank))
    for part in [*parts[:gap], *rest, *parts[gap + 1 :]]:
        if part is None:
            kept.append(None)
        elif isinstance(part, slice):
            kept.append(axis := next(axes))
            x = graph.slice_axis(x, axis, part.start, part.stop, part.step or 1)
        else:
            x = graph.slice_axis(x, next(axes), part, None if part == -1 else part + 1)
    return graph.permute(x, kept)


@rule("narrow", VIEWS)
def _narrow(call: Call, x: Tensor, dim: int, start: Any, length: Any) -> Tensor:
    start = start + x.shape[dim] if start < 0 else start
    return graph.slice_axis(x, dim, start, start + length)


@rule("split", VIEWS)
def _split(call: Call, x: Tensor, sizes: Any, dim: int = 0) -> list[Tensor]:
    if not isinstance(sizes, tuple | list):
        whole, rest = x.shape[dim] // sizes, x.shape[dim] % sizes
        sizes = [sizes] * operator.index(whole) + ([rest] if rest else [])
    return graph.split(x, dim, sizes)


@rule("chunk", VIEWS)
def _chunk(call: Call, x: Tensor, chunks: int, dim: int = 0) -> list[Tensor]:
    return _split(call, x, (x.shape[dim] + chunks - 1) // chunks, dim)


@rule("unbind", VIEWS)
def _unbind(call: Call, x: Tensor, dim: int = 0) -> list[Tensor]:
    return [_squeeze(call, piece, dim) for piece in _split(call, x, 1, dim)]


@rule("cat concat concatenate")
def _concatenate(call: Call, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return graph.concatenate([cast(each, call.dtype) for each in tensors], dim)


@rule("stack")
def _stack(call: Call, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return _concatenate(call, [_unsqueeze(call, each, dim) for each in tensors], dim)


@rule("zeros")
def _zeros(call: Call, *shape: Any, dtype: Any = None, device: Any = None) -> Tensor:
    return graph.broadcast(graph.constant(0, call.dtype), _sizes(shape))


@rule("pad")
def _pad(call: Call, x: Tensor, pad: Sequence[Any], mode: str = "constant", value: Any = None) -> Tensor:
    sides = {-1 - place: (pad[2 * place], pad[2 * place + 1]) for place in range(len(pad) // 2)}
    return graph.pad(cast(x, call.dtype), sides, _PAD_MODES[mode], value or 0.0)


@rule("pixel_shuffle")
def _pixel_shuffle(call: Call, x: Tensor, upscale_factor: int) -> Tensor:
    return graph.pixel_shuffle(x, upscale_factor)
