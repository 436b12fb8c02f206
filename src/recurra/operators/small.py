"""The operators between layers. They take arrays with any strides, and no result may overlap an operand.

Sizes, strides and tables may be symbols.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from recurra.cells.graph import Node, in_order
from recurra.cpu.fused import Fused, operand
from recurra.cpu.small import kernels, walk
from recurra.descriptors.checks import sum_type
from recurra.jit import targets
from recurra.jit.compiler import kernel
from recurra.runtime.buffers import Buffer, Layout
from recurra.runtime.memory import Array
from recurra.runtime.recording import Recording
from recurra.runtime.sizes import derive, example, reveal

BAD_INDEX = kernels.BAD_INDEX
COPY = operand(0).node
MOST_UNROLLED_TAPS = 16  # a larger window is resampled one axis at a time

_BLOCK_ALONG, _BLOCK_ACROSS = 2048, 128  # the numbers in one partial total, which also bounds rounding
_CYCLES_AN_ARRAY = 0.25  # for each number
# For each number, by operation
_CYCLES = {"power": 40, "divide": 0.5, "sqrt": 0.7, "constant": 0, "operand": 0}
_CYCLES |= dict.fromkeys(("sigmoid", "tanh", "softplus", "exp", "expm1", "log", "sin", "cos", "erf"), 1.2)


@functools.lru_cache(maxsize=4096)
def arithmetic_cycles(node: Node) -> float:
    """About what an expression costs for each number."""
    return sum(_CYCLES.get(each.op, 0.06) for each in in_order([node]))


def _axes(shape: Sequence[int], layouts: Sequence[Layout]) -> list[walk.Axis]:
    """Each layout broadcasts to `shape`."""
    columns = []
    for sizes, strides, _ in layouts:
        if sizes != shape:
            if len(sizes) != len(shape) or any([n not in (1, m) for n, m in zip(sizes, shape, strict=True)]):
                raise ValueError(f"an operand has shape {sizes}; expected one that broadcasts to {shape}")
            strides = tuple([stride * (n != 1) for n, stride in zip(sizes, strides, strict=True)])
        columns.append(strides)
    return list(zip(shape, *columns, strict=True))


def elementwise(recording: Recording, y: Buffer, formula: Fused) -> None:
    """y = the formula, which is of its operands alone."""
    if not all(y.layout.shape):
        return None
    addresses, layouts = zip(y, *formula.operands, strict=True)
    axes = walk.with_long_axis_last(walk.merged(_axes(y.layout.shape, layouts)), len(layouts))
    dtypes = tuple([each.dtype for each in layouts])
    cycles = arithmetic_cycles(formula.node) + _CYCLES_AN_ARRAY * len(layouts)
    lanes = targets.current().lanes(8 if "float64" in dtypes else 4)
    if (across := _turned_axis(axes, lanes)) is None:
        axes = walk.padded(axes)
        return walk.record(
            recording, kernel(kernels.elementwise, formula.node, dtypes, len(axes)), addresses, axes, cycles
        )
    (rows, _, *strides), columns = axes.pop(), axes.pop(across)
    axes = walk.padded([*axes, (-(-rows // lanes), *[0] * len(layouts)), columns])
    arguments = {f"row_stride{number}": stride for number, stride in enumerate(strides)}
    code = kernel(kernels.elementwise_turned, formula.node, dtypes, len(axes))
    walk.record(recording, code, addresses, axes, cycles * lanes, rows=rows, **arguments)


def _turned_axis(axes: list[walk.Axis], lanes: int) -> int | None:
    """The axis along which the operands lie, if y lies along another and both fill a vector."""
    rows, y_step, *steps = axes[-1]
    if rows >= lanes and y_step == 1 and max(steps, default=0) > 1:
        for place, (size, _, *strides) in enumerate(axes[:-1]):
            if size >= lanes and max(strides) == 1:
                return place
    return None


def reduce(recording: Recording, kind: str, y: Buffer, shape: tuple[int, ...], formula: Fused) -> None:
    """y = the "sum", "mean", "max" or "min" of a formula of `shape`, over the axes where y has size 1."""
    if not all(y.layout.shape):
        return
    if not all(shape):
        raise ValueError(f"a {kind} is over shape {shape}; expected at least one number")
    axes = _axes(shape, [y.layout, *[each.layout for each in formula.operands]])
    is_reduced = [size != 1 == kept for size, kept in zip(shape, y.layout.shape, strict=True)]
    kept = walk.merged([axis for axis, goes in zip(axes, is_reduced, strict=True) if not goes], leader=1)
    reduced = walk.merged([axis for axis, goes in zip(axes, is_reduced, strict=True) if goes], leader=1)
    divisor = math.prod([axis[0] for axis in reduced]) if kind == "mean" else 1
    reduced = reduced or [(1, *[0] * (1 + len(formula.operands)))]
    _total_blocks(recording, "sum" if kind == "mean" else kind, y, kept, reduced, formula, divisor)


def _total_blocks(
    recording: Recording,
    kind: str,
    y: Buffer,
    kept: list[walk.Axis],
    reduced: list[walk.Axis],
    formula: Fused,
    divisor: int,
) -> None:
    """Total blocks of the last reduced axis. If that leaves more to do, go on from those partial totals."""
    *later, (length, _, *strides) = reduced
    is_along = not kept or (strides[0] == 1 and length >= walk.SHORT)
    block = _BLOCK_ALONG if is_along else _BLOCK_ACROSS
    parts, others, result, part_stride = -(-length // block), [*later, *kept], y, 0
    if is_partial := parts > 1 or bool(later):
        totals = Layout.dense([parts, *[axis[0] for axis in others]], sum_type(y.layout.dtype))
        result, (part_stride, *total_strides) = recording.temporary(totals), totals.strides
        others = [(axis[0], stride, *axis[2:]) for axis, stride in zip(others, total_strides, strict=True)]

    addresses, layouts = zip(result, *formula.operands, strict=True)
    dtypes, arguments = tuple([each.dtype for each in layouts]), {"divisor": 1 if is_partial else divisor}
    cycles = arithmetic_cycles(formula.node) + _CYCLES_AN_ARRAY * len(layouts)
    if is_along:
        axes = walk.padded([*others, (length, 0, *strides)])
        code = kernel(kernels.reduce_along, kind, formula.node, dtypes, len(axes))
        walk.record(recording, code, addresses, axes, cycles, block, piece_stride=part_stride, **arguments)
    else:
        axes = walk.padded(walk.with_long_axis_last(others.copy(), len(layouts)))
        axes.insert(0, (parts, part_stride, *[block * stride for stride in strides]))
        arguments |= {f"reduced_stride{number}": stride for number, stride in enumerate(strides)}
        code = kernel(kernels.reduce_across, kind, formula.node, dtypes, len(axes))
        cycles *= min(block, example(length))
        walk.record(recording, code, addresses, axes, cycles, block=block, length=length, **arguments)

    if is_partial:
        left = [(parts, 0, part_stride), *[(axis[0], 0, axis[1]) for axis in others[: len(later)]]]
        kept = [(*axis[:2], new[1]) for axis, new in zip(kept, others[len(later) :], strict=True)]
        _total_blocks(recording, kind, y, kept, walk.merged(left, leader=1), Fused(COPY, (result,)), divisor)


@dataclass(eq=False)
class Taps:
    """Along one axis, which inputs each result takes and with what weights. Both are [results, taps]."""

    indices: Array
    weights: Array | None = None

    def count(self) -> int:
        return int(self.indices.shape[1])

    def checked_indices(self, inputs: int, results: int) -> Array:
        if len(self.indices) != results or self.indices.min() < 0 or self.indices.max() >= inputs:
            raise ValueError(f"the indices of an axis do not fit its {inputs} inputs and {results} results")
        return np.ascontiguousarray(self.indices, np.int64)

    def weights_as(self, dtype: str) -> Array:
        return np.broadcast_to(self.weights, self.indices.shape).astype(dtype, "C")  # type: ignore[arg-type]


def resample(recording: Recording, kind: str, y: Buffer, x: Buffer, tables: dict[int, Taps]) -> None:
    """y = the weighted "sum", the "max" or the "copy" of the taps of x, which `tables` give by axis."""
    if not all(y.layout.shape):
        return
    found = {}
    for axis, taps in tables.items():
        indices = derive(Taps.checked_indices, taps, x.layout.shape[axis], y.layout.shape[axis])
        weights = kind == "sum" and recording.constant(
            derive(Taps.weights_as, taps, sum_type(x.layout.dtype))
        )
        found[axis] = (recording.constant(indices), weights, reveal(derive(Taps.count, taps)))
    _resample(recording, kind, y, x, found)


def _resample(
    recording: Recording, kind: str, y: Buffer, x: Buffer, tables: dict[int, tuple[int, int, int]]
) -> None:
    """`tables` have the addresses of the indices and the weights, and the number of taps."""
    shape, taps = y.layout.shape, tuple([count for *_, count in tables.values()])
    if any(
        [n != m and axis not in tables for axis, (n, m) in enumerate(zip(shape, x.layout.shape, strict=True))]
    ):
        raise ValueError(f"x has shape {x.layout.shape}; expected {shape} along the axes without a table")
    if math.prod(taps) > MOST_UNROLLED_TAPS and len(tables) > 1:
        (axis, table), *rest = tables.items()
        order = sorted(range(len(shape)), key=lambda each: -x.layout.strides[each])
        sizes = (*x.layout.shape[:axis], shape[axis], *x.layout.shape[axis + 1 :])
        between = recording.temporary(Layout.dense(sizes, x.layout.dtype, order))
        _resample(recording, kind, between, x, {axis: table})
        return _resample(recording, kind, y, between, dict(rest))
    plain = zip(shape, y.layout.strides, x.layout.strides, strict=True)
    axes = walk.with_long_axis_last(walk.merged([a for n, a in enumerate(plain) if n not in tables]), 2)
    axes = walk.padded([*axes[:-1], *[(shape[n], y.layout.strides[n], 0) for n in tables], axes[-1]])
    arguments: dict[str, int] = {}
    for number, (axis, table) in enumerate(tables.items()):
        names = (f"indices{number}", f"weights{number}", f"taps{number}", f"x_stride{number}")
        arguments.update(zip(names, (*table, x.layout.strides[axis]), strict=True))
    unrolled = taps if math.prod(taps) <= MOST_UNROLLED_TAPS else (0,)
    code = kernel(kernels.resample, kind, unrolled, y.layout.dtype, len(axes))
    walk.record(
        recording, code, (y.address, x.address), axes, _CYCLES_AN_ARRAY * (1 + math.prod(taps)), **arguments
    )


def look_up(recording: Recording, y: Buffer, x: Buffer, axis: int, indices: Buffer) -> None:
    """y = x at a dense vector of `indices` along `axis`. One out of range gives `BAD_INDEX`."""
    count = y.layout.shape[axis]
    if indices.layout != Layout.dense([count], "int64" if indices.layout.itemsize == 8 else "int32"):
        raise ValueError(f"the indices are {indices.layout}; expected {count} dense integers")
    table = recording.scratch(8 * count)
    arguments = {"indices": indices.address, "table": table, "count": count, "size": x.layout.shape[axis]}
    recording.add(
        kernel(kernels.check_indices, indices.layout.itemsize), arguments, cycles=2 * example(count)
    )
    recording.finish_rounds()
    if all(y.layout.shape):
        _resample(recording, "copy", y, x, {axis: (table, 0, 1)})
