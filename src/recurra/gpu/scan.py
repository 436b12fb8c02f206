"""What a kernel is specialised on: a step, run over a sequence in all of a layer's directions."""

import functools
import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from recurra.cells.graph import Node, in_order
from recurra.cells.step import Step
from recurra.runtime.memory import round_up

# An array's kind and name. All are contiguous. By kind, their shapes are:
#   "token": [steps, rows, directions, width]
#   "row": [rows, directions, width]
#   "state": [directions, rows, width], before the first step or after the last
#   "weight": [directions, width], a matrix being flattened
#   "scratch": [2, rows, directions, width]; a step has the half of its own parity
type Key = tuple[str, str]

MARKS: Key = "token", "marks"  # 0 past a row's end, 1 at a step, 2 at a step after which the state restarts
WX: Key = "token", "wx"  # the input product, without its bias
RESTART: Key = "row", "restart"  # laid out as the states are; without it they restart from zero
CARRIED: Key = "scratch", "carried"  # the states, then what one phase of a step leaves for another
OPERANDS: Key = "scratch", "operands"  # of products, in the weights' type

ROWS = 16  # the fewest that a tensor core multiplies
LEAST_DEPTH = 16  # that tl.dot takes
_ALIGNMENT = 8  # of columns: 16 bytes in the narrowest type


def first_state(index: int) -> Key:
    """Without it, the state starts from zero."""
    return "state", f"first{index}"


def last_state(index: int) -> Key:
    return "state", f"last{index}"


class Operand(NamedTuple):
    key: Key
    width: int
    dtype: torch.dtype


def columns(widths: Iterable[int]) -> list[int]:
    """Where each of these rows starts when they lie side by side, and then where they end."""
    return [0, *itertools.accumulate(round_up(width, _ALIGNMENT) for width in widths)]


def padded(width: int) -> int:
    """The side of a block that holds this many units."""
    return max(LEAST_DEPTH, 1 << (width - 1).bit_length())


class Term(NamedTuple):
    """One gate's matrix times one row, added to a product."""

    result: Node
    operand: Node
    gate: int


def terms(product: Node) -> list[Term]:
    gates = product.data[1] if product.op == "transposed" else [product.data[1]]
    return [Term(product, operand, gate) for operand, gate in zip(product.args, gates, strict=True)]


@dataclass(frozen=True)
class Scan:
    """A forward pass, or a backward one: the same thing with another step, from the other end."""

    step: Step
    hidden: int
    heads: int
    directions: int
    descends: bool  # the first direction starts at the last step
    dtype: torch.dtype  # of products' operands
    tf32: bool
    arrays: tuple[Operand, ...]

    @property
    def step_arrays(self) -> tuple[Operand, ...]:
        return tuple(each for each in self.arrays if each.key[0] != "state")

    @functools.cached_property
    def nodes(self) -> list[Node]:
        return in_order([*self.step.states, *(node for _, row in self.step.records for node in row)])

    @functools.cached_property
    def has_means(self) -> bool:
        return any(node.op == "mean" for node in self.nodes)

    @functools.cached_property
    def widths(self) -> list[int]:
        """Of whole rows. Any other node is one number for a row."""
        return sorted({self.hidden, *(state.width for state in self.step.states)})

    @functools.cached_property
    def state_columns(self) -> list[int]:
        return columns(state.width for state in self.step.states)

    @property
    def is_exact(self) -> bool:
        """Products are in true float32, which no tensor core does."""
        return self.dtype is torch.float32 and not self.tf32

    def scratch(self, carried: int, operands: int = 0) -> tuple[Operand, ...]:
        both = Operand(CARRIED, carried, torch.float32), Operand(OPERANDS, operands, self.dtype)
        return tuple(each for each in both if each.width)
