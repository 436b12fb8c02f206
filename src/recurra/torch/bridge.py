"""Recurrent calls between tensors and the engine's arrays, which share their memory."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from recurra.descriptors.dropout import Draw
from recurra.numpy.call import Call, PackedCall, StepCall
from recurra.operators.rnn.engine import Engine, Run
from recurra.operators.rnn.gradients import gradients
from recurra.operators.rnn.snapshot import Snapshot
from recurra.runtime.memory import Array
from recurra.runtime.openmp import default_team
from recurra.torch.base import threads, to_array, to_tensor
from recurra.torch.networks import descriptor_of, engine_of
from recurra.torch.taping import Taping, taping_for

_COUNTERS = 1 << 16  # between the first masks of a call's kinds of dropout


class Spec(NamedTuple):
    """What a call computes.

    Its tensors are x, any initial states, any reset states, the cell's inputs, and the weights. x, the
    output and the weights are of one type; the rest, and the states returned, are of its type of sums.
    """

    network: str  # the descriptor's fields, as JSON, without the type
    form: str  # "sequence", "batch_first", "packed" or "step"
    states: int
    reset_states: int
    all_states: bool
    recompute: bool
    inputs: int = 0
    regularises: bool = False  # it draws the masks of the network's regularisers

    def split(
        self, tensors: Sequence[Any]
    ) -> tuple[Any, Sequence[Any], Sequence[Any], Sequence[Any], Sequence[Any]]:
        resets, inputs = 1 + self.states, 1 + self.states + self.reset_states
        weights = inputs + self.inputs
        return (
            tensors[0],
            tensors[1:resets],
            tensors[resets:inputs],
            tensors[inputs:weights],
            tensors[weights:],
        )

    def rates(self, p: float) -> dict[str, float]:
        """Of each kind of mask that the call draws, given that of the dropout between layers."""
        others = descriptor_of(self.network, torch.float32).dropouts if self.regularises else {}
        rates = {"dropout": p} | {name: each.p for name, each in others.items()}
        return {name: rate for name, rate in rates.items() if rate}

    def draws(self, p: float, seed: int) -> dict[str, Draw]:
        rates = self.rates(p).items()
        return {kind: Draw(rate, seed, index * _COUNTERS) for index, (kind, rate) in enumerate(rates)}

    def names(self, engine: Engine) -> list[str]:
        """What each tensor's gradient is asked for by."""
        states = [*["state"] * self.states, *["reset_state"] * self.reset_states]
        return ["x", *states, *engine.extras, *engine.weight_shapes]


class Tables(NamedTuple):
    """A call's arguments that have no gradient."""

    lengths: Tensor | None  # for packed input, its batch sizes
    order: Tensor | None  # of packed input's rows
    resets: Tensor | None
    seed: Tensor | None
    p: float

    def draws(self, spec: Spec) -> dict[str, Draw]:
        return {} if self.seed is None else spec.draws(self.p, int(self.seed))


NO_TABLES = Tables(None, None, None, None, 0.0)


class Packed(NamedTuple):
    """A frozen module's weights."""

    engine: Engine
    snapshot: Snapshot


def make_call(engine: Engine, spec: Spec, values: Sequence[Array], tables: Tables) -> Call:
    """Checks every argument but the weights."""
    x, state, restart, inputs, _ = spec.split(values)
    if spec.form == "step":
        return StepCall(engine, x, state or None)
    given = engine, x, tuple(state) or None, tables.lengths, tables.resets, tuple(restart) or None
    extras = dict(zip(engine.extras, inputs, strict=True))
    if spec.form == "packed":
        return PackedCall(*given, tables.order, spec.all_states, extras)
    return Call(*given, spec.form == "batch_first", spec.all_states, extras)


def check_weights(engine: Engine, weights: Sequence[Tensor]) -> None:
    for (name, shape), weight in zip(engine.weight_shapes.items(), weights, strict=True):
        if weight.shape != shape:
            raise ValueError(f"{name} has shape {tuple(weight.shape)}; expected {shape}")


def check_in_memory(addresses: Collection[int]) -> None:
    if 0 in addresses:
        raise ValueError("a weight's storage has been freed; expected it in memory")


def _addresses(engine: Engine, weights: Sequence[Tensor]) -> tuple[dict[str, int], list[Tensor]]:
    """The weights' slots, and the tensors that must outlive their use."""
    check_weights(engine, weights)
    slots, dense, dtype = {}, [], getattr(torch, engine.descriptor.dtype)
    for name, weight in zip(engine.weight_shapes, weights, strict=True):
        if weight.dtype is not dtype:
            raise TypeError(f"the weights have type {weight.dtype}; expected the input's")
        if not weight.is_contiguous() or weight.is_neg():
            dense.append(weight := weight.resolve_neg().contiguous())
        slots[name] = weight.data_ptr()
    check_in_memory(slots.values())
    return slots, dense


def _prepare(
    engine: Engine, spec: Spec, tensors: Sequence[Tensor], tables: Tables
) -> tuple[Call, Sequence[Tensor]]:
    count = 1 + spec.states + spec.reset_states + spec.inputs
    return make_call(engine, spec, [*map(to_array, tensors[:count])], tables), tensors[count:]


def _run(spec: Spec, tables: Tables, taped: bool, count: int | None = None) -> Run:
    tape = "" if not taped else "recompute" if spec.recompute else "keep"
    return Run(default_team(), count or threads(), tape, tables.draws(spec))


def _taping(spec: Spec, x: Tensor, tables: Tables, run: Run) -> Taping | None:
    is_plain = tables.lengths is None and tables.resets is None
    if not is_plain or spec.reset_states or spec.all_states or spec.recompute or spec.inputs:
        return None
    return taping_for(
        spec.network, spec.form, spec.states, frozenset(run.draws), x.shape, x.dtype, run.threads
    )


def token_bytes(spec: Spec, x: Tensor, p: float) -> int:
    """Of a tape."""
    return engine_of(spec.network, x.dtype).network.tape(False, frozenset(spec.rates(p)))[1]


def forward(
    spec: Spec,
    tensors: Sequence[Tensor],
    tables: Tables,
    taped: bool,
    packed: Packed | None = None,
    tape: Tensor | None = None,
) -> tuple[list[Tensor], Tensor | None]:
    """The output and the states, and the tape, for which the caller may give memory.

    `packed` stands in place of the weights.
    """
    run = _run(spec, tables, taped)
    quick = _taping(spec, tensors[0], tables, run) if taped and tape is None else None
    if quick and (done := quick.forward(tensors, run.draws)):
        return done
    engine = packed.engine if packed else engine_of(spec.network, tensors[0].dtype)
    call, weights = _prepare(engine, spec, tensors, tables)
    slots, _dense = (packed.snapshot.slots, None) if packed else _addresses(engine, weights)
    y, states, kept = engine.forward(call.inputs, slots, run, None if tape is None else tape.numpy())
    results = [call.sequence_out(y), *call.each_state_out(states)]
    return [*map(to_tensor, results)], None if kept is None else torch.from_numpy(kept)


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
    run = _run(spec, tables, True, thread_count)
    quick = _taping(spec, tensors[0], tables, run)
    if quick and tape is not None and (done := quick.backward(tensors, tape, outputs, needed, run.draws)):
        return done
    engine = engine_of(spec.network, tensors[0].dtype)
    call, weights = _prepare(engine, spec, tensors, tables)
    slots, _dense = _addresses(engine, weights)
    dy, *parts = (None if each is None else to_array(each) for each in outputs)
    dstate = None
    if any(part is not None for part in parts):
        shape = next(part for part in parts if part is not None).shape[:-1]
        filled = [
            np.zeros((*shape, w), engine.state_dtype) if p is None else p
            for p, w in zip(parts, engine.state_sizes, strict=True)
        ]
        dstate = call.state_gradients_in(tuple(filled))
    wanted = frozenset(name for name, is_needed in zip(spec.names(engine), needed, strict=True) if is_needed)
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
    results += [call.extra_out(name, found[name]) if name in found else None for name in engine.extras]
    results += [found.get(name) for name in engine.weight_shapes]
    return [
        to_tensor(result) if is_needed and result is not None else None
        for result, is_needed in zip(results, needed, strict=True)
    ]
