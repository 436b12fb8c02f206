"""Feeding a network step by step, or chunk by chunk, with its state carried along."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from recurra.cpu.rnn.passes import Shape
from recurra.descriptors import checks
from recurra.numpy.call import cell_inputs
from recurra.operators import arrays
from recurra.operators.rnn.batch import Batch
from recurra.operators.rnn.engine import Engine, Inputs, Run
from recurra.operators.rnn.snapshot import Snapshot
from recurra.runtime import forks, machine
from recurra.runtime.memory import Array, Block
from recurra.runtime.openmp import default_team
from recurra.runtime.pool import own_team

MAX_BATCH = 1 << 31


class Stream:
    """Made by `RNN.stream`. Calls from several threads take turns."""

    def __init__(self, engine: Engine, snapshot: Snapshot, batch: int) -> None:
        d = engine.descriptor
        if d.bidirectional or d.reverse:
            field = "bidirectional" if d.bidirectional else "reverse"
            raise ValueError(
                f"{field} is {getattr(d, field)!r}; expected False, as a stream cannot see ahead"
            )
        self.batch = checks.integer("batch", batch, 1, MAX_BATCH)
        self._engine, self._snapshot, self._dtype = engine, snapshot, engine.dtype
        self._step_shape = (self.batch, d.input_size)
        self._x = np.zeros(self._step_shape, self._dtype)
        self._y = np.zeros((self.batch, d.output_size), self._dtype)
        self._extras = {
            name: np.zeros((self.batch, d.hidden_size), engine.state_dtype) for name in engine.extras
        }
        # A step reads one set of states and writes the other, so one that is interrupted changes nothing.
        self._states, self._current = (engine.zero_state(self.batch), engine.zero_state(self.batch)), 0
        self._lock = forks.Lock()
        self._prepare_step(machine.get_num_threads())

    def _prepare_step(self, threads: int) -> None:
        """Bind everything that a single step needs, so that a call only copies x in and y out."""
        shape = Shape(1, self.batch, None, False, False, threads)
        job = self._engine.job(shape, None)
        self._engine.explain(job, shape)
        own_team()
        slots = []
        for current in (0, 1):
            bound = {"x": self._x, "y": self._y} | {f"input.{n}": each for n, each in self._extras.items()}
            for name, states in (("initial", self._states[current]), ("final", self._states[1 - current])):
                bound |= {f"{name}{index}": state for index, state in enumerate(states)}
            slots.append(job.bind(self._snapshot.slots | {"calls": current}, bound))
        self._job, self._slots, self._workspace, self._threads = (
            job,
            slots,
            Block(job.workspace_bytes),
            threads,
        )

    def __call__(self, x: Any, out: Array | None = None, **inputs: Any) -> Array:
        """The output for a step, [batch, input], or for a chunk, [steps, batch, input].

        The result is a new array, or `out`. `inputs` are those that the cell declares, laid out like x.
        """
        if type(x) is not np.ndarray or x.dtype is not self._dtype:
            x = arrays.floats("x", x, self._dtype)
        if x.shape != self._step_shape:
            return self._chunk(x, out, inputs)
        if inputs or self._extras:
            inputs = cell_inputs(self._engine, inputs, x.shape[:1])
        if out is not None:
            self._check_out(out, self._y.shape)
        with self._lock:
            if (threads := machine.get_num_threads()) != self._threads:
                self._prepare_step(threads)
            self._x[...] = x
            for name in inputs:
                self._extras[name][...] = inputs[name]
            self._job.run(own_team(), self._slots[self._current], self._workspace)
            self._current ^= 1
            if out is None:
                return self._y.copy()
            out[...] = self._y
            return out

    def step_from(self, x: Array, state: Sequence[Array]) -> tuple[Array, tuple[Array, ...]]:
        """For a front end that has this stream to itself: a step from the given states, and the new ones."""
        homes = self._states[self._current]
        for home, given in zip(homes, state, strict=True):
            if given.shape != home.shape:
                raise ValueError(f"a state has shape {given.shape}; expected {home.shape}")
        for index, home in enumerate(homes):
            home[...] = state[index]
        return self(x), tuple(map(np.ndarray.copy, self._states[self._current]))

    def _chunk(self, x: Array, out: Array | None, given: dict[str, Any]) -> Array:
        if x.shape[1:] != self._step_shape:
            rows, width = self._step_shape
            raise ValueError(f"x has shape {x.shape}; expected ({rows}, {width}) or (steps, {rows}, {width})")
        if out is not None:
            self._check_out(out, (len(x), *self._y.shape))
        x, extras = arrays.floats("x", x, self._dtype), cell_inputs(self._engine, given, x.shape[:2])
        with self._lock:
            inputs = Inputs(Batch(len(x), self.batch), x, self._states[self._current], extras=extras)
            y, state, _ = self._engine.forward(
                inputs, self._snapshot.slots, Run(default_team(), machine.get_num_threads())
            )
            self._replace_state(state)
        if out is None:
            return y
        out[...] = y
        return out

    def _check_out(self, out: Any, shape: tuple[int, ...]) -> None:
        if not isinstance(out, np.ndarray) or out.dtype != self._dtype:
            raise TypeError(
                f"out has type {getattr(out, 'dtype', type(out).__name__)}; expected a {self._dtype} array"
            )
        if not arrays.check_shape("out", out, shape).flags.writeable:
            raise ValueError("out is read-only; expected an array that can be written")

    def _replace_state(self, state: list[Array]) -> None:
        for home, new in zip(self._states[1 - self._current], state, strict=True):
            home[...] = new
        self._current ^= 1

    @property
    def state(self) -> Any:
        """A read-only copy of the state, shaped as `RNN` returns it. Assign to set it; None means zeros."""
        with self._lock:
            copies = [state.copy() for state in self._states[self._current]]
        for copy in copies:
            copy.flags.writeable = False  # a write to a copy would be lost without a word
        return arrays.one_or_tuple(copies)

    @state.setter
    def state(self, value: Any) -> None:
        self.reset(state=value)

    def reset(self, rows: Any = None, state: Any = None) -> None:
        """Restart `rows` (numbers, or a boolean mask; by default all) from zero, or from `state`.

        `state` holds those rows only: [layers, len(rows), width].
        """
        chosen = np.arange(self.batch) if rows is None else arrays.rows(rows, self.batch).reshape(-1)
        shapes = [(len(home), len(chosen), home.shape[2]) for home in self._states[0]]
        values = arrays.states("state", state, shapes, self._engine.state_dtype)
        with self._lock:
            for index, home in enumerate(self._states[self._current]):
                home[:, chosen] = 0 if values is None else values[index]

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError(
            "a stream cannot be copied or pickled; make another with rnn.stream() and set its state"
        )
