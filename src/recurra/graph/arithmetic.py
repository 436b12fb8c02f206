"""Elementwise expressions, reductions, and the normalisations that are made of them."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from recurra.cells import ops
from recurra.cells.expression import Expression, Term, apply, number
from recurra.graph.moves import (
    broadcast,
    broadcast_shape,
    check_floats,
    checked_axis,
    constant,
    permute,
    reshape,
    with_rank,
)
from recurra.graph.tensors import (
    Broadcast,
    Convolution,
    Elementwise,
    Formula,
    Permutation,
    Reduction,
    Tensor,
    Unsupported,
    leaf,
)
from recurra.runtime.sizes import Shape


def _is_fusable(tensor: Tensor) -> bool:
    return isinstance(tensor.maker, Convolution | Elementwise)


def _source(tensor: Tensor) -> Tensor:
    return tensor.maker.x if type(tensor.maker) is Permutation else tensor


def _term(operand: Tensor | float) -> Term:
    """A single constant becomes part of the kernel."""
    if not isinstance(operand, Tensor):
        return operand
    if operand.array is not None and operand.array.size == 1 and not math.isnan(operand.array.item()):
        return float(operand.array.item())
    return Expression(leaf(operand))


def elementwise(function: Callable[..., Term], *operands: Tensor | float, dtype: str | None = None) -> Tensor:
    """`function` of the operands, which broadcast. It computes with operators and `recurra.ops`.

    The result has the first tensor's type, unless `dtype` is given. A condition counts as 1 or 0.

        y = elementwise(lambda x, bias: ops.relu(x + bias), x, bias)
    """
    tensors = [each for each in operands if isinstance(each, Tensor)]
    check_floats(*tensors)
    shape, dtype = broadcast_shape(*(tensor.shape for tensor in tensors)), dtype or tensors[0].dtype
    aligned = [
        with_rank(each.maker.x if type(each.maker) is Broadcast else each, len(shape))
        if isinstance(each, Tensor)
        else each
        for each in operands
    ]
    whole = [each for each in aligned if isinstance(each, Tensor) and each.shape == shape]
    latest = max(
        filter(lambda t: _is_fusable(_source(t)), whole), key=lambda t: _source(t).number, default=None
    )
    if latest and type(view := latest.maker) is Permutation:  # compute before it, where the work can be fused
        turned = [permute(each, view.inverse) if isinstance(each, Tensor) else each for each in aligned]
        return permute(_apply(function, turned, view.x.shape, dtype), view.axes)
    return _apply(function, aligned, shape, dtype)


def _apply(function: Callable[..., Term], operands: list[Any], shape: Shape, dtype: str) -> Tensor:
    node = number(function(*[number(_term(each)) for each in operands])).node
    formula = Formula(node, tuple(each for each in operands if isinstance(each, Tensor)))
    return Tensor(shape, dtype, Elementwise(Formula(node, tuple(formula.in_reading_order()))))


def power(x: Tensor, exponent: Tensor | float) -> Tensor:
    known = _term(exponent)
    if not isinstance(known, Expression) and (known == 0.5 or (abs(known) <= 16 and known % 1 == 0)):
        return elementwise(lambda x, _: x**known, x, exponent)
    return elementwise(lambda x, exponent: apply("power", x, exponent), x, exponent)


def sin(x: Term) -> Expression:
    return apply("sin", x)


def cos(x: Term) -> Expression:
    return apply("cos", x)


def erf(x: Term) -> Expression:
    return apply("erf", x)


def gelu(x: Expression, approximate: str = "none") -> Expression:
    if approximate == "tanh":
        return x * ops.sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
    return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))


def reduce(x: Tensor, kind: str, axes: Iterable[int], keep: bool = True, dtype: str | None = None) -> Tensor:
    """The "sum", "mean", "max" or "min" over `axes`, which stay with size 1 if `keep`."""
    check_floats(x)
    axes = {checked_axis(axis, x.rank) for axis in axes}
    if any(x.shape[axis] == 0 for axis in axes):
        raise Unsupported(f"a {kind} is over no numbers")
    if type(view := x.maker) is Permutation:
        inner = [axis for axis in (view.axes[axis] for axis in axes) if axis is not None]
        y = permute(reduce(view.x, kind, inner, dtype=dtype), view.axes)
    elif all(x.shape[axis] == 1 for axis in axes) and dtype in (None, x.dtype):
        y = x
    else:
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
        y = Tensor(shape, dtype or x.dtype, Reduction(Formula.of(x), kind, x.shape))
    return y if keep else permute(y, [axis for axis in range(x.rank) if axis not in axes])


def _wide(x: Tensor) -> str:
    return "float64" if x.dtype == "float64" else "float32"


def moments(x: Tensor, axes: Iterable[int], epsilon: float) -> tuple[Tensor, Tensor]:
    """The mean over `axes`, and 1 / sqrt(variance + epsilon)."""
    axes, wide = list(axes), _wide(x)
    mean = reduce(x, "mean", axes, dtype=wide)
    variance = reduce(elementwise(lambda x, mean: (x - mean) ** 2, x, mean, dtype=wide), "mean", axes)
    return mean, elementwise(lambda variance: 1 / ops.sqrt(variance + epsilon), variance)


def normalize(
    x: Tensor, axes: Iterable[int], epsilon: float, scale: Tensor | float = 1.0, shift: Tensor | float = 0.0
) -> Tensor:
    """Layer or instance normalisation. `scale` and `shift` broadcast."""
    return elementwise(lambda x, m, r, a, b: (x - m) * r * a + b, x, *moments(x, axes, epsilon), scale, shift)


def group_norm(
    x: Tensor, groups: int, epsilon: float, scale: Tensor | None = None, shift: Tensor | None = None
) -> Tensor:
    """Of x [batch, channels, ...], with `scale` and `shift` [channels].

    Each channel's mean comes first, so that x is read in its own layout, whatever the size of a group.
    """
    (batch, channels, *_), wide, sides = x.shape, _wide(x), range(2, x.rank)

    def group_mean(values: Tensor) -> Tensor:
        each = reduce(values, "mean", sides, dtype=wide)
        grouped = reshape(each, (batch, groups, channels // groups))
        return reshape(broadcast(reduce(grouped, "mean", [2]), grouped.shape), each.shape)

    mean = group_mean(x)
    variance = group_mean(elementwise(lambda x, mean: (x - mean) ** 2, x, mean, dtype=wide))
    gain, offset = (
        along_channels(scale, x.rank) if scale else 1.0,
        along_channels(shift, x.rank) if shift else 0.0,
    )
    factor = elementwise(lambda variance, gain: gain / ops.sqrt(variance + epsilon), variance, gain)
    return elementwise(lambda x, mean, a, b: (x - mean) * a + b, x, mean, factor, offset)


def along_channels(vector: Tensor, rank: int) -> Tensor:
    """[C] as [1, C, 1, ...]."""
    return permute(vector, [None, 0, *[None] * (rank - 2)])


def batch_norm(
    x: Tensor, scale: Tensor, shift: Tensor, mean: Tensor, variance: Tensor, epsilon: float
) -> Tensor:
    """With running statistics. All four vectors are [C]."""
    arrays = [
        each.array.astype("float64") for each in (scale, shift, mean, variance) if each.array is not None
    ]
    if len(arrays) == 4:
        gain = arrays[0] / (arrays[3] + epsilon) ** 0.5
        factor, offset = constant(gain, _wide(x)), constant(arrays[1] - arrays[2] * gain, _wide(x))
    else:
        factor = elementwise(lambda a, v: a / ops.sqrt(v + epsilon), scale, variance, dtype=_wide(x))
        offset = elementwise(lambda f, b, m: b - m * f, factor, shift, mean)
    return elementwise(
        lambda x, a, b: x * a + b, x, along_channels(factor, x.rank), along_channels(offset, x.rank)
    )


def _log1p(x: Expression) -> Expression:
    rounded = x + 1
    return ops.where(rounded == 1, x, ops.log(rounded) * (x / (rounded - 1)))


def softmax(x: Tensor, axes: Iterable[int], log: bool = False) -> Tensor:
    axes = list(axes)
    shifted = elementwise(lambda x, top: x - top, x, reduce(x, "max", axes), dtype=_wide(x))
    if log:  # the largest terms, which are 1, are counted apart, so that tiny ones are not rounded away
        ones = reduce(elementwise(lambda x: x == 0, shifted), "sum", axes)
        rest = reduce(elementwise(lambda x: ops.where(x == 0, 0, ops.exp(x)), shifted), "sum", axes)
        total = elementwise(lambda ones, rest: _log1p(ones - 1 + rest), ones, rest)
        return elementwise(lambda a, b: a - b, shifted, total, dtype=x.dtype)
    powers = elementwise(ops.exp, shifted)
    return elementwise(lambda a, b: a / b, powers, reduce(powers, "sum", axes), dtype=x.dtype)
