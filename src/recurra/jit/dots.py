"""The ways in which a product tile can multiply. Sums are one vector of 32 or 64-bit lanes in all of them.

A step takes `group` neighbouring positions along the depth. On the left they are neighbours in a row.
On the right, each lane of a vector has its own group.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from llvmlite import ir

from recurra.jit.shuffles import concatenate
from recurra.jit.storage import ITEMSIZES, narrow, stored
from recurra.jit.targets import Target
from recurra.jit.values import (
    F32,
    FLOATS,
    I8,
    I16,
    I32,
    Index,
    Pointer,
    Type,
    Value,
    builder,
    fma,
    intrinsic,
    minimum,
    select,
    target,
)

_SIZES = {**ITEMSIZES, "int16": 2, "int8": 1, "uint8": 1}
_INTEGERS = {1: I8, 2: I16}


class _BrainFloat(ir.Type):  # type: ignore[misc]  # llvmlite lacks LLVM's bfloat
    def _to_string(self) -> str:
        return "bfloat"


_BFLOAT = _BrainFloat()


class Dot(NamedTuple):
    """The types in which the operands lie in memory."""

    left: str
    right: str

    @staticmethod
    def of(dtype: str, target: Target) -> "Dot | None":
        """The target's quickest way for operands of `dtype`, or None for integers that floats would beat.

        Integer sums are exact over the whole range of the type, and never saturate.
        """
        if dtype == "int8" and target.dot_instruction("uint8"):
            return Dot("uint8", dtype)
        if target.dot_instruction(dtype):
            return Dot(dtype, dtype)
        if dtype.startswith("int"):
            return Dot("int16", dtype) if target.pair_instruction else None
        return Dot(dtype if dtype == "float64" else "float32", dtype)

    @property
    def left_size(self) -> int:
        return _SIZES[self.left]

    @property
    def right_size(self) -> int:
        return _SIZES[self.right]

    @property
    def sum_size(self) -> int:
        return max(4, self.left_size)

    @property
    def group(self) -> int:
        return self.sum_size // self.left_size

    @property
    def is_integer(self) -> bool:
        return "int" in self.left

    @property
    def sums(self) -> Type:
        return I32 if self.is_integer else FLOATS[self.sum_size]

    @property
    def offset(self) -> int:
        """What is added to a left operand to store it. Sums then hold this times the sum of the right's."""
        return 128 if self.left == "uint8" else 0

    def spare_registers(self, target: Target) -> int:
        """That a step needs beside its operands."""
        return int(self.is_integer and not target.dot_instruction(self.left))

    def steps(self, depth: Any) -> Any:
        return (depth + (self.group - 1)) // self.group

    def positions(self, step: Value, depth: Value) -> list[Value]:
        """Those of a step, with the last one again for any past the depth."""
        first = step * self.group
        return [first, *(minimum(first + k, depth - 1) for k in range(1, self.group))]

    def padded(self, step: Value, depth: Value, values: list[Value]) -> list[Value]:
        """The values at a step's `positions`, with zeros past the depth."""
        inside = (step * self.group + k < depth for k in range(1, self.group))
        return [values[0], *(select(*pair, 0) for pair in zip(inside, values[1:], strict=True))]

    def load_left(self, row: Pointer, step: Index) -> Value:
        return row.cast(I32 if self.group > 1 else self.sums)[step]

    def load_right(self, start: Pointer, column: Index, lanes: int) -> Value:
        """The groups of `lanes` columns, from the `column`-th group after `start`."""
        if self.group == 1:
            return (stored(start, self.right) + column).load(lanes)
        numbers = (start.cast(_INTEGERS[self.right_size]) + column * self.group).load(lanes * self.group)
        return (numbers.signed_to(I16) if self.right_size < self.left_size else numbers).bits_as(I32)

    def store_left(self, row: Pointer, position: Index, values: Value) -> None:
        """Write neighbours along the depth, from floats or, for an integer dot, from int32 in its range."""
        if self.is_integer:
            element = _INTEGERS[self.left_size]
            row.cast(element)[position] = (values + self.offset).to(element)
        else:
            stored(row, self.left)[position] = values

    def store_right(self, start: Pointer, column: Index, values: Sequence[Value]) -> None:
        """The inverse of `load_right`, from a vector of columns for each position of the group."""
        if self.group == 1:
            stored(start, self.right)[column] = values[0]
            return
        element, lanes = _INTEGERS[self.right_size], values[0].lanes
        parts = [each.to(element) if self.is_integer else narrow(each, self.right) for each in values]
        order = [part * lanes + lane for lane in range(lanes) for part in range(self.group)]
        start.cast(element)[column * self.group] = concatenate(parts).shuffle(order)

    def step(self, right: Value, left: Value, total: Value) -> Value:
        if self.group == 1:
            return fma(right, left, total)
        element = _INTEGERS[self.left_size]
        operands = right.like(left).bits_as(element), right.bits_as(element)
        return instruction(
            target().dot_instruction(self.left) or str(target().pair_instruction), total, *operands
        )


def instruction(name: str, total: Value, left: Value, right: Value) -> Value:
    """`total` plus one of the target's dot products."""
    if name == target().pair_instruction:
        total += intrinsic(name, total.raw.type, left, right)
        # Empty assembly hides the sum from LLVM, which would regroup a tile's and run out of registers.
        signature = ir.FunctionType(total.raw.type, [total.raw.type])
        return Value(builder().asm(signature, "", "=v,0", [total.raw], side_effect=False))
    if total.element == F32:
        kind = ir.VectorType(_BFLOAT, left.lanes)
        left, right = (Value(builder().bitcast(each.raw, kind)) for each in (left, right))
    elif target().architecture == "x86_64":  # LLVM 20 wants whole words, and later ones still take them
        left, right = left.bits_as(I32), right.bits_as(I32)
    return intrinsic(name, total.raw.type, total, left, right)


def nearest_integers(values: Value) -> Value:
    """float32 values below 2^22 in size, as int32; a tie goes to the even one."""
    magic = 1.5 * 2**23
    return (values + magic).bits_as(I32) - values.like(magic).bits_as(I32)
