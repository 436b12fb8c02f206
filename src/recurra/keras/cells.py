"""Keras's cells as recurra's: with its order of gates, its own dropout masks, and its way of masking."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from recurra.cells import ops
from recurra.cells.cell import Cell, RecurrentProducts
from recurra.cells.expression import Expression
from recurra.cells.trace import cell
from recurra.descriptors.cell import CellDescriptor
from recurra.formats.keras import GATE_ORDERS


class Extras(NamedTuple):
    """The inputs that a cell takes beside x. Keras draws a dropout mask for each gate."""

    products: bool  # product<k>: gate k's input product, already through its mask
    keeps: bool  # keep<k>: the factors of the state that gate k multiplies
    live: bool  # live: where it is 0, the states stay as they are, and so the output repeats


@functools.lru_cache(256)
def keras_cell(built_in: CellDescriptor, extras: Extras) -> Cell:
    equations, gates = built_in.equations(), range(built_in.gates_count)
    theirs, ours = GATE_ORDERS[len(gates)]
    position = [theirs.index(gate) for gate in ours]
    names = [f"product{k}" for k in gates if extras.products] + [f"keep{k}" for k in gates if extras.keeps]

    def step(wx: Sequence[Any], rh: RecurrentProducts, state: Sequence[Expression], **inputs: Any) -> Any:
        def product(gate: int, operand: Any) -> Any:
            k = position[gate]
            if extras.keeps:
                return rh.of(k, (Expression(operand) if operand else state[0]) * inputs[f"keep{k}"]).node
            return (rh.of(k, Expression(operand)) if operand else rh[k]).node

        sums = [wx[k] + inputs[f"product{k}"] if extras.products else wx[k] for k in position]
        new = equations(sums, RecurrentProducts(len(gates), product), state)
        if extras.live:
            return [ops.where(inputs["live"] > 0, *pair) for pair in zip(new, state, strict=True)]
        return new

    step.__name__ = built_in.kind
    return cell(gates=len(gates), states=built_in.state_count, inputs=names + ["live"] * extras.live)(step)
