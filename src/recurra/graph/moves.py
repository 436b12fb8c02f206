"""Constants, and the functions that move data. Most give a view, which costs nothing at run time."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from recurra.graph.tensors import (
    Broadcast,
    Concatenation,
    Constant,
    Derived,
    Lookup,
    Permutation,
    Resampling,
    Reshape,
    Tensor,
    Unsupported,
    Window,
)
from recurra.operators.small import Taps
from recurra.runtime.sizes import Dim, Shape, Symbol, derive, is_one, reveal

FLOATS = ("float32", "float64", "float16", "bfloat16")


def _is_fixed(*sizes: Dim) -> bool:
    return not any(isinstance(size, Symbol) for size in sizes)


def check_floats(*tensors: Tensor) -> None:
    for tensor in tensors:
        if tensor.dtype not in FLOATS:
            raise Unsupported(f"a tensor has type {tensor.dtype}; expected floating-point numbers")


def checked_axis(axis: int, rank: int) -> int:
    """Counted from the front."""
    if not -rank <= axis < rank:
        raise ValueError(f"an axis is {axis}; expected one of a tensor's {rank}")
    return operator.index(axis) % rank


def shape_of(array: Any) -> Shape:
    """Of an array, or of a symbol for one."""
    shape = derive(np.shape, array)
    return tuple(derive(operator.getitem, shape, axis) for axis in range(reveal(derive(len, shape))))


def constant(value: Any, dtype: str | None = None) -> Tensor:
    """An array that never changes, or a symbol for one. It is not copied."""
    if isinstance(value, Symbol):
        value = derive(np.asarray, value, dtype)
        return Tensor(shape_of(value), value.example.dtype.name, Derived(value))
    array = np.asarray(value, dtype)
    return Tensor(array.shape, array.dtype.name, Constant(array))


def permute(x: Tensor, axes: Sequence[int | None]) -> Tensor:
    """Reorder the axes. None stands for a new one of size 1. One that is left out must have size 1."""
    axes = tuple(None if axis is None else checked_axis(axis, x.rank) for axis in axes)
    kept = [axis for axis in axes if axis is not None]
    if len(set(kept)) < len(kept) or any(x.shape[axis] != 1 for axis in range(x.rank) if axis not in kept):
        raise ValueError(f"the axes are {axes}; expected each of shape {x.shape} once, unless it has size 1")
    shape = tuple(1 if axis is None else x.shape[axis] for axis in axes)
    if x.array is not None:
        return constant(x.array.transpose(*kept, *sorted({*range(x.rank)} - {*kept})).reshape(shape))
    if type(view := x.maker) is Permutation:
        x, axes = view.x, tuple(None if axis is None else view.axes[axis] for axis in axes)
    if len(axes) == x.rank and all(
        axis == place or (x.shape[place] == 1 and (axis is None or x.shape[axis] == 1))
        for place, axis in enumerate(axes)
    ):
        return x
    return Tensor(shape, x.dtype, Permutation(x, axes))


def with_rank(x: Tensor, rank: int) -> Tensor:
    """With new axes in front."""
    if rank < x.rank:
        raise ValueError(f"a tensor has shape {x.shape}; expected at most {rank} axes")
    return permute(x, [*[None] * (rank - x.rank), *range(x.rank)])


def reshape(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    """One size may be -1."""
    shape, total = list(shape), math.prod(x.shape)
    if open_axes := [axis for axis, size in enumerate(shape) if size < 0]:
        rest = math.prod(size for axis, size in enumerate(shape) if axis != open_axes[0])
        if len(open_axes) > 1 or shape[open_axes[0]] != -1 or rest == 0:
            raise ValueError(f"the new shape is {shape}; expected at most one -1, beside positive sizes")
        shape[open_axes[0]] = total // rest
    if math.prod(shape) != total:
        raise ValueError(f"the new shape is {shape}; expected as many numbers as in {x.shape}")
    if x.array is not None and _is_fixed(*shape):
        return constant(x.array.reshape(shape))
    x = x.maker.x if type(x.maker) is Reshape else x
    long_axes = [axis for axis, size in enumerate(x.shape) if size != 1]
    if [x.shape[axis] for axis in long_axes] == [size for size in shape if size != 1]:
        return permute(x, [long_axes.pop(0) if size != 1 else None for size in shape])
    return Tensor(tuple(shape), x.dtype, Reshape(x))


def broadcast_shape(*shapes: Shape) -> Shape:
    result: list[Dim] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if is_one(result[axis]):
                result[axis] = size
            elif not is_one(size) and size != result[axis] and size != 1:
                if result[axis] != 1:
                    raise ValueError(f"the shapes are {shapes}; expected ones that broadcast")
                result[axis] = size
    return tuple(result)


def broadcast(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    """To the shape that x and `shape` give together."""
    shape = broadcast_shape(x.shape, tuple(shape))
    if any(size < 0 for size in shape):
        raise ValueError(f"the shape is {shape}; expected no negative size")
    x = with_rank(x, len(shape))
    return x if x.shape == shape else Tensor(shape, x.dtype, Broadcast(x))


def _with_size(shape: Shape, axis: int, size: Dim) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _slice_range(size: int, start: int | None, stop: int | None, step: int) -> range:
    return range(size)[start:stop:step]


def _range_start(places: range) -> int:
    return places.start if places else 0


def _as_taps(indices: Any) -> Taps:
    return Taps(np.asarray(indices, np.int64).reshape(-1, 1))


def slice_axis(x: Tensor, axis: int, start: Dim | None, stop: Dim | None, step: int = 1) -> Tensor:
    """`x[start:stop:step]` along one axis, by Python's rules."""
    axis, step = checked_axis(axis, x.rank), operator.index(step)
    places = derive(_slice_range, x.shape[axis], start, stop, step)
    if x.array is not None and _is_fixed(places):
        return constant(x.array[(slice(None),) * axis + (slice(start, stop, step),)])
    shape = _with_size(x.shape, axis, derive(len, places))
    if step < 0:
        return resample(x, "copy", {axis: (shape[axis], derive(_as_taps, places))})
    if shape[axis] == x.shape[axis]:
        return x
    return Tensor(shape, x.dtype, Window(x, axis, derive(_range_start, places), step))


def split(x: Tensor, axis: int, sizes: Sequence[Dim]) -> list[Tensor]:
    if any(size < 0 for size in sizes) or sum(sizes) != x.shape[checked_axis(axis, x.rank)]:
        raise ValueError(f"the sizes are {sizes}; expected them to add up to axis {axis} of {x.shape}")
    return [slice_axis(x, axis, sum(sizes[:place]), sum(sizes[: place + 1])) for place in range(len(sizes))]


def concatenate(pieces: Sequence[Tensor], axis: int) -> Tensor:
    check_floats(*pieces)
    first, axis = pieces[0], checked_axis(axis, pieces[0].rank)
    for piece in pieces[1:]:
        if piece.dtype != first.dtype or _with_size(piece.shape, axis, 0) != _with_size(first.shape, axis, 0):
            raise ValueError(f"the pieces are {pieces}; expected them alike, apart from axis {axis}")
    pieces = [piece for piece in pieces if piece.shape[axis] != 0] or [first]
    if len(pieces) == 1:
        return pieces[0]
    shape = _with_size(first.shape, axis, sum(piece.shape[axis] for piece in pieces))
    return Tensor(shape, first.dtype, Concatenation(tuple(pieces), axis))


def resample(x: Tensor, kind: str, tables: dict[int, tuple[Dim, Any]]) -> Tensor:
    """The "copy", weighted "sum" or "max" of taps. `tables` give some axes a new size and their `Taps`."""
    check_floats(x)
    if not tables:
        return x
    shape = tuple(tables[axis][0] if axis in tables else size for axis, size in enumerate(x.shape))
    return Tensor(shape, x.dtype, Resampling(x, kind, {axis: taps for axis, (_, taps) in tables.items()}))


def _from_front(indices: Any, size: int) -> Any:
    if np.size(indices) and not -size <= np.min(indices) <= np.max(indices) < size:
        raise ValueError(f"an index is out of range for an axis of {size}")
    return np.where(indices < 0, indices + size, indices)


def gather(x: Tensor, axis: int, indices: Tensor) -> Tensor:
    """`numpy.take`. If `indices` come with each run, one that is out of range stops it."""
    check_floats(x)
    axis = checked_axis(axis, x.rank)
    if indices.dtype not in ("int32", "int64"):
        raise ValueError(f"the indices have type {indices.dtype}; expected int32 or int64")
    count = math.prod(indices.shape)
    if isinstance(indices.maker, Constant | Derived):
        known = indices.maker.symbol if type(indices.maker) is Derived else indices.array
        known = derive(_from_front, known, x.shape[axis])
        if count == 1:
            index = derive(np.ndarray.item, known)
            flat = slice_axis(x, axis, index, index + 1)
        else:
            flat = resample(x, "copy", {axis: (count, derive(_as_taps, known))})
    else:
        flat = Tensor(_with_size(x.shape, axis, count), x.dtype, Lookup(x, axis, reshape(indices, [count])))
    return reshape(flat, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def _border_taps(size: int, start: int, stop: int, mode: str) -> Taps:
    places = np.arange(start, stop)
    if mode == "reflect":
        if max(-start, stop - size) >= size:
            raise Unsupported(f"the padding is wider than the {size} numbers that it reflects")
        return _as_taps(size - 1 - abs(size - 1 - abs(places)))
    return _as_taps(places % size if mode == "wrap" else places.clip(0, size - 1))


def pad(x: Tensor, pads: dict[int, tuple[Dim, Dim]], mode: str = "constant", value: Any = 0.0) -> Tensor:
    """`pads` are (before, after) by axis, and crop where they are negative.

    `mode` is "constant", with `value` a number or a tensor of one; "reflect"; "edge"; or "wrap".
    """
    pads = {
        checked_axis(axis, x.rank): sides for axis, sides in pads.items() if sides[0] != 0 or sides[1] != 0
    }
    if mode not in ("constant", "reflect", "edge", "wrap"):
        raise Unsupported(f"the padding mode is {mode!r}")
    fill = reshape(value if isinstance(value, Tensor) else constant(value, x.dtype), [])
    for axis, (before, after) in pads.items():
        if min(before, after) < 0:
            if mode != "constant" or x.shape[axis] + min(before, 0) + min(after, 0) < 0:
                raise Unsupported("the padding crops more than there is, or crops what it repeats")
            x = slice_axis(x, axis, max(-before, 0), x.shape[axis] + min(after, 0))
            pads[axis] = (max(before, 0), max(after, 0))
    y = x
    for axis, (before, after) in pads.items():
        size, borders = y.shape[axis], []
        for start, count in ((-before, before), (size, after)):
            if mode == "constant" or count == 0:
                borders.append(broadcast(fill, _with_size(y.shape, axis, count)))
            elif size == 0:
                raise ValueError(f"axis {axis} is empty; expected numbers to pad it with")
            else:
                taps = derive(_border_taps, size, start, start + count, mode)
                borders.append(resample(y, "copy", {axis: (count, taps)}))
        y = concatenate([borders[0], y, borders[1]], axis)
    if y is not x and type(y.maker) is Concatenation and (mode != "constant" or fill.array == 0):
        y.maker.padding = (x, pads, mode)
    return y


def pixel_shuffle(x: Tensor, factor: int, channels_first: bool = True) -> Tensor:
    """[N, C * factor^2, H, W] to [N, C, H * factor, W * factor].

    With `channels_first`, as in PyTorch, C is the outermost part of the channels; otherwise the innermost.
    """
    batch, stacked, height, width = x.shape
    channels = stacked // factor**2
    parts = (channels, factor, factor) if channels_first else (factor, factor, channels)
    axes = (0, 1, 4, 2, 5, 3) if channels_first else (0, 3, 4, 1, 5, 2)
    spread = permute(reshape(x, (batch, *parts, height, width)), axes)
    return reshape(spread, (batch, channels, height * factor, width * factor))
