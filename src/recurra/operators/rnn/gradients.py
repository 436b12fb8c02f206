"""The engine's backward pass, on validated NumPy arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from recurra.operators.conversion import converted
from recurra.operators.rnn.batch import Batch
from recurra.operators.rnn.engine import Engine, Inputs, Run
from recurra.runtime.memory import Array


def gradients(
    engine: Engine,
    inputs: Inputs,
    weights: Mapping[str, int],
    run: Run,
    tape: Array | None,
    dy: Array | None,
    dstate: Sequence[Array] | None,
    wanted: frozenset[str],
) -> dict[str, Any]:
    """Those `wanted` of "x", "state", "reset_state", the cell's inputs and the weights.

    `dy` and `dstate` are shaped like the results of the forward call that gave `tape`; None means zeros.
    """
    batch, names, d, dtype = inputs.batch, engine.names, engine.descriptor, engine.dtype
    arrays = engine.arrays(inputs)
    arrays["dy"] = np.zeros((batch.tokens, d.output_size), dtype) if dy is None else batch.pack(dy)
    if tape is not None:
        arrays["tape"] = tape
    if inputs.all_states:
        zeros = [np.zeros_like(each) for each in engine.for_each_token(batch)] if dstate is None else []
        every = zeros or [batch.pack(batch.swap_cells(each)) for each in dstate or ()]
        arrays.update(zip(names["d_every"], every, strict=True))
    final = engine.sorted(None if inputs.all_states else dstate, batch)
    initial = [each.copy() for each in final]  # a row of length 0 passes its gradient on
    by_token = engine.for_each_token(batch) if "reset_state" in wanted else []
    zeros = engine.zero_state(batch.rows) if inputs.resets is not None else []
    for kind, parts in (("d_final", final), ("d_initial", initial), ("d_state", by_token), ("zeros", zeros)):
        arrays.update(zip(names[kind], parts, strict=False))
    if "x" in wanted:
        arrays["dx"] = np.empty((batch.tokens, d.input_size), dtype)
    for name in engine.extras:
        arrays[f"dinput.{name}"] = np.zeros((batch.tokens, engine.cells, d.hidden_size), engine.state_dtype)
    allocate = np.zeros if engine.network.gradients_start_at_zero or not batch.tokens else np.empty
    shapes = {name: shape for name, shape in engine.weight_shapes.items() if name in wanted}
    arrays |= {f"d.{name}": allocate(shape, engine.state_dtype) for name, shape in shapes.items()}

    engine.launch(inputs, weights, run, arrays, wanted)

    found: dict[str, Any] = {name: converted(arrays[f"d.{name}"], dtype, *run[:2]) for name in shapes}
    for name in wanted.intersection(engine.extras):
        each = arrays[f"dinput.{name}"]
        is_shared = inputs.extras[name].shape[-1] == 1  # by the units
        found[name] = batch.unpack(np.einsum("tcu->t", each)[:, None] if is_shared else each.sum(axis=1))
    if "x" in wanted:
        found["x"] = batch.unpack(arrays["dx"])
    if "state" in wanted:
        replaced = False if inputs.resets is None else engine.reset_at_start(batch, arrays["resets"])
        found["state"] = [
            batch.unsort(each if replaced is False else np.where(replaced, 0, each)) for each in initial
        ]
    if "reset_state" in wanted:
        found["reset_state"] = [
            batch.unsort(_at_resets(engine, batch, arrays["resets"], each)) for each in by_token
        ]
    return found


def _at_resets(engine: Engine, batch: Batch, resets: Array, by_token: Array) -> Array:
    """Each row's sum of the state gradients of the tokens that start from the reset state."""
    starts = np.arange(batch.steps + 1) * batch.rows if batch.offsets is None else batch.offsets
    marked = np.flatnonzero(resets)
    times = np.searchsorted(starts, marked, "right") - 1
    rows = marked - starts[times]
    total = np.zeros((engine.cells, batch.rows, by_token.shape[2]), by_token.dtype)
    for cell in range(engine.cells):
        if engine.descriptor.runs_in_reverse(cell % engine.descriptor.directions):
            inside = times > 0  # going down, it is the step before the mark that restarts
            np.add.at(total[cell], rows[inside], by_token[starts[times[inside] - 1] + rows[inside], cell])
        else:
            np.add.at(total[cell], rows, by_token[marked, cell])
    return total
