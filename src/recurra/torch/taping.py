"""Training on plain contiguous tensors, straight to the jobs. For anything else, the methods give None."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from recurra.cpu import dropout
from recurra.cpu.rnn.passes import Shape
from recurra.descriptors.dropout import Draw
from recurra.operators.rnn.engine import calls
from recurra.runtime.memory import Array, lease
from recurra.runtime.openmp import default_team
from recurra.torch.base import plain_addresses, to_tensor
from recurra.torch.networks import engine_of


class Taping:
    """Tensors are x, any initial states, and the weights. With `swaps`, the batch is first."""

    def __init__(
        self, network: str, swaps: bool, has_state: bool, masks: frozenset[str], shape: torch.Size,
        dtype: torch.dtype, threads: int,
    ) -> None:  # fmt: skip
        self._engine = engine = engine_of(network, dtype)
        self._swaps, shape = swaps, torch.Size([shape[1], shape[0]]) if swaps else shape
        self._shape, self._dtype = (
            Shape(shape[0], shape[1], None, False, False, threads, True, masks, "keep"),
            dtype,
        )
        states = [(engine.cells, shape[1], width) for width in engine.state_sizes]
        self._results = [(*shape[:2], engine.descriptor.output_size), *states]
        self._shapes = [
            (*shape[:2], engine.descriptor.input_size),
            *states * has_state,
            *engine.weight_shapes.values(),
        ]
        names, weights = engine.names, list(engine.weight_shapes)
        self._slots = ["x", *names["initial"] * has_state, *weights]
        self._wanted = ["x", *["state"] * len(states) * has_state, *weights]
        self._gradient_slots = ["dx", *names["d_initial"] * has_state, *(f"d.{name}" for name in weights)]

    def _steps_first(self, sequence: Tensor) -> Tensor:
        return (sequence.transpose(0, 1) if self._swaps else sequence).contiguous()

    def _as_given(self, sequence: Array) -> Array:
        return sequence.swapaxes(0, 1) if self._swaps else sequence

    def _bound(self, tensors: Sequence[Tensor], draws: Mapping[str, Draw]) -> dict[str, int] | None:
        found = len(tensors) == len(self._shapes) and plain_addresses(tensors, self._shapes, self._dtype)
        numbers = dropout.slots(draws, self._engine.network.itemsize) if draws else {}
        return dict(zip(self._slots, found, strict=True), calls=next(calls), **numbers) if found else None

    def forward(
        self, tensors: Sequence[Tensor], draws: Mapping[str, Draw]
    ) -> tuple[list[Tensor], Tensor] | None:
        tensors = [self._steps_first(tensors[0]), *tensors[1:]]
        if not (slots := self._bound(tensors, draws)):
            return None
        engine, job = self._engine, self._engine.job(self._shape, None)
        engine.explain(job, self._shape)
        results, tape = [np.empty(shape, engine.dtype) for shape in self._results], lease(job.tape_bytes)
        arrays = dict(zip(["y", *engine.names["final"]], results, strict=True), tape=tape)
        if "initial0" not in slots:
            arrays.update(zip(engine.names["initial"], engine.zero_state(self._shape.batch), strict=True))
        job.run(default_team(), job.bind(slots, arrays))
        return [*map(torch.from_numpy, (self._as_given(results[0]), *results[1:]))], torch.from_numpy(tape)

    def backward(
        self,
        tensors: Sequence[Tensor],
        tape: Tensor,
        outputs: Sequence[Tensor | None],
        needed: Sequence[bool],
        draws: Mapping[str, Draw],
    ) -> list[Tensor | None] | None:
        engine, dtype = self._engine, self._engine.dtype
        job = engine.job(
            self._shape, frozenset([n for n, wanted in zip(self._wanted, needed, strict=True) if wanted])
        )
        tensors, dy = [self._steps_first(tensors[0]), *tensors[1:]], outputs[0]
        given = [
            to_tensor(np.zeros(shape, dtype)) if each is None else each.contiguous()  # the quickest way
            for each, shape in zip(
                [dy if dy is None else self._steps_first(dy), *outputs[1:]], self._results, strict=True
            )
        ]
        slots, found = self._bound(tensors, draws), plain_addresses(given, self._results, self._dtype)
        is_tape = plain_addresses([tape], [(tape.numel(),)], torch.uint8)
        if not (slots and found and is_tape) or tape.numel() < job.tape_bytes:
            return None
        slots.update(zip(["dy", *engine.names["d_final"]], found, strict=True), tape=tape.data_ptr())
        allocate = np.zeros if engine.network.gradients_start_at_zero else np.empty
        arrays = {
            name: np.empty(shape, dtype)
            for name, shape in zip(engine.names["d_initial"], self._results[1:], strict=True)
        }
        for name, shape, is_needed in zip(self._gradient_slots, self._shapes, needed, strict=True):
            if is_needed and name not in arrays:
                arrays[name] = allocate(shape, dtype)
        job.run(default_team(), job.bind(slots, arrays))
        if needed[0]:
            arrays["dx"] = self._as_given(arrays["dx"])
        return [
            torch.from_numpy(arrays[name]) if is_needed else None
            for name, is_needed in zip(self._gradient_slots, needed, strict=True)
        ]


@functools.lru_cache(1024)
def taping_for(
    network: str,
    form: str,
    states: int,
    masks: frozenset[str],
    shape: torch.Size,
    dtype: torch.dtype,
    threads: int,
) -> Taping | None:
    is_plain = dtype in (torch.float32, torch.float64) and len(shape) == 3 and all(shape) and form != "step"
    if not is_plain or states not in (0, len(engine_of(network, dtype).state_sizes)):
        return None
    return Taping(network, form == "batch_first", states > 0, masks, shape, dtype, threads)
