"""Runs a network on validated NumPy arrays. Every front end comes through here."""

import functools
import itertools
import logging
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from recurra.cpu import dropout
from recurra.cpu.rnn.forward import Forward
from recurra.cpu.rnn.network import Network
from recurra.cpu.rnn.padded import PaddedForward
from recurra.cpu.rnn.passes import Shape
from recurra.cpu.rnn.training import Backward, Taping
from recurra.cpu.rnn.weights import Weights
from recurra.descriptors.dropout import Draw
from recurra.descriptors.rnn import DROPOUTS, RNNDescriptor
from recurra.operators.rnn import walk
from recurra.operators.rnn.batch import Batch, Packed
from recurra.runtime.job import Job, Recording
from recurra.runtime.memory import Array, lease
from recurra.runtime.pool import Pool

log = logging.getLogger("recurra")
_KEPT_JOBS = 1024
calls = itertools.count()  # its parity says in which order a call reads the weights


class Inputs(NamedTuple):
    """A call's arrays, of the right shapes and the engine's types. Their strides can be anything."""

    batch: Batch
    x: Array
    state: Sequence[Array] | None = None
    resets: Array | None = None
    reset_state: Sequence[Array] | None = None
    all_states: bool = False
    extras: Mapping[str, Array] = MappingProxyType({})  # the cell's inputs: like x, of width 1 or hidden_size


class Run(NamedTuple):
    """How to run a call."""

    team: Pool
    threads: int
    tape: str = ""  # for training: "keep" or "recompute"
    draws: Mapping[str, Draw] = MappingProxyType({})


class Engine:
    """x, y and the weights are of `dtype`; states and a cell's inputs are of `state_dtype`."""

    def __init__(self, descriptor: RNNDescriptor, zoneout: tuple[float, ...]) -> None:
        self.descriptor, self.network = descriptor, Network(descriptor, zoneout)
        self.dtype, self.state_dtype = np.dtype(descriptor.dtype), np.dtype(self.network.sum_type)
        self.extras = descriptor.cell.inputs
        self.cells, self.state_sizes = descriptor.num_layers * descriptor.directions, descriptor.state_sizes
        self.output_size, self.weight_shapes = descriptor.output_size, descriptor.weight_shapes
        kinds = (
            "initial",
            "final",
            "restart",
            "every",
            "d_initial",
            "d_final",
            "d_every",
            "d_state",
            "zeros",
        )
        self.names = {kind: [f"{kind}{i}" for i in range(len(self.state_sizes))] for kind in kinds}
        self.job = functools.lru_cache(_KEPT_JOBS)(self._record)

    def first_slots(self, live: bool) -> list[str]:
        """Every forward job has these, in this order."""
        vectors = [name for name, shape in self.weight_shapes.items() if len(shape) == 1]
        weights = self.weight_shapes if live else ["packed", *vectors]
        extras = [f"input.{name}" for name in self.extras]
        return ["calls", "x", "y", *self.names["initial"], *self.names["final"], *weights, *extras]

    def _record(self, shape: Shape, wanted: frozenset[str] | None) -> Job:
        """The forward job or, for the gradients `wanted`, the backward one."""
        recording = Recording(shape.threads)
        for name in self.first_slots(shape.live) if wanted is None else ():
            recording.slot(name)
        live_tokens = len(shape.tokens(range(shape.steps))) if shape.live else 0
        weights = Weights(self.network, recording, live_tokens, shape.masks)
        if wanted is not None:
            backward = Backward(weights, shape, wanted)
            walk.backward(self.descriptor, backward, backward.output_gradient(), shape.masks)
        else:
            forward = (Taping if shape.tape else PaddedForward if shape.padded else Forward)(weights, shape)
            for x in forward.windows():
                walk.forward(self.descriptor, forward, x, shape.masks)
        return recording.job()

    def prepare(self, batch: int, masks: frozenset[str] | None = None) -> None:
        """Record a job of each kind, which compiles its kernels. With `masks`, they are those of training."""
        everything = frozenset(["x", "state", *self.descriptor.weight_shapes])
        lengths = 1, max(1, (1 << 20) // batch // self.descriptor.hidden_size)
        if masks is None:
            self._record(Shape(1, batch, b"", False, False, 1, padded=True), None)
        for resets, all_states in itertools.product((False, True), repeat=2):
            if masks is None:
                self._record(Shape(1, batch, None, resets, all_states, 1), None)
                continue
            for steps, tape in itertools.product(lengths, ("keep", "recompute")):
                for wanted in (None, everything, everything | {"reset_state"})[: 2 + resets]:
                    self._record(Shape(steps, batch, None, resets, all_states, 1, True, masks, tape), wanted)

    def zero_state(self, rows: int) -> list[Array]:
        return [np.zeros((self.cells, rows, width), self.state_dtype) for width in self.state_sizes]

    def forward(
        self, inputs: Inputs, weights: Mapping[str, int], run: Run, tape: Array | None = None
    ) -> tuple[Array, list[Array], Array | None]:
        """The output; the final states or, as [steps, layers * directions, rows, width], all; and the tape.

        `weights` are a snapshot's slots, or the addresses of contiguous arrays under PyTorch's names.
        """
        batch, arrays = inputs.batch, self.arrays(inputs)
        arrays["y"] = np.empty((batch.tokens, self.output_size), self.dtype)
        if inputs.all_states:
            arrays.update(zip(self.names["every"], self.for_each_token(batch), strict=True))
        if tape is not None:
            arrays["tape"] = tape
        self.launch(inputs, weights, run, arrays)
        if inputs.all_states:
            states = [batch.swap_cells(batch.unpack(arrays[name])) for name in self.names["every"]]
        else:
            states = [batch.unsort(arrays[name]) for name in self.names["final"]]
        return batch.unpack(arrays["y"]), states, arrays.get("tape")

    def launch(
        self, inputs: Inputs, weights: Mapping[str, int], run: Run, arrays: dict[str, Array],
        wanted: frozenset[str] | None = None,
    ) -> None:  # fmt: skip
        batch, (team, threads, tape, draws) = inputs.batch, run
        if not batch.tokens:
            return
        offsets = None if batch.offsets is None else batch.offsets.tobytes()
        shape = Shape(
            batch.steps, batch.rows, offsets, inputs.resets is not None, inputs.all_states,
            threads, "packed" not in weights, frozenset(draws), tape,
        )  # fmt: skip
        job = self.job(shape.for_any_lengths(self.descriptor) if offsets else shape, wanted)
        self.explain(job, shape)
        numbers = {**weights, "calls": next(calls)}
        if draws:
            numbers |= dropout.slots(draws, self.network.itemsize)
            if isinstance(batch, Packed):
                arrays["positions"] = np.stack(batch.times_and_rows(), axis=1)
        if tape and "tape" not in arrays:
            arrays["tape"] = lease(job.tape_bytes)
        elif tape and arrays["tape"].nbytes < job.tape_bytes:
            raise ValueError(f"the tape has {arrays['tape'].nbytes} bytes; expected {job.tape_bytes}")
        job.run(team, job.bind(numbers, arrays))

    def for_each_token(self, batch: Batch) -> list[Array]:
        return [np.empty((batch.tokens, self.cells, width), self.state_dtype) for width in self.state_sizes]

    def arrays(self, inputs: Inputs) -> dict[str, Array]:
        """The inputs and the final states, by slot."""
        batch, names = inputs.batch, self.names
        arrays = {"x": batch.pack(inputs.x)}
        for name, values in inputs.extras.items():
            packed = batch.pack(values)
            is_whole = values.shape[-1] > 1
            arrays[f"input.{name}"] = packed if is_whole else packed.repeat(self.descriptor.hidden_size, -1)
        initial = self.sorted(inputs.state, batch)
        if inputs.resets is not None:
            arrays["resets"] = batch.pack(inputs.resets)
            restart = self.sorted(inputs.reset_state, batch)
            arrays.update(zip(names["restart"], restart, strict=True))
            if inputs.state is not None or inputs.reset_state is not None:
                at_start = self.reset_at_start(batch, arrays["resets"])
                initial = [np.where(at_start, *pair) for pair in zip(restart, initial, strict=True)]
        if batch.offsets is not None:
            arrays["offsets"] = batch.offsets
        for index, state in enumerate(initial):
            # A row of length 0 keeps its state.
            arrays[names["initial"][index]], arrays[names["final"][index]] = state, state.copy()
        return arrays

    def sorted(self, state: Sequence[Array] | None, batch: Batch) -> list[Array]:
        return self.zero_state(batch.rows) if state is None else [batch.sort(each) for each in state]

    def reset_at_start(self, batch: Batch, resets: Array) -> Array:
        """Which initial states a reset at step 0 replaces. Kernels see only the resets between steps."""
        d, mask = self.descriptor, np.zeros((self.cells, batch.rows, 1), bool)
        if batch.tokens and not d.reverse:
            live = batch.rows if batch.offsets is None else batch.offsets[1]
            mask[:: d.directions, :live, 0] = resets.reshape(-1)[:live]
        return mask

    def explain(self, job: Job, shape: Shape) -> None:
        if log.isEnabledFor(logging.INFO):
            log.info(
                "%s steps=%d batch=%d: %s, %d of %d thread(s); %s",
                self.descriptor, shape.steps, shape.batch, self.network.target.name,
                job.threads, shape.threads, "; ".join(job.notes),
            )  # fmt: skip


_engines = functools.lru_cache(64)(Engine)


def engine_for(descriptor: RNNDescriptor, live: bool = False) -> Engine:
    """Layers that compute the same share their recorded jobs. `live` weights are never packed as integers."""
    fields: dict[str, Any] = dict.fromkeys([*DROPOUTS, "zoneout"])
    fields |= {"allow_tf32": False, "quantized": False} if live else {}
    if descriptor.dtype == "bfloat16" and not live:  # its own rounding is ten times as large
        fields["allow_tf32"] = True
    return _engines(descriptor.replace(**fields), descriptor.zoneout_rates)
