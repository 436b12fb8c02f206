"""Runs a network on validated NumPy arrays. Every front end comes through here."""

import functools
import itertools
import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from recurra.cpu.rnn.forward import Forward, Shape
from recurra.cpu.rnn.network import Network, Weights
from recurra.descriptors.rnn import RNNDescriptor
from recurra.runtime.job import Job, Recording
from recurra.runtime.memory import Array, Block, address
from recurra.runtime.pool import Team
from recurra.stack import walk
from recurra.stack.batch import Batch

log = logging.getLogger("recurra")
_KEPT_JOBS = 1024
_calls = itertools.count()


class Inputs(NamedTuple):
    """A call's arrays, of the right shapes and the network's type. Their strides can be anything."""

    batch: Batch
    x: Array
    state: Sequence[Array] | None = None
    resets: Array | None = None
    reset_state: Sequence[Array] | None = None
    all_states: bool = False


class Snapshot:
    """Weights packed for the kernels. `slots` binds them, and the arrays that they came from."""

    def __init__(self, engine: "Engine", arrays: Mapping[str, Array], team: Team, threads: int) -> None:
        network, recording = engine.network, Recording(threads)
        self._arrays, self._block = arrays, Block(network.snapshot[1])
        self.slots = {name: address(array) for name, array in arrays.items()} | {
            "packed": self._block.address
        }
        weights = Weights(network, recording)
        for place in network.forward_matrices():
            weights.pack(*place, weights.in_snapshot(*place))
        job = recording.finish()
        job.run(team, job.bind(self.slots, {}))


class Engine:
    def __init__(self, descriptor: RNNDescriptor) -> None:
        self.descriptor, self.network = descriptor, Network(descriptor)
        self.dtype = np.dtype(descriptor.dtype)
        self.cells, self.state_sizes = descriptor.num_layers * descriptor.directions, descriptor.state_sizes
        self._output_size = descriptor.output_size
        kinds = ("initial", "final", "restart", "every")
        self._names = {kind: [f"{kind}{i}" for i in range(len(self.state_sizes))] for kind in kinds}
        self.job = functools.lru_cache(_KEPT_JOBS)(self._record)

    def _record(self, shape: Shape) -> Job:
        recording = Recording(shape.threads)
        backend = Forward(Weights(self.network, recording), shape)
        for x in backend.windows():
            walk.forward(self.descriptor, backend, x)
        return recording.finish()

    def zero_state(self, rows: int) -> list[Array]:
        return [np.zeros((self.cells, rows, width), self.dtype) for width in self.state_sizes]

    def forward(
        self, inputs: Inputs, weights: Mapping[str, int], team: Team, threads: int
    ) -> tuple[Array, list[Array]]:
        """The output, and the final states or, as [steps, layers * directions, rows, width], all of them."""
        batch, arrays = inputs.batch, self._arrays(inputs)
        if batch.tokens:
            offsets = None if batch.offsets is None else batch.offsets.tobytes()
            shape = Shape(
                batch.steps, batch.rows, offsets, inputs.resets is not None, inputs.all_states, threads
            )
            job = self.job(shape)
            self.explain(job, shape)
            job.run(team, job.bind({**weights, "calls": next(_calls)}, arrays))
        if inputs.all_states:
            return batch.unpack(arrays["y"]), [
                batch.unpack(arrays[n]).swapaxes(-2, -3) for n in self._names["every"]
            ]
        return batch.unpack(arrays["y"]), [batch.unsort(arrays[name]) for name in self._names["final"]]

    def _arrays(self, inputs: Inputs) -> dict[str, Array]:
        """What the job reads and writes, by slot."""
        batch, names, dtype = inputs.batch, self._names, self.dtype
        arrays = {"x": batch.pack(inputs.x), "y": np.empty((batch.tokens, self._output_size), dtype)}
        initial = self._sorted(inputs.state, batch)
        if inputs.resets is not None:
            arrays["resets"] = batch.pack(inputs.resets)
            restart = self._sorted(inputs.reset_state, batch)
            arrays.update(zip(names["restart"], restart, strict=True))
            at_start = self._reset_at_start(batch, arrays["resets"])
            initial = [np.where(at_start, *pair) for pair in zip(restart, initial, strict=True)]
        if batch.offsets is not None:
            arrays["offsets"] = batch.offsets
        for index, state in enumerate(initial):
            # A row of length 0 keeps its state.
            arrays[names["initial"][index]], arrays[names["final"][index]] = state, state.copy()
            if inputs.all_states:
                arrays[names["every"][index]] = np.empty((batch.tokens, self.cells, state.shape[2]), dtype)
        return arrays

    def _sorted(self, state: Sequence[Array] | None, batch: Batch) -> list[Array]:
        return self.zero_state(batch.rows) if state is None else [batch.sort(each) for each in state]

    def _reset_at_start(self, batch: Batch, resets: Array) -> Array:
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


@functools.lru_cache(64)
def engine_for(descriptor: RNNDescriptor) -> Engine:
    """Layers with equal descriptors share their recorded jobs."""
    return Engine(descriptor)
