"""The shape of a packed matrix, and the types in which it multiplies.

A packed matrix is a sequence of panels, each a few vectors wide. A panel has a row of biases; for
integers, a row of scales and one of first sums, which undo the left operand's offset; and then a row
for each of the dot's steps along the depth.
"""

import functools
from dataclasses import dataclass
from typing import Any

from recurra.jit.dots import Dot
from recurra.jit.targets import Target

DEPTH_BLOCK = 512  # steps; longer sums are split, which bounds their rounding error
_SHALLOW = 64
_NEAR_BYTES = 96 << 10
_NARROW = 16  # vectors; up to this width, padding matters more than the tile's shape
_DEEPEST = {"int16": 2048, "int8": 1 << 16}  # beyond, int16 is too coarse and int8's sums could overflow
# The least depth and size that repay narrowing each row, and widening each weight.
_NARROWING_PAYS, _WIDENING_PAYS = (48, 1 << 13), (48, 1 << 16)


def header_rows(dot: Dot) -> int:
    return 3 if dot.is_integer else 1


def panel_bytes(dot: Dot, width: int, depth: Any) -> Any:
    return dot.steps(depth) * (width * dot.group * dot.right_size) + header_rows(dot) * width * dot.sum_size


def _dot(operands: str, depth: int, columns: int, target: Target) -> Dot:
    """Narrow operands are a permission: where they would not pay, the matrix is packed as float32."""
    plain = Dot("float64", "float64") if operands == "float64" else Dot("float32", "float32")
    dot = Dot.of(operands, target) or plain
    least_depth, least_size = _NARROWING_PAYS if dot.group > 1 else _WIDENING_PAYS
    pays = least_depth <= depth <= _DEEPEST.get(operands, depth) and depth * columns >= least_size
    return dot if pays else plain


@dataclass(frozen=True)
class Panels:
    depth: int
    columns: int
    dot: Dot
    lanes: int
    vectors: int  # in a panel's row
    takes_any_rows: bool = False  # such as a network's input, whose features may be of very unlike sizes

    @staticmethod
    def of(depth: int, columns: int, operands: str, target: Target) -> "Panels":
        dot = _dot(operands, depth, columns, target)
        lanes, vectors = target.lanes(dot.sum_size), target.panel_vectors
        needed = -(-columns // lanes)
        if needed <= _NARROW:
            vectors = min({vectors, 3, 2, min(needed, 2)}, key=lambda v: (-needed % v, v != vectors, -v))
        return Panels(depth, columns, dot, lanes, vectors)

    @property
    def has_exact_copy(self) -> bool:
        """In float32, for the rows that would lose too much as integers."""
        return self.dot.right == "int16" or (self.dot.right == "int8" and self.takes_any_rows)

    @property
    def width(self) -> int:
        return self.lanes * self.vectors

    @property
    def count(self) -> int:
        return -(-self.columns // self.width)

    @property
    def instructions(self) -> int:
        """The multiply-adds that one row takes."""
        return self.count * self.vectors * self.dot.steps(self.depth)

    @functools.cached_property
    def bytes(self) -> int:
        return self.count * panel_bytes(self.dot, self.width, self.depth)

    @property
    def is_shallow(self) -> bool:
        """Too small for prefetching and blocking to pay."""
        return self.depth <= _SHALLOW or (self.depth <= DEPTH_BLOCK and self.bytes <= _NEAR_BYTES)
