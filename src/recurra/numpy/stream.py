"""Feeding a network step by step, or chunk by chunk, with its state carried along."""

from typing import Any

import numpy as np

from recurra.cpu.rnn.stack import Stack
from recurra.descriptors import checks
from recurra.numpy.call import call_for, named_inputs
from recurra.operators import arrays
from recurra.operators.rnn.recurrence import Options, check_input_names, check_input_shape
from recurra.runtime import forks
from recurra.runtime.machine import get_num_threads
from recurra.runtime.memory import Array, address

MAX_BATCH = 1 << 31


class Stream:
    """A network that keeps its state from call to call, for input that arrives step by step.

    `RNN.stream` makes one. Calls from several threads take turns. A wrong shape raises a ValueError, and
    leaves the state as it was.

    >>> import recurra
    >>> stream = recurra.RNN(recurra.RNNDescriptor("gru", 3, 8)).stream(batch=2)
    >>> stream(np.ones((2, 3))).shape, stream.state.shape
    ((2, 8), (1, 2, 8))
    """

    def __init__(self, stack: Stack, packed: Array, batch: int) -> None:
        d = stack.descriptor
        if d.bidirectional or d.reverse:
            field = "bidirectional" if d.bidirectional else "reverse"
            raise ValueError(
                f"{field} is {getattr(d, field)!r}; expected False, as a stream cannot see ahead"
            )
        self.batch = checks.integer("batch", batch, 1, MAX_BATCH)
        self._stack, self._packed, self._dtype = stack, packed, stack.dtype
        self._step_shape = (self.batch, d.input_size)
        self._x = np.zeros(self._step_shape, self._dtype)
        self._y = np.zeros((self.batch, d.output_size), self._dtype)
        self._inputs = {name: np.zeros((self.batch, d.hidden_size), stack.sum_type) for name in d.cell.inputs}
        # A step reads one set of states and writes the other, so one that is interrupted changes nothing.
        shapes = [(stack.cells, self.batch, width) for width in d.state_sizes]
        self._states, self._current = (
            [[np.zeros(shape, stack.sum_type) for shape in shapes] for _ in range(2)],
            0,
        )
        self._lock = forks.Lock()
        self._bind_steps(get_num_threads())

    def _given(self, x: Array, state: list[Array], inputs: dict[str, Any]) -> dict[str, Array]:
        return named_inputs(self._stack, x, tuple(state), None, None, None, None, inputs) | {
            "packed": self._packed
        }

    def _bind_steps(self, threads: int) -> None:
        """Bind everything that a single step needs, so that a call only copies x in and y out."""
        steps = []
        for state, final in (self._states, self._states[::-1]):
            given = self._given(
                self._x[None], state, {name: each[None] for name, each in self._inputs.items()}
            )
            call = call_for(self._stack, given, Options()).prepared.call
            steps.append(call.bind(*map(address, [*given.values(), self._y, *final])))
        self._steps, self._threads = steps, threads

    def __call__(self, x: Any, out: Array | None = None, **inputs: Any) -> Array:
        """The output for a step, [batch, input], or for a chunk, [steps, batch, input].

        The result is a new array, or `out`. `inputs` are those that the cell declares, laid out like x.
        """
        if type(x) is not np.ndarray or x.dtype is not self._dtype:
            x = arrays.floats("x", x, self._dtype)
        if x.shape != self._step_shape:
            return self._chunk(x, out, inputs)
        if out is not None:
            self._check_out(out, self._y.shape)
        with self._lock:
            if (threads := get_num_threads()) != self._threads:
                self._bind_steps(threads)
            if inputs or self._inputs:
                self._copy_in(inputs)
            self._x[...] = x
            self._steps[self._current]()
            self._current ^= 1
            if out is None:
                return self._y.copy()
            out[...] = self._y
            return out

    def _copy_in(self, inputs: dict[str, Any]) -> None:
        check_input_names(self._stack.descriptor.cell.inputs, inputs)
        for name, home in self._inputs.items():
            values = arrays.floats(name, inputs[name], home.dtype)
            check_input_shape(name, values.shape, home.shape)
            home[...] = values.reshape(self.batch, -1)

    def _chunk(self, x: Array, out: Array | None, inputs: dict[str, Any]) -> Array:
        if x.shape[1:] != self._step_shape:
            rows, width = self._step_shape
            raise ValueError(f"x has shape {x.shape}; expected ({rows}, {width}) or (steps, {rows}, {width})")
        if out is not None:
            self._check_out(out, (len(x), *self._y.shape))
        with self._lock:
            given = self._given(x, self._states[self._current], inputs)
            y, *final = call_for(self._stack, given, Options())(*given.values())
            for home, new in zip(self._states[1 - self._current], final, strict=True):
                home[...] = new
            self._current ^= 1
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
        values = arrays.states("state", state, self._stack.state_count, self._stack.state_dtype)
        for index, (value, home) in enumerate(zip(values, self._states[0], strict=False)):
            label = f"state[{index}]" if len(values) > 1 else "state"
            arrays.check_shape(label, value, (len(home), len(chosen), home.shape[2]))
        with self._lock:
            for index, home in enumerate(self._states[self._current]):
                home[:, chosen] = values[index] if values else 0

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError(
            "a stream cannot be copied or pickled; make another with rnn.stream() and set its state"
        )
