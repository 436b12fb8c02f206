"""U as integers, for a snapshot. It is made once, so NumPy does it."""

import functools
import itertools
from typing import NamedTuple

import numpy as np

from recurra.cpu.conv.geometry import Problem
from recurra.cpu.conv.winograd.algorithm import BALANCE_ROW
from recurra.cpu.conv.winograd.scheme import Products
from recurra.cpu.matmul.quantizing import int16_scales, integer_panels
from recurra.descriptors.conv import ConvDescriptor
from recurra.runtime.memory import Array

_FAINT = 2.0**-5  # of the typical size of an output's kernels
_MOST_FAINT = 2.0**-6  # as a share of all kernels


class Quantised(NamedTuple):
    """Weights in the domain of F(2,3) along two axes."""

    integers: Array  # int8 [position, output, input]
    scales: Array  # for each output


class Balanced:
    """Weights for int16 products, whose inputs share a scale across channels.

    Each input channel is first multiplied by the size of its weights, so that it is as large as it matters.
    """

    def __init__(self, d: ConvDescriptor, weight: Array) -> None:
        grouped = weight.reshape(d.groups, len(weight) // d.groups, weight.shape[1], -1)
        self._weight = grouped.swapaxes(1, 2) if d.transposed else grouped
        self._squares = np.einsum("goit,goit->goi", self._weight, self._weight, dtype=np.float64)
        with np.errstate(invalid="ignore"):
            totals = self._squares.sum(1, keepdims=True)
            self._squares /= totals
            self._sizes = np.sqrt(totals / totals.max(2, keepdims=True))
        self.factors = np.pad(self._sizes[:, 0], ((0, 0), (0, -d.inputs % BALANCE_ROW))).astype(np.float32)

    @property
    def is_dense(self) -> bool:
        """Otherwise, an output would get the rounding errors of large channels that it does not read."""
        typical = np.nan_to_num(self._squares).mean(2, keepdims=True)
        faint = np.mean(self._squares < typical * _FAINT**2)
        return bool(np.isfinite(self.factors).all() and faint <= _MOST_FAINT)

    def block(self, matrix: Array, group: int, outputs: slice, inputs: slice) -> tuple[Array, Array]:
        """Integers as [position, output, input], and their scales as [position, output]."""
        factors = self._sizes[group, 0, inputs, None]
        weight = self._weight[group, outputs, inputs] / np.where(factors > 0, factors, 1)
        # Not BLAS, whose threads would spin into the first call.
        moved = np.einsum("pt,toi->poi", matrix, np.moveaxis(weight, 2, 0).copy())
        scales = int16_scales(moved)
        return np.rint(moved / np.where(scales > 0, scales, 1)[..., None]), scales


def fill(u: Array, products: Products, problem: Problem, weights: Quantised | Balanced) -> None:
    """`u` is the `products.u_bytes` of all slabs."""
    c, scheme, taps = products.channels, products.scheme, products.taps(problem.kernel).ravel()
    g: Array = functools.reduce(
        lambda a, b: np.kron(a, b),
        [np.array(each.matrix(), np.float64) for each in scheme.programs("weights")],
    )
    matrix = np.einsum("pj,jt->pt", g, taps[:, None] == np.arange(c.taps))
    corners = itertools.product(
        range(c.groups), range(0, c.outputs, products.chunk), range(0, c.inputs, products.slab)
    )
    slabs = u.reshape(-1, scheme.positions, products.u_position * c.itemsize)
    for slab, (group, first, start) in zip(slabs, corners, strict=True):
        outputs, inputs = slice(first, first + products.chunk), slice(start, start + products.slab)
        if isinstance(weights, Balanced):
            integers, scales = weights.block(matrix, group, outputs, inputs)
        else:
            own = slice(group * c.outputs, (group + 1) * c.outputs)
            integers, scales = weights.integers[:, own][:, outputs, inputs], weights.scales[own][outputs]
        whole = np.zeros((scheme.positions, products.chunk, products.slab), scheme.dot.right)
        whole[:, : integers.shape[1], : integers.shape[2]] = integers
        all_scales = np.zeros(whole.shape[:2], np.float32)
        all_scales[:, : integers.shape[1]] = scales
        rows = whole.reshape(-1, products.slab), all_scales.ravel(), np.zeros(all_scales.size, np.float32)
        panels = integer_panels(scheme.dot, c.width, *rows).reshape(scheme.positions, -1)
        slab[:, : panels.shape[1]] = panels
