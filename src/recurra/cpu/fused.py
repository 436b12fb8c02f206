"""Elementwise work that a kernel does on the way to or from an array, such as a bias and an activation."""

from typing import NamedTuple

from recurra.cells.expression import Expression
from recurra.cells.graph import Node
from recurra.runtime.buffers import Buffer

VALUE = Expression(Node("value", width=1))  # the number that the kernel has in hand


def operand(index: int) -> Expression:
    """The number at the same place in `Fused.operands[index]`."""
    return Expression(Node("operand", data=index, width=1))


class Fused(NamedTuple):
    """An expression of `VALUE` and operands, such as `Fused(relu(VALUE + operand(0)).node, (bias,))`.

    Operands have the array's rank, and broadcast along any axis of size 1.
    """

    node: Node = VALUE.node
    operands: tuple[Buffer, ...] = ()


NOTHING = Fused()
