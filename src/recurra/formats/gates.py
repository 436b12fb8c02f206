"""What the formats share: gate orders, and biases that a descriptor leaves out."""

from collections.abc import Mapping

import numpy as np

from recurra.cells.cell import Cell
from recurra.descriptors.rnn import RNNDescriptor, weight_name
from recurra.runtime.memory import Array


def reorder(array: Array, source: str, result: str) -> Array:
    """Move the gate blocks along the first axis from one order, such as "rzn", to another."""
    blocks = dict(zip(source, np.split(array, len(source)), strict=True))
    return np.concatenate([blocks[gate] for gate in result])


def dense_layer(
    descriptor: RNNDescriptor, weights: Mapping[str, Array], layer: int, direction: int
) -> dict[str, Array]:
    """One direction's weights, with zeros for absent biases and identities for a skipped input."""
    gates, hidden, dtype = descriptor.cell.gates_count, descriptor.hidden_size, descriptor.dtype
    found = {name: weights[weight_name(name, layer, direction)] for name in descriptor.layer_shapes(layer)}
    if "weight_ih" not in found:
        found["weight_ih"] = np.tile(np.eye(hidden, dtype=dtype), (gates, 1))
    return {"bias_ih": np.zeros(gates * hidden, dtype), "bias_hh": np.zeros(gates * hidden, dtype)} | found


def refuse(library: str, **fields: object) -> None:
    for field, value in fields.items():
        if value:
            raise ValueError(f"{field} is {value!r}, which {library} has no way to express")


def refuse_extensions(library: str, d: RNNDescriptor) -> None:
    """What no other library's layers compute."""
    zoneout = any(d.zoneout_rates) and d.zoneout_rates
    refuse(library, mode=isinstance(d.mode, Cell) and d.mode, heads=d.heads > 1 and d.heads, zoneout=zoneout)
