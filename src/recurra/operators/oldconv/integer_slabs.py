"""A snapshot's Winograd weights as integers, in slabs that lie as those of floats do.

A panel is a row of steps, then the compensation if inputs are stored with an offset, then the integers.
"""

import ctypes
import itertools
from typing import NamedTuple

import numpy as np

from recurra.jit.dots import Dot
from recurra.operators.oldconv.descriptor import ConvDescriptor
from recurra.operators.oldconv.method import LONGEST_ROW, Method
from recurra.operators.oldconv.plan import Plan, panel_width
from recurra.operators.oldconv.slabs import slab_size, slab_stride
from recurra.runtime.memory import Array, Block, round_up

_FAINT = 2.0**-5  # of the typical size of an output's kernels
_MOST_FAINT = 2.0**-6  # as a share of all kernels


class Quantised(NamedTuple):
    """Weights in the domain of F(2,3)."""

    integers: Array  # int8 [position, output, input]
    steps: Array  # for each output


class Balanced:
    """Weights for int16 products, whose inputs share a step across channels.

    Each input channel is first multiplied by the size of its weights, so that it is as large as it matters.
    """

    def __init__(self, d: ConvDescriptor, weight: Array) -> None:
        self._weight = weight.reshape(d.groups, d.outputs, d.inputs, -1)
        self._squares = np.einsum("goit,goit->goi", self._weight, self._weight, dtype=np.float64)
        with np.errstate(invalid="ignore"):
            totals = self._squares.sum(1, keepdims=True)
            self._squares /= totals
            self._sizes = np.sqrt(totals / totals.max(2, keepdims=True))
        padding = ((0, 0), (0, -d.inputs % 16))  # for the widest vector
        self.factors = np.pad(self._sizes[:, 0], padding).astype(np.float32)

    @property
    def is_dense(self) -> bool:
        """Otherwise, an output would get the rounding errors of large channels that it does not read."""
        typical = np.nan_to_num(self._squares).mean(2, keepdims=True)
        faint = np.mean(self._squares < typical * _FAINT**2)
        return bool(np.isfinite(self.factors).all() and faint <= _MOST_FAINT)

    def block(self, method: Method, group: int, outputs: slice, inputs: slice) -> tuple[Array, Array]:
        """Integers as [position, output, input], and their steps as [position, output]."""
        matrix, factors = np.array(method.matrices.weights, np.float64), self._sizes[group, 0, inputs, None]
        weight = self._weight[group, outputs, inputs] / np.where(factors > 0, factors, 1)
        # Not BLAS, whose threads would spin into the first call.
        moved = np.einsum("pt,toi->poi", np.kron(matrix, matrix), np.moveaxis(weight, 2, 0).copy())
        lengths = np.sqrt(np.einsum("poi,poi->po", moved, moved))
        steps = np.maximum(abs(moved).max(2) / method.largest_integer, lengths / LONGEST_ROW)
        return np.rint(moved / np.where(steps > 0, steps, 1)[..., None]), steps


def _panels(dot: Dot, width: int, integers: Array, steps: Array) -> Array:
    """For each position, the bytes of its panels."""
    positions, outputs, inputs = integers.shape
    padded = np.zeros((positions, round_up(outputs, width), round_up(inputs, dot.group)), dot.right)
    padded[:, :outputs, :inputs] = integers
    rows = [np.zeros(padded.shape[:2], np.float32)]
    rows[0][:, :outputs] = steps
    rows += [-dot.offset * padded.sum(2, np.int32)] if dot.offset else []
    rows += [padded.reshape(positions, -1, width, padded.shape[2] // dot.group, dot.group).swapaxes(2, 3)]
    shape = (positions, padded.shape[1] // width, -1)
    return np.concatenate([np.ascontiguousarray(each.reshape(shape)).view(np.uint8) for each in rows], 2)


def fill(block: Block, d: ConvDescriptor, plan: Plan, weights: Quantised | Balanced) -> None:
    method, width = plan.method, panel_width(plan.method)
    assert method.dot
    corners = itertools.product(
        range(d.groups), range(0, d.outputs, plan.chunk), range(0, d.inputs, plan.slab)
    )
    memory = np.ctypeslib.as_array((ctypes.c_uint8 * block.size).from_address(block.address))
    slabs = memory.reshape(-1, slab_size(method, plan.chunk, plan.slab) * method.itemsize)
    for slab, (group, first, start) in zip(slabs, corners, strict=True):
        outputs, inputs = slice(first, first + plan.chunk), slice(start, start + plan.slab)
        if isinstance(weights, Balanced):
            integers, steps = weights.block(method, group, outputs, inputs)
        else:
            own = slice(group * d.outputs, (group + 1) * d.outputs)
            integers, steps = weights.integers[:, own][:, outputs, inputs], weights.steps[own][outputs]
        panels = _panels(method.dot, width, integers, steps).reshape(method.positions, -1)
        stride = slab_stride(method, panels.shape[1] // method.itemsize) * method.itemsize
        slab[: method.positions * stride].reshape(-1, stride)[:, : panels.shape[1]] = panels
