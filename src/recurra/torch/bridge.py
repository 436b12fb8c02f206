"""Recurrent calls between tensors and the engine's arrays, which share their memory."""

import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from recurra.descriptors.dropout import Draw
from recurra.descriptors.rnn import from_fields
from recurra.layers import arrays
from recurra.layers.call import Call, PackedCall, StepCall
from recurra.runtime.memory import Array
from recurra.runtime.openmp import default_team
from recurra.stack.engine import Engine, Run, engine_for
from recurra.stack.gradients import gradients
from recurra.torch.base import TYPES, threads, to_array


class Spec(NamedTuple):
    """What a call computes. Its tensors are x, any initial states, any reset states, and the weights."""

    network: str  # the descriptor's fields, as JSON, without the type
    form: str  # "sequence", "batch_first", "packed" or "step"
    states: int
    reset_states: int
    all_states: bool
    recompute: bool

    def split(self, tensors: Sequence[Any]) -> tuple[Any, Sequence[Any], Sequence[Any], Sequence[Any]]:
        resets, weights = 1 + self.states, 1 + self.states + self.reset_states
        return tensors[0], tensors[1:resets], tensors[resets:weights], tensors[weights:]


class Tables(NamedTuple):
    """A call's arguments that have no gradient."""

    lengths: Tensor | None  # for packed input, its batch sizes
    order: Tensor | None  # of packed input's rows
    resets: Tensor | None
    seed: Tensor | None
    p: float

    def draw(self) -> Draw | None:
        return None if self.seed is None else Draw(self.p, int(self.seed), 0)


@functools.lru_cache(256)
def engine_of(network: str, dtype: torch.dtype) -> Engine:
    return engine_for(from_fields({**json.loads(network), "dtype": TYPES.get(dtype, "float32")}))


def make_call(engine: Engine, spec: Spec, values: Sequence[Array], tables: Tables) -> Call:
    """Checks every argument but the weights."""
    x, state, restart, _ = spec.split(values)
    if spec.form == "step":
        return StepCall(engine, x, state or None)
    given = engine, x, tuple(state) or None, tables.lengths, tables.resets, tuple(restart) or None
    if spec.form == "packed":
        return PackedCall(*given, tables.order, spec.all_states)
    return Call(*given, spec.form == "batch_first", spec.all_states)


def check_weights(engine: Engine, weights: Sequence[Tensor]) -> None:
    for (name, shape), weight in zip(engine.weight_shapes.items(), weights, strict=True):
        if weight.shape != shape:
            raise ValueError(f"{name} has shape {tuple(weight.shape)}; expected {shape}")


def _addresses(engine: Engine, weights: Sequence[Tensor]) -> tuple[dict[str, int], list[Tensor]]:
    """The weights' slots, and the tensors that must outlive their use."""
    check_weights(engine, weights)
    if any([TYPES.get(weight.dtype) != engine.descriptor.dtype for weight in weights]):
        raise TypeError(
            f"the weights have type {weights[0].dtype}; expected the input's, in float32 or float64"
        )
    dense = [
        weight if weight.is_contiguous() and not weight.is_neg() else weight.resolve_neg().contiguous()
        for weight in weights
    ]
    slots = dict(zip(engine.weight_shapes, map(Tensor.data_ptr, dense), strict=True))
    if 0 in slots.values():
        raise ValueError("a weight's storage has been freed; expected it in memory")
    return slots, dense


def _prepare(spec: Spec, tensors: Sequence[Tensor], tables: Tables) -> tuple[Engine, Call, Sequence[Tensor]]:
    engine, count = engine_of(spec.network, tensors[0].dtype), 1 + spec.states + spec.reset_states
    return engine, make_call(engine, spec, [*map(to_array, tensors[:count])], tables), tensors[count:]


def _run(spec: Spec, tables: Tables, taped: bool, count: int | None = None) -> Run:
    tape = "" if not taped else "recompute" if spec.recompute else "keep"
    return Run(default_team(), count or threads(), tape, tables.draw())


def forward(
    spec: Spec,
    tensors: Sequence[Tensor],
    tables: Tables,
    taped: bool,
    packed: Mapping[str, int] | None = None,
    tape: Tensor | None = None,
) -> tuple[list[Tensor], Tensor | None]:
    """The output and the states, and the tape, for which the caller may give memory.

    `packed` is a snapshot's slots, in place of the weights.
    """
    engine, call, weights = _prepare(spec, tensors, tables)
    slots, _dense = (packed, None) if packed else _addresses(engine, weights)
    y, states, kept = engine.forward(
        call.inputs, slots, _run(spec, tables, taped), None if tape is None else tape.numpy()
    )
    results = [call.sequence_out(y), *call.each_state_out(states)]
    return [*map(torch.from_numpy, results)], None if kept is None else torch.from_numpy(kept)


def backward(
    spec: Spec,
    tensors: Sequence[Tensor],
    tables: Tables,
    tape: Tensor | None,
    outputs: Sequence[Tensor | None],
    needed: Sequence[bool],
    thread_count: int | None = None,
) -> list[Tensor | None]:
    """The gradients of the `needed` tensors, from those of the `outputs`.

    A recomputing tape needs the thread count that wrote it.
    """
    engine, call, weights = _prepare(spec, tensors, tables)
    slots, _dense = _addresses(engine, weights)
    names = ["x", *["state"] * spec.states, *["reset_state"] * spec.reset_states, *engine.weight_shapes]
    dy, *parts = (
        None if each is None else arrays.floats("a gradient", to_array(each), engine.dtype)
        for each in outputs
    )
    dstate = None
    if any(part is not None for part in parts):
        shape = next(part for part in parts if part is not None).shape[:-1]
        filled = [
            np.zeros((*shape, w), engine.dtype) if p is None else p
            for p, w in zip(parts, engine.state_sizes, strict=True)
        ]
        dstate = call.state_gradients_in(tuple(filled))
    wanted = frozenset(name for name, is_needed in zip(names, needed, strict=True) if is_needed)
    run = _run(spec, tables, True, thread_count)
    found = gradients(
        engine,
        call.inputs,
        slots,
        run,
        None if tape is None else tape.numpy(),
        call.output_gradient_in(dy),
        dstate,
        wanted,
    )
    results = [call.sequence_out(found["x"]) if "x" in found else None]
    for name, count in (("state", spec.states), ("reset_state", spec.reset_states)):
        results += call.each_state_out(found[name]) if name in found else [None] * count
    results += [found.get(name) for name in engine.weight_shapes]
    return [
        torch.from_numpy(result) if is_needed else None
        for result, is_needed in zip(results, needed, strict=True)
    ]
